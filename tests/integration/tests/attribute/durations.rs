//! Options that take a duration, as a string literal and as an expression.

use fixtures::*;
use tokio::time::Instant;

use crate::support::{LockResult, run_in_memory, run_while_held};

async fn get_time_left(locks: &Locks) -> Duration {
    locks.inspect("k").await.unwrap().unwrap().time_left.unwrap()
}

#[tokio::test(start_paused = true)]
async fn max_wait_and_max_hold_end_the_call() {
    #[redis_lock(key = "k", max_wait = "1s 500ms", max_hold = "1h 30m")]
    async fn literals() -> LockResult {
        pending().await
    }
    #[redis_lock(key = "k", max_wait = limits.0, max_hold = &limits.1)]
    async fn expressions(limits: (Duration, Duration)) -> LockResult {
        pending().await
    }
    let limits = (ms(1500), Duration::from_mins(90));
    for (waiting, holding) in [
        (literals().boxed(), literals().boxed()),
        (expressions(limits).boxed(), expressions(limits).boxed()),
    ] {
        let start = Instant::now();
        assert_fails(run_while_held("k", waiting).await, Busy);
        assert_eq!(start.elapsed(), limits.0);
        assert_fails(run_in_memory(holding).await, Lost);
        assert_eq!(start.elapsed(), limits.0 + limits.1);
    }
}

#[tokio::test(start_paused = true)]
async fn expire_and_min_hold_set_the_time_left() {
    #[redis_lock(key = "k", client = locks, expire = "2m", min_hold = "1d")]
    async fn hold(locks: &Locks) -> LockResult<Duration> {
        Ok(lock_core::current().unwrap().time_left())
    }
    #[redis_lock(key = "k", client = locks, expire = lease)]
    async fn read_lease(locks: &Locks, lease: Duration) -> LockResult<Duration> {
        Ok(get_time_left(locks).await)
    }
    let locks = Locks::in_memory();
    assert_eq!(read_lease(&locks, secs(90)).await.unwrap(), secs(90));
    assert_contains(assert_fails(read_lease(&locks, ms(99)).await, Invalid), "99ms");
    assert!(hold(&locks).await.unwrap() > secs(110));
    assert_eq!(get_time_left(&locks).await.as_secs() / 60, 24 * 60);
}
