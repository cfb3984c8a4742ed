//! A PostgreSQL server with PgBouncer, or a primary and a standby.

use std::sync::{Mutex, MutexGuard};
use std::thread::sleep;

use fastrand::Rng;
use lock_test_support::{PgBouncer, PostgresServer};

use super::network::Network;
use super::{Repair, TestEnvironment, print_log_tail};
use crate::fault::{Fault, choose_outage};
use crate::topology::Topology;
use crate::worker_pool::WORKER_COUNT;
use crate::workload::LEASE;

/// The worker that connects through PgBouncer in [`Topology::Postgres`].
const POOLED_WORKER_INDEX: usize = 0;

/// With these, a crash loses every commit that the library does not make durable itself.
const SETTINGS: [&str; 2] = ["synchronous_commit=off", "wal_writer_delay=1s"];

/// The order of the row locks is the library's, which prevents a deadlock. Run records are kept.
const DELETE_LOCKS: &str = "DELETE FROM distributed_lock.locks WHERE id IN (
    SELECT id FROM distributed_lock.locks WHERE run IS NULL ORDER BY name FOR UPDATE)";

const TERMINATE_SESSIONS: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";

const LIST_LOCKS: &str = "SELECT encode(name, 'escape') FROM distributed_lock.locks
    WHERE record IS NOT NULL AND expires_ms > extract(epoch FROM clock_timestamp()) * 1000";

pub(super) struct PostgresEnvironment {
    topology: Topology,
    network: Network,
    deployment: Mutex<Deployment>,
}

struct Deployment {
    pooler: Option<PgBouncer>,
    /// In the order of the hosts in the workers' URLs.
    servers: Vec<PostgresServer>,
    primary_index: usize,
}

impl Deployment {
    fn primary(&self) -> &PostgresServer {
        &self.servers[self.primary_index]
    }

    fn standby(&self) -> &PostgresServer {
        &self.servers[1 - self.primary_index]
    }

    fn promote_standby(&mut self) {
        self.standby().promote();
        self.primary_index = 1 - self.primary_index;
    }
}

impl PostgresEnvironment {
    pub(super) fn start(topology: Topology) -> Self {
        let mut servers = vec![PostgresServer::start_with(&SETTINGS)];
        if topology.has_replicas() {
            servers.push(servers[0].start_standby());
        }
        let network = Network::start(&Vec::from_iter(servers.iter().map(PostgresServer::port)));
        let deployment = Mutex::new(Deployment { pooler: None, servers, primary_index: 0 });
        let environment = Self { topology, network, deployment };
        if !topology.has_replicas() {
            environment.start_pooler(&mut environment.lock_deployment());
        }
        environment
    }

    fn lock_deployment(&self) -> MutexGuard<'_, Deployment> {
        self.deployment.lock().expect("an injection panicked")
    }

    fn start_pooler(&self, deployment: &mut Deployment) {
        let pooler = deployment.pooler.insert(PgBouncer::start(deployment.primary().port()));
        self.network.get_proxy(POOLED_WORKER_INDEX, 0).set_upstream_port(pooler.port());
    }

    /// Promotes the standby while one worker still reaches the old primary, which stays writable.
    fn fail_over(&self, deployment: &mut Deployment, mut rng: Rng) {
        let (old_index, stale_worker_index) = (deployment.primary_index, rng.usize(..WORKER_COUNT));
        deployment.promote_standby();
        for worker_index in (0..WORKER_COUNT).filter(|index| *index != stale_worker_index) {
            self.network.get_proxy(worker_index, old_index).refuse_connections();
        }
        // The locks that both servers have expire first.
        sleep(2 * LEASE + choose_outage(&mut rng));
        deployment.servers[old_index].kill();
    }

    /// Replaces the old primary with a new standby.
    fn replace_standby(&self) {
        let mut deployment = self.lock_deployment();
        let (index, standby) = (1 - deployment.primary_index, deployment.primary().start_standby());
        for worker_index in 0..WORKER_COUNT {
            let proxy = self.network.get_proxy(worker_index, index);
            proxy.set_upstream_port(standby.port());
            proxy.restore();
        }
        deployment.servers[index] = standby;
    }
}

impl TestEnvironment for PostgresEnvironment {
    fn topology(&self) -> Topology {
        self.topology
    }

    fn list_urls(&self, worker_index: usize) -> Vec<String> {
        vec![format!("postgres://postgres@{}/postgres", self.network.format_hosts(worker_index))]
    }

    fn inject_fault(&self, fault: Fault, mut rng: Rng) -> Option<Repair<'_>> {
        let mut deployment = self.lock_deployment();
        let outage = choose_outage(&mut rng);
        let freeze = |server: &PostgresServer| {
            server.freeze();
            sleep(outage + LEASE / 2);
            server.resume();
        };
        match fault {
            Fault::CutConnections => drop(deployment.primary().query(TERMINATE_SESSIONS)),
            Fault::DeleteKeys => drop(deployment.primary().query(DELETE_LOCKS)),
            Fault::CrashServers => deployment.primary().restart(),
            Fault::StopPrimary => freeze(deployment.primary()),
            Fault::RestartPooler => {
                deployment.pooler = None;
                self.start_pooler(&mut deployment);
            }
            // Nothing is granted without the standby, so it returns before progress is required.
            Fault::StopReplica => freeze(deployment.standby()),
            Fault::KillReplica => {
                deployment.standby().kill();
                sleep(outage);
                deployment.standby().restart();
            }
            Fault::KillPrimary => {
                deployment.primary().kill();
                deployment.promote_standby();
                return Some(Box::new(|| self.replace_standby()));
            }
            Fault::Failover => {
                self.fail_over(&mut deployment, rng);
                return Some(Box::new(|| self.replace_standby()));
            }
            _ => self.network.inject_fault(fault, self.topology, rng),
        }
        None
    }

    fn list_remaining_keys(&self) -> Vec<String> {
        self.lock_deployment().primary().query(LIST_LOCKS)
    }

    fn print_diagnostics(&self) {
        for server in &self.lock_deployment().servers {
            print_log_tail(self.topology, server.port(), &server.read_log());
        }
    }
}
