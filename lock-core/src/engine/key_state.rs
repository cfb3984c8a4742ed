//! The state of one key: how local calls change it, and which operations it sends.

use std::sync::Arc;

use super::acquisition::{self, Acquisition};
use super::held_lease::HeldLease;
use super::pending_acquire::{DeferredEvent, PendingAcquire};
use super::pending_release::PendingRelease;
use super::release_waiters::{ReleaseWaiter, ReleaseWaiters};
use super::wait_queue::{LockStatus, WaitQueue, build_busy_error, count_available_permits};
use super::{Context, LossReason, ReleaseReason, build_shutdown_error};
use crate::model::{BackendError, Key, Mode, Operation, OperationKind, RequestMetadata, Timestamp};

/// Above this many leases, two are merged, so that a record grows with the number of clients and
/// not with the number of readers or permits.
const MAX_UNMERGED_LEASES: usize = 3;

#[derive(Debug)]
pub(super) enum Ownership {
    /// The backend grants the lock.
    Direct { hash: u64 },
    /// `parent` holds the lock, and its re-entrant calls only exclude each other.
    Reentrant { parent: Arc<Acquisition>, is_released: bool },
}

#[derive(Debug)]
pub(super) struct KeyState {
    pub(super) key: Key,
    pub(super) ownership: Ownership,
    pub(super) wait_queue: WaitQueue,
    /// Boxed, because a client can hold very many keys, and a held key has none.
    pub(super) pending_acquire: Option<Box<PendingAcquire>>,
    pub(super) leases: Vec<HeldLease>,
    pub(super) pending_releases: Vec<PendingRelease>,
    pub(super) release_waiters: ReleaseWaiters,
    /// The number of unanswered ordered operations. They were all sent at `sent_at`,
    /// and no more are sent meanwhile, so none overtakes another.
    pub(super) in_flight_count: u32,
    sent_at: Timestamp,
    /// When the next `Acquire` is due. It is sent earlier if another operation is.
    pub(super) acquire_at: Timestamp,
    /// No `Acquire` is sent before this time.
    pub(super) acquire_backoff_end: Timestamp,
    /// Only unordered operations are sent before this time.
    pub(super) retry_at: Timestamp,
    /// When the first of the current series of failed attempts was sent.
    pub(super) failing_since: Option<Timestamp>,
    /// The number of consecutive `Busy` and `QueueFull` responses.
    pub(super) rejection_count: u8,
    /// Whether the state is in the engine's ready list.
    pub(super) is_ready: bool,
    /// Its entry in the engine's timers, or `MAX` if it has none.
    pub(super) timer_deadline: Timestamp,
}

impl KeyState {
    pub(super) fn new(key: Key, ownership: Ownership) -> KeyState {
        KeyState {
            key,
            ownership,
            wait_queue: WaitQueue::new(),
            pending_acquire: None,
            leases: Vec::new(),
            pending_releases: Vec::new(),
            release_waiters: ReleaseWaiters::default(),
            in_flight_count: 0,
            sent_at: Timestamp::MIN,
            acquire_at: Timestamp::MIN,
            acquire_backoff_end: Timestamp::MIN,
            retry_at: Timestamp::MIN,
            failing_since: None,
            rejection_count: 0,
            is_ready: false,
            timer_deadline: Timestamp::MAX,
        }
    }

    pub(super) fn get_hash(&self) -> u64 {
        if let Ownership::Direct { hash } = self.ownership { hash } else { 0 }
    }

    pub(super) fn is_reentrant(&self) -> bool {
        matches!(self.ownership, Ownership::Reentrant { .. })
    }

    pub(super) fn enqueue(&mut self, waiter: Arc<Acquisition>, context: &mut Context) {
        let mode = waiter.options.mode;
        let mismatch = self.leases.iter().find_map(|lease| match (mode, lease.options.mode) {
            (Mode::Permits(requested), Mode::Permits(held)) if requested != held => {
                Some(BackendError::permit_mismatch(requested, held))
            }
            _ => None,
        });
        if let Some(error) = mismatch {
            waiter.fail(error.to_lock_error(&self.key), context);
        } else if waiter.wait_deadline <= context.now
            && !waiter.options.is_job()
            && count_available_permits(&self.leases, mode) == 0
        {
            waiter.fail(build_busy_error(&self.key, Some(&context.config.process)), context);
        } else {
            self.wait_queue.insert(waiter, context.now);
        }
    }

    /// Returns the lease that an acquisition holds, and its index among the holders.
    pub(super) fn find_holder(&mut self, id: u64) -> Option<(&mut HeldLease, usize)> {
        let mut leases = self.leases.iter_mut();
        leases.find_map(|lease| {
            acquisition::find_index(&lease.holders, id).map(|index| (lease, index))
        })
    }

    /// Takes `waiter` if the backend has to confirm the release.
    pub(super) fn release(
        &mut self,
        acquisition: &Arc<Acquisition>,
        reason: ReleaseReason,
        waiter: &mut Option<ReleaseWaiter>,
        context: &mut Context,
    ) {
        let mut entry_id = None;
        if let Some((lease, index)) = self.find_holder(acquisition.id) {
            lease.holders.remove(index);
            acquisition.revoke(LossReason::Released, context);
            if reason == ReleaseReason::Aborted {
                // An aborted body may have writes in flight. A round trip gives them time to land.
                lease.end_time_slice();
            }
            entry_id = (context.now < lease.deadline).then_some(lease.entry_id);
        } else if let Some(index) =
            acquisition::find_index(&self.wait_queue.waiters, acquisition.id)
        {
            self.wait_queue.waiters.remove(index);
        }
        self.advance(context);
        if let Some(entry_id) = entry_id.filter(|_| !self.is_reentrant())
            && let lease = self.leases.iter().find(|lease| lease.entry_id == entry_id)
            && lease.is_none_or(HeldLease::has_unused_permits)
            && let Some(waiter) = waiter.take()
        {
            self.release_waiters.insert(waiter, entry_id, context);
        }
    }

    pub(super) fn shut_down(&mut self, context: &mut Context) {
        self.wait_queue.fail_waiters(context, |waiter| Some(build_shutdown_error(&waiter.key)));
        self.leases
            .iter_mut()
            .for_each(|lease| lease.revoke_gracefully(LossReason::Shutdown, context));
    }

    /// Makes every state transition that needs no response from the backend.
    pub(super) fn advance(&mut self, context: &mut Context) {
        self.withdraw_obsolete_acquire(context);
        self.apply_deferred_event(context);
        let is_reentrant = self.is_reentrant();
        let waiters = &mut self.wait_queue.waiters;
        self.leases.retain_mut(|lease| {
            self.pending_releases.extend(lease.expire(context));
            lease.grant_to_waiters(waiters, context);
            if lease.holders.is_empty() && !is_reentrant {
                self.pending_releases.extend(lease.build_releases(context));
            }
            !lease.holders.is_empty()
        });
        if let Some(head) = waiters.front().filter(|_| is_reentrant)
            && count_available_permits(&self.leases, head.options.mode) > 0
        {
            self.leases
                .push_mut(HeldLease::new_local(head.options.clone()))
                .grant_to_waiters(waiters, context);
        }
        // The waiters that it was sent for may just have been granted a permit.
        self.withdraw_obsolete_acquire(context);
    }

    fn withdraw_obsolete_acquire(&mut self, context: &Context) {
        if let Some(pending) = self.pending_acquire.as_ref().filter(|_| self.in_flight_count == 0)
            && self.wait_queue.waiters.front().is_none_or(|head| head.options != pending.options)
        {
            self.withdraw_acquire(context);
            self.acquire_at = Timestamp::MIN;
        }
    }

    pub(super) fn withdraw_acquire(&mut self, context: &Context) {
        let pending = self.pending_acquire.take();
        self.pending_releases.extend(pending.and_then(|pending| pending.withdraw(context)));
    }

    fn apply_deferred_event(&mut self, context: &Context) {
        if let Some(pending) = self.pending_acquire.as_mut().filter(|_| self.in_flight_count == 0)
            && let Some(event) = pending.deferred_event.take()
        {
            self.acquire_at = Timestamp::MIN;
            if let DeferredEvent::Handoff(grant) = event
                && let Some(lease) = pending.accept_handoff(grant, context)
            {
                self.add_lease(lease);
            }
        }
    }

    pub(super) fn add_lease(&mut self, mut lease: HeldLease) {
        let deferred_event = self.pending_acquire.take().and_then(|pending| pending.deferred_event);
        if matches!(deferred_event, Some(DeferredEvent::Recheck)) {
            // The event may have been a forced release that overtook the grant.
            lease.renew_now();
        }
        (self.acquire_at, self.rejection_count) = (Timestamp::MIN, 0);
        self.wait_queue.record_decision();
        self.leases.reserve_exact(1);
        self.leases.push(lease);
    }

    /// Handles expired deadlines, and appends the operations that are due.
    pub(super) fn poll_operations(
        &mut self,
        state_index: usize,
        operations: &mut Vec<Operation>,
        context: &mut Context,
    ) {
        self.handle_timeouts(context);
        self.merge_leases(context.now);
        let (key, now) = (self.key.clone(), context.now);
        let sequence_number = context.sequence_number;
        let metadata = RequestMetadata {
            state_index,
            sequence_number,
            sent_at: now,
            rejection_count: self.rejection_count,
        };
        let mut send = |entry_id, kind, extension| {
            operations.push(Operation { key: key.clone(), entry_id, kind, extension, metadata });
        };
        for lease in &mut self.leases {
            for kind in lease.poll_renewal(context).into_iter().chain(lease.poll_watch(now)) {
                send(lease.entry_id, kind, None);
            }
        }
        if now < self.get_next_send_time() {
            return;
        }
        let should_acquire = self.needs_acquire() && self.acquire_backoff_end <= now;
        let mut count = 0;
        let mut send = |entry_id, kind, extension| {
            count += 1;
            send(entry_id, kind, extension);
        };
        // An entry whose release has failed must not block this client's own `Acquire`.
        for release in &self.pending_releases {
            if release.send_at <= now || (should_acquire && !release.is_confirmed) {
                send(release.entry_id, release.build_operation(now), release.build_extension());
            }
        }
        for lease in self.leases.iter_mut().filter(|lease| lease.is_resize_due()) {
            send(lease.entry_id, lease.build_resize(), None);
        }
        if let Some(head) = self.wait_queue.waiters.front().filter(|_| should_acquire) {
            let kind = self.build_acquire(head, context);
            let create_pending = || Box::new(PendingAcquire::new(head.options.clone(), context));
            send(
                self.pending_acquire.get_or_insert_with(create_pending).entry_id,
                kind,
                head.options.extension.clone(),
            );
            self.wait_queue.attempted_id_limit = context.acquisition_id_limit;
        }
        (self.in_flight_count, self.sent_at) = (count, now);
    }

    fn handle_timeouts(&mut self, context: &mut Context) {
        self.release_waiters.complete_expired(context);
        self.leases.iter_mut().for_each(|lease| lease.check_holders(context));
        self.advance(context);
        if self.wait_queue.get_next_deadline() <= context.now {
            let is_response_late = self.in_flight_count > 0
                && context.now - self.sent_at > context.config.response_timeout / 2;
            let status = LockStatus {
                leases: &self.leases,
                is_reentrant: self.is_reentrant(),
                is_backend_failing: is_response_late || self.failing_since.is_some(),
            };
            if self.wait_queue.expire_waiters(&status, context) {
                self.acquire_at = Timestamp::MIN;
            }
            self.advance(context);
        }
    }

    fn build_acquire(&self, head: &Acquisition, context: &Context) -> OperationKind {
        let (options, waiters) = (&head.options, &self.wait_queue.waiters);
        let permit_count = match options.mode {
            _ if options.requires_dedicated_entry => 1,
            // Only for `inspect`: the backend grants one permit.
            Mode::Exclusive => waiters.len(),
            mode => {
                let compatible = waiters.iter().take_while(|waiter| waiter.options == *options);
                compatible.take(count_available_permits(&self.leases, mode).max(1)).count()
            }
        };
        OperationKind::Acquire {
            mode: options.mode,
            permit_count: permit_count as u32,
            lease: options.get_lease(),
            is_waiting: waiters.iter().any(|waiter| waiter.wait_deadline > context.now),
        }
    }

    /// A writer behind local readers enqueues immediately, so that remote readers queue behind it.
    /// Behind a local writer or a locally exhausted semaphore, there is nothing to request yet.
    fn needs_acquire(&self) -> bool {
        let Some(head) = self.wait_queue.waiters.front() else { return false };
        let mode = head.options.mode;
        let is_exhausted = |lease: &HeldLease| match lease.options.mode {
            Mode::Exclusive => true,
            held_mode => held_mode == mode && count_available_permits(&self.leases, mode) == 0,
        };
        // Without its `Resize`, the backend would still count the permits that have been released.
        let has_deferred_resize = |lease: &HeldLease| lease.needs_resize && !lease.is_resize_due();
        !self.is_reentrant()
            && !self.leases.iter().any(has_deferred_resize)
            && (self.pending_acquire.is_some()
                || head.options.is_job()
                || !self.leases.first().is_some_and(is_exhausted))
    }

    /// Merges one pair at most: each new lease needs a poll of its own, so that keeps up.
    fn merge_leases(&mut self, now: Timestamp) {
        if self.leases.len() <= MAX_UNMERGED_LEASES
            || self.in_flight_count > 0
            || self.is_reentrant()
        {
            return;
        }
        let mut candidates = self.leases.iter().enumerate().filter(|(_, it)| it.can_merge(now));
        if let Some((newest_index, newest)) = candidates.next_back()
            && let Some((oldest_index, _)) = candidates.find(|(_, it)| it.options == newest.options)
        {
            let mut source = self.leases.remove(newest_index);
            let target = &mut self.leases[oldest_index];
            if target.deadline < source.deadline {
                std::mem::swap(target, &mut source);
            }
            target.merge(source);
        }
    }

    /// When the next ordered operation is due.
    fn get_next_send_time(&self) -> Timestamp {
        if self.in_flight_count > 0 {
            return Timestamp::MAX;
        }
        let acquire_at =
            self.needs_acquire().then(|| self.acquire_at.max(self.acquire_backoff_end));
        let resize_at = self.leases.iter().any(HeldLease::is_resize_due).then_some(Timestamp::MIN);
        let release_times = self.pending_releases.iter().map(|release| release.send_at);
        let earliest = release_times.chain(acquire_at).chain(resize_at).min();
        earliest.map_or(Timestamp::MAX, |earliest| earliest.max(self.retry_at))
    }

    /// When [`poll_operations`](Self::poll_operations) next has work.
    pub(super) fn get_next_deadline(&self) -> Timestamp {
        let deadline = self.get_next_send_time().min(self.wait_queue.get_next_deadline());
        let deadline = deadline.min(self.release_waiters.get_next_deadline());
        self.leases.iter().map(HeldLease::get_next_deadline).fold(deadline, Ord::min)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_flight_count == 0
            && self.wait_queue.waiters.is_empty()
            && self.leases.is_empty()
            && self.pending_releases.is_empty()
            && self.release_waiters.is_empty()
    }
}
