//! Calls that have released a lock, and wait for the backend to confirm that.

use std::sync::Arc;

use super::{Acquisition, Context, LossReason};
use crate::model::{EntryId, Operation, Timestamp};

#[derive(Debug)]
pub(super) struct ReleaseWaiter {
    acquisition: Arc<Acquisition>,
    deadline: Timestamp,
}

impl ReleaseWaiter {
    pub(super) fn new(acquisition: Arc<Acquisition>, deadline: Timestamp) -> ReleaseWaiter {
        ReleaseWaiter { acquisition, deadline }
    }

    pub(super) fn complete(&self, result: Result<(), LossReason>, context: &mut Context) {
        self.acquisition.complete_release(result, context);
    }
}

#[derive(Debug)]
struct Registration {
    waiter: ReleaseWaiter,
    entry_id: EntryId,
    /// Operations up to this sequence number were sent before the call released.
    sequence_number: u64,
}

/// Sorted by deadline.
#[derive(Debug, Default)]
pub(super) struct ReleaseWaiters(Vec<Registration>);

impl ReleaseWaiters {
    pub(super) fn insert(&mut self, waiter: ReleaseWaiter, entry_id: EntryId, context: &Context) {
        let index = self.0.partition_point(|other| other.waiter.deadline <= waiter.deadline);
        let sequence_number = context.sequence_number;
        self.0.insert(index, Registration { waiter, entry_id, sequence_number });
    }

    /// Completes the waiters whose permits `operation` has freed.
    pub(super) fn complete(
        &mut self,
        operation: &Operation,
        result: Result<(), LossReason>,
        context: &mut Context,
    ) {
        let is_covered = |registration: &mut Registration| {
            registration.entry_id == operation.entry_id
                && registration.sequence_number < operation.metadata.sequence_number
        };
        self.0
            .extract_if(.., is_covered)
            .for_each(|covered| covered.waiter.complete(result, context));
    }

    /// A timeout is not an error: the lease was valid until the call released it.
    pub(super) fn complete_expired(&mut self, context: &mut Context) {
        let count = self.0.partition_point(|other| other.waiter.deadline <= context.now);
        self.0.drain(..count).for_each(|expired| expired.waiter.complete(Ok(()), context));
    }

    pub(super) fn get_next_deadline(&self) -> Timestamp {
        self.0.first().map_or(Timestamp::MAX, |first| first.waiter.deadline)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
