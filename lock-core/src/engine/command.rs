//! The engine's input from callers, and its output to them.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::Acquisition;
use crate::model::{ErrorKind, Extension, LockError, Mode, Timestamp};

#[derive(Debug)]
pub(crate) enum Command {
    Acquire(Arc<Acquisition>),
    /// Returns a stalled acquisition to its original queue position, with a new response timeout.
    Requeue(Arc<Acquisition>),
    /// Makes the backend keep the lock until `until` even if this process dies. The acquisition
    /// cannot start before the backend has confirmed that, and fails at `response_deadline`.
    ReserveMinHold {
        acquisition: Arc<Acquisition>,
        until: Timestamp,
        response_deadline: Timestamp,
    },
    /// Starts the `max_hold` timer of a running acquisition, and its `min_hold` if it has one.
    StartHoldTimers {
        acquisition: Arc<Acquisition>,
        min_hold_deadline: Option<Timestamp>,
    },
    /// Ends a wait or a hold. It completes by `response_deadline` or the response timeout.
    Release {
        acquisition: Arc<Acquisition>,
        reason: ReleaseReason,
        response_deadline: Timestamp,
    },
    /// Fails all waiters and revokes all holders. The sender is dropped when nothing is left, or
    /// after the grace period and the response timeout.
    Shutdown(oneshot::Sender<()>),
    /// The sender is dropped after the duration, or on shutdown.
    Sleep(Duration, oneshot::Sender<()>),
}

/// Acquisitions can share an entry only if their options are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LockOptions {
    pub(crate) mode: Mode,
    pub(crate) lease_ms: u32,
    /// Set for a call with an extension, or with a `min_hold`, whose permit outlives it. Readers need
    /// none for that, because their entry is retained until the last `min_hold` ends.
    pub(crate) requires_dedicated_entry: bool,
    pub(crate) extension: Option<Arc<Extension>>,
}

impl LockOptions {
    pub(super) fn get_lease(&self) -> Duration {
        Duration::from_millis(self.lease_ms.into())
    }

    /// Only the backend can tell whether a job has already run, so no local holder decides its result.
    pub(crate) fn is_job(&self) -> bool {
        self.extension.as_ref().is_some_and(|extension| extension.run.is_some())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReleaseReason {
    /// The body returned, or the guard was released explicitly.
    Completed,
    /// The lease was lost, the call was cancelled or panicked, or the guard was dropped.
    Aborted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LossReason {
    Expired,
    EntryMissing,
    ForceReleased,
    MaxHold,
    Shutdown,
    Released,
}

impl LossReason {
    pub(crate) fn to_lock_error(self, key: &str) -> LockError {
        let cause = match self {
            LossReason::Expired => "the lease expired before the server confirmed a renewal",
            LossReason::EntryMissing => "the server no longer lists this client as a holder",
            LossReason::ForceReleased => "it was released by force",
            LossReason::MaxHold => "max_hold elapsed",
            LossReason::Shutdown => "the client was shut down",
            LossReason::Released => "it was released",
        };
        LockError::new(ErrorKind::Lost, key, cause)
    }
}

/// Notifications to deliver after the engine's mutex is unlocked, since a waker runs foreign code.
#[derive(Debug, Default)]
pub(crate) struct Wakeups {
    pub(super) wakers: SmallVec<Waker, 2>,
    pub(super) revoked: SmallVec<Arc<Acquisition>, 1>,
    pub(super) completed_waits: Vec<oneshot::Sender<()>>,
}

impl Wakeups {
    pub(crate) fn deliver(self) {
        self.wakers.into_iter().for_each(Waker::wake);
        self.revoked.iter().for_each(|acquisition| acquisition.revoked.notify_waiters());
    }
}
