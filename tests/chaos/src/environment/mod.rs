//! The servers of one topology, and their faults.

mod network;
mod postgres;
mod redis;
mod zookeeper;

use fastrand::Rng;

use self::postgres::PostgresEnvironment;
use self::redis::RedisEnvironment;
use self::zookeeper::ZooKeeperEnvironment;
use crate::fault::Fault;
use crate::topology::{Backend, Topology};

const LOG_TAIL_LINE_COUNT: usize = 25;

/// Ends the part of a fault that lasts while the workers are required to make progress.
pub(crate) type Repair<'a> = Box<dyn FnOnce() + Send + 'a>;

pub(crate) trait TestEnvironment: Sync {
    fn topology(&self) -> Topology;

    /// Returns one URL, or those of a quorum's members.
    fn list_urls(&self, worker_index: usize) -> Vec<String>;

    /// Injects a fault of the servers or the network, and returns once locks can be granted again.
    fn inject_fault(&self, fault: Fault, rng: Rng) -> Option<Repair<'_>>;

    /// Restores all redundancy after the [`Repair`], so that consecutive faults cannot lose data.
    fn restore_deployment(&self) {}

    /// Returns what the servers still store, except fence counters and run records.
    fn list_remaining_keys(&self) -> Vec<String>;

    /// Prints the state of each server, to diagnose stalls caused by a server.
    fn print_diagnostics(&self);
}

pub(crate) fn start_environment(topology: Topology, faults: &[Fault]) -> Box<dyn TestEnvironment> {
    match topology.backend() {
        Backend::Redis => Box::new(RedisEnvironment::start(topology)),
        Backend::Postgres => Box::new(PostgresEnvironment::start(topology)),
        Backend::ZooKeeper => Box::new(ZooKeeperEnvironment::start(faults)),
    }
}

fn print_log_tail(topology: Topology, port: u16, log: &str) {
    let lines: Vec<_> = log.lines().collect();
    let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINE_COUNT)..].join("\n");
    eprintln!("{topology:?}, port {port}:\n{tail}");
}
