//! Retry delays that keep the clients of a fleet from acting in step.

use std::time::Duration;

use super::Timestamp;

/// The delay between attempts in an outage: 50 to 100 ms at first, and 250 to 500 ms after 4 s.
pub(crate) fn compute_outage_backoff(outage_duration: Duration, now: Timestamp) -> Duration {
    let delay = (outage_duration / 16).clamp(Duration::from_millis(50), Duration::from_millis(250));
    add_jitter(delay, now)
}

/// Returns one to two times `delay`. The clock is the seed, so a simulation is reproducible.
pub(crate) fn add_jitter(delay: Duration, now: Timestamp) -> Duration {
    let noise = now.as_nanos().wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
    delay + delay.mul_f64(noise as f64 / f64::from(u32::MAX))
}
