//! Reads the fields of `INFO` that affect safety.

use std::time::Duration;

use redis::InfoDict;

use super::replica_set::{ReplicaReport, ReplicationReport};

pub(super) fn parse_replication(info: &InfoDict) -> ReplicationReport {
    let mut replicas: Vec<ReplicaReport> = Vec::new();
    for line in (0..).map_while(|index| info.get::<String>(&format!("slave{index}"))) {
        let get_field = |name: &str| {
            line.split(',').find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
        };
        let parse_number = |name: &str| get_field(name).and_then(|text| text.parse::<u64>().ok());
        // A backup tool such as `redis-cli --rdb` announces no port, and cannot be promoted.
        if get_field("port") == Some("0") {
            continue;
        }
        let mut address = format!(
            "{}:{}",
            get_field("ip").unwrap_or_default(),
            get_field("port").unwrap_or_default()
        );
        // Replicas behind one NAT address can announce the same port.
        while replicas.iter().any(|earlier| earlier.address == address) {
            address.push('+');
        }
        replicas.push(ReplicaReport {
            address,
            is_online: get_field("state") == Some("online"),
            // A server that hides the offset must not make a replica look as if it were loading.
            offset: parse_number("offset").unwrap_or(u64::MAX),
            lag: Duration::from_secs(parse_number("lag").unwrap_or(0)),
        });
    }
    ReplicationReport { primary_offset: info.get("master_repl_offset").unwrap_or(0), replicas }
}

/// For a server on which only `WAIT` counts the replicas.
pub(super) fn build_anonymous_report(ack_count: usize) -> ReplicationReport {
    let build_replica = |index: usize| ReplicaReport {
        address: index.to_string(),
        is_online: true,
        offset: 1,
        lag: Duration::ZERO,
    };
    ReplicationReport { primary_offset: 1, replicas: (0..ack_count).map(build_replica).collect() }
}

/// A lower bound on the time since the server started. `time_micros` is the fractional part of a
/// `TIME` that followed the `INFO`.
pub(super) fn estimate_min_uptime(info: &InfoDict, time_micros: u64) -> Duration {
    // It is the difference between two times that were rounded down to whole seconds.
    let uptime = Duration::from_secs(info.get("uptime_in_seconds").unwrap_or(0));
    (uptime + Duration::from_micros(time_micros)).saturating_sub(Duration::from_secs(1))
}

#[derive(Default)]
pub(super) struct MemoryConfig {
    pub(super) max_bytes: Option<u64>,
    pub(super) policy: Option<String>,
}

impl MemoryConfig {
    pub(super) fn parse(info: &InfoDict) -> MemoryConfig {
        MemoryConfig { max_bytes: info.get("maxmemory"), policy: info.get("maxmemory_policy") }
    }

    /// Returns `None` if the known values do not decide it.
    pub(super) fn can_evict(&self) -> Option<bool> {
        match (self.max_bytes, self.policy.as_deref()) {
            (Some(0), _) | (_, Some("noeviction")) => Some(false),
            (Some(_), Some(_)) => Some(true),
            _ => None,
        }
    }
}
