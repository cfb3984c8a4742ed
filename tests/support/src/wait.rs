//! Condition polling, as an alternative to fixed sleeps.

use std::time::{Duration, Instant};

/// Timeout for an expected event. Long enough for a loaded machine, but shorter than the default
/// lease, so that an expiry cannot be mistaken for a release.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(20);

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Blocks until `condition` is true. Panics with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert_not_timed_out(start, description);
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Like [`wait_until`], but yields to the Tokio runtime between polls.
pub async fn wait_until_async(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert_not_timed_out(start, description);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

#[track_caller]
fn assert_not_timed_out(start: Instant, description: &str) {
    assert!(
        start.elapsed() < TEST_TIMEOUT,
        "timed out after {TEST_TIMEOUT:?} waiting until {description}"
    );
}
