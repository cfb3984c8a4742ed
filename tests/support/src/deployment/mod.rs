//! Redis deployment topologies built from temporary servers.

mod acl;
mod cluster;
mod replication;
mod sentinel;
mod tls;

use std::time::Duration;

use crate::{Server, wait_until};
pub use acl::{AclRule, read_documented_acl};
pub use cluster::Migration;
pub use tls::Certificates;

/// A set of servers and the URLs that a client uses to connect to them.
#[derive(Debug)]
pub struct Deployment {
    topology: Topology,
    urls: Vec<String>,
    nodes: Vec<Server>,
    options: DeploymentOptions,
}

#[derive(Debug)]
enum Topology {
    Independent,
    Replicated,
    Sentinel(Vec<Server>),
    Cluster,
}

/// Options for a Sentinel or Cluster deployment.
#[derive(Debug, Default)]
pub struct DeploymentOptions {
    /// The number of replicas per primary.
    pub replica_count: usize,
    /// How long a primary may be unresponsive before failover. The default is long enough to
    /// prevent spurious failovers on a loaded machine.
    pub failure_timeout: Option<Duration>,
    /// Makes every server TLS-only and requires a client certificate.
    pub tls: Option<Certificates>,
    /// The password of the data nodes.
    pub password: Option<&'static str>,
    /// The password of the sentinels.
    pub sentinel_password: Option<&'static str>,
}

impl Deployment {
    /// One server, over TCP.
    pub fn single() -> Self {
        Self::independent(1, DeploymentOptions::default(), Server::url)
    }

    /// One server, over its Unix socket.
    pub fn unix() -> Self {
        Self::independent(1, DeploymentOptions::default(), |server| {
            format!("unix://{}", server.socket_path().display())
        })
    }

    /// One TLS-only server, with a private CA, that requires a client certificate.
    #[cfg(feature = "tls")]
    pub fn tls() -> Self {
        let options = DeploymentOptions {
            tls: Some(Certificates::generate()),
            ..DeploymentOptions::default()
        };
        let nodes = vec![options.start_node(&[])];
        Self {
            topology: Topology::Independent,
            urls: vec![options.build_url("", &nodes, "")],
            nodes,
            options,
        }
    }

    /// One server, accessed as a user with the documented ACL commands on any key prefix.
    pub fn acl() -> Self {
        let options =
            DeploymentOptions { password: Some("admin-secret"), ..DeploymentOptions::default() };
        Self::independent(1, options, |server| {
            let line = read_documented_acl(AclRule::Locks).join(" ").replace("lock:*", "*");
            server.apply_acl(&line.split(' ').collect::<Vec<_>>());
            format!("redis://locks:PASSWORD@127.0.0.1:{}", server.port())
        })
    }

    /// A primary and one replica, accessed through the primary's standalone endpoint.
    pub fn replicated() -> Self {
        let options = DeploymentOptions { replica_count: 1, ..DeploymentOptions::default() };
        let nodes = options.start_replicated();
        Self { topology: Topology::Replicated, urls: vec![nodes[0].url()], nodes, options }
    }

    /// Three independent servers. All are past a client's startup delay, in which the youngest
    /// would miss a lock that the other two grant.
    pub fn quorum() -> Self {
        let deployment = Self::independent(3, DeploymentOptions::default(), Server::url);
        let get_uptime_s = |node: &Server| {
            node.query::<redis::InfoDict>(&["INFO", "server"]).get::<u64>("uptime_in_seconds")
        };
        crate::wait_until("every server is 3 s old", || {
            deployment.nodes.iter().all(|node| get_uptime_s(node) >= Some(3))
        });
        deployment
    }

    fn independent(
        count: usize,
        options: DeploymentOptions,
        url: impl Fn(&Server) -> String,
    ) -> Self {
        let nodes: Vec<_> = (0..count).map(|_| options.start_node(&[])).collect();
        Self {
            topology: Topology::Independent,
            urls: nodes.iter().map(url).collect(),
            nodes,
            options,
        }
    }

    /// The client URLs: one, or one per quorum member.
    pub fn urls(&self) -> Vec<String> {
        self.urls.clone()
    }

    /// Every server that holds data, replicas included.
    pub fn nodes(&self) -> &[Server] {
        &self.nodes
    }

    /// Returns the current primaries.
    pub fn find_primaries(&self) -> Vec<&Server> {
        match &self.topology {
            Topology::Independent => self.nodes.iter().collect(),
            Topology::Sentinel(sentinels) => vec![self.query_primary(&sentinels[0])],
            Topology::Replicated | Topology::Cluster => {
                self.nodes.iter().filter(|node| node.is_primary()).collect()
            }
        }
    }

    /// Returns the running replicas of `primary`.
    pub fn find_replicas(&self, primary: &Server) -> Vec<&Server> {
        let port = Some(primary.port().to_string());
        (self.nodes.iter())
            .filter(|node| node.get_replication_field("master_port") == port)
            .collect()
    }

    /// The certificates, if the deployment uses TLS.
    pub fn certificates(&self) -> Option<&Certificates> {
        self.options.tls.as_ref()
    }

    /// Waits until each primary has all its replicas and all nodes agree on the topology.
    pub fn wait_until_healthy(&self) {
        wait_until("the deployment is healthy", || self.is_healthy());
    }

    /// Whether [`wait_until_healthy`](Self::wait_until_healthy) would return immediately.
    pub fn is_healthy(&self) -> bool {
        let replicas = self.options.replica_count;
        let primaries = self.find_primaries();
        let is_replicating = |node: &&Server| {
            node.get_replication_field("master_link_status").as_deref() == Some("up")
        };
        primaries.len() * (replicas + 1) == self.nodes.len()
            && self.nodes.iter().filter(is_replicating).count() == primaries.len() * replicas
            && (primaries.iter()).all(|primary| primary.has_replicas(replicas))
            && match &self.topology {
                Topology::Independent | Topology::Replicated => true,
                Topology::Sentinel(sentinels) => self.are_sentinels_converged(sentinels),
                Topology::Cluster => self.is_cluster_converged(),
            }
    }
}

impl DeploymentOptions {
    fn start_node(&self, extra: &[&str]) -> Server {
        let mut args = replication::FAST_SYNC_ARGS.to_vec();
        args.extend(extra);
        if let Some(password) = self.password {
            args.extend(["--requirepass", password, "--masterauth", password]);
        }
        Server::start_configured(|port, _| self.build_server_args(port, &args))
    }

    fn start_replicated(&self) -> Vec<Server> {
        let nodes: Vec<_> = (0..=self.replica_count).map(|_| self.start_node(&[])).collect();
        for replica in &nodes[1..] {
            replica.replicate_from(nodes[0].port());
        }
        nodes[0].wait_for_replicas(self.replica_count);
        nodes
    }

    fn build_server_args(&self, port: u16, args: &[&str]) -> Vec<String> {
        let tls = self.tls.iter().flat_map(|tls| tls.build_server_args(port));
        args.iter().map(ToString::to_string).chain(tls).collect()
    }

    fn failure_timeout_ms(&self) -> String {
        let timeout = self.failure_timeout.unwrap_or(Duration::from_secs(30));
        timeout.as_millis().to_string()
    }

    fn build_url(&self, scheme_suffix: &str, hosts: &[Server], path: &str) -> String {
        let scheme = if self.tls.is_some() { "rediss" } else { "redis" };
        let credentials =
            (self.password.map(|password| format!(":{password}@"))).unwrap_or_default();
        let hosts: Vec<_> =
            (hosts.iter()).map(|host| format!("127.0.0.1:{}", host.port())).collect();
        let parameters: Vec<_> = (self.tls.iter().map(Certificates::build_url_parameters))
            .chain((self.sentinel_password).map(|password| format!("sentinel_password={password}")))
            .collect();
        let separator = if parameters.is_empty() { "" } else { "?" };
        let (hosts, parameters) = (hosts.join(","), parameters.join("&"));
        format!("{scheme}{scheme_suffix}://{credentials}{hosts}{path}{separator}{parameters}")
    }
}
