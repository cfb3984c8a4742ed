//! Faults of the proxies between the workers and the servers.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use lock_test_support::Proxy;

use crate::fault::{Fault, choose_outage};
use crate::topology::Topology;
use crate::worker_pool::WORKER_COUNT;

const MAX_LATENCY_MS: u64 = 400;

/// A proxy for each pair of a worker and a server, so that workers can reach different servers.
pub(super) struct Network {
    proxies_by_worker: [Vec<Proxy>; WORKER_COUNT],
}

impl Network {
    pub(super) fn start(server_ports: &[u16]) -> Self {
        let start_proxies = |_| server_ports.iter().copied().map(Proxy::start).collect();
        Self { proxies_by_worker: std::array::from_fn(start_proxies) }
    }

    pub(super) fn get_proxy(&self, worker_index: usize, server_index: usize) -> &Proxy {
        &self.proxies_by_worker[worker_index][server_index]
    }

    /// Returns `127.0.0.1:<port>,…`, with one address for each server.
    pub(super) fn format_hosts(&self, worker_index: usize) -> String {
        let proxies = self.proxies_by_worker[worker_index].iter();
        Vec::from_iter(proxies.map(|proxy| format!("127.0.0.1:{}", proxy.port()))).join(",")
    }

    pub(super) fn inject_fault(&self, fault: Fault, topology: Topology, mut rng: Rng) {
        let proxies = Vec::from_iter(self.proxies_by_worker.iter().flatten());
        match fault {
            Fault::CutConnections => proxies.into_iter().for_each(Proxy::close_connections),
            Fault::Delay => inject_delay(&proxies, &mut rng),
            Fault::BlackHole => inject_black_hole(&proxies, &mut rng),
            Fault::PartitionWorker => {
                let proxies = &self.proxies_by_worker[rng.usize(..WORKER_COUNT)];
                // A stall delivers the old requests afterwards, when others hold their locks.
                proxies.iter().for_each(Proxy::stall);
                sleep(topology.get_expiry_delay() + choose_outage(&mut rng));
                proxies.iter().for_each(Proxy::resume);
            }
            _ => unreachable!("{fault:?} does not apply to {topology:?}"),
        }
    }
}

pub(super) fn inject_delay(proxies: &[&Proxy], rng: &mut Rng) {
    let mut choose_latency = || Duration::from_millis(rng.u64(..MAX_LATENCY_MS));
    for proxy in proxies {
        proxy.delay_requests(choose_latency());
        proxy.delay_replies(choose_latency());
    }
    sleep(choose_outage(rng));
    for proxy in proxies {
        proxy.delay_requests(Duration::ZERO);
        proxy.delay_replies(Duration::ZERO);
    }
}

/// Affects a random non-empty subset of `proxies`.
pub(super) fn inject_black_hole(proxies: &[&Proxy], rng: &mut Rng) {
    let count = rng.usize(1..=proxies.len());
    let affected_proxies = rng.choose_multiple(proxies.iter().copied(), count);
    affected_proxies.iter().copied().for_each(Proxy::black_hole);
    sleep(choose_outage(rng));
    affected_proxies.into_iter().for_each(Proxy::restore);
}
