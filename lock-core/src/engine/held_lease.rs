//! An entry that holds a lock in the backend, and the local acquisitions that use its permits.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::acquisition::{self, Acquisition, AcquisitionQueue};
use super::min_hold::MinHold;
use super::pending_acquire::PendingAcquire;
use super::pending_release::PendingRelease;
use super::{Context, LockOptions, LossReason, timing};
use crate::model::{EntryId, EntryMerge, Grant, Mode, OperationKind, RunOutcome, Timestamp};

const MAX_EXCESS_READER_COUNT: usize = 64;

#[derive(Debug)]
pub(super) struct HeldLease {
    pub(super) entry_id: EntryId,
    pub(super) options: LockOptions,
    pub(super) holders: AcquisitionQueue,
    pub(super) deadline: Timestamp,
    late_acquire_deadline: Option<Timestamp>,
    first_fencing_token: u64,
    unused_fencing_tokens: RangeInclusive<u64>,
    /// Lowered here before the backend is told, so local holders never exceed the stored count.
    permit_count: u32,
    /// Until then, a free permit goes to the next local waiter.
    time_slice_end: Timestamp,
    /// Calls with this id or a higher one arrived after the entry: a reader possibly behind a writer,
    /// and a job possibly in a later period than the entry has claimed.
    acquisition_id_limit: u64,
    renew_at: Timestamp,
    /// The earliest time for the next `Watch`, which is sent only if `needs_watch` is set.
    pub(super) watch_at: Timestamp,
    pub(super) needs_watch: bool,
    check_holders_at: Timestamp,
    min_hold: Option<Box<MinHold>>,
    /// The acquisition of a job, whose outcome the release records even if it has been revoked.
    job_holder: Option<Arc<Acquisition>>,
    pub(super) needs_resize: bool,
    pending_merge: Option<Box<PendingMerge>>,
}

/// Another lease, whose holders have moved into this one. Until a renewal confirms the merge, they
/// keep the deadline of their own entry.
#[derive(Debug)]
struct PendingMerge {
    source_id: EntryId,
    deadline: Timestamp,
    permit_count: u32,
    holder_ids: Vec<u64>,
}

impl HeldLease {
    /// The lease started in the backend no earlier than `sent_at`.
    pub(super) fn new(
        pending: &PendingAcquire,
        grant: Grant,
        sent_at: Timestamp,
        context: &Context,
    ) -> HeldLease {
        let lease = pending.options.get_lease();
        HeldLease {
            entry_id: pending.entry_id,
            deadline: timing::compute_lease_deadline(sent_at, lease),
            late_acquire_deadline: pending.late_acquire_deadline,
            first_fencing_token: grant.first_fencing_token,
            unused_fencing_tokens: grant.first_fencing_token..=grant.last_fencing_token,
            permit_count: grant.permit_count,
            time_slice_end: context.now + timing::compute_time_slice(context.rtt),
            acquisition_id_limit: pending.acquisition_id_limit,
            renew_at: timing::compute_renewal_time(sent_at, lease),
            watch_at: if context.config.supports_watch {
                context.now + timing::WATCH_DELAY
            } else {
                Timestamp::MAX
            },
            ..HeldLease::new_local(pending.options.clone())
        }
    }

    /// A lease for re-entrant calls. It has no backend entry, and never expires by itself.
    pub(super) fn new_local(options: LockOptions) -> HeldLease {
        HeldLease {
            entry_id: 0,
            options,
            holders: AcquisitionQueue::new(),
            deadline: Timestamp::MAX,
            late_acquire_deadline: None,
            first_fencing_token: 0,
            unused_fencing_tokens: 0..=u64::MAX,
            permit_count: 1,
            time_slice_end: Timestamp::MAX,
            acquisition_id_limit: u64::MAX,
            renew_at: Timestamp::MAX,
            watch_at: Timestamp::MAX,
            needs_watch: true,
            check_holders_at: Timestamp::MAX,
            min_hold: None,
            job_holder: None,
            needs_resize: false,
            pending_merge: None,
        }
    }

    /// Grants free permits to the waiters at the head of the queue.
    pub(super) fn grant_to_waiters(
        &mut self,
        waiters: &mut AcquisitionQueue,
        context: &mut Context,
    ) {
        while let Some(waiter) = waiters.pop_front_if(|head| self.can_grant(head, context.now)) {
            let fencing_token = *self.unused_fencing_tokens.start();
            if self.options.mode == Mode::Exclusive {
                self.unused_fencing_tokens.next();
            }
            self.schedule_holder_check(waiter.grant(fencing_token, self.deadline, context));
            if waiters.is_empty() && self.holders.capacity() == 0 {
                // Most locks have a single caller, which then needs only one allocation.
                std::mem::swap(waiters, &mut self.holders);
            }
            self.job_holder = self.options.is_job().then(|| Arc::clone(&waiter));
            acquisition::insert_sorted(&mut self.holders, waiter);
            if self.options.requires_dedicated_entry || self.unused_fencing_tokens.is_empty() {
                self.end_time_slice();
            }
        }
        // A reader that leaves costs no request, so merges would raise the count without limit.
        let is_inflated =
            self.permit_count as usize > 2 * self.holders.len() + MAX_EXCESS_READER_COUNT;
        self.needs_resize |= is_inflated || self.has_unused_permits();
    }

    fn can_grant(&self, waiter: &Acquisition, now: Timestamp) -> bool {
        let has_capacity = match self.options.mode {
            Mode::Shared => waiter.id < self.acquisition_id_limit,
            _ if self.options.is_job() && waiter.id >= self.acquisition_id_limit => false,
            _ => self.holders.len() < self.permit_count as usize,
        };
        has_capacity && waiter.options == self.options && now < self.time_slice_end
    }

    fn count_used_permits(&self) -> u32 {
        let retaining_ids = self.min_hold.iter().flat_map(|min_hold| &min_hold.retaining_ids);
        let is_released = |id: &&u64| acquisition::find_index(&self.holders, **id).is_none();
        self.permit_count
            .min((self.holders.len() + retaining_ids.filter(is_released).count()) as u32)
    }

    pub(super) fn has_unused_permits(&self) -> bool {
        matches!(self.options.mode, Mode::Permits(_))
            && self.count_used_permits() < self.permit_count
    }

    pub(super) fn end_time_slice(&mut self) {
        self.time_slice_end = Timestamp::MIN;
    }

    pub(super) fn schedule_holder_check(&mut self, deadline: Timestamp) {
        self.check_holders_at = self.check_holders_at.min(deadline);
    }

    /// Removes stalled holders and those whose grace period has ended, and runs `min_hold` timers.
    pub(super) fn check_holders(&mut self, context: &mut Context) {
        if self.check_holders_at <= context.now {
            let min_hold = self.min_hold.as_mut();
            self.check_holders_at =
                min_hold.map_or(Timestamp::MAX, |it| it.handle_timeout(context));
            self.retain_holders(|holder| holder.check_holder(context));
        }
    }

    /// Revokes all holders, but keeps the entry until they release or their grace period ends.
    pub(super) fn revoke_gracefully(&mut self, reason: LossReason, context: &mut Context) {
        self.retain_holders(|holder| holder.revoke(reason, context));
        self.end_time_slice();
    }

    /// Revokes and removes all holders, because the entry no longer protects them.
    pub(super) fn revoke_immediately(&mut self, reason: LossReason, context: &mut Context) {
        self.revoke_gracefully(reason, context);
        self.holders.clear();
    }

    /// Keeps the holders for which `check` returns the time of their next check.
    fn retain_holders(&mut self, mut check: impl FnMut(&Arc<Acquisition>) -> Option<Timestamp>) {
        let next_check = &mut self.check_holders_at;
        self.holders
            .retain(|holder| check(holder).map(|at| *next_check = at.min(*next_check)).is_some());
    }

    /// Revokes the holders whose entry has expired. Returns the release of an expired merge source.
    pub(super) fn expire(&mut self, context: &mut Context) -> Option<PendingRelease> {
        if self.deadline <= context.now {
            self.revoke_immediately(LossReason::Expired, context);
        }
        let merge = self.pending_merge.take_if(|merge| merge.deadline <= context.now)?;
        for id in merge.holder_ids {
            let index = acquisition::find_index(&self.holders, id);
            let holder = index.and_then(|index| self.holders.remove(index));
            holder.map(|holder| holder.revoke(LossReason::Expired, context));
        }
        // The backend may or may not have merged the entries. A `Resize` corrects either state.
        (self.permit_count, self.needs_resize) = (self.permit_count - merge.permit_count, true);
        Some(self.build_release(merge.source_id, None, context))
    }

    pub(super) fn reserve_min_hold(
        &mut self,
        acquisition: &Arc<Acquisition>,
        until: Timestamp,
        response_deadline: Timestamp,
        context: &mut Context,
    ) {
        self.end_time_slice();
        let stored_until = self.get_earliest_deadline();
        let min_hold = self.min_hold.get_or_insert_default();
        if stored_until.max(min_hold.confirmed_until) < until {
            min_hold.reserve(acquisition, until, response_deadline, context);
            self.schedule_holder_check(response_deadline);
            self.renew_now();
        }
    }

    pub(super) fn start_min_hold(&mut self, acquisition_id: u64, until: Timestamp) {
        self.end_time_slice();
        let retaining_id = (self.options.mode != Mode::Shared).then_some(acquisition_id);
        self.min_hold.get_or_insert_default().start(retaining_id, until);
        self.schedule_holder_check(until);
    }

    pub(super) fn renew_now(&mut self) {
        self.renew_at = Timestamp::MIN;
    }

    /// Returns the renewal that is due, if any. Earlier renewals may still be in flight.
    pub(super) fn poll_renewal(&mut self, context: &Context) -> Option<OperationKind> {
        if context.now < self.renew_at {
            return None;
        }
        let lease = self.options.get_lease();
        self.renew_at = context.now + timing::compute_renewal_retry_interval(lease, context.rtt);
        let reserved_until = self.min_hold.as_ref().map(|min_hold| min_hold.reserved_until);
        Some(OperationKind::Renew {
            fencing_token: Some(self.first_fencing_token),
            lease,
            min_hold: reserved_until.unwrap_or_default() - context.now,
            merge: self.get_entry_merge(),
        })
    }

    pub(super) fn poll_watch(&mut self, now: Timestamp) -> Option<OperationKind> {
        (self.needs_watch && self.watch_at <= now).then(|| {
            (self.needs_watch, self.watch_at) = (false, now + timing::MIN_WATCH_INTERVAL);
            OperationKind::Watch
        })
    }

    pub(super) fn get_entry_merge(&self) -> Option<EntryMerge> {
        let source_id = self.pending_merge.as_ref()?.source_id;
        Some(EntryMerge { source_id, permit_count: self.permit_count })
    }

    /// The renewal covered all holders, and extended a `min_hold` until `confirmed_until`.
    pub(super) fn confirm_renewal(
        &mut self,
        sent_at: Timestamp,
        confirmed_until: Timestamp,
        context: &mut Context,
    ) {
        let lease = self.options.get_lease();
        let deadline = timing::compute_lease_deadline(sent_at, lease);
        (self.deadline, self.pending_merge) = (self.deadline.max(deadline), None);
        // A holder that saw its lease expire just before this must still be notified and removed.
        self.retain_holders(|holder| match holder.extend_lease(deadline) {
            true => Some(Timestamp::MAX),
            false => holder.revoke(LossReason::Expired, context),
        });
        if let Some(min_hold) = &mut self.min_hold {
            min_hold.confirm(confirmed_until, context);
        }
        if self.renew_at != Timestamp::MIN {
            self.renew_at = self.renew_at.max(timing::compute_renewal_time(sent_at, lease));
        }
    }

    pub(super) fn retry_renewal(&mut self, now: Timestamp) {
        self.renew_at = self.renew_at.min(now + timing::RETRY_DELAY);
    }

    /// A `Resize` waits for a pending merge, which sets the permit count too.
    pub(super) fn is_resize_due(&self) -> bool {
        self.needs_resize && self.pending_merge.is_none()
    }

    /// Gives up the unused permits.
    pub(super) fn build_resize(&mut self) -> OperationKind {
        (self.permit_count, self.needs_resize) = (self.count_used_permits(), false);
        let (fencing_token, permit_count) = (self.first_fencing_token, self.permit_count);
        OperationKind::Resize { fencing_token, permit_count }
    }

    /// Whether it has no state besides its permits, and enough time left to confirm a merge.
    pub(super) fn can_merge(&self, now: Timestamp) -> bool {
        let is_dedicated = self.options.requires_dedicated_entry
            || (self.min_hold.is_some() && self.options.mode != Mode::Shared);
        let has_pending_operations = self.needs_resize
            || self.pending_merge.is_some()
            || self.late_acquire_deadline.is_some();
        let can_still_grant = self.options.mode != Mode::Shared && now < self.time_slice_end;
        !(is_dedicated || has_pending_operations || can_still_grant)
            && self.deadline - now > self.options.get_lease() / 2
    }

    /// `source` must not expire later than this lease.
    pub(super) fn merge(&mut self, source: HeldLease) {
        self.pending_merge = Some(Box::new(PendingMerge {
            source_id: source.entry_id,
            deadline: source.deadline,
            permit_count: source.permit_count,
            holder_ids: source.holders.iter().map(|holder| holder.id).collect(),
        }));
        self.permit_count += source.permit_count;
        if let Some(min_hold) = source.min_hold {
            self.min_hold.get_or_insert_default().merge(*min_hold);
        }
        self.schedule_holder_check(source.check_holders_at);
        self.holders.extend(source.holders);
        self.holders.make_contiguous().sort_by_key(|holder| holder.id);
        self.end_time_slice();
        self.renew_now();
    }

    pub(super) fn get_earliest_deadline(&self) -> Timestamp {
        self.pending_merge.as_ref().map_or(self.deadline, |merge| merge.deadline)
    }

    pub(super) fn get_next_deadline(&self) -> Timestamp {
        let watch_at = if self.needs_watch { self.watch_at } else { Timestamp::MAX };
        self.get_earliest_deadline().min(self.renew_at).min(self.check_holders_at).min(watch_at)
    }

    pub(super) fn build_releases(&self, context: &Context) -> impl Iterator<Item = PendingRelease> {
        let mut release = self.build_release(self.entry_id, self.late_acquire_deadline, context);
        release.lease_deadline = self.deadline;
        if let Some(holder) = &self.job_holder {
            release.run_end = Some(holder.update_run_end(|end| {
                if end.outcome == Some(RunOutcome::Running) {
                    end.outcome = Some(RunOutcome::Abandoned);
                }
            }));
        }
        let release_source =
            |merge: &PendingMerge| self.build_release(merge.source_id, None, context);
        self.pending_merge.as_deref().map(release_source).into_iter().chain([release])
    }

    fn build_release(
        &self,
        entry_id: EntryId,
        late_acquire_deadline: Option<Timestamp>,
        context: &Context,
    ) -> PendingRelease {
        let mut release =
            PendingRelease::new(entry_id, &self.options, late_acquire_deadline, context);
        if let Some(min_hold) = &self.min_hold {
            release.retained_until = min_hold.retained_until;
            release.retained_permit_count =
                if self.options.mode == Mode::Shared { 1 } else { self.count_used_permits() };
            release.expires_at = release.expires_at.max(min_hold.reserved_until);
        }
        release
    }
}
