//! The Redis servers of one topology, and the proxies between them and the workers.

mod injection;
mod slow_load;

use std::fs;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lock_test_support::{Deployment, DeploymentOptions, Proxy, Server};

use super::{Repair, TestEnvironment, print_log_tail};
use crate::fault::Fault;
use crate::topology::Topology;
use crate::workload::LEASE;

pub(super) struct RedisEnvironment {
    topology: Topology,
    deployment: Deployment,
    /// One per primary. Empty for topologies with discovery.
    proxies: Vec<Proxy>,
    /// The server that the endpoint of [`Topology::Replicated`] leads to.
    endpoint_port: AtomicU16,
    /// When the workers will have replaced the notification connections that a black hole has dropped.
    resubscribed_at: Mutex<Instant>,
}

impl RedisEnvironment {
    pub(super) fn start(topology: Topology) -> Self {
        let with_replicas = |replica_count: usize| DeploymentOptions {
            replica_count,
            failure_timeout: Some(Duration::from_secs(2)),
            ..DeploymentOptions::default()
        };
        let deployment = match topology {
            Topology::Single => Deployment::single(),
            Topology::Quorum => Deployment::quorum(),
            Topology::Replicated => Deployment::replicated(),
            Topology::Sentinel => Deployment::sentinel_with(with_replicas(2)),
            Topology::Cluster => Deployment::cluster_with(with_replicas(1)),
            _ => unreachable!("{topology:?} is not a Redis topology"),
        };
        for sentinel in deployment.sentinels() {
            // Shortens the delay between failovers. Redis 6.2 lacks this command and takes ten
            // seconds.
            drop(sentinel.try_query::<()>(&["SENTINEL", "DEBUG", "info-period", "2000"]));
        }
        let proxies = (deployment.find_primaries().into_iter())
            .filter(|_| !topology.has_discovery())
            .map(|primary| Proxy::start(primary.port()))
            .collect();
        let endpoint_port = deployment.nodes()[0].port().into();
        Self {
            topology,
            deployment,
            proxies,
            endpoint_port,
            resubscribed_at: Mutex::new(Instant::now()),
        }
    }

    /// Leads new connections to `server`, as a changed DNS record would.
    fn move_endpoint(&self, server: &Server) {
        self.proxies[0].set_upstream_port(server.port());
        self.endpoint_port.store(server.port(), Relaxed);
    }

    /// Returns the port of the server that all others must replicate, if there is one.
    fn find_sole_primary_port(&self) -> Option<u16> {
        match self.topology {
            Topology::Replicated => Some(self.endpoint_port.load(Relaxed)),
            Topology::Sentinel => Some(self.deployment.find_primaries()[0].port()),
            _ => None,
        }
    }

    fn delete_lock_keys(&self) {
        for primary in self.deployment.find_primaries() {
            // One key a command, because they are in different cluster slots.
            for key in list_lock_keys(primary) {
                primary.query::<()>(&["DEL", &key]);
            }
        }
    }
}

impl TestEnvironment for RedisEnvironment {
    fn topology(&self) -> Topology {
        self.topology
    }

    fn list_urls(&self, _worker_index: usize) -> Vec<String> {
        match self.proxies.as_slice() {
            [] => self.deployment.urls(),
            proxies => proxies.iter().map(Proxy::url).collect(),
        }
    }

    fn inject_fault(&self, fault: Fault, rng: Rng) -> Option<Repair<'_>> {
        injection::inject_fault(fault, self, rng)
    }

    fn restore_deployment(&self) {
        // The sentinels would do this themselves, ten to twenty seconds later.
        if let Some(primary_port) = self.find_sole_primary_port() {
            let stale_primaries = (self.deployment.nodes().iter())
                .filter(|node| node.port() != primary_port && node.is_primary());
            for stale_primary in stale_primaries {
                sleep(LEASE);
                stale_primary.replicate_from(primary_port);
            }
        }
        self.deployment.wait_until_healthy();
    }

    fn list_remaining_keys(&self) -> Vec<String> {
        self.deployment.find_primaries().into_iter().flat_map(list_lock_keys).collect()
    }

    fn print_diagnostics(&self) {
        for server in self.deployment.nodes().iter().chain(self.deployment.sentinels()) {
            let log = fs::read_to_string(server.dir().join("redis.log")).unwrap_or_default();
            print_log_tail(self.topology, server.port(), &log);
        }
    }
}

fn list_lock_keys(primary: &Server) -> Vec<String> {
    (primary.query::<Vec<Vec<u8>>>(&["KEYS", "*"]).into_iter())
        .filter(|key| key != b"lock:" && !key.starts_with(b"lock:\xff"))
        .map(|key| key.escape_ascii().to_string())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remaining_keys_include_locks_and_exclude_fence_counter() {
        let environment = RedisEnvironment::start(Topology::Single);
        environment.deployment.nodes()[0].query::<()>(&["MSET", "lock:", "7", "lock:job", "held"]);
        assert_eq!(environment.list_remaining_keys(), ["lock:job"]);
    }
}
