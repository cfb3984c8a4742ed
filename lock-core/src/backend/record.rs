//! The reference semantics of a lock record, as a pure function of operations and time.
//!
//! The in-memory backend runs on it, and a differential test holds the Redis script to it.

#[cfg(feature = "postgres")]
mod encoding;

use std::collections::VecDeque;
use std::time::Duration;

use uuid::Uuid;

use crate::model::{
    BackendError, BackendEvent, ClientIdentity, EntryId, EntryMerge, Grant, Holder, LockInfo, Mode,
    Operation, OperationKind, RecordSnapshot, Response, round_up_to_millis,
};

/// How long an entry keeps its queue position after each `Acquire`.
pub(crate) const WAITER_TTL: Duration = Duration::from_secs(2);

/// A waiter that has been silent for this long may be frozen, and gets no direct handoff.
const MAX_DIRECT_HANDOFF_SILENCE: Duration = Duration::from_secs(1);

/// The maximum number of fencing tokens in one grant.
const FENCING_BLOCK_SIZE: u64 = 1024;

/// The last fencing token that was allocated.
#[derive(Debug, Default)]
pub(crate) struct FencingCounter(Option<u64>);

impl FencingCounter {
    /// Allocates a block that ends at the clock, in microseconds since the Unix epoch. If the
    /// counter is lost, the clock is therefore already above every token that it has issued.
    pub(crate) fn allocate_tokens(&mut self, now_micros: u64) -> (u64, u64) {
        let previous = self.0.unwrap_or(now_micros - 1);
        let last = *self.0.insert(now_micros.max(previous + 1));
        (last + 1 - (last - previous).min(FENCING_BLOCK_SIZE), last)
    }

    pub(crate) fn advance(&mut self, fencing_token: u64) {
        self.0 = self.0.max(Some(fencing_token));
    }
}

/// Everything outside the record that an operation reads or produces.
pub(crate) struct OperationContext<'a> {
    pub(crate) now_ms: u64,
    pub(crate) client: &'a ClientIdentity,
    /// The first and last token for an entry that the operation creates.
    pub(crate) fencing_tokens: (u64, u64),
    /// Whether a client would receive an event now, and could act on it without a request.
    pub(crate) is_subscribed: &'a dyn Fn(Uuid) -> bool,
    /// Events, each with the id of its recipient.
    pub(crate) events: Vec<(Uuid, BackendEvent)>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct LockRecord {
    holders: Vec<Entry>,
    waiters: VecDeque<Entry>,
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    client: ClientIdentity,
    id: EntryId,
    /// A job gets no direct handoff, because only its own request can claim its period.
    is_job: bool,
    state: EntryState,
    mode: Mode,
    grant: Grant,
    lease_ms: u64,
    deadline_ms: u64,
    granted_at_ms: u64,
    /// Of the operation that last set the permit count.
    sequence_number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum EntryState {
    Waiting,
    Holding,
    /// Holding, with a deadline that covers a `min_hold` and must not decrease.
    Reserved,
    /// Released, but retained until its `min_hold` ends.
    Retained,
}

impl LockRecord {
    pub(crate) fn apply_operation(
        &mut self,
        operation: &Operation,
        context: &mut OperationContext,
    ) -> Response {
        self.holders.retain(|holder| context.now_ms < holder.deadline_ms);
        self.waiters.retain(|waiter| context.now_ms < waiter.deadline_ms);
        match operation.kind {
            OperationKind::Acquire { mode, permit_count, lease, is_waiting } => {
                let (first_fencing_token, last_fencing_token) = context.fencing_tokens;
                let mut client = context.client.clone();
                client.process.identity = operation.get_identity().map(Into::into);
                let entry = Entry {
                    client,
                    is_job: operation.get_run_operation().is_some(),
                    id: operation.entry_id,
                    state: EntryState::Waiting,
                    mode,
                    grant: Grant { first_fencing_token, last_fencing_token, permit_count },
                    lease_ms: round_up_to_millis(lease),
                    deadline_ms: context.now_ms + round_up_to_millis(WAITER_TTL),
                    granted_at_ms: 0,
                    sequence_number: 0,
                };
                self.acquire(operation, entry, is_waiting, context)
            }
            OperationKind::Watch
                if self.holders.iter().any(|it| it.is((context.client.id, operation.entry_id))) =>
            {
                Response::Watching { min_interval: Duration::ZERO }
            }
            OperationKind::Inspect => self.clone().inspect(operation, context),
            _ => {
                let is_holder = self.update_entry(operation, context);
                self.promote_waiters(operation, None, context);
                if is_holder { Response::Done } else { Response::NotFound }
            }
        }
    }

    /// When the last entry expires, or `None` if the record is empty and can be deleted.
    pub(crate) fn get_expiry_ms(&self) -> Option<u64> {
        self.holders.iter().chain(&self.waiters).map(|entry| entry.deadline_ms).max()
    }

    fn acquire(
        &mut self,
        operation: &Operation,
        requested: Entry,
        is_waiting: bool,
        context: &mut OperationContext,
    ) -> Response {
        if let (Mode::Permits(count), Some(Entry { mode: Mode::Permits(held_count), .. })) =
            (requested.mode, self.holders.first())
            && count != *held_count
        {
            return Response::Failed(BackendError::permit_mismatch(count, *held_count));
        }
        let (own, lease_ms) = ((requested.client.id, requested.id), requested.lease_ms);
        if let Some(waiter) = self.waiters.iter_mut().find(|waiter| waiter.is(own)) {
            (waiter.deadline_ms, waiter.lease_ms) = (requested.deadline_ms, lease_ms);
            (waiter.grant.permit_count, waiter.is_job) =
                (requested.grant.permit_count, requested.is_job);
        } else if !self.holders.iter().any(|holder| holder.is(own)) {
            self.waiters.push_back(requested);
        }
        self.promote_waiters(operation, Some(own), context);
        if let Some(holder) = self.holders.iter_mut().find(|holder| holder.is(own)) {
            if holder.state != EntryState::Holding {
                // A delayed duplicate, which must not change the deadline that `min_hold` has set.
                return Response::Busy { holder: Some(holder.client.process.clone()) };
            }
            holder.deadline_ms = context.now_ms + lease_ms;
            return Response::Granted(holder.grant);
        }
        let queued = self.waiters.iter().find(|waiter| waiter.is(own)).filter(|_| is_waiting);
        let fencing_token = queued.map(|waiter| waiter.grant.first_fencing_token);
        if !is_waiting {
            self.waiters.retain(|waiter| !waiter.is(own));
            self.promote_waiters(operation, None, context);
        }
        let holder = self.holders.first().map(|holder| holder.client.process.clone());
        let Some(fencing_token) = fencing_token else { return Response::Busy { holder } };
        let earliest_ms = self.holders.iter().map(|holder| holder.deadline_ms).min();
        let recheck_after = Duration::from_millis(earliest_ms.map_or(0, |at| at - context.now_ms));
        Response::Queued { fencing_token, holder, recheck_after }
    }

    /// Applies any operation other than `Acquire` and `Inspect`. Returns whether it found a holder.
    fn update_entry(&mut self, operation: &Operation, context: &mut OperationContext) -> bool {
        use OperationKind::{ForceRelease, Release, Renew, Resize};
        let Operation { key, entry_id, kind, metadata, .. } = operation;
        let client_id =
            if let ForceRelease { client_id } = kind { *client_id } else { context.client.id };
        let target = (client_id, *entry_id);
        let Some(index) = self.holders.iter().position(|holder| holder.is(target)) else {
            if matches!(kind, Release { .. } | ForceRelease { .. }) {
                self.waiters.retain(|waiter| !waiter.is(target));
            }
            return false;
        };
        let holder = &mut self.holders[index];
        let is_latest = holder.sequence_number < metadata.sequence_number;
        match *kind {
            ForceRelease { .. } => {
                self.holders.remove(index);
                let event = BackendEvent::ForceReleased { key: key.clone(), entry_id: *entry_id };
                context.events.push((client_id, event));
            }
            _ if holder.state == EntryState::Retained => return matches!(kind, Release { .. }),
            Release { retention: Duration::ZERO, .. } => drop(self.holders.remove(index)),
            Release { retention, permit_count } => {
                holder.state = EntryState::Retained;
                // `now_ms` is rounded down.
                holder.deadline_ms = context.now_ms + 1 + round_up_to_millis(retention);
                holder.grant.permit_count = holder.grant.permit_count.min(permit_count);
                self.remove_redundant_readers();
            }
            // The entry was lost, and a delayed `Acquire` has recreated it.
            Renew { fencing_token: Some(fencing_token), .. } | Resize { fencing_token, .. }
                if fencing_token != holder.grant.first_fencing_token =>
            {
                return false;
            }
            Renew { lease, min_hold, merge, .. } => {
                if let Some(merge) = merge.filter(|_| is_latest)
                    && !self.merge_entries(target, merge, metadata.sequence_number)
                {
                    return false;
                }
                for holder in self.holders.iter_mut().filter(|holder| holder.is(target)) {
                    holder.renew(
                        round_up_to_millis(lease),
                        round_up_to_millis(min_hold),
                        context.now_ms,
                    );
                }
            }
            Resize { permit_count, .. } if is_latest => {
                holder.set_permit_count(permit_count, metadata.sequence_number);
            }
            _ => {}
        }
        true
    }

    /// Of the readers that only `min_hold` retains, the last to expire excludes every writer that
    /// they do.
    fn remove_redundant_readers(&mut self) {
        let is_retained = |it: &Entry| it.state == EntryState::Retained && it.mode == Mode::Shared;
        let retained = self.holders.iter().filter(|holder| is_retained(holder));
        if let Some(latest) = retained.max_by_key(|holder| holder.deadline_ms) {
            let latest = (latest.client.id, latest.id);
            self.holders.retain(|holder| !is_retained(holder) || holder.is(latest));
        }
    }

    /// Returns `false` if the permits of the source have been lost, and may belong to another client.
    fn merge_entries(
        &mut self,
        target: (Uuid, EntryId),
        merge: EntryMerge,
        sequence_number: u64,
    ) -> bool {
        let source =
            self.holders.extract_if(.., |holder| holder.is((target.0, merge.source_id))).last();
        let holder = self.holders.iter_mut().find(|holder| holder.is(target));
        // Without a source, an earlier attempt may already have merged it.
        let holder =
            holder.filter(|it| source.is_some() || merge.permit_count <= it.grant.permit_count);
        holder.map(|holder| holder.set_permit_count(merge.permit_count, sequence_number)).is_some()
    }

    /// Grants the lock to waiters in order, and notifies all but the `requester`.
    fn promote_waiters(
        &mut self,
        operation: &Operation,
        requester: Option<(Uuid, EntryId)>,
        context: &mut OperationContext,
    ) {
        while let Some(available_count @ 1..) =
            self.waiters.front().map(|head| self.count_available_permits(head.mode))
            && let Some(mut entry) = self.waiters.pop_front()
        {
            (entry.state, entry.granted_at_ms) = (EntryState::Holding, context.now_ms);
            entry.grant.permit_count = entry.grant.permit_count.min(available_count);
            if !requester.is_some_and(|requester| entry.is(requester)) {
                // Any other waiter keeps its deadline, so a dead one blocks the rest only until then.
                let silence = WAITER_TTL
                    .saturating_sub(Duration::from_millis(entry.deadline_ms - context.now_ms));
                let is_direct = !entry.is_job
                    && silence < MAX_DIRECT_HANDOFF_SILENCE
                    && (context.is_subscribed)(entry.client.id);
                if is_direct {
                    entry.deadline_ms = context.now_ms + entry.lease_ms;
                }
                let (key, grant) = (operation.key.clone(), is_direct.then_some(entry.grant));
                context.events.push((
                    entry.client.id,
                    BackendEvent::Handoff { key, entry_id: entry.id, grant },
                ));
            }
            self.holders.push(entry);
        }
    }

    fn count_available_permits(&self, mode: Mode) -> u32 {
        self.holders.iter().fold(mode.get_capacity(), |available, holder| {
            match holder.mode == mode {
                true => available.saturating_sub(holder.grant.permit_count),
                false => 0,
            }
        })
    }

    /// Describes the record as the next operation would leave it, without notifying anyone.
    fn inspect(mut self, operation: &Operation, context: &OperationContext) -> Response {
        let is_subscribed = &|_| false;
        let mut read_only = OperationContext { is_subscribed, events: Vec::new(), ..*context };
        self.promote_waiters(operation, None, &mut read_only);
        let Some(Entry { mode, .. }) = self.holders.first() else { return Response::NotFound };
        let describe = |holder: &Entry| Holder {
            host: holder.client.process.host.clone(),
            pid: holder.client.process.pid,
            identity: holder.client.process.identity.clone(),
            is_released: holder.state == EntryState::Retained,
            fence: holder.grant.first_fencing_token,
            count: holder.grant.permit_count,
            age: Duration::from_millis(context.now_ms.saturating_sub(holder.granted_at_ms)),
            time_left: Duration::from_millis(holder.deadline_ms - context.now_ms),
        };
        let remote_waiters = self.waiters.iter().filter(|it| it.client.id != context.client.id);
        let waiter_count = remote_waiters.map(|waiter| waiter.grant.permit_count as usize).sum();
        let holders = self.holders.iter().map(describe).collect();
        Response::Found(Box::new(RecordSnapshot {
            info: LockInfo::new(&operation.key, *mode, holders, waiter_count),
            entries: self.holders.iter().map(|holder| (holder.client.id, holder.id)).collect(),
        }))
    }
}

impl Entry {
    fn is(&self, (client_id, entry_id): (Uuid, EntryId)) -> bool {
        self.client.id == client_id && self.id == entry_id
    }

    fn renew(&mut self, lease_ms: u64, min_hold_ms: u64, now_ms: u64) {
        if lease_ms < min_hold_ms {
            self.state = EntryState::Reserved;
        }
        let floor_ms = if self.state == EntryState::Reserved { self.deadline_ms } else { 0 };
        self.deadline_ms = floor_ms.max(now_ms + lease_ms.max(min_hold_ms));
    }

    fn set_permit_count(&mut self, permit_count: u32, sequence_number: u64) {
        (self.grant.permit_count, self.sequence_number) = (permit_count, sequence_number);
    }
}
