//! A ZooKeeper server or ensemble, direct access to its nodes, and Apache Curator as a peer.

mod curator;
mod nodes;
mod server;

use std::process::Command;
use std::time::Duration;

pub use self::curator::Curator;
use self::server::ServerPorts;
pub use self::server::ZooKeeperServer;
use crate::{Proxy, wait_until};

/// The settings of [`ZooKeeper::start_with`].
#[derive(Clone, Debug)]
pub struct ZooKeeperOptions {
    /// One for a standalone server.
    pub server_count: usize,
    /// The minimum session timeout is two ticks.
    pub tick_time: Duration,
    /// Lines of `zoo.cfg`, which override the defaults.
    pub config_lines: Vec<String>,
    /// Keeps `fsync` and the optimizing compiler, and uses a larger heap.
    pub is_benchmark: bool,
    /// Routes each server's connection to its leader through a proxy, for
    /// [`ZooKeeper::get_leader_proxies`].
    pub has_leader_proxies: bool,
}

impl Default for ZooKeeperOptions {
    /// A standalone server that accepts leases from 1 s to 24 h.
    fn default() -> Self {
        Self {
            server_count: 1,
            tick_time: Duration::from_millis(100),
            config_lines: Vec::new(),
            is_benchmark: false,
            has_leader_proxies: false,
        }
    }
}

/// Servers on loopback ports. They are killed on drop or when this process exits.
pub struct ZooKeeper {
    servers: Vec<ZooKeeperServer>,
    /// For each server, the proxies to the quorum ports of the others.
    leader_proxies: Vec<Vec<Proxy>>,
    node_client: nodes::NodeClient,
}

impl ZooKeeper {
    /// Starts a standalone server.
    pub fn start() -> Self {
        Self::start_with(&ZooKeeperOptions::default())
    }

    /// Starts three servers, and waits for their election.
    pub fn start_ensemble() -> Self {
        Self::start_with(&ZooKeeperOptions { server_count: 3, ..Default::default() })
    }

    /// Starts the servers, and waits until all accept clients.
    pub fn start_with(options: &ZooKeeperOptions) -> Self {
        let ports = Vec::from_iter((0..options.server_count).map(|_| ServerPorts::reserve()));
        let (mut leader_proxies, mut member_lists) = (Vec::new(), Vec::new());
        for own_index in 0..ports.len() {
            let (mut proxies, mut members) = (Vec::new(), Vec::new());
            for (index, peer) in ports.iter().enumerate().filter(|_| ports.len() > 1) {
                let mut quorum_port = peer.quorum.number;
                if options.has_leader_proxies && index != own_index {
                    // A follower connects before its new leader listens, and a closed socket fails the election.
                    quorum_port = proxies.push_mut(Proxy::start_with_retries(quorum_port)).port();
                }
                let election_port = peer.election.number;
                members
                    .push(format!("server.{}=127.0.0.1:{quorum_port}:{election_port}", index + 1));
            }
            leader_proxies.push(proxies);
            member_lists.push(members);
        }
        let servers: Vec<_> = (1..)
            .zip(ports.into_iter().zip(member_lists))
            .map(|(id, (ports, members))| ZooKeeperServer::spawn(id, ports, &members, options))
            .collect();
        servers.iter().for_each(ZooKeeperServer::wait_until_serving);
        Self { servers, leader_proxies, node_client: Default::default() }
    }

    /// `zookeeper://127.0.0.1:<port>,…`.
    pub fn url(&self) -> String {
        format!("zookeeper://{}", self.connection_string())
    }

    /// `127.0.0.1:<port>,…`, as ZooKeeper's own clients expect it.
    pub fn connection_string(&self) -> String {
        let addresses = self.servers.iter().map(|server| format!("127.0.0.1:{}", server.port()));
        Vec::from_iter(addresses).join(",")
    }

    /// The servers, in the order of their ids.
    pub fn servers(&self) -> &[ZooKeeperServer] {
        &self.servers
    }

    /// Waits until a server is the leader or is standalone, and returns its index.
    pub fn find_leader_index(&self) -> usize {
        let mut leader_index = None;
        wait_until("ZooKeeper has a leader", || {
            let is_leader =
                |server: &ZooKeeperServer| server.query_mode().is_some_and(|it| it != "follower");
            leader_index = self.servers.iter().position(is_leader);
            leader_index.is_some()
        });
        leader_index.expect("the condition holds")
    }

    /// The proxies through which the server at `index` reaches whichever other server leads.
    pub fn get_leader_proxies(&self, index: usize) -> &[Proxy] {
        &self.leader_proxies[index]
    }
}

/// Returns `java` with the jars that `scripts/find-zookeeper` downloads.
fn create_java_command(is_benchmark: bool) -> Command {
    let classpath = std::env::var_os("ZOOKEEPER_CLASSPATH")
        .expect("ZOOKEEPER_CLASSPATH is unset; scripts/test sets it with scripts/find-zookeeper");
    let mut command = Command::new("java");
    command.arg("-cp").arg(classpath).arg("-XX:-UsePerfData");
    command.arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=error");
    command.args::<&[&str], _>(match is_benchmark {
        true => &["-XX:+UseParallelGC", "-Xms1g", "-Xmx1g"],
        false => &["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xmx256m"],
    });
    command
}
