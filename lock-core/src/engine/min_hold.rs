//! The `min_hold` state of a lease.
//!
//! Before the body starts, a renewal *reserves* the time, so that the lock outlives a crash. Once
//! the body has started, the release *retains* the entry for the rest of that time.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Acquisition, Context};
use crate::model::{BackendError, Timestamp};

#[derive(Debug, Default)]
pub(super) struct MinHold {
    /// Renewals extend the entry at least this far.
    pub(super) reserved_until: Timestamp,
    /// How far the backend has confirmed that.
    pub(super) confirmed_until: Timestamp,
    pub(super) retained_until: Timestamp,
    /// The acquisitions whose permits stay taken until `retained_until`, even once released.
    /// Empty for readers, whose entry excludes a writer whatever its count.
    pub(super) retaining_ids: BTreeSet<u64>,
    pending_reservations: Vec<Reservation>,
}

#[derive(Debug)]
struct Reservation {
    acquisition: Arc<Acquisition>,
    until: Timestamp,
    response_deadline: Timestamp,
}

impl MinHold {
    /// Blocks the start of `acquisition` until the backend has confirmed `until`.
    pub(super) fn reserve(
        &mut self,
        acquisition: &Arc<Acquisition>,
        until: Timestamp,
        response_deadline: Timestamp,
        context: &mut Context,
    ) {
        self.reserved_until = self.reserved_until.max(until);
        acquisition.set_min_hold_pending(true, context);
        let acquisition = Arc::clone(acquisition);
        self.pending_reservations.push(Reservation { acquisition, until, response_deadline });
    }

    pub(super) fn confirm(&mut self, until: Timestamp, context: &mut Context) {
        self.confirmed_until = self.confirmed_until.max(until);
        let confirmed = self.pending_reservations.extract_if(.., |pending| pending.until <= until);
        confirmed.for_each(|confirmed| confirmed.acquisition.set_min_hold_pending(false, context));
    }

    pub(super) fn start(&mut self, retaining_id: Option<u64>, until: Timestamp) {
        self.reserved_until = self.reserved_until.max(until);
        self.retained_until = self.retained_until.max(until);
        self.retaining_ids.extend(retaining_id);
    }

    /// For readers. The renewal that merges the two entries also extends this one. Until then, what
    /// the backend has confirmed for `source` says nothing about this entry.
    pub(super) fn merge(&mut self, source: MinHold) {
        self.reserved_until = self.reserved_until.max(source.reserved_until);
        self.retained_until = self.retained_until.max(source.retained_until);
        self.pending_reservations.extend(source.pending_reservations);
    }

    /// Fails overdue reservations and ends an elapsed retention. Returns the next deadline.
    pub(super) fn handle_timeout(&mut self, context: &mut Context) -> Timestamp {
        let now = context.now;
        for Reservation { acquisition, .. } in
            self.pending_reservations.extract_if(.., |pending| pending.response_deadline <= now)
        {
            let error = BackendError::timeout(context.config.response_timeout);
            acquisition.fail(error.to_lock_error(&acquisition.key), context);
        }
        let retention_deadline = if now < self.retained_until {
            self.retained_until
        } else {
            self.retaining_ids.clear();
            Timestamp::MAX
        };
        let deadlines = self.pending_reservations.iter().map(|pending| pending.response_deadline);
        deadlines.fold(retention_deadline, Ord::min)
    }
}
