//! An entry that is no longer used, until the backend has removed it.

use std::sync::Arc;

use super::timing::MAX_RETRY_DELAY;
use super::{Context, LockOptions};
use crate::model::{
    BackendError, EntryId, Extension, OperationKind, RunEnd, RunOperation, Timestamp,
};

#[derive(Debug)]
pub(super) struct PendingRelease {
    pub(super) entry_id: EntryId,
    pub(super) send_at: Timestamp,
    /// An indeterminate `Acquire` can recreate the entry until then, so another `Release` follows.
    late_acquire_deadline: Option<Timestamp>,
    /// Before this time, a `NotFound` response means that the holder had lost the lock.
    pub(super) lease_deadline: Timestamp,
    /// The end of the entry's `min_hold`.
    pub(super) retained_until: Timestamp,
    pub(super) retained_permit_count: u32,
    /// The entry has expired by then, so retries stop.
    pub(super) expires_at: Timestamp,
    created_at: Timestamp,
    /// Set for a job.
    pub(super) run_end: Option<RunEnd>,
    /// A `Release` has succeeded, and only a late `Acquire` could have recreated the entry.
    pub(super) is_confirmed: bool,
}

impl PendingRelease {
    pub(super) fn new(
        entry_id: EntryId,
        options: &LockOptions,
        late_acquire_deadline: Option<Timestamp>,
        context: &Context,
    ) -> PendingRelease {
        let max_ttl = options.get_lease().max(context.config.waiter_ttl.unwrap_or_default());
        PendingRelease {
            entry_id,
            send_at: Timestamp::MIN,
            late_acquire_deadline,
            lease_deadline: Timestamp::MIN,
            retained_until: Timestamp::MIN,
            retained_permit_count: 0,
            expires_at: context.now.max(late_acquire_deadline.unwrap_or_default()) + max_ttl,
            created_at: context.now,
            run_end: options.is_job().then(RunEnd::default),
            is_confirmed: false,
        }
    }

    pub(super) fn build_operation(&self, now: Timestamp) -> OperationKind {
        let retention = self.retained_until - now;
        OperationKind::Release { retention, permit_count: self.retained_permit_count }
    }

    pub(super) fn build_extension(&self) -> Option<Arc<Extension>> {
        Some(Arc::new(Extension { identity: None, run: Some(RunOperation::Finish(self.run_end?)) }))
    }

    /// Returns whether another `Release` is needed.
    pub(super) fn handle_success(&mut self, sent_at: Timestamp) -> bool {
        self.is_confirmed = true;
        self.send_at = self.late_acquire_deadline.unwrap_or_default();
        sent_at < self.send_at
    }

    /// Returns whether another `Release` is needed.
    pub(super) fn handle_failure(&mut self, error: &BackendError, now: Timestamp) -> bool {
        if error.is_indeterminate {
            // This attempt may have removed the entry, so `NotFound` no longer implies a loss.
            self.lease_deadline = Timestamp::MIN;
        }
        self.send_at = now + (now - self.created_at).min(MAX_RETRY_DELAY);
        now < self.expires_at
    }
}
