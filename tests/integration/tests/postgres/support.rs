//! Helpers for the PostgreSQL tests.

use fixtures::*;
pub(super) use lock_test_support::{PgBouncer, PostgresServer};

pub(super) fn build_url(user: &str, port: u16) -> String {
    format!("postgres://{user}@127.0.0.1:{port}/postgres")
}

/// With a long `response_timeout`, for a test that does not wait for one.
pub(super) async fn try_connect(url: &str) -> Result<Locks, LockError> {
    Locks::builder(url).response_timeout(TEST_TIMEOUT / 2).connect().await
}

pub(super) async fn connect(url: &str) -> Locks {
    try_connect(url).await.unwrap()
}

/// With the default `response_timeout`, which a loaded machine can exceed while connecting.
pub(super) async fn connect_with_default_timeout(url: &str) -> Locks {
    let locks = Locks::builder(url).connect_lazy().unwrap();
    locks.lock("warm-up").max_wait(TEST_TIMEOUT).run(async {}).await.unwrap();
    locks
}

pub(super) fn count_rows(server: &PostgresServer, condition: &str) -> i64 {
    server.query_number(&format!("SELECT count(*) FROM distributed_lock.locks WHERE {condition}"))
}

/// Whether the lock `k` has a holder or a waiter, expired or not.
pub(super) fn has_record(server: &PostgresServer) -> bool {
    count_rows(server, "name = 'lock:k' AND record IS NOT NULL") == 1
}

/// Counts the library's connections that match `condition`.
pub(super) fn count_sessions(server: &PostgresServer, condition: &str) -> i64 {
    server.query_number(&format!(
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'lock-core' AND {condition}"
    ))
}

pub(super) async fn acquire_fence(locks: &Locks) -> u64 {
    locks.lock("k").max_wait(TEST_TIMEOUT).run(get_current_fence()).await.unwrap()
}

/// Adds the rows that `count` distinct keys leave behind, much faster than locking them would.
pub(super) fn insert_idle_rows(server: &PostgresServer, count: usize) {
    server.query(&format!(
        "INSERT INTO distributed_lock.locks (id, name, prefix_length, version, expires_ms) \
         SELECT uuid_send(gen_random_uuid()), 'idle', 0, 1, 0 FROM generate_series(1, {count})"
    ));
}
