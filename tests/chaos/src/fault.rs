//! The kinds of fault, and what each may do to a lock.

use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;

use crate::topology::{Backend, Topology};
use crate::workload::{LEASE, LONG_LEASE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(crate) enum Fault {
    KillWorker,
    StopWorker,
    StallAfterHandoff,
    BlockRuntime,
    CutConnections,
    Delay,
    BlackHole,
    PartitionWorker,
    ScriptFlush,
    DeleteKeys,
    FlushAll,
    RestartEmpty,
    KillPrimary,
    StopPrimary,
    KillReplica,
    StopReplica,
    LoadReplica,
    Failover,
    MigrateSlot,
    CrashServers,
    RestartPooler,
    KillLeader,
    StopLeader,
    KillFollower,
    StopFollower,
    PartitionFollower,
    /// `kill-worker` or `stop-worker` during a fault of the servers or the network
    TwoAtOnce,
}

/// The time from the injection of a fault until the deployment was restored.
#[derive(Debug)]
pub(crate) struct FaultWindow {
    pub(crate) start: Duration,
    pub(crate) end: Duration,
}

/// The faults that the checker must allow for.
#[derive(Default)]
pub(crate) struct FaultLog {
    /// For these, `end` is when every worker had acquired a lock after the last key was deleted.
    pub(crate) deletions: Vec<FaultWindow>,
    /// Whether a holder may learn of a deletion only at its next renewal.
    pub(crate) has_silent_deletions: bool,
    /// The faults for which [`Fault::loses_data`] holds.
    pub(crate) data_losses: Vec<FaultWindow>,
    /// The faults for which [`Fault::may_end_long_lease`] holds.
    pub(crate) lease_ending_faults: Vec<FaultWindow>,
}

impl Fault {
    /// The faults that `TwoAtOnce` combines with a worker's. A stopped worker cannot be notified of
    /// a deletion or an empty restart, so those are absent.
    pub(crate) const COMBINABLE: [Self; 12] = [
        Self::CutConnections,
        Self::Delay,
        Self::BlackHole,
        Self::ScriptFlush,
        Self::KillPrimary,
        Self::StopPrimary,
        Self::KillReplica,
        Self::Failover,
        Self::MigrateSlot,
        Self::CrashServers,
        Self::KillLeader,
        Self::KillFollower,
    ];

    pub(crate) fn targets_worker(self) -> bool {
        matches!(
            self,
            Self::KillWorker | Self::StopWorker | Self::StallAfterHandoff | Self::BlockRuntime
        )
    }

    pub(crate) fn applies_to(self, topology: Topology) -> bool {
        let is_redis = topology.backend() == Backend::Redis;
        // Other topologies cover the common faults, which leaves these time for their failovers.
        let has_common_faults =
            !matches!(topology, Topology::Replicated | Topology::PostgresStandby);
        match self {
            Self::CutConnections | Self::TwoAtOnce => true,
            Self::KillWorker
            | Self::StopWorker
            | Self::StallAfterHandoff
            | Self::BlockRuntime
            | Self::Delay => has_common_faults,
            Self::BlackHole => !topology.has_replicas(),
            Self::PartitionWorker | Self::CrashServers => !is_redis,
            Self::DeleteKeys => topology != Topology::PostgresStandby,
            Self::ScriptFlush | Self::FlushAll | Self::RestartEmpty => {
                is_redis && has_common_faults
            }
            Self::KillPrimary => is_redis || topology.has_replicas(),
            Self::StopPrimary => {
                topology.has_discovery() || topology.backend() == Backend::Postgres
            }
            Self::KillReplica | Self::StopReplica | Self::Failover => topology.has_replicas(),
            Self::LoadReplica => is_redis && topology.has_replicas(),
            Self::MigrateSlot => topology == Topology::Cluster,
            Self::RestartPooler => topology == Topology::Postgres,
            Self::KillLeader
            | Self::StopLeader
            | Self::KillFollower
            | Self::StopFollower
            | Self::PartitionFollower => topology == Topology::ZooKeeper,
        }
    }

    /// The released version acquires from a server that has just started, and waits for an
    /// unresponsive replica until Redis disconnects it.
    pub(crate) fn is_tolerated_by_released_version(self) -> bool {
        !matches!(self, Self::RestartEmpty | Self::StopReplica | Self::LoadReplica)
    }

    /// Whether the fault deletes run records.
    pub(crate) fn loses_data(self, topology: Topology) -> bool {
        matches!(self, Self::FlushAll | Self::RestartEmpty)
            || (self == Self::KillPrimary && !topology.has_replicas())
    }

    /// Whether the fault deletes locks, or can prevent renewals for half of the longest lease.
    /// `outage` is how long its injection took.
    pub(crate) fn may_end_long_lease(self, topology: Topology, outage: Duration) -> bool {
        if topology.backend() != Backend::Redis {
            return match self {
                Self::DeleteKeys => true,
                Self::KillWorker | Self::StallAfterHandoff | Self::BlockRuntime => false,
                // ZooKeeper's client may need twice the length of an outage to reconnect.
                _ if topology == Topology::ZooKeeper => outage > LONG_LEASE / 4,
                _ => outage > LONG_LEASE / 2,
            };
        }
        match self {
            Self::DeleteKeys
            | Self::FlushAll
            | Self::RestartEmpty
            | Self::KillPrimary
            | Self::StopPrimary
            | Self::Failover => true,
            Self::KillReplica | Self::StopReplica | Self::LoadReplica => !topology.has_discovery(),
            _ => false,
        }
    }

    /// The documented limit on how long the fault pauses grants, if it has one.
    pub(crate) fn get_max_pause(self, topology: Topology) -> Option<Duration> {
        let seconds = if topology.has_discovery() { 3 } else { 10 };
        let is_limited = topology.backend() == Backend::Redis
            && matches!(self, Self::StopReplica | Self::LoadReplica);
        is_limited.then(|| Duration::from_secs(seconds))
    }
}

/// Between 0.1 and 1.5 leases.
pub(crate) fn choose_outage(rng: &mut Rng) -> Duration {
    LEASE.mul_f64(0.1 + 1.4 * rng.f64())
}
