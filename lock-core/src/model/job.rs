//! Jobs that run once for each period or tick, and the record of their last run.

use std::time::{Duration, SystemTime};

use uuid::Uuid;

use super::{EntryId, ProcessIdentity};

/// How a run of a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RunOutcome {
    /// It has not ended, and still holds the lock.
    Running,
    /// It completed without an error.
    Succeeded,
    /// It returned `Err`, panicked or exited with a nonzero code.
    Failed,
    /// It lost the lock or was cancelled, or its process died.
    Abandoned,
}

/// The period or tick that a run has consumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RunSchedule {
    /// A period of [`once_per`](crate::Request::once_per).
    Period {
        /// The length of the period.
        length: Duration,
        /// A multiple of `length` since the Unix epoch.
        start: SystemTime,
    },
    /// A value of [`tick`](crate::Request::tick).
    Tick(u64),
}

/// The last run of a job. Times are on the server's clock.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunInfo {
    /// The lock's name, without the prefix.
    pub key: String,
    /// The period or tick of the run.
    pub schedule: RunSchedule,
    /// When it acquired the lock.
    pub started_at: SystemTime,
    /// `None` while it runs, and if its process never reported its end.
    pub ended_at: Option<SystemTime>,
    /// The host name of its process.
    pub host: String,
    /// The id of its process.
    pub pid: u32,
    /// How it ended.
    pub outcome: RunOutcome,
    /// The value given to [`Lease::set_exit_code`](crate::Lease::set_exit_code), which `lockctl run` calls.
    pub exit_code: Option<i32>,
    /// The end of the last run that succeeded: this one or an earlier one.
    pub last_success_at: Option<SystemTime>,
    /// Whether a whole period has passed without a run. Always `false` for a tick.
    pub is_overdue: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobSchedule {
    Period(Duration),
    Tick(u64),
}

/// What an operation does to the run record of its key, atomically with its effect on the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RunOperation {
    /// With `Acquire`: a grant starts a run. If the period or tick is consumed, the entry is removed.
    Claim { schedule: JobSchedule, retry_failed: bool },
    /// With `Release`: ends the entry's run, if that is still the last one.
    Finish(RunEnd),
    /// With `Inspect`: returns the last run.
    Fetch,
    /// With `Inspect`: deletes the run record.
    Reset,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RunEnd {
    /// `None` if the body never started, which undoes the claim.
    pub(crate) outcome: Option<RunOutcome>,
    pub(crate) exit_code: Option<i32>,
}

/// A run as it is stored. Times are in ms since the Unix epoch.
#[derive(Clone, Debug)]
pub(crate) struct StoredRun {
    pub(crate) entry: (Uuid, EntryId),
    pub(crate) outcome: RunOutcome,
    pub(crate) schedule: JobSchedule,
    pub(crate) started_ms: u64,
    pub(crate) ended_ms: Option<u64>,
    pub(crate) exit_code: Option<i32>,
    pub(crate) last_success_ms: Option<u64>,
    pub(crate) process: ProcessIdentity,
}

impl StoredRun {
    pub(crate) fn describe(&self, key: &str, now_ms: u64) -> RunInfo {
        let convert = |time_ms| SystemTime::UNIX_EPOCH + Duration::from_millis(time_ms);
        let (schedule, is_overdue) = match self.schedule {
            JobSchedule::Tick(tick) => (RunSchedule::Tick(tick), false),
            JobSchedule::Period(length) => {
                let length_ms = length.as_millis() as u64;
                let start_ms = self.started_ms - self.started_ms % length_ms;
                (
                    RunSchedule::Period { length, start: convert(start_ms) },
                    start_ms + 2 * length_ms <= now_ms,
                )
            }
        };
        RunInfo {
            key: key.into(),
            schedule,
            started_at: convert(self.started_ms),
            ended_at: self.ended_ms.map(convert),
            host: self.process.host.clone(),
            pid: self.process.pid,
            outcome: self.outcome,
            exit_code: self.exit_code,
            last_success_at: self.last_success_ms.map(convert),
            is_overdue,
        }
    }
}
