//! Each attribute option takes effect at run time.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use lock_core::{ErrorKind, Locks, Mode, redis_lock};
use lock_test_support::Server;

use crate::support::{
    LockResult, assert_fails, has_lock, run_in_memory, run_while_held, start_redis,
};

fn get_time_left(server: &Server) -> Duration {
    Duration::from_millis(server.get_ttl_ms("lock:k").try_into().unwrap())
}

async fn get_mode() -> LockResult<Mode> {
    Ok(Locks::ambient()?.inspect("k").await?.unwrap().mode)
}

#[redis_lock(key = "k", max_wait_ms = wait_ms)]
async fn wait_for_lock(wait_ms: u64) -> LockResult {
    Ok(())
}

#[tokio::test]
async fn lease_defaults_to_30_seconds() {
    #[redis_lock(key = "k")]
    async fn default(server: &Server) -> LockResult<Duration> {
        Ok(get_time_left(server))
    }
    #[redis_lock(key = "k", expire_s = 10 * 60)]
    async fn seconds(server: &Server) -> LockResult<Duration> {
        Ok(get_time_left(server))
    }
    #[redis_lock(key = "k", expire_ms = 90_000)]
    async fn millis(server: &Server) -> LockResult<Duration> {
        Ok(get_time_left(server))
    }
    let (server, locks) = start_redis().await;
    for (lease, ttl) in [
        (30, locks.scope(default(&server)).await),
        (600, locks.scope(seconds(&server)).await),
        (90, locks.scope(millis(&server)).await),
    ] {
        let ttl = ttl.unwrap().as_secs();
        assert!((lease - 15..=lease).contains(&ttl), "{ttl} of {lease}");
    }
}

#[tokio::test]
async fn call_is_busy_after_max_wait() {
    let start = Instant::now();
    let result = run_while_held("k", wait_for_lock(100)).await;
    assert_fails(result, ErrorKind::Busy);
    assert!(start.elapsed() >= Duration::from_millis(100));
}

#[tokio::test]
async fn unbounded_wait_ends_at_release() {
    let locks = Locks::in_memory();
    let held = locks.try_lock("k").await.unwrap();
    let mut waiting = Box::pin(locks.scope(wait_for_lock(u64::MAX)));
    assert!((&mut waiting).now_or_never().is_none());
    held.release().await.unwrap();
    waiting.await.unwrap();
}

#[tokio::test]
async fn min_hold_retains_lock_after_body_error() {
    #[redis_lock(key = "k", min_hold_s = 300)]
    async fn job() -> std::io::Result<()> {
        Err(std::io::Error::other("failed"))
    }
    let (server, locks) = start_redis().await;
    assert_eq!(locks.scope(job()).await.unwrap_err().to_string(), "failed");
    assert!(get_time_left(&server) > Duration::from_secs(270));
}

#[tokio::test]
async fn max_hold_cancels_pending_body() {
    #[redis_lock(key = "k", max_hold_s = 1)]
    async fn hung() -> LockResult {
        pending().await
    }
    let error = run_in_memory(hung()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Lost);
    assert!(!error.body_completed());
}

#[tokio::test]
async fn lost_lease_cancels_body_unless_on_lost_is_finish() {
    async fn lose_lease() -> LockResult<u8> {
        let lease = lock_core::current().unwrap();
        Locks::ambient()?.force_release("k").await?;
        lease.lost().await;
        tokio::task::yield_now().await;
        Ok(7)
    }
    #[redis_lock(key = "k", on_lost = "cancel")]
    async fn cancelled() -> LockResult<u8> {
        lose_lease().await
    }
    #[redis_lock(key = "k", on_lost = " Finish ")]
    async fn finished() -> LockResult<u8> {
        lose_lease().await
    }
    assert_fails(run_in_memory(cancelled()).await, ErrorKind::Lost);
    assert_eq!(run_in_memory(finished()).await.unwrap(), 7);
}

#[tokio::test]
async fn shared_coexists_with_other_readers() {
    #[redis_lock(key = "k", shared)]
    async fn read() -> LockResult<Mode> {
        get_mode().await
    }
    #[redis_lock(key = "k", shared = only_reads)]
    async fn either(only_reads: bool) -> LockResult<Mode> {
        get_mode().await
    }
    let (_server, locks) = start_redis().await;
    let _reader = locks.try_lock("k").shared().await.unwrap();
    assert_eq!(locks.scope(read()).await.unwrap(), Mode::Shared);
    assert_eq!(locks.scope(either(true)).await.unwrap(), Mode::Shared);
    let writer = locks.scope(either(false)).await;
    assert_fails(writer, ErrorKind::Busy);
}

#[tokio::test]
async fn permits_limits_holder_count() {
    #[redis_lock(key = "k", permits = 2)]
    async fn call() -> LockResult<Mode> {
        get_mode().await
    }
    let (_server, locks) = start_redis().await;
    let _first = locks.try_lock("k").permits(2).await.unwrap();
    assert_eq!(locks.scope(call()).await.unwrap(), Mode::Permits(2));
    let _second = locks.try_lock("k").permits(2).await.unwrap();
    assert_fails(locks.scope(call()).await, ErrorKind::Busy);
}

#[tokio::test]
async fn out_of_range_computed_option_is_invalid() {
    #[redis_lock(key = "k", max_wait_ms = wait, expire_s = lease, min_hold_s = hold, permits = permits)]
    async fn run(wait: i32, lease: u64, hold: &u64, permits: usize) -> LockResult {
        Ok(())
    }
    run_in_memory(run(0, 1, &0, 1)).await.unwrap();
    for call in [
        run(-1, 1, &0, 1),
        run(0, 0, &0, 1),
        run(0, u64::MAX, &0, 1),
        run(0, 1, &u64::MAX, 1),
        run(0, 1, &0, 0),
        run(0, 1, &0, (1 << 32) + 1),
    ] {
        let error = run_in_memory(call).await.unwrap_err();
        assert_eq!((error.kind(), error.key()), (ErrorKind::Invalid, "k"));
    }
}

#[tokio::test]
async fn client_option_overrides_scope_and_applies_to_nested_calls() {
    struct Service {
        locks: Locks,
    }
    #[redis_lock(key = "inner")]
    async fn inner(server: &Server) -> LockResult<bool> {
        Ok(has_lock(server, "k") && has_lock(server, "inner"))
    }
    impl Service {
        #[redis_lock(key = "k", client = self.locks)]
        async fn field(&self, server: &Server) -> LockResult<bool> {
            inner(server).await
        }
    }
    #[redis_lock(key = "k", client = locks)]
    async fn shared(locks: Arc<Locks>, server: &Server) -> LockResult<bool> {
        inner(server).await
    }
    #[redis_lock(key = "k", client = if first { &all[0] } else { &all[1] })]
    async fn chosen(all: [Locks; 2], first: bool, server: &Server) -> LockResult<bool> {
        inner(server).await
    }
    let (server, locks) = start_redis().await;
    let all = [Locks::in_memory(), locks.clone()];
    assert!(run_in_memory(chosen(all, false, &server)).await.unwrap());
    let in_arc = Arc::new(locks.clone());
    assert!(run_in_memory(shared(in_arc, &server)).await.unwrap());
    assert!(run_in_memory(Service { locks }.field(&server)).await.unwrap());
}
