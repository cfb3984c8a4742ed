//! `tracing` events and, with the `metrics` feature, metrics.

use std::sync::Arc;
use std::time::Duration;

use crate::model::{
    ErrorKind, LockError, Operation, OperationKind, Response, RunOutcome, Timestamp,
};
use crate::sync::{Mutex, lock};

pub(crate) const TARGET: &str = "lock_core";

/// Names a lock in metrics. It is never a rendered key, whose cardinality is unbounded.
pub(crate) type Label = &'static str;

pub(crate) fn record_acquisition(label: Label, key: &str, fence: u64, waited: Duration) {
    tracing::debug!(target: TARGET, key, fence, ?waited, "lock acquired");
    increment_outcome(label, "acquired");
    record_duration("lock_wait_seconds", label, || waited);
}

pub(crate) fn record_failure(label: Label, error: &LockError, waited: Duration) {
    let (outcome, message) = match error.kind() {
        ErrorKind::Busy => ("busy", "lock busy"),
        ErrorKind::Unavailable => ("unavailable", "lock unavailable"),
        ErrorKind::Invalid => ("invalid", "lock request invalid"),
        ErrorKind::Lost => return record_loss(label, error),
    };
    tracing::debug!(target: TARGET, key = error.key(), %error, ?waited, "{message}");
    increment_outcome(label, outcome);
    record_duration("lock_wait_seconds", label, || waited);
}

pub(crate) fn record_loss(label: Label, error: &LockError) {
    tracing::warn!(target: TARGET, key = error.key(), %error, "lock lost");
    increment_outcome(label, "lost");
}

pub(crate) fn record_hold_time(label: Label, measure: impl FnOnce() -> Duration) {
    record_duration("lock_hold_seconds", label, measure);
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn record_run(label: Label, outcome: RunOutcome) {
    #[cfg(feature = "metrics")]
    {
        let name = match outcome {
            RunOutcome::Succeeded => "succeeded",
            RunOutcome::Failed => "failed",
            RunOutcome::Running | RunOutcome::Abandoned => "abandoned",
        };
        metrics::counter!("lock_job_runs_total", "lock" => label, "outcome" => name).increment(1);
        if outcome == RunOutcome::Succeeded {
            let unix_time = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
            metrics::gauge!("lock_job_last_success_timestamp_seconds", "lock" => label)
                .set(unix_time);
        }
    }
}

/// Logs the backend errors that no caller may ever see, because leases and waits outlast them.
#[derive(Default)]
pub(crate) struct ErrorLogger {
    server_name: &'static str,
    outage: Mutex<Outage>,
    /// The cause of the last warning about a renewal or release, and when it was logged.
    last_warning: Mutex<Option<(Arc<str>, Timestamp)>>,
}

#[derive(Default)]
struct Outage {
    last_failure_at: Timestamp,
    log_at: Timestamp,
}

impl ErrorLogger {
    pub(crate) fn new(server_name: &'static str) -> ErrorLogger {
        ErrorLogger { server_name, ..ErrorLogger::default() }
    }

    /// Emits at most one event for a batch.
    pub(crate) fn log_failures(&self, batch: &[Operation], responses: &[Response], now: Timestamp) {
        let mut failures = batch.iter().zip(responses).filter_map(|(operation, response)| {
            let error = response.as_error()?;
            let is_unreported = match operation.kind {
                OperationKind::Renew { .. } | OperationKind::Acquire { is_waiting: true, .. } => {
                    true
                }
                // After any other error, a retry usually succeeds.
                OperationKind::Release { .. } => error.is_permanent(),
                _ => false,
            };
            is_unreported.then_some((operation, error))
        });
        let Some((operation, error)) = failures.next() else { return };
        let (key, cause) = (&*operation.key, &*error.message);
        if operation.kind.is_acquire() {
            if lock(&self.outage).record_failure(operation.metadata.sent_at, now) {
                tracing::warn!(target: TARGET, key, cause, "locks are waiting for {}", self.server_name);
            }
        } else if self.record_warning(&error.message, now) {
            let others = failures.filter(|(other, _)| !other.kind.is_acquire()).count();
            let action = if operation.kind.is_renewal() { "renewal" } else { "release" };
            tracing::warn!(target: TARGET, key, others, cause, "lock {action} failed");
        }
    }

    /// Returns whether to log. Retries would otherwise repeat one warning ten times a second.
    fn record_warning(&self, cause: &Arc<str>, now: Timestamp) -> bool {
        const REPEAT_INTERVAL: Duration = Duration::from_secs(10);
        let mut last_warning = lock(&self.last_warning);
        let is_repeat = last_warning
            .as_ref()
            .is_some_and(|(last, at)| last == cause && now - *at < REPEAT_INTERVAL);
        if !is_repeat {
            *last_warning = Some((Arc::clone(cause), now));
        }
        !is_repeat
    }
}

impl Outage {
    /// Returns whether to log. Most outages are one broken connection, and end immediately.
    fn record_failure(&mut self, sent_at: Timestamp, now: Timestamp) -> bool {
        /// Failures further apart than this belong to different outages.
        const MAX_FAILURE_GAP: Duration = Duration::from_millis(1500);
        const MIN_DURATION: Duration = Duration::from_secs(1);
        const LOG_INTERVAL: Duration = Duration::from_secs(30);
        if sent_at - self.last_failure_at > MAX_FAILURE_GAP {
            self.log_at = self.log_at.max(sent_at + MIN_DURATION);
        }
        self.last_failure_at = now;
        let should_log = self.log_at <= now;
        if should_log {
            self.log_at = now + LOG_INTERVAL;
        }
        should_log
    }
}

cfg_select! {
    feature = "metrics" => {
        fn increment_outcome(label: Label, outcome: &'static str) {
            metrics::counter!("lock_outcomes_total", "lock" => label, "outcome" => outcome).increment(1);
        }

        fn record_duration(name: &'static str, label: Label, measure: impl FnOnce() -> Duration) {
            metrics::histogram!(name, "lock" => label).record(measure());
        }
    }
    _ => {
        fn increment_outcome(_: Label, _: &str) {}

        fn record_duration(_: &str, _: Label, _: impl FnOnce() -> Duration) {}
    }
}
