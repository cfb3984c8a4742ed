//! Assertions on errors and on the state of a lock.

use lock_core::ErrorKind;

use crate::*;

/// Asserts that `result` is an error of the `expected` kind, and returns the error.
#[track_caller]
pub fn assert_fails<T>(result: Result<T, LockError>, expected: ErrorKind) -> LockError {
    let Err(error) = result else {
        panic!("expected {expected:?}, but the call succeeded");
    };
    assert_eq!(error.kind(), expected, "{error}");
    error
}

#[track_caller]
pub fn assert_contains(text: impl ToString, substring: &str) {
    let text = text.to_string();
    assert!(text.contains(substring), "{substring:?} is missing from {text:?}");
}

/// Asserts that one attempt fails with `Busy`. It runs in a new task, so it is never re-entrant.
pub async fn assert_busy(request: Request) {
    let attempt = tokio::spawn(request.max_wait(Duration::ZERO).into_future());
    assert_fails(attempt.await.unwrap(), Busy);
}

/// A body that must not start.
pub async fn fail_if_run() {
    panic!("the body ran without the lock");
}

/// Whether `server` stores the lock `key` under the default prefix.
#[track_caller]
pub fn has_lock(server: &Server, key: &str) -> bool {
    server.has_key(&format!("lock:{key}"))
}

/// Waits until `inspect` reports `count` waiters for `key`. A client also counts its own waiters
/// that the server has not received yet, so pass another client to observe the server's queue.
pub async fn wait_for_waiters(locks: &Locks, key: &str, count: usize) {
    wait_until_async(&format!("{key:?} has {count} waiters"), async || {
        let info = locks.inspect(key).await.unwrap();
        info.map_or(0, |info| info.waiters) == count
    })
    .await;
}
