//! `once_per`, `tick` and `retry_failed`.

use std::fmt::Debug;
use std::io;

use fixtures::*;
use futures_util::future::BoxFuture;
use lock_core::RunOutcome::{self, Failed, Succeeded};

use crate::support::{LockResult, assert_send};

fn fetch_outcome(locks: &Locks) -> Option<RunOutcome> {
    pollster::block_on(locks.fetch_last_run("k")).unwrap().map(|run| run.outcome)
}

fn build_result(should_fail: bool) -> io::Result<u8> {
    if should_fail { Err(io::Error::other("the job failed")) } else { Ok(7) }
}

#[tokio::test(start_paused = true)]
async fn daily_job_runs_once_a_day_on_an_hourly_timer() {
    #[redis_lock(key = "k", once_per = "1d")]
    async fn count_run(run_count: &mut u32) {
        *run_count += 1;
    }
    let (locks, mut run_count) = (Locks::in_memory(), 0);
    // Starts from a boundary, so that the count does not depend on the time of day.
    while run_count < 2 {
        locks.scope(count_run(&mut run_count)).await;
        sleep(Duration::from_hours(1)).await;
    }
    for _ in 0..5 * 24 + 12 {
        locks.scope(count_run(&mut run_count)).await;
        sleep(Duration::from_hours(1)).await;
    }
    assert_eq!(run_count, 2 + 5);
}

#[tokio::test]
async fn tick_takes_any_integer_and_runs_only_above_the_last() {
    #[redis_lock(key = "k", tick = tick)]
    async fn signed(tick: i64) -> LockResult {
        Ok(())
    }
    #[redis_lock(key = "k", tick = tick)]
    fn wide(tick: &u128) -> LockResult {
        Ok(())
    }
    let locks = Locks::in_memory();
    assert_contains(assert_fails(locks.scope(signed(-5)).await, Invalid), "-5");
    assert_contains(assert_fails(locks.scope_blocking(|| wide(&(1 << 64))), Invalid), "616");
    assert_eq!(fetch_outcome(&locks), None);

    locks.scope(signed(5)).await.unwrap();
    for tick in [4, 5] {
        assert!(assert_fails(locks.scope_blocking(|| wide(&tick)), Busy).is_already_run());
    }
    locks.scope_blocking(|| wide(&6)).unwrap();
}

#[tokio::test]
async fn err_is_recorded_as_failed_for_every_kind_of_function() {
    #[redis_lock(key = "k", tick = 1)]
    async fn question_mark(should_fail: bool) -> anyhow::Result<()> {
        build_result(should_fail)?;
        Ok(())
    }
    #[redis_lock(key = "k", once_per = "1h")]
    fn blocking(should_fail: bool) -> io::Result<u8> {
        build_result(should_fail)
    }
    #[redis_lock(key = "k", tick = 1, fallback = |_| build_result(false))]
    async fn opaque(should_fail: bool) -> impl Debug {
        build_result(should_fail)
    }
    #[redis_lock(key = "k", tick = 1)]
    fn boxed(should_fail: bool) -> BoxFuture<'static, io::Result<u8>> {
        Box::pin(async move { build_result(should_fail) })
    }
    #[redis_lock(key = "k", tick = 1)]
    async fn borrowing<T: Sync>(value: &T, should_fail: bool) -> io::Result<(&T, impl Debug)> {
        Ok((value, build_result(should_fail)?))
    }
    for (should_fail, expected) in [(false, Succeeded), (true, Failed)] {
        let calls = [
            question_mark(should_fail).map(drop).boxed(),
            async move { drop(blocking(should_fail)) }.boxed(),
            opaque(should_fail).map(drop).boxed(),
            boxed(should_fail).map(drop).boxed(),
            assert_send(async move { drop(borrowing(&String::new(), should_fail).await) }).boxed(),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            let locks = Locks::in_memory();
            locks.scope(call).await;
            assert_eq!(fetch_outcome(&locks), Some(expected), "function {index}");
        }
    }
}

#[test]
fn other_values_succeed_unless_the_body_marks_a_failure() {
    #[redis_lock(key = "k", tick = tick, fallback = |_| unreachable!())]
    fn job<T>(tick: u8, value: T) -> Option<T> {
        if tick == 2 {
            lock_core::current()?.mark_failed();
        }
        Some(value)
    }
    let locks = Locks::in_memory();
    for (tick, expected) in [(1, Succeeded), (2, Failed)] {
        assert_eq!(locks.scope_blocking(|| job(tick, "value")), Some("value"));
        assert_eq!(fetch_outcome(&locks), Some(expected));
    }
}

#[tokio::test]
async fn failed_run_is_repeated_only_with_retry_failed() {
    #[redis_lock(key = "k", retry_failed = should_retry, tick = 1)]
    async fn job(should_retry: bool, should_fail: bool) -> io::Result<u8> {
        build_result(should_fail)
    }
    #[redis_lock(key = "k", tick = 1, retry_failed)]
    fn blocking(should_fail: bool) -> io::Result<u8> {
        build_result(should_fail)
    }
    let get_kind = |result: io::Result<u8>| result.unwrap_err().kind();
    let locks = Locks::in_memory();
    assert_eq!(get_kind(locks.scope(job(false, true)).await), io::ErrorKind::Other);
    assert_eq!(get_kind(locks.scope(job(false, false)).await), io::ErrorKind::ResourceBusy);

    let locks = Locks::in_memory();
    assert_eq!(get_kind(locks.scope(job(true, true)).await), io::ErrorKind::Other);
    assert_eq!(get_kind(locks.scope_blocking(|| blocking(true))), io::ErrorKind::Other);
    assert_eq!(locks.scope(job(true, false)).await.unwrap(), 7);
    assert_eq!(get_kind(locks.scope_blocking(|| blocking(false))), io::ErrorKind::ResourceBusy);
}

#[tokio::test]
async fn invalid_expression_records_nothing() {
    #[redis_lock(keys = keys, once_per = period, shared = is_shared)]
    async fn job(keys: &[&str], period: Duration, is_shared: bool) -> LockResult {
        panic!("the body ran");
    }
    let locks = Locks::in_memory();
    assert_contains(assert_fails(locks.scope(job(&["k"], ms(999), false)).await, Invalid), "999ms");
    assert_fails(locks.scope(job(&["k"], secs(1), true)).await, Invalid);
    assert_fails(locks.scope(job(&["k", "l"], secs(1), false)).await, Invalid);
    assert_eq!(fetch_outcome(&locks), None);
}
