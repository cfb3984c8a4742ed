//! Whether a client has locks or waiters. Backends suspend their periodic requests while it has none.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::Notify;

use crate::model::Timestamp;

/// With the backends' timers of up to 1 s, an unused client is silent within the documented 10 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);

pub(crate) struct Activity {
    /// `Timestamp::MAX` while the client has state for any key.
    idle_at: AtomicU64,
    resumed: Notify,
}

impl Activity {
    pub(super) fn new(now: Timestamp) -> Activity {
        Activity {
            idle_at: AtomicU64::new((now + IDLE_TIMEOUT).as_nanos()),
            resumed: Notify::new(),
        }
    }

    /// Calls must not be concurrent.
    pub(crate) fn record(&self, is_in_use: bool, now: Timestamp) {
        let was_in_use = self.idle_at.load(SeqCst) == Timestamp::MAX.as_nanos();
        if is_in_use && !was_in_use {
            self.idle_at.store(Timestamp::MAX.as_nanos(), SeqCst);
            self.resumed.notify_waiters();
        } else if was_in_use && !is_in_use {
            self.idle_at.store((now + IDLE_TIMEOUT).as_nanos(), SeqCst);
        }
    }

    pub(crate) fn is_idle(&self, now: Timestamp) -> bool {
        self.idle_at.load(SeqCst) <= now.as_nanos()
    }

    pub(crate) async fn wait_until_active(&self, now: Timestamp) {
        let resumed = self.resumed.notified();
        if self.is_idle(now) {
            resumed.await;
        }
    }
}
