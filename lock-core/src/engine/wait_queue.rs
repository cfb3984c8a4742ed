//! The local calls that wait for one key, and when and with which error each one times out.

use std::sync::Arc;

use super::Context;
use super::acquisition::{self, Acquisition, AcquisitionQueue};
use super::held_lease::HeldLease;
use super::timing::LIVENESS_CHECK_INTERVAL;
use crate::model::{
    BackendError, BackendErrorKind, ErrorKind, LockError, Mode, ProcessIdentity, Timestamp,
};

#[derive(Debug)]
pub(super) struct WaitQueue {
    pub(super) waiters: AcquisitionQueue,
    /// The result of the latest `Acquire`, unless it was granted.
    failed_attempt: Option<Box<FailedAttempt>>,
    /// Waiters below this id had arrived when the latest `Acquire` was sent.
    pub(super) attempted_id_limit: u64,
    /// Whether the latest `Acquire` got a response other than an error.
    was_attempt_answered: bool,
    /// A waiter's `max_wait` has elapsed, and it only waits for a response.
    has_overdue_waiter: bool,
    /// No waiter times out for lack of a response before this time.
    min_response_deadline: Timestamp,
    expire_at: Timestamp,
    liveness_check_at: Timestamp,
}

#[derive(Debug)]
struct FailedAttempt {
    mode: Mode,
    /// Waiters with this id or a higher one arrived later, and get an attempt of their own.
    acquisition_id_limit: u64,
    /// The holder, if the lock was busy.
    result: Result<Option<ProcessIdentity>, BackendError>,
}

/// What a timeout error depends on besides the queue itself.
pub(super) struct LockStatus<'a> {
    pub(super) leases: &'a [HeldLease],
    /// The calls are re-entrant, so only local calls can block them.
    pub(super) is_reentrant: bool,
    /// A response is late, or the latest one was an error.
    pub(super) is_backend_failing: bool,
}

pub(super) fn build_busy_error(key: &str, holder: Option<&ProcessIdentity>) -> LockError {
    let cause = match holder {
        Some(holder) => format!("held by {holder}"),
        None => "held by another client".into(),
    };
    LockError::new(ErrorKind::Busy, key, cause)
}

/// How many more holders in `mode` are compatible with the local holders.
pub(super) fn count_available_permits(leases: &[HeldLease], mode: Mode) -> usize {
    leases.iter().fold(mode.get_capacity() as usize, |available, lease| match lease.holders.len() {
        count if count == 0 || lease.options.mode == mode => available.saturating_sub(count),
        _ => 0,
    })
}

impl WaitQueue {
    pub(super) fn new() -> WaitQueue {
        WaitQueue {
            waiters: AcquisitionQueue::with_capacity(1),
            failed_attempt: None,
            attempted_id_limit: 0,
            was_attempt_answered: false,
            has_overdue_waiter: false,
            min_response_deadline: Timestamp::MIN,
            expire_at: Timestamp::MAX,
            liveness_check_at: Timestamp::MAX,
        }
    }

    pub(super) fn insert(&mut self, waiter: Arc<Acquisition>, now: Timestamp) {
        if self.waiters.is_empty() {
            self.liveness_check_at = now + LIVENESS_CHECK_INTERVAL;
            self.expire_at = self.liveness_check_at;
        }
        self.expire_at = self.expire_at.min(waiter.wait_deadline);
        acquisition::insert_sorted(&mut self.waiters, waiter);
    }

    /// After a response that decided the result of some waiters, and says nothing about the others.
    pub(super) fn record_decision(&mut self) {
        self.failed_attempt = None;
        self.record_response(true);
    }

    pub(super) fn record_failed_attempt(
        &mut self,
        mode: Mode,
        result: Result<Option<ProcessIdentity>, BackendError>,
    ) {
        self.record_response(result.is_ok());
        let acquisition_id_limit = self.attempted_id_limit;
        self.failed_attempt = Some(Box::new(FailedAttempt { mode, acquisition_id_limit, result }));
    }

    /// The backend will respond later, so earlier failures no longer decide any waiter's result.
    pub(super) fn postpone_timeouts(&mut self, min_response_deadline: Timestamp) {
        (self.failed_attempt, self.min_response_deadline) = (None, min_response_deadline);
    }

    fn get_response_deadline(&self, waiter: &Acquisition) -> Timestamp {
        waiter.get_response_deadline().max(self.min_response_deadline)
    }

    fn record_response(&mut self, was_answered: bool) {
        self.was_attempt_answered = was_answered;
        if self.has_overdue_waiter {
            self.expire_at = Timestamp::MIN;
        }
    }

    /// Removes the waiters for which `build_error` returns an error.
    pub(super) fn fail_waiters(
        &mut self,
        context: &mut Context,
        build_error: impl Fn(&Acquisition) -> Option<LockError>,
    ) {
        self.waiters.retain(|waiter| {
            build_error(waiter).map(|error| waiter.fail(error, context)).is_none()
        });
    }

    /// Fails the waiters that have timed out, and dequeues those that are no longer polled. One
    /// liveness check covers all waiters, so the delays of stalled waiters overlap.
    ///
    /// Returns whether an overdue waiter needs a new `Acquire` to determine its result.
    pub(super) fn expire_waiters(&mut self, status: &LockStatus, context: &mut Context) -> bool {
        let is_liveness_check = self.liveness_check_at <= context.now;
        if is_liveness_check {
            self.liveness_check_at = context.now + LIVENESS_CHECK_INTERVAL;
        }
        (self.expire_at, self.has_overdue_waiter) = (self.liveness_check_at, false);
        let (mut needs_attempt, mut is_behind_blocked_waiter) = (false, false);
        let mut waiters = std::mem::take(&mut self.waiters);
        waiters.retain(|waiter| {
            let mut deadline = waiter.wait_deadline;
            if deadline <= context.now {
                if let Some(error) =
                    self.build_timeout_error(waiter, status, is_behind_blocked_waiter, context)
                {
                    waiter.fail(error, context);
                    return false;
                }
                self.has_overdue_waiter = true;
                needs_attempt |= waiter.id >= self.attempted_id_limit;
                deadline = self.get_response_deadline(waiter);
            }
            if is_liveness_check && !waiter.probe_waiter(context) {
                return false;
            }
            self.expire_at = self.expire_at.min(deadline);
            is_behind_blocked_waiter |=
                self.failed_attempt.as_ref().is_some_and(|it| it.mode == waiter.options.mode);
            true
        });
        self.waiters = waiters;
        needs_attempt
    }

    /// For a waiter whose `max_wait` has elapsed. Returns `None` while its result is still unknown.
    fn build_timeout_error(
        &self,
        waiter: &Acquisition,
        status: &LockStatus,
        is_behind_blocked_waiter: bool,
        context: &Context,
    ) -> Option<LockError> {
        let (key, mode) = (&*waiter.key, waiter.options.mode);
        let is_blocked_locally = count_available_permits(status.leases, mode) == 0;
        if status.is_reentrant || (is_blocked_locally && !waiter.options.is_job()) {
            return Some(build_busy_error(key, Some(&context.config.process)));
        }
        let is_out_of_time = self.get_response_deadline(waiter) <= context.now;
        let attempt = self.failed_attempt.as_deref();
        let attempt = attempt.filter(|it| waiter.id < it.acquisition_id_limit || is_out_of_time);
        match attempt.map(|attempt| (&attempt.result, attempt.mode)) {
            Some((Err(error), _))
                if is_out_of_time || error.kind != BackendErrorKind::Interrupted =>
            {
                Some(error.to_lock_error(key))
            }
            Some((Ok(holder), attempted_mode))
                if !status.is_backend_failing
                    && (attempted_mode == mode || is_behind_blocked_waiter) =>
            {
                Some(build_busy_error(key, holder.as_ref()))
            }
            _ if !is_out_of_time => None,
            // Earlier waiters kept acquiring the lock until this one timed out.
            _ if self.was_attempt_answered && !status.is_backend_failing => {
                Some(build_busy_error(key, None))
            }
            _ => Some(BackendError::timeout(context.config.response_timeout).to_lock_error(key)),
        }
    }

    pub(super) fn get_next_deadline(&self) -> Timestamp {
        if self.waiters.is_empty() { Timestamp::MAX } else { self.expire_at }
    }
}
