//! Worker reports and their line format.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::workload::Workload;

/// Reads the monotonic clock, which all processes on the host share.
pub(crate) fn get_monotonic_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).expect("the clock is negative")
}

/// The version of the library that a worker uses.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Version {
    #[default]
    Current,
    Released,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WorkerIdentity {
    pub(crate) index: usize,
    pub(crate) version: Version,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CallOutcome {
    Success,
    Lost,
    Cancelled,
}

impl CallOutcome {
    const ALL: [Self; 3] = [Self::Success, Self::Lost, Self::Cancelled];
}

/// One execution of a locked body.
#[derive(Debug)]
pub(crate) struct Section {
    pub(crate) workload: Workload,
    pub(crate) outcome: CallOutcome,
    pub(crate) start: Duration,
    /// After a success, the end of the body. Otherwise a time just before its last poll, or before
    /// a blocking body last found its lease valid. It precedes `start` if that was the first.
    pub(crate) end: Duration,
    pub(crate) returned_at: Duration,
    /// Each key that it held, with its fence.
    pub(crate) fences: Vec<(String, u64)>,
    /// Set by the process that receives the report.
    pub(crate) worker: WorkerIdentity,
}

/// The start of a run of [`Workload::Job`].
#[derive(Debug)]
pub(crate) struct JobRun {
    pub(crate) called_at: Duration,
    pub(crate) started_at: Duration,
    /// The periods from the call to the start, one of which the run claimed.
    pub(crate) periods: RangeInclusive<u64>,
}

impl JobRun {
    fn parse(mut words: std::str::Split<'_, char>) -> Option<Self> {
        let mut parse_number = || words.next()?.parse::<u64>().ok();
        Some(Self {
            called_at: Duration::from_nanos(parse_number()?),
            started_at: Duration::from_nanos(parse_number()?),
            periods: parse_number()?..=parse_number()?,
        })
    }
}

/// One line of a worker's output.
pub(crate) enum Report {
    Section(Section),
    JobRun(JobRun),
    Busy,
    /// Contains the error message.
    Unavailable(String),
    LostBeforeStart,
    /// The worker is about to stop itself, after a handoff.
    Stalling,
    /// The worker's runtime has been blocked, and runs again.
    Unblocked {
        had_sender: bool,
    },
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let section = match self {
            Self::Section(section) => section,
            Self::JobRun(JobRun { called_at, started_at, periods }) => {
                let (called_ns, started_ns) = (called_at.as_nanos(), started_at.as_nanos());
                return write!(
                    out,
                    "run {called_ns} {started_ns} {} {}",
                    periods.start(),
                    periods.end()
                );
            }
            Self::Busy => return out.write_str("busy"),
            Self::Unavailable(message) => return write!(out, "unavailable {message}"),
            Self::LostBeforeStart => return out.write_str("lost"),
            Self::Stalling => return out.write_str("stalling"),
            Self::Unblocked { had_sender } => return write!(out, "unblocked {had_sender}"),
        };
        write!(out, "{} {}", section.workload as usize, section.outcome as usize)?;
        for time in [section.start, section.end, section.returned_at] {
            write!(out, " {}", time.as_nanos())?;
        }
        (section.fences.iter()).try_for_each(|(key, fence)| write!(out, " {key}={fence}"))
    }
}

impl Report {
    pub(crate) fn parse(line: &str, worker: WorkerIdentity) -> Option<Self> {
        let mut words = line.split(' ');
        let workload = match words.next()? {
            "run" => return JobRun::parse(words).map(Self::JobRun),
            "busy" => return Some(Self::Busy),
            "unavailable" => return Some(Self::Unavailable(line.split_once(' ')?.1.to_owned())),
            "lost" => return Some(Self::LostBeforeStart),
            "stalling" => return Some(Self::Stalling),
            "unblocked" => {
                return Some(Self::Unblocked { had_sender: words.next()?.parse().ok()? });
            }
            index => *Workload::ALL.get(index.parse::<usize>().ok()?)?,
        };
        let outcome = *CallOutcome::ALL.get(words.next()?.parse::<usize>().ok()?)?;
        let mut parse_time = || Some(Duration::from_nanos(words.next()?.parse().ok()?));
        let (start, end, returned_at) = (parse_time()?, parse_time()?, parse_time()?);
        let fences = words
            .map(|word| {
                let (key, fence) = word.split_once('=')?;
                Some((key.to_owned(), fence.parse().ok()?))
            })
            .collect::<Option<_>>()?;
        Some(Self::Section(Section { workload, outcome, start, end, returned_at, fences, worker }))
    }
}

/// The reports of all workers of one topology.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) sections: Vec<Section>,
    pub(crate) job_runs: Vec<JobRun>,
    pub(crate) success_count: usize,
    /// The part of `success_count` that workers of the released version reported.
    pub(crate) released_success_count: usize,
    pub(crate) busy_count: usize,
    pub(crate) unavailable_count: usize,
    pub(crate) lost_count: usize,
    pub(crate) stall_count: usize,
    pub(crate) block_count: usize,
    /// The part of `block_count` in which the client was sending from the blocked runtime.
    pub(crate) blocked_sender_count: usize,
    /// The last `Unavailable` message, for diagnosing a lack of progress.
    pub(crate) last_error: String,
}

impl History {
    pub(crate) fn count_sections(&self, workload: Workload) -> usize {
        self.sections.iter().filter(|section| section.workload == workload).count()
    }

    pub(crate) fn add(&mut self, report: Report) {
        match report {
            Report::Section(section) => {
                let is_success = section.outcome == CallOutcome::Success;
                let is_released = section.worker.version == Version::Released;
                self.success_count += usize::from(is_success);
                self.released_success_count += usize::from(is_success && is_released);
                self.lost_count += usize::from(section.outcome == CallOutcome::Lost);
                self.sections.push(section);
            }
            Report::JobRun(run) => self.job_runs.push(run),
            Report::Busy => self.busy_count += 1,
            Report::Unavailable(message) => {
                self.unavailable_count += 1;
                self.last_error = message;
            }
            Report::LostBeforeStart => self.lost_count += 1,
            Report::Stalling => self.stall_count += 1,
            Report::Unblocked { had_sender } => {
                self.block_count += 1;
                self.blocked_sender_count += usize::from(had_sender);
            }
        }
    }
}
