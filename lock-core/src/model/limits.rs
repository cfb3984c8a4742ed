//! The documented limits of a request.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::LockError;

pub(crate) const MAX_KEY_BYTES: usize = 4096;
pub(crate) const MAX_KEY_COUNT: usize = 1000;
pub(crate) const MAX_PERMITS: u32 = 10_000;
pub(crate) const MAX_MIN_HOLD: Duration = Duration::from_hours(366 * 24);
pub(crate) const MAX_IDENTITY_BYTES: usize = 256;
pub(crate) const PERIOD_RANGE: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_hours(366 * 24);
pub(crate) const LEASE_RANGE: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_hours(24);

pub(crate) fn validate_key(key: &str) -> Result<(), LockError> {
    if (1..=MAX_KEY_BYTES).contains(&key.len()) {
        return Ok(());
    }
    let truncated_key: String = key.chars().take(64).collect();
    let cause = format!("a key must have 1 to 4,096 bytes, not {}", key.len());
    Err(LockError::invalid_key(truncated_key, cause))
}
