//! What the table holds, and what survives in it.

use fixtures::*;

use super::support::*;

#[tokio::test]
async fn any_text_is_a_key_a_prefix_and_an_identity() {
    let server = PostgresServer::start_with(&["standard_conforming_strings=off"]);
    // The longest prefix, so that the longest name must fit in a notification.
    let prefix = "'\\\0\"".repeat(256);
    let connect = || Locks::builder(server.url()).prefix(&prefix).response_timeout(secs(10));
    let (locks, other) = (connect().connect().await.unwrap(), connect().connect().await.unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let incompressible = String::from_iter((0..4096).map(|_| char::from(random.u8(..128))));
    let mut keys = Vec::from_iter(
        [
            "\0",
            "a\0b",
            "a",
            "%",
            "_",
            "NULL",
            "{\"a\",b}",
            "\\",
            "'); DROP TABLE x; --",
            "$$",
            "鍵",
        ]
        .map(String::from),
    );
    keys.extend([incompressible, "\0".repeat(4096)]);
    keys.sort();
    let mut guards = Vec::new();
    for key in &keys {
        let request = locks.try_lock(key).expire(LONG_LEASE).identity("'鍵\"\\");
        guards.push(request.await.unwrap());
    }
    let listed = other.list("").await.unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|info| info.key.clone())), keys);
    assert_eq!(listed[0].holders[0].identity.as_deref(), Some("'鍵\"\\"));
    assert_eq!(other.list("%").await.unwrap().len(), 1);
    assert_eq!(other.force_release_all("").await.unwrap(), keys.len());
    await_with_timeout(join_all(guards.iter().map(Guard::lost))).await;
}

#[tokio::test]
async fn row_has_the_documented_format() {
    let server = PostgresServer::start();
    let locks = connect(&server.url()).await;
    let read = |column: &str, path: &str| {
        let value = format!("convert_from({column}, 'UTF8')::json #>> '{path}'");
        server.query(&format!("SELECT {value} FROM distributed_lock.locks WHERE name = 'lock:k'"))
    };
    let body = async {
        let fence = get_current_fence().await.to_string();
        let expected = [(2, "H"), (3, "exclusive"), (4, "1"), (5, &fence), (7, "30000")];
        for (index, value) in expected {
            assert_eq!(read("record", &format!("{{0,{index}}}")), [value]);
        }
    };
    locks.try_lock("k").tick(7).run(body).await.unwrap();
    for (index, value) in [(2, "succeeded"), (3, "tick"), (4, "7")] {
        assert_eq!(read("run", &format!("{{0,{index}}}")), [value]);
    }
}

#[tokio::test]
async fn unreadable_row_fails_only_its_own_key() {
    let server = PostgresServer::start();
    let locks = connect(&server.url()).await;
    let _guard = connect(&server.url()).await.lock("k").await.unwrap();
    server.query("UPDATE distributed_lock.locks SET record = 'other' WHERE name = 'lock:k'");
    let attempts = ["j", "k", "l"].map(|key| locks.try_lock(key).into_future());
    let attempts = join_all(attempts).await;
    assert_eq!(Vec::from_iter(attempts.iter().map(Result::is_ok)), [true, false, true]);
    assert_eq!(count_rows(&server, "record = 'other'"), 1);
}

#[tokio::test]
async fn idle_rows_are_deleted_and_locks_and_run_records_are_kept() {
    // More than one call of `delete_idle_rows` deletes.
    const KEY_COUNT: usize = 12_000;
    let server = PostgresServer::start();
    let locks = connect(&server.url()).await;
    let held = locks.lock("held").expire(LONG_LEASE).await.unwrap();
    locks.lock("retained").min_hold(LONG_LEASE).run(async {}).await.unwrap();
    locks.try_lock("job").tick(1).run(async {}).await.unwrap();
    for start in (0..KEY_COUNT).step_by(1000) {
        locks.lock_all(start..start + 1000).run(async {}).await.unwrap();
    }
    wait_until_async("3 rows are left", async || {
        sleep(ms(100)).await;
        count_rows(&server, "true") <= 3
    })
    .await;
    assert_eq!(count_rows(&server, "name IN ('lock:held', 'lock:retained', 'lock:job')"), 3);
    held.release().await.unwrap();
}

#[tokio::test]
async fn space_of_deleted_rows_is_reused_without_autovacuum() {
    let server = PostgresServer::start_with(&["autovacuum=off"]);
    let locks = connect(&server.url()).await;
    let mut sizes = Vec::new();
    for _ in 0..5 {
        insert_idle_rows(&server, 10_000);
        sizes.push(server.query_number("SELECT pg_relation_size('distributed_lock.locks')"));
        wait_until_async("the rows are deleted and vacuumed", async || {
            acquire_fence(&locks).await;
            sleep(ms(100)).await;
            let sql = "SELECT pg_stat_get_vacuum_count('distributed_lock.locks'::regclass)";
            server.query_number(sql) == sizes.len() as i64
        })
        .await;
    }
    // A concurrent statement can postpone the reuse until the next vacuum.
    assert!(sizes[4] < sizes[0] * 4, "{sizes:?}");
}

#[tokio::test]
async fn fences_increase_after_the_clock_goes_back_and_the_row_is_deleted() {
    let server = PostgresServer::start();
    let locks = connect(&server.url()).await;
    let guard = locks.lock("k").await.unwrap();
    // As if the row had been written when the clock was a day ahead.
    let fence = guard.fence() + 86_400_000_000;
    server.query(&format!("UPDATE distributed_lock.locks SET version = {fence}"));
    guard.release().await.unwrap();
    let fence_with_row = acquire_fence(&locks).await;
    assert!(fence_with_row > fence);
    wait_until_async("the row is deleted", async || count_rows(&server, "true") == 0).await;
    assert!(acquire_fence(&locks).await > fence_with_row);
}

#[tokio::test]
async fn crash_loses_no_lock_fence_or_run_despite_an_asynchronous_commit_default() {
    // The WAL writer would otherwise write an asynchronous commit within 200 ms.
    let server = PostgresServer::start_with(&["synchronous_commit=off", "wal_writer_delay=10s"]);
    let locks = connect(&server.url()).await;
    server.query("CHECKPOINT");
    locks.try_lock("job").tick(1).run(async {}).await.unwrap();
    let guard = locks.lock("k").expire(LONG_LEASE).await.unwrap();
    server.restart();

    let other = connect(&server.url()).await;
    assert_busy(other.lock("k")).await;
    let error = assert_fails(other.try_lock("job").tick(1).run(fail_if_run()).await, Busy);
    assert!(error.is_already_run());
    let fence = guard.fence();
    guard.release().await.unwrap();
    assert!(acquire_fence(&other).await > fence);
}
