//! An ensemble of three ZooKeeper servers.

use std::thread::sleep;

use fastrand::Rng;
use lock_test_support::{Proxy, ZooKeeper, ZooKeeperOptions, ZooKeeperServer, wait_until};

use super::network::Network;
use super::{Repair, TestEnvironment};
use crate::fault::{Fault, choose_outage};
use crate::topology::Topology;

const SERVER_COUNT: usize = 3;

/// The start of the name of a lock's node.
const LOCK_PREFIX: &str = "lock:";

pub(super) struct ZooKeeperEnvironment {
    network: Network,
    ensemble: ZooKeeper,
}

impl ZooKeeperEnvironment {
    pub(super) fn start(faults: &[Fault]) -> Self {
        let ensemble = ZooKeeper::start_with(&ZooKeeperOptions {
            server_count: SERVER_COUNT,
            has_leader_proxies: faults.contains(&Fault::PartitionFollower),
            ..ZooKeeperOptions::default()
        });
        let ports = Vec::from_iter(ensemble.servers().iter().map(ZooKeeperServer::port));
        Self { network: Network::start(&ports), ensemble }
    }

    fn list_locks(&self) -> Vec<String> {
        let names = self.ensemble.list_children("/").into_iter();
        names.filter(|name| name.starts_with(LOCK_PREFIX)).map(|name| format!("/{name}")).collect()
    }

    /// Skips the many keys of `try_lock`, which would prolong the checker's allowance.
    fn delete_entries(&self) {
        for lock in self.list_locks().iter().filter(|path| !path.contains("order:")) {
            for entry in self.ensemble.list_children(lock) {
                self.ensemble.delete_nodes(&[format!("{lock}/{entry}")]);
            }
        }
    }
}

impl TestEnvironment for ZooKeeperEnvironment {
    fn topology(&self) -> Topology {
        Topology::ZooKeeper
    }

    fn list_urls(&self, worker_index: usize) -> Vec<String> {
        vec![format!("zookeeper://{}", self.network.format_hosts(worker_index))]
    }

    fn inject_fault(&self, fault: Fault, mut rng: Rng) -> Option<Repair<'_>> {
        let (servers, leader_index) = (self.ensemble.servers(), self.ensemble.find_leader_index());
        let follower_index = (leader_index + rng.usize(1..SERVER_COUNT)) % SERVER_COUNT;
        let (leader, follower) = (&servers[leader_index], &servers[follower_index]);
        match fault {
            Fault::KillLeader => {
                leader.kill();
                self.ensemble.find_leader_index();
                return Some(Box::new(|| leader.restart()));
            }
            Fault::StopLeader => {
                leader.send_signal("STOP");
                self.ensemble.find_leader_index();
                return Some(Box::new(|| leader.send_signal("CONT")));
            }
            Fault::KillFollower => {
                follower.kill();
                return Some(Box::new(|| follower.restart()));
            }
            Fault::StopFollower => {
                follower.send_signal("STOP");
                return Some(Box::new(|| follower.send_signal("CONT")));
            }
            Fault::PartitionFollower => {
                // It still answers its clients' reads while the leader expires their sessions.
                let proxies = self.ensemble.get_leader_proxies(follower_index);
                proxies.iter().for_each(Proxy::stall);
                sleep(self.topology().get_expiry_delay() + choose_outage(&mut rng));
                proxies.iter().for_each(Proxy::resume);
            }
            Fault::CrashServers => {
                servers.iter().for_each(ZooKeeperServer::kill);
                servers.iter().for_each(ZooKeeperServer::restart);
                self.restore_deployment();
            }
            Fault::DeleteKeys => self.delete_entries(),
            _ => self.network.inject_fault(fault, self.topology(), rng),
        }
        None
    }

    fn restore_deployment(&self) {
        let servers = self.ensemble.servers();
        servers.iter().for_each(ZooKeeperServer::wait_until_serving);
        // A leader that was stopped claims its old role until it notices the new one.
        wait_until("all other servers follow the leader", || {
            let is_follower = |server: &&ZooKeeperServer| {
                server.query_mode().is_some_and(|mode| mode == "follower")
            };
            servers.iter().filter(is_follower).count() == SERVER_COUNT - 1
        });
    }

    /// An empty container does not count: the server deletes a dead client's only once a minute.
    fn list_remaining_keys(&self) -> Vec<String> {
        self.list_locks().iter().flat_map(|lock| self.ensemble.list_descendants(lock)).collect()
    }

    fn print_diagnostics(&self) {
        for server in self.ensemble.servers() {
            eprintln!("ZooKeeper, port {}: mode {:?}", server.port(), server.query_mode());
        }
    }
}
