//! Every duration that the engine uses, and the documented bounds that follow from them.

use std::time::Duration;

use crate::model::Timestamp;
use crate::model::backoff::add_jitter;

/// How often each waiting call is woken, to check that it is still being polled.
pub(super) const LIVENESS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How long a woken call has to poll before it counts as stalled.
pub(super) const POLL_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a revoked holder has to release before its lock is freed anyway.
pub(super) const GRACE_PERIOD: Duration = Duration::from_millis(500);

/// How often a queued entry repeats its `Acquire`. That keeps its queue position, and compensates
/// for lost events.
pub(super) const RECHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The age at which a lease starts watching its record. Shorter holds cost no extra request.
pub(super) const WATCH_DELAY: Duration = Duration::from_millis(150);

/// The minimum interval between reads of a watched record that keeps changing.
pub(super) const MIN_WATCH_INTERVAL: Duration = Duration::from_millis(40);

/// The delay after a `Watch` that the server does not permit or support.
pub(super) const UNSUPPORTED_WATCH_RETRY_DELAY: Duration = Duration::from_secs(10);

/// The minimum delay between attempts that fail.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(100);

pub(super) const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Allows for error in a backend's estimate of the server clock, which enforces request deadlines.
pub(super) const REQUEST_DEADLINE_MARGIN: Duration = Duration::from_millis(100);

/// The response timeout of a later step of a call whose earlier steps have used up its time.
pub(crate) const MIN_STEP_TIMEOUT: Duration = Duration::from_millis(250);

/// Covers the time between reserving a `min_hold` and starting the body.
pub(crate) const MIN_HOLD_MARGIN: Duration = Duration::from_millis(250);

const _: () = {
    // An unpolled call is detected, and the next waiter rechecks, within the documented 3 s. The
    // call may be queued, or may have polled once after a grant.
    let queued_ms = LIVENESS_CHECK_INTERVAL.as_millis() + POLL_TIMEOUT.as_millis();
    let granted_ms = 2 * POLL_TIMEOUT.as_millis();
    assert!(queued_ms + RECHECK_INTERVAL.as_millis() < 3000);
    assert!(granted_ms + RECHECK_INTERVAL.as_millis() < 3000);
    // A missed poll is noticed at the next liveness check.
    assert!(POLL_TIMEOUT.as_millis() <= LIVENESS_CHECK_INTERVAL.as_millis());
    // After 250 ms, a holder learns of a deletion within the documented 100 ms.
    assert!(WATCH_DELAY.as_millis() < 250 && MIN_WATCH_INTERVAL.as_millis() < 50);
    // `max_hold` and `shutdown` document half a second.
    assert!(GRACE_PERIOD.as_millis() == 500);
};

/// The time until which a lease requested at `sent_at` is valid, allowing 1% and 2 ms of drift.
pub(super) fn compute_lease_deadline(sent_at: Timestamp, lease: Duration) -> Timestamp {
    sent_at + (lease - lease / 100 - Duration::from_millis(2))
}

/// One third into the lease, rounded down so that leases of similar age share a batch.
pub(super) fn compute_renewal_time(sent_at: Timestamp, lease: Duration) -> Timestamp {
    let exact_nanos = (sent_at + lease / 3).as_nanos();
    Timestamp::from_nanos(exact_nanos - exact_nanos % (lease / 128).as_nanos() as u64)
}

/// The interval between renewals that get no response.
pub(super) fn compute_renewal_retry_interval(lease: Duration, rtt: Duration) -> Duration {
    (lease / 12).max(2 * rtt)
}

/// How long local calls may pass a lease among themselves: long enough that handoffs between
/// clients take only a few percent of a contended lock's time.
pub(super) fn compute_time_slice(rtt: Duration) -> Duration {
    const MIN_TIME_SLICE: Duration = Duration::from_micros(4500);
    const MAX_TIME_SLICE: Duration = Duration::from_millis(250);
    /// The part of a round trip that is CPU time, which `MIN_TIME_SLICE` already covers.
    const PROCESSING_TIME: Duration = Duration::from_micros(150);
    (50 * rtt.saturating_sub(PROCESSING_TIME)).clamp(MIN_TIME_SLICE, MAX_TIME_SLICE)
}

/// The delay between polls of a key that has no queue: doubling up to 100 ms.
pub(super) fn compute_poll_backoff(attempt_count: u8, now: Timestamp) -> Duration {
    add_jitter(Duration::from_millis((1 << attempt_count.min(7)).min(100)) / 2, now)
}

/// The delay between attempts to enter a full queue: doubling from 200 ms to at most 1 s.
pub(super) fn compute_full_queue_backoff(attempt_count: u8, now: Timestamp) -> Duration {
    add_jitter((RETRY_DELAY * (1 << attempt_count.min(3))).min(RECHECK_INTERVAL), now)
}

/// The delay after an attempt that may have held the lock without being able to use it. It is about
/// as long as the attempt, so that other clients find the lock free for at least half the time.
pub(super) fn compute_withdrawal_backoff(attempt_duration: Duration, now: Timestamp) -> Duration {
    add_jitter(attempt_duration.max(RETRY_DELAY), now).min(MAX_RETRY_DELAY)
}
