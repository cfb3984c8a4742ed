//! The in-memory backend follows tokio's paused clock, and does not depend on that runtime.

use std::cell::RefCell;
use std::thread;

use fixtures::*;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, advance, interval, pause, resume};

const HOUR: Duration = Duration::from_hours(1);

fn create_paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

/// Asserts the time on the paused clock, which has a resolution of 1 ms.
#[track_caller]
fn assert_advanced(start: Instant, expected: Duration) {
    let elapsed = start.elapsed();
    assert!((expected..=expected + ms(2)).contains(&elapsed), "{elapsed:?}, not {expected:?}");
}

/// Blocks the thread. The lease is renewed, and a wait times out.
fn assert_timers_fire_in_real_time(locks: &Locks) {
    let guard = locks.try_lock("real-time").expire(SHORT_LEASE).acquire_blocking().unwrap();
    let waiter = locks.lock("real-time").max_wait(SHORT_LEASE + OBSERVATION_PERIOD);
    let waiter = thread::spawn(move || waiter.acquire_blocking());
    wait_until("the wait times out", || waiter.is_finished());
    assert_fails(waiter.join().unwrap(), Busy);
    assert!(pollster::block_on(locks.inspect("real-time")).unwrap().is_some());
    guard.release_blocking().unwrap();
}

#[tokio::test(start_paused = true)]
async fn min_hold_ends_before_the_next_hourly_tick() {
    let (locks, mut ticks) = (Locks::in_memory(), interval(HOUR));
    for _ in 0..5 {
        ticks.tick().await;
        locks.try_lock("k").min_hold(HOUR / 2).run(async {}).await.unwrap();
        assert_busy(locks.lock("k")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn max_hold_cancels_the_body_at_its_deadline() {
    let (locks, start) = (Locks::in_memory(), Instant::now());
    assert_fails(locks.lock("k").max_hold(secs(60)).run(sleep(HOUR)).await, Lost);
    assert_advanced(start, secs(60));
}

#[tokio::test(start_paused = true)]
async fn wait_is_busy_at_max_wait_and_succeeds_at_the_release() {
    let (locks, start) = (Locks::connect("memory://").await.unwrap(), Instant::now());
    let holder = poll_and_spawn(locks.lock("k").run(sleep(secs(10))));
    assert_fails(locks.lock("k").max_wait(secs(2)).await, Busy);
    assert_advanced(start, secs(2));
    let _guard = locks.lock("k").max_wait(HOUR).await.unwrap();
    assert_advanced(start, secs(10));
    holder.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn lease_is_renewed_for_a_day() {
    let locks = Locks::in_memory();
    locks.lock("k").run(sleep(24 * HOUR)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn clock_does_not_advance_during_admin_calls() {
    let (locks, start) = (Locks::in_memory(), Instant::now());
    for _ in 0..200 {
        let guard = locks.lock("k").await.unwrap();
        assert!(locks.force_release("k").await.unwrap());
        guard.lost().await;
    }
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn outage_loses_the_lock_just_before_the_lease_ends() {
    let (locks, start) = (Locks::in_memory(), Instant::now());
    let guard = locks.lock("k").await.unwrap();
    locks.simulate_outage(true).unwrap();
    guard.lost().await;
    assert!((secs(29)..secs(30)).contains(&start.elapsed()), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn advance_beyond_the_lease_loses_the_lock() {
    let locks = Locks::in_memory();
    let guard = locks.lock("k").await.unwrap();
    advance(HOUR).await;
    assert!(guard.is_lost());
}

#[tokio::test]
async fn clock_can_be_paused_after_use_and_resumed() {
    let locks = Locks::in_memory();
    // Leaves the driver asleep until an early renewal, so that the next call does not wake it.
    locks.lock("k").expire(SHORT_LEASE).run(sleep(ms(20))).await.unwrap();
    sleep(ms(20)).await;
    pause();
    locks.lock("k").run(sleep(HOUR)).await.unwrap();
    resume();
    assert_timers_fire_in_real_time(&locks);
}

#[test]
fn client_continues_in_real_time_after_its_runtime_ends() {
    let (locks, guard) = create_paused_runtime().block_on(async {
        let locks = Locks::in_memory();
        let guard = locks.lock("k").await.unwrap();
        sleep(HOUR).await;
        (locks, guard)
    });
    assert_timers_fire_in_real_time(&locks);
    assert!(guard.time_left() <= secs(30));
    guard.release_blocking().unwrap();
}

#[test]
fn timers_fire_while_a_runtime_without_a_time_driver_is_blocked() {
    Builder::new_current_thread().build().unwrap().block_on(async {
        let locks = Locks::in_memory();
        assert_fails(locks.lock("k").max_hold(ms(20)).run(pending::<()>()).await, Lost);
        assert_timers_fire_in_real_time(&locks);
    });
}

#[tokio::test(start_paused = true)]
async fn blocking_calls_complete_on_the_paused_thread() {
    let locks = Locks::in_memory();
    let body = || pollster::block_on(locks.inspect("k")).unwrap();
    assert!(locks.lock("k").run_blocking(body).unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn guard_in_a_thread_local_is_released_at_thread_exit() {
    thread_local!(static GUARD: RefCell<Option<Guard>> = const { RefCell::new(None) });
    let locks = Locks::in_memory();
    let request = locks.lock("k");
    // Initialized before tokio's context, so that it is destroyed after it.
    let store_guard = || GUARD.with_borrow_mut(|guard| *guard = request.acquire_blocking().ok());
    thread::spawn(store_guard).join().unwrap();
    assert!(locks.inspect("k").await.unwrap().is_none());
}
