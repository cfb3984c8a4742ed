//! How the state of a key handles responses and events from the backend.

use super::key_state::KeyState;
use super::pending_acquire::{DeferredEvent, QueuedResponse};
use super::timing::{self, RECHECK_INTERVAL, REQUEST_DEADLINE_MARGIN, RETRY_DELAY};
use super::{Context, LossReason};
use crate::model::{
    BackendError, BackendErrorKind, EntryId, Grant, LockError, Mode, Operation, OperationKind,
    Response, Timestamp, backoff,
};

impl KeyState {
    pub(super) fn handle_response(
        &mut self,
        operation: &Operation,
        response: Response,
        context: &mut Context,
    ) {
        // An expired lease is revoked first, so that no late response can extend it.
        if self.leases.iter().any(|lease| lease.get_earliest_deadline() <= context.now) {
            self.advance(context);
        }
        match operation.kind {
            OperationKind::Renew { .. } => {
                return self.handle_renew_response(operation, response, context);
            }
            OperationKind::Watch => {
                return self.handle_watch_response(operation, response, context);
            }
            _ => {}
        }
        self.in_flight_count -= 1;
        let result = match operation.kind {
            OperationKind::Acquire { mode, .. } => {
                return self.handle_acquire_response(operation, mode, response, context);
            }
            OperationKind::Resize { .. } => {
                self.handle_resize_response(operation, &response, context)
            }
            _ => self.handle_release_response(operation, &response, context.now),
        };
        match &response {
            // The callers wait for the retry.
            Response::Failed(error) if self.record_failure(operation, error) => return,
            Response::Failed(_) => self.retry_at = context.now + RETRY_DELAY,
            _ => self.failing_since = None,
        }
        self.release_waiters.complete(operation, result, context);
    }

    /// Returns whether to retry immediately. A connection that was closed while idle is only
    /// noticed by a failed request, so the first interruption is not a reason to back off.
    fn record_failure(&mut self, operation: &Operation, error: &BackendError) -> bool {
        let sent_at = operation.metadata.sent_at;
        *self.failing_since.get_or_insert(sent_at) == sent_at
            && error.kind == BackendErrorKind::Interrupted
    }

    fn handle_acquire_response(
        &mut self,
        operation: &Operation,
        mode: Mode,
        response: Response,
        context: &mut Context,
    ) {
        let Some(pending) = &mut self.pending_acquire else { return };
        let (now, sent_at) = (context.now, operation.metadata.sent_at);
        let result = match response {
            Response::Granted(grant)
                if let Some(lease) = pending.accept_grant(grant, sent_at, context) =>
            {
                self.failing_since = None;
                return self.add_lease(lease);
            }
            Response::Granted(_) => {
                let message = format!(
                    "acquire took {} ms, leaving less than one third of the {} ms lease; increase `expire`",
                    (now - sent_at).as_millis(),
                    pending.options.lease_ms,
                );
                Err(BackendError::new(BackendErrorKind::Interrupted, message).into_indeterminate())
            }
            Response::Queued { fencing_token, holder, recheck_after } => {
                pending.last_queued = Some(QueuedResponse { fencing_token, sent_at });
                (self.acquire_at, self.rejection_count) =
                    (now + recheck_after.min(RECHECK_INTERVAL), 0);
                Ok(holder)
            }
            Response::Busy { ref holder } | Response::QueueFull { ref holder } => {
                // The next attempt uses a new entry id, so no cleanup of this one can remove it.
                pending.last_queued = None;
                self.rejection_count = self.rejection_count.saturating_add(1);
                self.acquire_at = match pending.deferred_event {
                    Some(_) => Timestamp::MIN,
                    None if matches!(response, Response::QueueFull { .. }) => {
                        now + timing::compute_full_queue_backoff(self.rejection_count, now)
                    }
                    None => now + timing::compute_poll_backoff(self.rejection_count, now),
                };
                self.withdraw_acquire(context);
                Ok(holder.clone())
            }
            Response::AlreadyRun { next_period_in } => {
                let (options, id_limit) =
                    (pending.options.clone(), self.wait_queue.attempted_id_limit);
                (pending.last_queued, self.failing_since, self.acquire_at) =
                    (None, None, Timestamp::MIN);
                self.withdraw_acquire(context);
                self.wait_queue.record_decision();
                return self.wait_queue.fail_waiters(context, |waiter| {
                    let is_covered = waiter.options == options && waiter.id < id_limit;
                    is_covered.then(|| LockError::already_run(&waiter.key, next_period_in))
                });
            }
            Response::Failed(error) => Err(error),
            _ => {
                let message = "the response to an acquire has the wrong type";
                Err(BackendError::new(BackendErrorKind::Rejected, message).into_indeterminate())
            }
        };
        match &result {
            Ok(_) => self.failing_since = None,
            Err(error) => self.handle_acquire_failure(operation, mode, error, context),
        }
        let is_handled = |error: &BackendError| error.is_permanent() || error.is_starting();
        if !result.as_ref().is_err_and(is_handled) {
            self.wait_queue.record_failed_attempt(mode, result);
        }
    }

    fn handle_acquire_failure(
        &mut self,
        operation: &Operation,
        mode: Mode,
        error: &BackendError,
        context: &mut Context,
    ) {
        let (now, sent_at) = (context.now, operation.metadata.sent_at);
        if let Some(pending) = self.pending_acquire.as_mut().filter(|_| error.is_indeterminate) {
            let deadline = sent_at + context.config.response_timeout + REQUEST_DEADLINE_MARGIN;
            pending.late_acquire_deadline = Some(deadline);
        }
        self.acquire_at = Timestamp::MIN;
        let should_retry_immediately = self.record_failure(operation, error);
        if let BackendErrorKind::Starting(remaining) = error.kind {
            self.withdraw_acquire(context);
            self.acquire_backoff_end = now + remaining;
            self.wait_queue.postpone_timeouts(now + remaining + context.config.response_timeout);
        } else if error.is_permanent() {
            self.wait_queue.fail_waiters(context, |waiter| {
                (waiter.options.mode == mode).then(|| error.to_lock_error(&waiter.key))
            });
        } else if should_retry_immediately {
            // The entry keeps its queue position.
        } else if error.is_indeterminate {
            // The entry may hold the lock. Retrying would restart a lease that this client cannot
            // use, and block all other clients.
            self.withdraw_acquire(context);
            self.acquire_backoff_end = now + timing::compute_withdrawal_backoff(now - sent_at, now);
        } else {
            let failing_since = self.failing_since.unwrap_or(now);
            self.acquire_backoff_end =
                now + backoff::compute_outage_backoff(now - failing_since, now);
        }
    }

    fn handle_release_response(
        &mut self,
        operation: &Operation,
        response: &Response,
        now: Timestamp,
    ) -> Result<(), LossReason> {
        let releases = &mut self.pending_releases;
        let Some(index) = releases.iter().position(|it| it.entry_id == operation.entry_id) else {
            return Ok(());
        };
        let release = &mut releases[index];
        let was_lost = matches!(response, Response::NotFound) && now < release.lease_deadline;
        let needs_repeat = match response {
            Response::Failed(error) => release.handle_failure(error, now),
            _ => release.handle_success(operation.metadata.sent_at),
        };
        if !needs_repeat {
            releases.swap_remove(index);
        }
        if was_lost { Err(LossReason::EntryMissing) } else { Ok(()) }
    }

    fn handle_resize_response(
        &mut self,
        operation: &Operation,
        response: &Response,
        context: &mut Context,
    ) -> Result<(), LossReason> {
        let lease = self.leases.iter_mut().find(|lease| lease.entry_id == operation.entry_id);
        match (lease, response) {
            (Some(lease), Response::NotFound) => {
                lease.revoke_immediately(LossReason::EntryMissing, context);
                return Err(LossReason::EntryMissing);
            }
            (Some(lease), Response::Failed(_)) => lease.needs_resize = true,
            _ => {}
        }
        Ok(())
    }

    fn handle_renew_response(
        &mut self,
        operation: &Operation,
        response: Response,
        context: &mut Context,
    ) {
        let OperationKind::Renew { min_hold, merge, .. } = operation.kind else { return };
        // Without a lease, its release has started, and may be what this renewal observed.
        let Some(lease) = self.leases.iter_mut().find(|it| it.entry_id == operation.entry_id)
        else {
            return;
        };
        let (sent_at, pending_merge) = (operation.metadata.sent_at, lease.get_entry_merge());
        match response {
            Response::Failed(_) => lease.retry_renewal(context.now),
            // For an earlier merge, it may only mean that the source entry was gone.
            Response::NotFound if merge.is_none() || merge == pending_merge => {
                lease.revoke_immediately(LossReason::EntryMissing, context);
            }
            // A renewal from before a merge does not cover the holders that have moved here.
            Response::Done if pending_merge.is_none() || merge == pending_merge => {
                lease.confirm_renewal(sent_at, sent_at + min_hold, context);
            }
            _ => {}
        }
    }

    fn handle_watch_response(
        &mut self,
        operation: &Operation,
        response: Response,
        context: &Context,
    ) {
        let Some(lease) = self.leases.iter_mut().find(|it| it.entry_id == operation.entry_id)
        else {
            return;
        };
        match response {
            Response::Watching { min_interval } => {
                lease.watch_at = lease.watch_at.max(operation.metadata.sent_at + min_interval);
            }
            Response::Failed(error) => {
                let is_unsupported =
                    error.is_permanent() || error.kind == BackendErrorKind::Unsupported;
                let delay = if is_unsupported {
                    timing::UNSUPPORTED_WATCH_RETRY_DELAY
                } else {
                    RETRY_DELAY
                };
                (lease.needs_watch, lease.watch_at) = (true, context.now + delay);
            }
            _ => lease.renew_now(),
        }
    }

    pub(super) fn handle_change(&mut self) {
        self.leases.iter_mut().for_each(|lease| lease.needs_watch = true);
    }

    pub(super) fn handle_handoff(&mut self, entry_id: EntryId, grant: Option<Grant>) {
        if let Some(pending) = self.pending_acquire.as_mut().filter(|it| it.entry_id == entry_id) {
            pending.deferred_event =
                Some(grant.map_or(DeferredEvent::Recheck, DeferredEvent::Handoff));
        }
    }

    pub(super) fn handle_force_release(&mut self, entry_id: EntryId, context: &mut Context) {
        let lease = self.leases.iter_mut().find(|lease| {
            lease.entry_id == entry_id
                || lease.get_entry_merge().is_some_and(|it| it.source_id == entry_id)
        });
        match lease {
            Some(lease) => lease.revoke_immediately(LossReason::ForceReleased, context),
            // The event may have overtaken the response that grants the lock.
            None => self.handle_handoff(entry_id, None),
        }
    }

    pub(super) fn handle_reconnection(&mut self, context: &mut Context) {
        if self.is_reentrant() {
            return;
        }
        for lease in &mut self.leases {
            lease.renew_now();
            if context.config.supports_watch {
                lease.needs_watch = true;
                lease.watch_at = lease.watch_at.min(context.now + timing::MIN_WATCH_INTERVAL);
            }
        }
        for release in self.pending_releases.iter_mut().filter(|release| !release.is_confirmed) {
            release.send_at = Timestamp::MIN;
        }
        self.acquire_backoff_end = Timestamp::MIN;
        if let Some(pending) = &mut self.pending_acquire {
            pending.deferred_event = Some(DeferredEvent::Recheck);
        }
    }
}
