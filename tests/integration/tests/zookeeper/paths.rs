//! Where the lock of a key is stored.

use fixtures::*;

use crate::fixture::*;

#[tokio::test]
async fn keys_map_to_the_documented_paths() {
    let fixture = Fixture::new();
    let url = fixture.zookeeper.url() + &fixture.chroot;
    for (query, key, expected_path) in [
        ("", "order:42", "lock:order:42"),
        ("?prefix=", "orders/1234567890", "orders/1234567890"),
        ("?prefix=", "daily.report-v2", "daily.report-v2"),
        ("?prefix=shop/", "/a", "shop/%2Fa"),
        ("?prefix=/shop/locks/", "größe 锁", "shop/locks/größe 锁"),
        ("?prefix=", "../50%", "%2E./50%25"),
        ("?prefix=", "a//b\0", "a%2F%2Fb%00"),
    ] {
        let _guard = connect(&format!("{url}{query}")).await.lock(key).await.unwrap();
        assert_eq!(fixture.list_entries(expected_path).len(), 1, "{key:?}");
    }
}

#[tokio::test]
async fn any_text_is_a_distinct_key_and_leaves_no_node() {
    let fixture = Fixture::new_exclusive();
    let (locks, other_locks) = (fixture.connect().await, fixture.connect().await);
    let short_keys = [
        "/",
        "//",
        "a",
        "a/",
        "a/b",
        "a/b/c",
        "a//b",
        "a%2Fb",
        ".",
        "..",
        "a/.",
        "a/..",
        "../x",
        "\0",
        "a\u{7f}",
        "\u{9f}",
        "\u{e000}",
        "\u{ffff}",
        "🔒",
        "~runs-",
        "zookeeper",
        "a/x-lock-0000000000",
        "a/__WRIT__0000000000",
        "%",
    ];
    let long_keys = ["/", "\0", "x/", "%", "🔒"].map(|text| text.repeat(4096 / text.len()));
    let mut keys = Vec::from_iter(short_keys.map(String::from).into_iter().chain(long_keys));
    keys.sort();
    let guards = try_join_all(keys.iter().map(|key| locks.try_lock(key).into_future())).await;
    let guards = guards.unwrap();
    let listed = other_locks.list("").await.unwrap();
    assert_eq!(Vec::from_iter(listed.into_iter().map(|info| info.key)), keys);
    assert_eq!(other_locks.list("a/b").await.unwrap().len(), 2);
    join_all(keys.iter().map(|key| assert_busy(other_locks.lock(key)))).await;
    assert_eq!(locks.release_many(guards).await.unwrap(), keys.len());
    fixture.wait_until_empty().await;

    for key in &keys {
        locks.try_lock(key).tick(1).run(async {}).await.unwrap();
    }
    let runs = other_locks.list_runs("").await.unwrap();
    assert_eq!(Vec::from_iter(runs.into_iter().map(|run| run.key)), keys);
}

#[tokio::test]
async fn leading_slash_makes_a_distinct_lock_and_job() {
    let fixture = Fixture::new();
    let locks = connect(&(fixture.build_url() + "shop/")).await;
    locks.lock_all(["a", "/a"]).max_wait(Duration::ZERO).run(async {}).await.unwrap();
    let jobs = ["a", "/a"].map(|key| locks.try_lock(key).tick(1).into_future());
    let _guards = try_join_all(jobs).await.unwrap();
    assert_eq!(locks.list("/").await.unwrap().len(), 1);
}

#[tokio::test]
async fn batch_of_long_keys_stays_within_the_request_limit() {
    let fixture = Fixture::new_exclusive();
    let locks = fixture.connect().await;
    let keys = (100..160).map(|index| format!("{index}{}", "\0".repeat(4093)));
    locks.lock_all(keys).max_wait(Duration::ZERO).run(async {}).await.unwrap();
    fixture.wait_until_empty().await;
}

#[tokio::test]
async fn locks_of_a_longer_prefix_are_not_listed_or_released() {
    let fixture = Fixture::new();
    let (locks, nested) =
        (fixture.connect().await, connect(&(fixture.build_url() + "staging:")).await);
    let nested_guard = nested.lock("k").await.unwrap();
    assert_busy(locks.lock("staging:k")).await;
    let _guard = locks.lock("staging:own").await.unwrap();
    assert_eq!(locks.force_release_all("").await.unwrap(), 1);
    nested_guard.release().await.unwrap();
}
