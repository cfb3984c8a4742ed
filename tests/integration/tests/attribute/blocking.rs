//! The attribute on a synchronous `fn`.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use futures_util::future::BoxFuture;
use lock_core::{ErrorKind, Locks, holds, redis_lock};
use lock_test_support::{Server, wait_until};

use crate::support::{LockResult, assert_fails, has_lock, start_redis};

/// Loses updates unless calls exclude each other.
#[redis_lock(key = "k", client = locks, max_wait_ms = u64::MAX)]
fn increment(locks: &Locks, counter: &AtomicU32) -> LockResult {
    let before = counter.load(Relaxed);
    thread::sleep(std::time::Duration::from_micros(200));
    counter.store(before + 1, Relaxed);
    Ok(())
}

#[test]
fn threads_without_runtime_are_mutually_exclusive() {
    let (server, counter) = (Server::start(), AtomicU32::new(0));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let locks = Locks::builder(server.url()).connect_blocking().unwrap();
                (0..25).for_each(|_| increment(&locks, &counter).unwrap());
            });
        }
    });
    assert_eq!(counter.into_inner(), 100);
    assert!(!has_lock(&server, "k"));
}

#[tokio::test]
async fn runs_on_blocking_pool() {
    #[redis_lock(key = "k", client = locks)]
    fn check_lock(locks: Locks, server: &Server) -> LockResult<bool> {
        Ok(has_lock(server, "k"))
    }
    let (server, locks) = start_redis().await;
    let task = tokio::task::spawn_blocking(move || check_lock(locks, &server));
    assert!(task.await.unwrap().unwrap());
}

#[test]
fn returned_function_pointer_is_not_treated_as_future() {
    #[redis_lock(key = "k")]
    fn get_factory() -> LockResult<fn() -> BoxFuture<'static, ()>> {
        assert!(holds("k"));
        Ok(|| Box::pin(async {}))
    }
    Locks::in_memory().scope_blocking(get_factory).unwrap();
}

#[test]
fn supports_borrowed_return_fallback_and_reentry() {
    struct Cache(Vec<u8>);
    impl Cache {
        #[redis_lock(key = "k", fallback = |_| None)]
        fn last(&mut self, depth: u8) -> Option<&mut u8> {
            assert!(holds("k"));
            if depth > 0 {
                return self.last(depth - 1);
            }
            self.0.last_mut()
        }
    }
    let (locks, mut cache) = (Locks::in_memory(), Cache(vec![7]));
    assert_eq!(locks.scope_blocking(|| cache.last(2)), Some(&mut 7));
    let _held = locks.try_lock("k").acquire_blocking().unwrap();
    assert_eq!(locks.scope_blocking(|| cache.last(0)), None);
}

#[test]
fn supports_shared_multi_key_and_permits() {
    #[redis_lock(key = ["a", "b"], shared)]
    fn read() -> LockResult<bool> {
        Ok(holds("a") && holds("b"))
    }
    #[redis_lock(key = "pool", permits = 1)]
    fn take_permit() -> LockResult {
        Ok(())
    }
    let locks = Locks::in_memory();
    let _reader = locks.try_lock("a").shared().acquire_blocking().unwrap();
    assert!(locks.scope_blocking(read).unwrap());
    let _only = locks.lock("pool").permits(1).acquire_blocking().unwrap();
    assert_fails(locks.scope_blocking(take_permit), ErrorKind::Busy);
}

#[test]
fn body_completes_and_reports_lost_lease() {
    #[redis_lock(key = "k", client = locks, expire_s = 2)]
    fn run(locks: &Locks, server: &Server, completed: &mut bool) -> LockResult {
        server.query::<()>(&["DEL", "lock:k"]);
        let lease = lock_core::current().unwrap();
        wait_until("the lease is lost", || lease.is_lost());
        *completed = true;
        Ok(())
    }
    let (server, mut completed) = (Server::start(), false);
    let locks = Locks::builder(server.url()).connect_blocking().unwrap();
    let error = run(&locks, &server, &mut completed).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Lost);
    assert!(completed && error.body_completed());
}
