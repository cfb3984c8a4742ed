//! An entry that has requested a lock and does not hold it yet. A key has at most one.

use super::held_lease::HeldLease;
use super::pending_release::PendingRelease;
use super::{Context, LockOptions, timing};
use crate::model::{EntryId, Grant, Timestamp};

#[derive(Debug)]
pub(super) struct PendingAcquire {
    pub(super) entry_id: EntryId,
    pub(super) options: LockOptions,
    /// Acquisitions with this id or a higher one arrived after the entry was created.
    pub(super) acquisition_id_limit: u64,
    /// See [`PendingRelease::late_acquire_deadline`].
    pub(super) late_acquire_deadline: Option<Timestamp>,
    pub(super) last_queued: Option<QueuedResponse>,
    /// Processed once no `Acquire` is in flight, because an event can overtake a response.
    pub(super) deferred_event: Option<DeferredEvent>,
}

/// The latest response that showed the entry in the queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct QueuedResponse {
    pub(super) fencing_token: u64,
    pub(super) sent_at: Timestamp,
}

#[derive(Debug)]
pub(super) enum DeferredEvent {
    Handoff(Grant),
    Recheck,
}

impl PendingAcquire {
    pub(super) fn new(options: LockOptions, context: &Context) -> PendingAcquire {
        PendingAcquire {
            entry_id: context.sequence_number,
            options,
            acquisition_id_limit: context.acquisition_id_limit,
            late_acquire_deadline: None,
            last_queued: None,
            deferred_event: None,
        }
    }

    /// Returns `None` if less than one third of the lease is left, which is too little to renew it.
    pub(super) fn accept_grant(
        &self,
        grant: Grant,
        sent_at: Timestamp,
        context: &Context,
    ) -> Option<HeldLease> {
        let lease = self.options.get_lease();
        let time_left = timing::compute_lease_deadline(sent_at, lease) - context.now;
        (time_left > lease / 3).then(|| HeldLease::new(self, grant, sent_at, context))
    }

    /// A handoff event carries no time and may have been delayed. But it happened after the last
    /// request that found this fencing token still queued, so the lease counts from that request.
    /// Returns `None` if that was too long ago; the entry is then confirmed with an `Acquire`.
    pub(super) fn accept_handoff(&self, grant: Grant, context: &Context) -> Option<HeldLease> {
        let QueuedResponse { fencing_token, sent_at } = self.last_queued?;
        let max_age = context.config.waiter_ttl?.min(self.options.get_lease() / 3);
        (fencing_token == grant.first_fencing_token && context.now - sent_at < max_age)
            .then(|| HeldLease::new(self, grant, sent_at, context))
    }

    /// Returns `None` if the backend certainly has no entry.
    pub(super) fn withdraw(self, context: &Context) -> Option<PendingRelease> {
        (self.last_queued.is_some() || self.late_acquire_deadline.is_some()).then(|| {
            PendingRelease::new(self.entry_id, &self.options, self.late_acquire_deadline, context)
        })
    }
}
