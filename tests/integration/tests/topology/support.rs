//! Blocking helpers for the topology tests, and a re-export of the shared fixtures.

use std::thread::{self, JoinHandle};

pub(crate) use fixtures::*;
use lock_core::{Builder, ErrorKind};

/// How long a standalone endpoint refuses grants after it loses a replica.
pub(crate) const REPLICA_LOSS_TIMEOUT: Duration = secs(10);

/// Options for one replica per primary and a short failure timeout.
pub(crate) fn create_fast_failover_options() -> DeploymentOptions {
    DeploymentOptions {
        replica_count: 1,
        failure_timeout: Some(Duration::from_secs(2)),
        ..DeploymentOptions::default()
    }
}

#[track_caller]
pub(crate) fn connect(url: &str) -> Locks {
    Locks::builder(url).connect_blocking().unwrap()
}

/// Connects with a long `response_timeout`, for tests that slow down or overload a server.
#[track_caller]
pub(crate) fn connect_with_long_timeout(url: &str) -> Locks {
    Locks::builder(url).response_timeout(TEST_TIMEOUT).connect_blocking().unwrap()
}

#[track_caller]
pub(crate) fn connect_to_deployment(deployment: &Deployment) -> Locks {
    create_builder(deployment).connect_blocking().unwrap()
}

#[track_caller]
pub(crate) fn acquire(locks: &Locks, key: &str) -> Guard {
    locks.try_lock(key).acquire_blocking().unwrap()
}

/// Acquires a lock with [`MEDIUM_LEASE`], so that renewals are observable.
#[track_caller]
pub(crate) fn acquire_with_medium_lease(locks: &Locks, key: &str) -> Guard {
    locks.try_lock(key).expire(MEDIUM_LEASE).acquire_blocking().unwrap()
}

/// Retries a free lock until it is granted, which must happen before [`REPLICA_LOSS_TIMEOUT`].
#[track_caller]
pub(crate) fn acquire_after_recovery(locks: &Locks, key: &str) -> Guard {
    let (start, mut guard) = (Instant::now(), None);
    wait_until("a lock is granted", || {
        guard = locks.try_lock(key).acquire_blocking().ok();
        guard.is_some()
    });
    let elapsed = start.elapsed();
    assert!(elapsed < REPLICA_LOSS_TIMEOUT - secs(2), "recovery took {elapsed:?}");
    guard.unwrap()
}

/// Asserts that `request` fails with `kind` without running its body. Returns the message.
#[track_caller]
pub(crate) fn assert_rejected(request: Request, kind: ErrorKind) -> String {
    let outcome = request.run_blocking(|| panic!("the body ran"));
    assert_fails(outcome, kind).to_string()
}

/// Like [`assert_rejected`], and asserts that the call does not retry until `max_wait`.
#[track_caller]
pub(crate) fn assert_rejected_immediately(request: Request, kind: ErrorKind) -> String {
    let start = Instant::now();
    let message = assert_rejected(request.max_wait(TEST_TIMEOUT), kind);
    assert!(start.elapsed() < TEST_TIMEOUT / 2, "{message}");
    message
}

/// Asserts that connecting fails with `kind`. Returns the message.
#[track_caller]
pub(crate) fn assert_connect_fails(builder: Builder, kind: ErrorKind) -> String {
    assert_fails(builder.connect_blocking(), kind).to_string()
}

/// Requests a held lock on another thread, and returns once the call is queued.
pub(crate) fn spawn_waiter(
    locks: &Locks,
    key: &str,
    max_wait: Duration,
) -> JoinHandle<Result<Guard, LockError>> {
    let request = locks.lock(key).max_wait(max_wait);
    let waiter = thread::spawn(|| request.acquire_blocking());
    block_on(wait_for_waiters(locks, key, 1));
    waiter
}

/// Hands the lock to a waiter of `next_client`, and asserts that the fence increases.
#[track_caller]
pub(crate) fn hand_off(guard: Guard, next_client: &Locks) -> Guard {
    let waiter = spawn_waiter(next_client, guard.key(), TEST_TIMEOUT);
    release_to_waiter(guard, waiter)
}

#[track_caller]
pub(crate) fn release_to_waiter(
    guard: Guard,
    waiter: JoinHandle<Result<Guard, LockError>>,
) -> Guard {
    assert!(!waiter.is_finished(), "the waiter did not wait");
    let fence = guard.fence();
    guard.release_blocking().unwrap();
    let next = waiter.join().unwrap().unwrap();
    assert!(next.fence() > fence);
    next
}

/// Exercises every lock mode, a handoff and the admin calls, and leaves no lock held.
pub(crate) fn exercise_all_features(url: &str) {
    let (first, second) = (connect(url), connect(url));
    let exclusive = acquire(&first, "exclusive");
    assert_rejected(second.try_lock("exclusive"), ErrorKind::Busy);
    let requests = [
        first.try_lock("shared").shared(),
        second.try_lock("shared").shared(),
        first.try_lock("permits").permits(2),
        first.try_lock_all(["a", "b", "c"]),
    ];
    let guards = requests.map(|request| request.acquire_blocking().unwrap());
    let forced = hand_off(exclusive, &second);

    let listed: Vec<_> =
        block_on(first.list("")).unwrap().into_iter().map(|info| info.key).collect();
    let expected = ["a", "b", "c", "exclusive", "permits", "shared"];
    assert_eq!(listed, expected, "the handed-over lock has {:?} left", forced.time_left());
    assert!(block_on(first.force_release("exclusive")).unwrap());
    wait_until("the holder observes the loss", || forced.is_lost());
    for guard in guards {
        guard.release_blocking().unwrap();
    }
    assert!(block_on(first.list("")).unwrap().is_empty());
}

/// Waits until the TTL of `redis_key` on `server` increases.
#[track_caller]
pub(crate) fn wait_for_renewal(server: &Server, redis_key: &str) {
    let mut previous_ttl_ms = i64::MAX;
    wait_until("the lock is renewed", || {
        let ttl_ms = server.get_ttl_ms(redis_key);
        assert!(ttl_ms > 0, "{redis_key} is not on the server");
        ttl_ms > std::mem::replace(&mut previous_ttl_ms, ttl_ms)
    });
}

/// Creates or updates the user `app` with ACL `rules`, and returns its URL.
pub(crate) fn set_acl_user(server: &Server, rules: &str) -> String {
    let line = format!("ACL SETUSER app on >secret {rules}");
    server.apply_acl(&line.split(' ').collect::<Vec<_>>());
    server.url().replace("://", "://app:secret@")
}

/// Asserts that `healthy_client` acquires a lock for which `degraded_client` waits indefinitely,
/// because it can write the lock but never confirm it.
#[track_caller]
pub(crate) fn assert_waiter_does_not_block(degraded_client: &Locks, healthy_client: &Locks) {
    block_on(async {
        let waiter = poll_and_spawn(degraded_client.lock("k").expire(LONG_LEASE));
        // Lets the waiter's first attempts reach the server.
        sleep(secs(1)).await;
        let guard = healthy_client.lock("k").max_wait(TEST_TIMEOUT / 2).await.unwrap();
        assert!(!waiter.is_finished(), "the degraded client stopped waiting");
        guard.release().await.unwrap();
    });
}
