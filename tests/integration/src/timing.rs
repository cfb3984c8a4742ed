//! Shared durations, and assertions on the documented time bounds.

use crate::*;

/// Short enough to wait for its expiry, and long enough to be renewed on a loaded machine.
pub const SHORT_LEASE: Duration = ms(1_500);
/// For a lease that must be renewed while other tests load the library's background thread.
pub const MEDIUM_LEASE: Duration = secs(3);
/// A lease that neither expires nor is renewed during a test.
pub const LONG_LEASE: Duration = Duration::from_mins(10);
/// How long a test observes the system to check that an event does not occur.
pub const OBSERVATION_PERIOD: Duration = ms(200);
/// The default `response_timeout`.
pub const RESPONSE_TIMEOUT: Duration = secs(2);
/// The documented maximum delay caused by dead, suspended or unpolled waiters.
pub const MAX_STALL_DELAY: Duration = secs(3);
/// The maximum interval at which a waiter rechecks a lock without a notification.
pub const RECHECK_INTERVAL: Duration = ms(500);
/// The shortest bound that [`assert_within_bound`] accepts. The tolerance of a shorter one would be
/// within the scheduling delay of a loaded machine.
pub const MIN_TESTABLE_BOUND: Duration = ms(1_500);
/// The fraction by which a measurement may exceed its bound. Below 1, so a doubled bound fails.
const TIMING_TOLERANCE: f64 = 0.75;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Asserts that `elapsed` exceeds `bound` by at most the tolerance.
#[track_caller]
pub fn assert_within_bound(elapsed: Duration, bound: Duration) {
    assert!(bound >= MIN_TESTABLE_BOUND, "bound {bound:?} is below {MIN_TESTABLE_BOUND:?}");
    let limit = bound.mul_f64(1.0 + TIMING_TOLERANCE);
    assert!(elapsed <= limit, "took {elapsed:?}; the bound is {bound:?}, {limit:?} with tolerance");
}

/// Asserts that the time since `start` is at least `expected`, and within the tolerance of it.
#[track_caller]
pub fn assert_elapsed(start: Instant, expected: Duration) {
    let elapsed = start.elapsed();
    assert!(elapsed >= expected, "took {elapsed:?}, expected at least {expected:?}");
    assert_within_bound(elapsed, expected);
}

/// Checks a bound that is too short for one measurement, by summing the durations that repeated
/// runs of `measure` return.
pub async fn assert_mean_within_bound(bound: Duration, mut measure: impl AsyncFnMut() -> Duration) {
    const RUN_COUNT: u32 = 6;
    let mut total = Duration::ZERO;
    for _ in 0..RUN_COUNT {
        total += measure().await;
    }
    assert_within_bound(total, RUN_COUNT * bound);
}
