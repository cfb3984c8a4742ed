//! `inspect` and `list`.

use fixtures::*;

async fn list_keys(locks: &Locks, prefix: &str) -> Vec<String> {
    let listed = locks.list(prefix).await.unwrap();
    listed.into_iter().map(|info| info.key).collect()
}

#[apply(on_all_backends)]
async fn inspect_reports_holder_age_and_time_left(fixture: BackendFixture) {
    assert!(fixture.other_client.inspect("k").await.unwrap().is_none());
    let start = Instant::now();
    let guard = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    fixture.wait_until_stored_on_all_servers("k");
    sleep(OBSERVATION_PERIOD).await;

    let info = fixture.other_client.inspect("k").await.unwrap().unwrap();
    assert_eq!((&*info.key, info.mode, info.waiters), ("k", Mode::Exclusive, 0));
    let [holder] = &info.holders[..] else {
        panic!("{:?}", info.holders);
    };
    assert_eq!((holder.pid, holder.count), (std::process::id(), 1));
    assert!(!holder.host.is_empty());
    for age in [info.age, holder.age] {
        assert!(OBSERVATION_PERIOD / 2 < age && age < start.elapsed() + ms(5), "{age:?}");
    }
    for time_left in [info.time_left.unwrap(), holder.time_left] {
        assert!(LONG_LEASE / 2 < time_left && time_left < LONG_LEASE, "{time_left:?}");
    }

    guard.release().await.unwrap();
    assert!(fixture.other_client.inspect("k").await.unwrap().is_none());
}

#[apply(on_queue_backends)]
async fn inspect_reports_fence_and_waiter_count(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").await.unwrap();
    let _waiters = [&fixture.other_client, &fixture.create_client()]
        .map(|locks| poll_and_spawn(locks.lock("k")));
    wait_for_waiters(&fixture.client, "k", 2).await;
    let holders = fixture.client.inspect("k").await.unwrap().unwrap().holders;
    assert_eq!(Vec::from_iter(holders.iter().map(|holder| holder.fence)), [guard.fence()]);
}

#[apply(on_queue_backends)]
async fn inspect_counts_readers_and_permits(fixture: BackendFixture) {
    let mut guards = Vec::new();
    for locks in [&fixture.client, &fixture.client, &fixture.other_client] {
        guards.push(locks.lock("shared").shared().await.unwrap());
        guards.push(locks.lock("permits").permits(5).await.unwrap());
    }
    for (key, mode) in [("shared", Mode::Shared), ("permits", Mode::Permits(5))] {
        let info = fixture.client.inspect(key).await.unwrap().unwrap();
        let holders: u32 = info.holders.iter().map(|holder| holder.count).sum();
        assert_eq!((info.mode, holders), (mode, 3));
    }
}

#[apply(on_all_backends)]
async fn renewal_does_not_reset_age(fixture: BackendFixture) {
    let _guard = fixture.client.lock("k").expire(MEDIUM_LEASE).await.unwrap();
    fixture.wait_until_stored_on_all_servers("k");
    sleep(MEDIUM_LEASE / 2).await;
    let info = fixture.other_client.inspect("k").await.unwrap().unwrap();
    assert!(info.age > MEDIUM_LEASE / 2 - ms(5), "{:?}", info.age);
}

#[apply(on_all_backends)]
async fn list_returns_sorted_keys_matching_prefix(fixture: BackendFixture) {
    let keys = ["order:2", "user:1", "order:10", "order", "reorder:1"];
    let _guard = fixture.client.lock_all(keys).await.unwrap();
    assert_eq!(list_keys(&fixture.other_client, "order:").await, ["order:10", "order:2"]);
    assert_eq!(list_keys(&fixture.other_client, "").await.len(), keys.len());
    assert!(list_keys(&fixture.other_client, "stock:").await.is_empty());
}

#[apply(on_all_backends)]
async fn glob_characters_in_list_prefix_are_literal(fixture: BackendFixture) {
    let key_prefixes = ["*", "?", "[ab]", "[", "\\", "^a", "a", "{b}"];
    let _guard =
        fixture.client.lock_all(key_prefixes.map(|prefix| format!("{prefix}:1"))).await.unwrap();
    for prefix in key_prefixes {
        let listed = list_keys(&fixture.other_client, &format!("{prefix}:")).await;
        assert_eq!(listed, [format!("{prefix}:1")]);
    }
    assert_eq!(fixture.other_client.force_release_all("*").await.unwrap(), 1);
    assert!(fixture.has_lock("a:1"));
}

#[apply(on_server_backends)]
async fn glob_characters_in_client_prefix_are_literal(fixture: BackendFixture) {
    let _plain = fixture.client.lock("a:k").await.unwrap();
    let glob_client = fixture.create_client_with_prefix(&format!("{}*:", fixture.prefix));
    let _glob_guard = glob_client.lock("mine").await.unwrap();
    assert_eq!(list_keys(&glob_client, "").await, ["mine"]);
}

#[apply(with_proxy)]
async fn list_scans_million_unrelated_keys_without_keys_command(fixture: ProxyFixture) {
    const FILL_SCRIPT: &str = "for n = 1, 20000 do redis.call('SET', ARGV[1] .. ':' .. n, '') end";
    for batch in 0..50 {
        fixture.execute(&["EVAL", FILL_SCRIPT, "0", &format!("cache:{batch}")]);
    }
    assert!(fixture.server.query::<usize>(&["DBSIZE"]) >= 1_000_000);

    let _guard = fixture.other_client.lock_all(100..300).expire(LONG_LEASE).await.unwrap();
    let expected = Vec::from_iter((100..200).map(|n| n.to_string()));
    assert_eq!(list_keys(&fixture.other_client, "1").await, expected);
    assert_eq!(fixture.server.count_calls("keys"), 0);
}

#[apply(on_server_backends)]
async fn locks_under_a_nested_prefix_are_not_listed_or_released(fixture: BackendFixture) {
    let nested = fixture.create_client_with_prefix(&format!("{}staging:", fixture.prefix));
    let nested_guard = nested.lock("k").await.unwrap();
    let _own = fixture.client.lock_all(["stag", "staging", "staging2"]).await.unwrap();
    assert!(fixture.client.list("staging:k").await.unwrap().is_empty());
    assert_eq!(fixture.client.force_release_all("").await.unwrap(), 3);
    nested_guard.release().await.unwrap();
}
