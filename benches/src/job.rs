//! The line protocol between the harness and a driver process.
//!
//! A job is one line, `<workload> <lock> <url> <data URL> <key> <client count> <parameters>`, with
//! the integer parameters in the order of the [`Workload`] fields. The reply is one line: `ok
//! <integers>` or `error <message>`. A driver prints `ok` once when it is ready, and exits at end
//! of input. Times in replies are in microseconds, and timestamps count from the Unix epoch. The
//! Java driver also accepts the line `disconnect`, which closes its clients.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Error, Result, bail};

use crate::implementation::LockVariant;

/// Separates the servers of a quorum in a job's URL.
pub(crate) const QUORUM_SEPARATOR: &str = "|";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Job {
    pub(crate) workload: Workload,
    pub(crate) lock: LockVariant,
    pub(crate) url: String,
    /// The Redis that stores the counter of a `Contended` job.
    pub(crate) data_url: String,
    /// The key, or the key prefix.
    pub(crate) key: String,
    /// The number of independent clients. They connect before the timing starts, and are reused by
    /// the next job with the same URL. Only the Java driver and `Burst` accept more than one.
    pub(crate) client_count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KeyScope {
    /// A new key for each cycle.
    Cycle,
    /// One key for each task.
    Task,
    /// One key for all tasks.
    Process,
}

/// `task_count` is per client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Workload {
    /// Each task acquires and releases in a loop. Replies with the cycle count, and the start and
    /// end timestamps.
    Cycles { key_scope: KeyScope, task_count: u64, duration_ms: u64 },
    /// Starts cycles on new keys as a Poisson process, regardless of earlier ones. Replies with the
    /// latency of each.
    OpenLoop { calls_per_second: u64, duration_ms: u64 },
    /// Each task acquires the key, increments `<key>counter` with `GET` and `SET`, sleeps for
    /// `hold_ms`, releases, and sleeps for `hold_ms / 4`. Replies with the number of stalled calls,
    /// then for each critical section the client's index and the request, start and end timestamps.
    Contended { task_count: u64, duration_ms: u64, hold_ms: u64 },
    /// Each task holds the key once, for `hold_ms`. Replies with the number of failed calls, and
    /// the start and end timestamps.
    Burst { task_count: u64, hold_ms: u64 },
    /// Starts to acquire and release the key periodically, in the background.
    StartProbe,
    /// Replies with the number of the probe's failed calls, and its maximum latency.
    StopProbe,
    /// Acquires and holds `count` locks.
    Hold { count: u64, lease_ms: u64 },
    /// Releases the held locks. Replies with the number that were lost.
    Release,
    /// Lists the locks with the key prefix. Replies with their count and the elapsed time.
    List,
    /// Starts `count` distinct `once_per` jobs concurrently. Replies with the elapsed time.
    DueJobs { count: u64 },
    /// Calls a `once_per` job `count` times in sequence. Replies with the number of skipped calls
    /// and the median duration of a call.
    RepeatedJob { count: u64 },
}

impl Workload {
    /// Has no effect on a workload without a `duration_ms`.
    pub(crate) fn with_duration(mut self, duration: Duration) -> Self {
        if let Self::Cycles { duration_ms, .. }
        | Self::OpenLoop { duration_ms, .. }
        | Self::Contended { duration_ms, .. } = &mut self
        {
            *duration_ms = duration.as_millis() as u64;
        }
        self
    }
}

impl Job {
    pub(crate) fn with_workload(&self, workload: Workload) -> Self {
        Self { workload, ..self.clone() }
    }

    pub(crate) fn format_counter_key(&self) -> String {
        format!("{}counter", self.key)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, numbers) = match self.workload {
            Workload::Cycles { key_scope, task_count, duration_ms } => {
                let name = match key_scope {
                    KeyScope::Cycle => "key-per-cycle",
                    KeyScope::Task => "key-per-task",
                    KeyScope::Process => "key-per-process",
                };
                (name, vec![task_count, duration_ms])
            }
            Workload::OpenLoop { calls_per_second, duration_ms } => {
                ("open-loop", vec![calls_per_second, duration_ms])
            }
            Workload::Contended { task_count, duration_ms, hold_ms } => {
                ("contended", vec![task_count, duration_ms, hold_ms])
            }
            Workload::Burst { task_count, hold_ms } => ("burst", vec![task_count, hold_ms]),
            Workload::StartProbe => ("start-probe", vec![]),
            Workload::StopProbe => ("stop-probe", vec![]),
            Workload::Hold { count, lease_ms } => ("hold", vec![count, lease_ms]),
            Workload::Release => ("release", vec![]),
            Workload::List => ("list", vec![]),
            Workload::DueJobs { count } => ("due-jobs", vec![count]),
            Workload::RepeatedJob { count } => ("repeated-job", vec![count]),
        };
        let Self { lock, url, data_url, key, client_count, .. } = self;
        write!(f, "{name} {lock} {url} {data_url} {key} {client_count}")?;
        numbers.iter().try_for_each(|number| write!(f, " {number}"))
    }
}

impl FromStr for Job {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        let fields: Vec<&str> = line.splitn(7, ' ').collect();
        let [name, lock, url, data_url, key, client_count, ref rest @ ..] = fields[..] else {
            bail!("expected at least 6 fields in job {line:?}");
        };
        let workload = match (name, &parse_numbers(&rest.concat())?[..]) {
            ("key-per-cycle", &[task_count, duration_ms]) => {
                Workload::Cycles { key_scope: KeyScope::Cycle, task_count, duration_ms }
            }
            ("key-per-task", &[task_count, duration_ms]) => {
                Workload::Cycles { key_scope: KeyScope::Task, task_count, duration_ms }
            }
            ("key-per-process", &[task_count, duration_ms]) => {
                Workload::Cycles { key_scope: KeyScope::Process, task_count, duration_ms }
            }
            ("open-loop", &[calls_per_second, duration_ms]) => {
                Workload::OpenLoop { calls_per_second, duration_ms }
            }
            ("contended", &[task_count, duration_ms, hold_ms]) => {
                Workload::Contended { task_count, duration_ms, hold_ms }
            }
            ("burst", &[task_count, hold_ms]) => Workload::Burst { task_count, hold_ms },
            ("start-probe", []) => Workload::StartProbe,
            ("stop-probe", []) => Workload::StopProbe,
            ("hold", &[count, lease_ms]) => Workload::Hold { count, lease_ms },
            ("release", []) => Workload::Release,
            ("list", []) => Workload::List,
            ("due-jobs", &[count]) => Workload::DueJobs { count },
            ("repeated-job", &[count]) => Workload::RepeatedJob { count },
            _ => bail!("unknown workload {name:?}, or wrong parameter count in job {line:?}"),
        };
        Ok(Self {
            workload,
            lock: lock.parse()?,
            url: url.to_owned(),
            data_url: data_url.to_owned(),
            key: key.to_owned(),
            client_count: client_count.parse()?,
        })
    }
}

pub(crate) fn parse_numbers(text: &str) -> Result<Vec<u64>> {
    let numbers = text.split_whitespace().map(str::parse);
    Ok(numbers.collect::<Result<_, _>>()?)
}
