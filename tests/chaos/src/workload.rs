//! The lock usage patterns that workers run.

use std::time::Duration;

use fastrand::Rng;

use crate::topology::Topology;

pub(crate) const LEASE: Duration = Duration::from_secs(1);
/// The lease of [`Workload::Long`] and [`Workload::LongBlocking`].
pub(crate) const LONG_LEASE: Duration = Duration::from_secs(8);
pub(crate) const JOB_PERIOD: Duration = Duration::from_secs(1);
pub(crate) const MIN_HOLD_KEY: &str = "job";
pub(crate) const PERMIT_COUNT: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Workload {
    /// `try_lock` on keys that are mostly free, and spread over every shard.
    Try,
    Run,
    Attribute,
    Guard,
    Blocking,
    /// Re-enters its lock inside the body.
    Nested,
    SeveralKeys,
    /// Cancelled after a random delay.
    Cancelled,
    MinHold,
    /// Almost always inside a body when a fault is injected.
    Slow,
    /// Depends on renewals, with a lease longer than a failover.
    Long,
    /// Cannot be cancelled, and almost always gets its lock by a handoff.
    LongBlocking,
    Writer,
    Reader,
    Permit,
    /// Runs once per [`JOB_PERIOD`].
    Job,
    /// A term of an elected leader.
    Leader,
}

impl Workload {
    pub(crate) const ALL: [Self; 17] = [
        Self::Try,
        Self::Run,
        Self::Attribute,
        Self::Guard,
        Self::Blocking,
        Self::Nested,
        Self::SeveralKeys,
        Self::Cancelled,
        Self::MinHold,
        Self::Slow,
        Self::Long,
        Self::LongBlocking,
        Self::Writer,
        Self::Reader,
        Self::Permit,
        Self::Job,
        Self::Leader,
    ];

    /// A quorum has exclusive locks only, and no run records.
    pub(crate) fn list_supported(topology: Topology) -> Vec<Self> {
        let is_supported = |workload: &Self| {
            topology != Topology::Quorum || (workload.is_exclusive() && *workload != Self::Job)
        };
        Self::ALL.into_iter().filter(is_supported).collect()
    }

    pub(crate) fn is_exclusive(self) -> bool {
        !matches!(self, Self::Reader | Self::Permit)
    }

    /// Whether the progress check requires every worker to complete this workload.
    pub(crate) fn requires_progress(self) -> bool {
        !matches!(
            self,
            Self::Cancelled
                | Self::Slow
                | Self::Long
                | Self::LongBlocking
                | Self::Job
                | Self::Leader
        )
    }

    /// The number of tasks per worker that run this workload.
    pub(crate) fn get_task_count(self, try_tasks: usize) -> usize {
        match self {
            Self::Try => try_tasks,
            // These have their own loops.
            Self::Job | Self::Leader => 0,
            Self::Run | Self::Slow | Self::Reader | Self::Permit => 2,
            _ => 1,
        }
    }

    pub(crate) fn lease(self) -> Duration {
        if matches!(self, Self::Long | Self::LongBlocking) { LONG_LEASE } else { LEASE }
    }

    /// The mean delay between one task's calls.
    pub(crate) fn get_pause_ms(self, configured_ms: u64) -> u64 {
        // Long enough for a quorum's polling waiters, and short enough to keep the key contended.
        if self == Self::LongBlocking { 100 } else { configured_ms }
    }

    pub(crate) fn choose_keys(self, rng: &mut Rng) -> Vec<String> {
        match self {
            Self::Try => vec![format!("order:{}", rng.u8(..))],
            Self::MinHold => vec![MIN_HOLD_KEY.to_owned()],
            Self::Slow => vec![format!("report:{}", rng.u8(..3))],
            Self::Long => vec!["leader".to_owned()],
            Self::LongBlocking => vec!["migration".to_owned()],
            Self::Writer | Self::Reader => vec!["document".to_owned()],
            Self::Job => vec!["invoices".to_owned()],
            Self::Leader => vec!["election".to_owned()],
            Self::Permit => vec!["pool".to_owned()],
            _ => {
                let mut accounts = [0, 1, 2, 3];
                rng.shuffle(&mut accounts);
                let count = if self == Self::SeveralKeys { 2 } else { 1 };
                let name = |number: &u8| format!("account:{number}");
                accounts[..count].iter().map(name).collect()
            }
        }
    }

    /// Chooses a random body duration.
    pub(crate) fn choose_body_duration(self, rng: &mut Rng) -> Duration {
        Duration::from_millis(match self {
            Self::Slow => rng.u64(..1_500),
            Self::Long => rng.u64(..5_000),
            Self::Job => rng.u64(..300),
            Self::LongBlocking => rng.u64(100..400),
            Self::Reader | Self::Permit => rng.u64(10..60),
            _ if rng.u8(..200) == 0 => 40,
            _ => rng.u64(..2),
        })
    }
}
