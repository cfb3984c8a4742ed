//! Delays the exit of a thread until the releases that it has started have completed.
//!
//! A guard that is dropped by a panic or a cancellation cannot wait for its release. If `main` then
//! returned, the process would end before the background thread had sent it.

use std::sync::Arc;
use std::time::{Duration, Instant};

/// An unresponsive server delays an exit no longer than this.
const MAX_EXIT_DELAY: Duration = Duration::from_secs(1);

/// Each incomplete release holds a clone.
struct ExitBarrier(Arc<()>);

thread_local! {
    static EXIT_BARRIER: ExitBarrier = ExitBarrier(Arc::new(()));
}

/// The current thread does not exit while the token exists. Returns `None` if it is already exiting.
pub(super) fn create_token() -> Option<Arc<()>> {
    EXIT_BARRIER.try_with(|barrier| Arc::clone(&barrier.0)).ok()
}

impl Drop for ExitBarrier {
    fn drop(&mut self) {
        // It polls, because parking and channels depend on other thread-local storage.
        let started_at = Instant::now();
        while Arc::strong_count(&self.0) > 1 && started_at.elapsed() < MAX_EXIT_DELAY {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
