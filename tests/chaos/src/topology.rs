//! The deployments that a run can test.

use std::time::Duration;

use clap::ValueEnum;

use crate::workload::LEASE;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Backend {
    Redis,
    Postgres,
    #[value(name = "zookeeper")]
    ZooKeeper,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Topology {
    /// One Redis server
    Single,
    /// Three independent Redis servers
    Quorum,
    /// A Redis primary and a replica behind a standalone endpoint
    Replicated,
    /// A Redis primary, two replicas and three sentinels
    Sentinel,
    /// Three Redis shards with a replica each
    Cluster,
    /// One PostgreSQL server, which one worker reaches through PgBouncer
    Postgres,
    /// A PostgreSQL primary and an asynchronous standby
    PostgresStandby,
    /// An ensemble of three ZooKeeper servers
    #[value(name = "zookeeper")]
    ZooKeeper,
}

impl Backend {
    pub(crate) fn list_topologies(self) -> Vec<Topology> {
        let topologies = Topology::value_variants().iter().copied();
        topologies.filter(|topology| topology.backend() == self).collect()
    }
}

impl Topology {
    pub(crate) fn backend(self) -> Backend {
        match self {
            Self::Single | Self::Quorum | Self::Replicated | Self::Sentinel | Self::Cluster => {
                Backend::Redis
            }
            Self::Postgres | Self::PostgresStandby => Backend::Postgres,
            Self::ZooKeeper => Backend::ZooKeeper,
        }
    }

    pub(crate) fn has_replicas(self) -> bool {
        matches!(self, Self::Replicated | Self::PostgresStandby) || self.has_discovery()
    }

    /// Whether Redis servers announce their own addresses and elect their primaries.
    pub(crate) fn has_discovery(self) -> bool {
        matches!(self, Self::Sentinel | Self::Cluster)
    }

    /// The lease of all but the long workloads.
    pub(crate) fn get_lease(self) -> Duration {
        // On a loaded machine, the round trips of one acquire from an ensemble can take a second.
        if self == Self::ZooKeeper { 3 * LEASE } else { LEASE }
    }

    /// How long the server keeps a lock with that lease after its holder's last request.
    pub(crate) fn get_expiry_delay(self) -> Duration {
        // A session's timeout is the lease, rounded up, and a margin of 1 s. Expiry takes a tick.
        let margin_ms = if self == Self::ZooKeeper { 1_200 } else { 0 };
        self.get_lease() + Duration::from_millis(margin_ms)
    }
}
