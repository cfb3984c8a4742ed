//! Helpers for the attribute tests.

pub(crate) use fixtures::{assert_fails, has_lock};
use lock_core::{LockError, Locks};
use lock_test_support::Server;

pub(crate) type LockResult<T = ()> = Result<T, LockError>;

/// Runs `future` in the scope of a new in-memory client.
pub(crate) async fn run_in_memory<T>(future: impl Future<Output = T>) -> T {
    Locks::in_memory().scope(future).await
}

/// Runs `future` in the scope of a new in-memory client on which `key` is already held.
pub(crate) async fn run_while_held<T>(key: &str, future: impl Future<Output = T>) -> T {
    let locks = Locks::in_memory();
    let _held = locks.try_lock(key).await.unwrap();
    locks.scope(future).await
}

pub(crate) async fn start_redis() -> (Server, Locks) {
    let server = Server::start();
    let locks = Locks::connect(server.url()).await.unwrap();
    (server, locks)
}

/// Yields once, then returns the key of the innermost lock. Panics if no lock is held.
pub(crate) async fn get_held_key() -> String {
    tokio::task::yield_now().await;
    let lease = lock_core::current().expect("the body runs without a lock");
    lease.key().to_owned()
}

pub(crate) fn assert_send<T: Send>(value: T) -> T {
    value
}
