//! One call's request for one key, and then its hold on it: the state that a caller and the engine
//! share between threads.
//!
//! ```text
//!  Waiting --grant--> Granted --start--> Running --release--> Released
//!   |   ^                |
//!   |   +--Requeue--+    | not polled in time, or revoked
//!   +------------> Stalled <--+
//! ```
//!
//! Only the caller moves an acquisition to `Running`, so a call that is no longer polled never keeps
//! a lock. The engine stalls an acquisition and removes it from its list in one step, so an
//! acquisition is never in two lists.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::timing::{GRACE_PERIOD, POLL_TIMEOUT};
use super::{Context, LockOptions, LossReason};
use crate::model::{Key, LockError, RunEnd, RunOutcome, Timestamp};
use crate::sync::{AtomicU64, AtomicUsize, Mutex, lock};

/// The value of `lease_deadline` before a grant and after a loss.
const NO_LEASE: u64 = 0;

/// The value of a state index that refers to no state.
pub(super) const NO_INDEX: usize = usize::MAX;

pub(crate) struct AcquisitionRequest {
    /// Increases in order of arrival.
    pub(crate) id: u64,
    pub(crate) key: Key,
    pub(crate) options: LockOptions,
    /// The end of `max_wait`.
    pub(crate) wait_deadline: Timestamp,
    /// When the call fails even if the backend has not responded.
    pub(crate) response_deadline: Timestamp,
    /// The number of grants that this call has already missed.
    pub(crate) missed_grant_count: u8,
    /// The acquisition of the enclosing call, if this one is re-entrant.
    pub(crate) parent: Option<Arc<Acquisition>>,
}

#[derive(Debug)]
pub(crate) struct Acquisition {
    pub(super) id: u64,
    pub(crate) key: Key,
    pub(crate) options: LockOptions,
    pub(super) wait_deadline: Timestamp,
    pub(super) parent: Option<Arc<Acquisition>>,
    /// The outermost ancestor, which holds the lease in the backend.
    root: Option<Arc<Acquisition>>,
    /// The engine state that queues or holds this acquisition. It may be stale.
    pub(super) state_index: AtomicUsize,
    /// The engine state of the acquisitions that re-enter this one, while there are any.
    pub(super) reentry_index: AtomicUsize,
    lease_deadline: AtomicU64,
    max_hold_deadline: AtomicU64,
    fencing_token: AtomicU64,
    pub(super) revoked: Notify,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    phase: Phase,
    waker: Option<Waker>,
    /// When the engine stops waiting for the call to poll or, once it is revoked, to release.
    stall_deadline: Timestamp,
    response_deadline: Timestamp,
    /// Whether a `Granted` acquisition has been polled since it was last woken.
    was_polled: bool,
    missed_grant_count: u8,
    is_min_hold_pending: bool,
    is_uninterruptible: bool,
    is_watched: bool,
    loss_reason: LossReason,
    release_token: Option<Arc<()>>,
    /// For a job: what its release records.
    run_end: RunEnd,
}

#[derive(Debug)]
enum Phase {
    Waiting,
    Granted,
    Running,
    Stalled,
    Failed(LockError),
    /// Other clients can acquire the lock. An error means that it had already been lost.
    Released(Result<(), LossReason>),
}

pub(crate) enum GrantStatus {
    Granted,
    /// The caller must send [`Command::Requeue`](super::Command::Requeue), or release.
    Stalled,
    Failed(LockError),
}

/// The caller's side. Wakers are cloned and dropped outside the mutex, since both run foreign code.
impl Acquisition {
    pub(crate) fn new(request: AcquisitionRequest) -> Arc<Acquisition> {
        let AcquisitionRequest { id, key, options, wait_deadline, parent, .. } = request;
        let max_hold_deadline =
            parent.as_ref().map_or(Timestamp::MAX, |parent| parent.get_max_hold_deadline());
        Arc::new(Acquisition {
            id,
            key,
            options,
            wait_deadline,
            root: parent.as_ref().map(|parent| Arc::clone(parent.root.as_ref().unwrap_or(parent))),
            parent,
            state_index: AtomicUsize::new(NO_INDEX),
            reentry_index: AtomicUsize::new(NO_INDEX),
            lease_deadline: AtomicU64::new(NO_LEASE),
            max_hold_deadline: AtomicU64::new(max_hold_deadline.as_nanos()),
            fencing_token: AtomicU64::new(0),
            revoked: Notify::new(),
            state: Mutex::new(State {
                phase: Phase::Waiting,
                waker: None,
                stall_deadline: Timestamp::MAX,
                response_deadline: request.response_deadline,
                was_polled: false,
                missed_grant_count: request.missed_grant_count,
                is_min_hold_pending: false,
                is_uninterruptible: false,
                is_watched: false,
                loss_reason: LossReason::Expired,
                release_token: None,
                run_end: RunEnd::default(),
            }),
        })
    }

    /// Keeps `waker` even when ready: liveness checks continue until [`start`](Self::start).
    pub(crate) fn poll_grant(&self, waker: &Waker, now: Timestamp) -> Poll<GrantStatus> {
        if let Some(Err(error)) = self.parent.as_ref().map(|parent| parent.check_lease(now)) {
            return Poll::Ready(GrantStatus::Failed(error));
        }
        let mut waker = Some(waker.clone());
        let mut state = lock(&self.state);
        std::mem::swap(&mut state.waker, &mut waker);
        state.was_polled = true;
        match &state.phase {
            Phase::Failed(error) => Poll::Ready(GrantStatus::Failed(error.clone())),
            Phase::Stalled => Poll::Ready(GrantStatus::Stalled),
            Phase::Waiting => {
                state.stall_deadline = Timestamp::MAX;
                Poll::Pending
            }
            _ if self.can_start(&state, now) => Poll::Ready(GrantStatus::Granted),
            // The engine is about to confirm the `min_hold`, or to withdraw an expired grant.
            _ => Poll::Pending,
        }
    }

    fn can_start(&self, state: &State, now: Timestamp) -> bool {
        matches!(state.phase, Phase::Granted)
            && !state.is_min_hold_pending
            && now < self.get_lease_deadline()
    }

    pub(crate) fn is_granted(&self, now: Timestamp) -> bool {
        self.can_start(&lock(&self.state), now)
    }

    /// Accepts the grant. Returns `false` if it has been withdrawn.
    pub(crate) fn start(&self, now: Timestamp, max_hold_deadline: Timestamp) -> bool {
        let _waker;
        let mut state = lock(&self.state);
        let can_start = self.can_start(&state, now);
        if can_start {
            (state.phase, state.stall_deadline) = (Phase::Running, Timestamp::MAX);
            state.run_end.outcome = Some(RunOutcome::Running);
            self.max_hold_deadline.store(max_hold_deadline.as_nanos(), SeqCst);
            _waker = state.waker.take();
        }
        can_start
    }

    /// Returns the updated value. A run that is still `Running` at its release counts as abandoned.
    pub(crate) fn update_run_end(&self, update: impl FnOnce(&mut RunEnd)) -> RunEnd {
        let run_end = &mut lock(&self.state).run_end;
        update(run_end);
        *run_end
    }

    /// Keeps `token` until the release has completed.
    pub(crate) fn set_release_token(&self, token: Option<Arc<()>>) {
        lock(&self.state).release_token = token;
    }

    /// After [`Command::Release`](super::Command::Release): ready once others can acquire the lock.
    pub(crate) fn poll_release(&self, waker: &Waker) -> Poll<Result<(), LossReason>> {
        let mut waker = Some(waker.clone());
        let mut state = lock(&self.state);
        if let Phase::Released(result) = state.phase {
            return Poll::Ready(result);
        }
        std::mem::swap(&mut state.waker, &mut waker);
        Poll::Pending
    }

    pub(crate) fn get_root(&self) -> &Acquisition {
        self.root.as_deref().unwrap_or(self)
    }

    /// Itself, and its root if it is re-entrant: it is lost when either is.
    fn iter_lease_owners(&self) -> impl Iterator<Item = &Acquisition> {
        self.root.as_deref().into_iter().chain([self])
    }

    pub(crate) fn get_fencing_token(&self) -> u64 {
        self.get_root().fencing_token.load(SeqCst)
    }

    pub(crate) fn get_missed_grant_count(&self) -> u8 {
        lock(&self.state).missed_grant_count
    }

    pub(crate) fn get_max_hold_deadline(&self) -> Timestamp {
        Timestamp::from_nanos(self.max_hold_deadline.load(SeqCst))
    }

    fn get_lease_deadline(&self) -> Timestamp {
        let deadlines = self.iter_lease_owners().map(|owner| owner.lease_deadline.load(SeqCst));
        Timestamp::from_nanos(deadlines.min().unwrap_or(NO_LEASE))
    }

    /// The time until which no other holder can exist, if no renewal succeeds.
    pub(crate) fn get_deadline(&self) -> Timestamp {
        self.get_lease_deadline().min(self.get_max_hold_deadline())
    }

    /// For a running acquisition. Once this has reported a loss, no late renewal reverses it.
    pub(crate) fn get_loss(&self, now: Timestamp) -> Option<LossReason> {
        let close_if_expired = |deadline| (deadline <= now.as_nanos()).then_some(NO_LEASE);
        self.iter_lease_owners()
            .find(|owner| owner.lease_deadline.try_update(SeqCst, SeqCst, close_if_expired).is_ok())
            .map(|owner| lock(&owner.state).loss_reason)
            .or((self.get_max_hold_deadline() <= now).then_some(LossReason::MaxHold))
    }

    pub(crate) fn check_lease(&self, now: Timestamp) -> Result<(), LockError> {
        self.get_loss(now).map_or(Ok(()), |reason| Err(reason.to_lock_error(&self.key)))
    }

    /// One of these futures completes when the engine revokes or releases the lease after this call.
    pub(crate) fn watch_revocation(&self) -> impl Iterator<Item = Notified<'_>> {
        self.iter_lease_owners().map(|owner| {
            lock(&owner.state).is_watched = true;
            owner.revoked.notified()
        })
    }

    /// The body continues after a revocation, so the grace period must be a whole lease.
    pub(crate) fn mark_uninterruptible(&self) {
        for acquisition in std::iter::successors(Some(self), |child| child.parent.as_deref()) {
            if std::mem::replace(&mut lock(&acquisition.state).is_uninterruptible, true) {
                break;
            }
        }
    }
}

/// The engine's side.
impl Acquisition {
    /// Returns `false` if it is not stalled.
    pub(super) fn resume_waiting(&self, response_deadline: Timestamp) -> bool {
        let mut state = lock(&self.state);
        let is_stalled = matches!(state.phase, Phase::Stalled);
        if is_stalled {
            (state.phase, state.stall_deadline) = (Phase::Waiting, Timestamp::MAX);
            state.response_deadline = state.response_deadline.max(response_deadline);
        }
        is_stalled
    }

    pub(super) fn get_response_deadline(&self) -> Timestamp {
        lock(&self.state).response_deadline
    }

    /// Wakes a waiter, and requires a poll within [`POLL_TIMEOUT`]. Returns `false`, and stalls the
    /// waiter, if the previous deadline has expired.
    pub(super) fn probe_waiter(&self, context: &mut Context) -> bool {
        let mut state = lock(&self.state);
        let is_live = context.now < state.stall_deadline;
        if is_live {
            state.stall_deadline = state.stall_deadline.min(context.now + POLL_TIMEOUT);
            state.wake(context);
        } else {
            state.stall(context);
        }
        is_live
    }

    /// Returns the time of the first [`check_holder`](Self::check_holder).
    pub(super) fn grant(
        &self,
        fencing_token: u64,
        lease_deadline: Timestamp,
        context: &mut Context,
    ) -> Timestamp {
        let mut state = lock(&self.state);
        self.fencing_token.store(fencing_token, SeqCst);
        self.lease_deadline.store(lease_deadline.as_nanos(), SeqCst);
        (state.phase, state.was_polled) = (Phase::Granted, false);
        state.loss_reason = LossReason::Expired;
        // An unanswered liveness check still counts, so the delays of stalled waiters overlap.
        state.stall_deadline = state.stall_deadline.min(context.now + state.get_poll_timeout());
        state.wake(context);
        state.stall_deadline
    }

    /// Enforces `max_hold`, the grace period, and the liveness of a call that has not started.
    /// Returns the time of the next check, or `None` if the holder must be removed.
    pub(super) fn check_holder(self: &Arc<Self>, context: &mut Context) -> Option<Timestamp> {
        let mut state = lock(&self.state);
        if state.stall_deadline == Timestamp::MAX {
            drop(state);
            let max_hold_deadline = self.get_max_hold_deadline();
            return match context.now < max_hold_deadline {
                true => Some(max_hold_deadline),
                false => self.revoke(LossReason::MaxHold, context),
            };
        }
        if state.stall_deadline <= context.now {
            if !(matches!(state.phase, Phase::Granted) && std::mem::take(&mut state.was_polled)) {
                self.lease_deadline.store(NO_LEASE, SeqCst);
                state.stall(context);
                return None;
            }
            state.stall_deadline = context.now + state.get_poll_timeout();
            state.wake(context);
        }
        Some(state.stall_deadline)
    }

    /// Returns `false` if the lease has been revoked, or a caller has seen it expire.
    pub(super) fn extend_lease(&self, deadline: Timestamp) -> bool {
        let extend_unless_lost = |old| (old != NO_LEASE).then_some(deadline.as_nanos().max(old));
        self.lease_deadline.try_update(SeqCst, SeqCst, extend_unless_lost).is_ok()
    }

    pub(super) fn set_min_hold_pending(&self, is_pending: bool, context: &mut Context) {
        let mut state = lock(&self.state);
        state.is_min_hold_pending = is_pending;
        if !is_pending {
            state.wake(context);
        }
    }

    pub(super) fn fail(&self, error: LockError, context: &mut Context) {
        let mut state = lock(&self.state);
        if matches!(state.phase, Phase::Waiting | Phase::Granted) {
            state.phase = Phase::Failed(error);
            state.wake(context);
        }
    }

    /// Ends the lease of a holder. Returns the end of its grace period, or `None` if it had not
    /// started: then it is stalled, and must be removed immediately.
    pub(super) fn revoke(
        self: &Arc<Self>,
        reason: LossReason,
        context: &mut Context,
    ) -> Option<Timestamp> {
        let mut state = lock(&self.state);
        if self.lease_deadline.swap(NO_LEASE, SeqCst) != NO_LEASE {
            state.loss_reason = reason;
        }
        if !matches!(state.phase, Phase::Running | Phase::Released(_)) {
            // A released grant is not a missed one.
            if reason != LossReason::Released {
                state.stall(context);
            }
            return None;
        }
        if state.is_watched {
            context.wakeups.revoked.push(Arc::clone(self));
        }
        let grace_period = match state.is_uninterruptible {
            true => self.options.get_lease().max(GRACE_PERIOD),
            false => GRACE_PERIOD,
        };
        state.stall_deadline = state.stall_deadline.min(context.now + grace_period);
        Some(state.stall_deadline)
    }

    pub(super) fn complete_release(&self, result: Result<(), LossReason>, context: &mut Context) {
        let mut state = lock(&self.state);
        // The backend may have reported a loss after the caller's last check.
        let result = match state.loss_reason {
            reason @ (LossReason::EntryMissing | LossReason::ForceReleased) => Err(reason),
            _ => result,
        };
        (state.phase, state.release_token) = (Phase::Released(result), None);
        state.wake(context);
    }
}

impl State {
    /// Doubles with each missed grant, or a call on a consistently slow executor would never start.
    fn get_poll_timeout(&self) -> Duration {
        POLL_TIMEOUT * (1 << self.missed_grant_count)
    }

    fn wake(&mut self, context: &mut Context) {
        if let Some(waker) = self.waker.take() {
            context.wakeups.wakers.push(waker);
        }
    }

    fn stall(&mut self, context: &mut Context) {
        match self.phase {
            Phase::Granted => self.missed_grant_count = (self.missed_grant_count + 1).min(8),
            Phase::Waiting => {}
            _ => return,
        }
        self.phase = Phase::Stalled;
        self.wake(context);
    }
}

/// Acquisitions, sorted by id.
pub(super) type AcquisitionQueue = VecDeque<Arc<Acquisition>>;

pub(super) fn insert_sorted(queue: &mut AcquisitionQueue, acquisition: Arc<Acquisition>) {
    match queue.back() {
        Some(last) if last.id > acquisition.id => {
            queue.insert(queue.partition_point(|other| other.id < acquisition.id), acquisition);
        }
        _ => queue.push_back(acquisition),
    }
}

pub(super) fn find_index(queue: &AcquisitionQueue, id: u64) -> Option<usize> {
    queue.binary_search_by_key(&id, |acquisition| acquisition.id).ok()
}
