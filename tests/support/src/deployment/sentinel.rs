//! A primary and its replicas under three sentinels.

use std::collections::HashMap;
use std::fs;

use super::{Deployment, DeploymentOptions, Topology};
use crate::{Server, wait_until};

const PRIMARY_NAME: &str = "main";
const SENTINEL_COUNT: usize = 3;

type Fields = HashMap<String, String>;

impl Deployment {
    /// A primary with one replica, monitored as `main` by three sentinels.
    pub fn sentinel() -> Self {
        Self::sentinel_with(DeploymentOptions { replica_count: 1, ..DeploymentOptions::default() })
    }

    /// Like [`sentinel`](Self::sentinel), with `options`.
    pub fn sentinel_with(options: DeploymentOptions) -> Self {
        let nodes = options.start_replicated();
        let sentinels: Vec<_> =
            (0..SENTINEL_COUNT).map(|_| start_sentinel(&options, nodes[0].port())).collect();
        let deployment = Self {
            urls: vec![options.build_url("+sentinel", &sentinels, &format!("/{PRIMARY_NAME}"))],
            topology: Topology::Sentinel(sentinels),
            nodes,
            options,
        };
        deployment.wait_until_healthy();
        deployment
    }

    /// The sentinels, in the order of the URL.
    pub fn sentinels(&self) -> &[Server] {
        match &self.topology {
            Topology::Sentinel(sentinels) => sentinels,
            _ => &[],
        }
    }

    /// Starts a manual failover without waiting for it to complete.
    pub fn start_sentinel_failover(&self) {
        wait_until("the sentinel accepts SENTINEL FAILOVER", || {
            (self.sentinels()[0].try_query::<()>(&["SENTINEL", "FAILOVER", PRIMARY_NAME])).is_ok()
        });
    }

    /// Returns the new primary once every sentinel reports the same one in place of `old_primary`.
    pub fn find_announced_primary(&self, old_primary: &Server) -> Option<&Server> {
        let mut primaries = self.sentinels().iter().map(|sentinel| self.query_primary(sentinel));
        let first = primaries.next()?;
        (first.port() != old_primary.port() && primaries.all(|node| node.port() == first.port()))
            .then_some(first)
    }

    pub(super) fn query_primary(&self, sentinel: &Server) -> &Server {
        let (_, port): (String, u16) =
            sentinel.query(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", PRIMARY_NAME]);
        let node = self.nodes.iter().find(|node| node.port() == port);
        node.expect("the sentinel reports a primary outside the deployment")
    }

    pub(super) fn are_sentinels_converged(&self, sentinels: &[Server]) -> bool {
        let port = self.query_primary(&sentinels[0]).port().to_string();
        sentinels.iter().all(|sentinel| {
            let primary: Fields = sentinel.query(&["SENTINEL", "MASTER", PRIMARY_NAME]);
            let count = |group: &str, is_healthy: fn(&&Fields) -> bool| {
                let members: Vec<Fields> = sentinel.query(&["SENTINEL", group, PRIMARY_NAME]);
                members.iter().filter(is_healthy).count()
            };
            primary["port"] == port
                && primary["flags"] == "master"
                && count("REPLICAS", is_healthy_replica) == self.options.replica_count
                && count("SENTINELS", is_healthy_peer) == SENTINEL_COUNT - 1
        })
    }
}

/// Valkey keeps a peer's vote against the old primary after a failover.
fn is_healthy_peer(peer: &&Fields) -> bool {
    matches!(&*peer["flags"], "sentinel" | "sentinel,master_down")
}

/// A sentinel that still records a replica as a stale primary would revert its promotion.
fn is_healthy_replica(replica: &&Fields) -> bool {
    replica["flags"] == "slave"
        && replica["role-reported"] == "slave"
        && !replica["runid"].is_empty()
}

fn start_sentinel(options: &DeploymentOptions, primary: u16) -> Server {
    let mut config = format!(
        "sentinel monitor {PRIMARY_NAME} 127.0.0.1 {primary} 2\n\
         sentinel down-after-milliseconds {PRIMARY_NAME} {}\n\
         sentinel failover-timeout {PRIMARY_NAME} 4000\n",
        options.failure_timeout_ms()
    );
    if let Some(password) = options.password {
        config += &format!("sentinel auth-pass {PRIMARY_NAME} {password}\n");
    }
    let mut args = vec!["--sentinel"];
    if let Some(password) = options.sentinel_password {
        args.extend(["--requirepass", password]);
    }
    Server::start_configured(|port, dir| {
        fs::write(dir.join("redis.conf"), &config).expect("cannot write redis.conf");
        options.build_server_args(port, &args)
    })
}
