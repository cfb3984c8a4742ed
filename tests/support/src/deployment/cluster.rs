//! A three-shard cluster, with slot migration.

use std::time::{Duration, Instant};

use redis::{Value, from_redis_value};

use super::{Deployment, DeploymentOptions, Topology};
use crate::{Server, wait_until};

const SHARD_COUNT: usize = 3;
const SLOT_COUNT: usize = 16_384;

impl Deployment {
    /// Three primaries without replicas.
    pub fn cluster() -> Self {
        Self::cluster_with(DeploymentOptions::default())
    }

    /// Like [`cluster`](Self::cluster), with `options`. A failed shard does not stop the others.
    pub fn cluster_with(options: DeploymentOptions) -> Self {
        let timeout = options.failure_timeout_ms();
        let args = [
            ["--cluster-enabled", "yes"],
            ["--cluster-node-timeout", &timeout],
            ["--cluster-require-full-coverage", "no"],
            // Keeps each replica in its shard.
            ["--cluster-migration-barrier", "1000"],
            ["--cluster-replica-validity-factor", "0"],
            // CLUSTER SLOTS omits a replica until its replication offset is nonzero.
            ["--repl-ping-replica-period", "1"],
        ];
        let nodes: Vec<_> = (0..SHARD_COUNT * (options.replica_count + 1))
            .map(|_| options.start_node(args.as_flattened()))
            .collect();
        form_cluster(&nodes);
        let deployment = Self {
            topology: Topology::Cluster,
            urls: vec![options.build_url("+cluster", &nodes[..SHARD_COUNT], "")],
            nodes,
            options,
        };
        deployment.wait_until_healthy();
        deployment
    }

    /// The slot of a Redis key.
    pub fn get_slot(&self, key: &str) -> u16 {
        self.find_primaries()[0].query(&["CLUSTER", "KEYSLOT", key])
    }

    /// Returns the primary that owns the slot of `key`, or the first primary outside cluster mode.
    pub fn find_slot_owner(&self, key: &str) -> &Server {
        let primaries = self.find_primaries();
        let Topology::Cluster = self.topology else {
            return primaries[0];
        };
        let slot = self.get_slot(key);
        let owns_slot = |node: &&Server| {
            let node_id = get_node_id(node);
            (query_slot_map(node).iter())
                .any(|(first, last, owner)| (first..=last).contains(&&slot) && *owner == node_id)
        };
        (primaries.into_iter().find(owns_slot)).expect("no primary owns the slot")
    }

    /// Starts migrating the slot of `key` to another primary.
    pub fn start_migration(&self, key: &str) -> Migration<'_> {
        let source = self.find_slot_owner(key);
        let target = (self.find_primaries().into_iter()).find(|node| node.port() != source.port());
        let migration = Migration {
            deployment: self,
            slot: self.get_slot(key).to_string(),
            source,
            target: target.expect("the cluster has only one primary"),
        };
        migration.set_slot(migration.target, "IMPORTING", source);
        migration.set_slot(source, "MIGRATING", migration.target);
        migration
    }

    pub(super) fn is_cluster_converged(&self) -> bool {
        let map = query_slot_map(&self.nodes[0]);
        self.nodes.iter().all(|node| {
            let members: String = node.query(&["CLUSTER", "NODES"]);
            (node.query::<String>(&["CLUSTER", "INFO"])).contains("cluster_state:ok")
                && !members.contains("fail")
                && !members.contains("slave -")
                && members.matches("master").count() == SHARD_COUNT
                && members.lines().count() == self.nodes.len()
                && query_slot_map(node) == map
        })
    }
}

impl Server {
    /// Runs `CLUSTER FAILOVER` on this replica and waits until it is the primary.
    pub fn run_cluster_failover(&self) {
        // A manual failover times out after five seconds, which a loaded machine can exceed.
        const FAILOVER_TIMEOUT: Duration = Duration::from_millis(5_500);
        let mut requested_at: Option<Instant> = None;
        wait_until("the replica is promoted", || {
            if requested_at.is_none_or(|at| at.elapsed() > FAILOVER_TIMEOUT) {
                drop(self.try_query::<()>(&["CLUSTER", "FAILOVER"]));
                requested_at = Some(Instant::now());
            }
            self.is_primary()
        });
    }
}

/// A slot migration in progress.
#[derive(Debug)]
pub struct Migration<'a> {
    deployment: &'a Deployment,
    slot: String,
    /// The primary that exports the slot.
    pub source: &'a Server,
    /// The primary that imports the slot.
    pub target: &'a Server,
}

impl Migration<'_> {
    /// Moves one key, if it is still on the source.
    pub fn move_key(&self, key: &[u8]) {
        let mut source = self.source.connect().expect("the source is down");
        redis::cmd("MIGRATE")
            .arg(("127.0.0.1", self.target.port(), key, 0, 10_000))
            .exec(&mut source)
            .expect("cannot move the key");
    }

    /// The keys of the slot that are still on the source.
    pub fn list_remaining_keys(&self) -> Vec<Vec<u8>> {
        (self.source).query(&["CLUSTER", "GETKEYSINSLOT", &self.slot, "1000"])
    }

    /// Migrates the remaining keys and assigns the slot to the target.
    pub fn finish(self) {
        wait_until("the slot is empty on the source", || {
            let keys = self.list_remaining_keys();
            keys.iter().for_each(|key| self.move_key(key));
            keys.is_empty()
        });
        self.set_slot(self.target, "NODE", self.target);
        for primary in self.deployment.find_primaries() {
            self.set_slot(primary, "NODE", self.target);
        }
    }

    fn set_slot(&self, node: &Server, state: &str, peer: &Server) {
        node.query::<()>(&["CLUSTER", "SETSLOT", &self.slot, state, &get_node_id(peer)]);
    }
}

/// Divides the slots among the first `SHARD_COUNT` nodes and assigns the rest as replicas,
/// round-robin.
fn form_cluster(nodes: &[Server]) {
    for (index, node) in nodes.iter().enumerate() {
        node.query::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
    }
    for (shard, primary) in nodes[..SHARD_COUNT].iter().enumerate() {
        let slots = shard * SLOT_COUNT / SHARD_COUNT..(shard + 1) * SLOT_COUNT / SHARD_COUNT;
        let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
        let mut command = vec!["CLUSTER", "ADDSLOTS"];
        command.extend(slots.iter().map(String::as_str));
        primary.query::<()>(&command);
    }
    exchange_cluster_meets(nodes);
    for (index, replica) in nodes.iter().enumerate().skip(SHARD_COUNT) {
        replica.query::<()>(&["CLUSTER", "REPLICATE", &get_node_id(&nodes[index % SHARD_COUNT])]);
    }
    // Gossip can take many seconds to propagate a replica's role, and until then the primary
    // ignores its failover request.
    exchange_cluster_meets(nodes);
}

/// Runs `CLUSTER MEET` for every pair of nodes and waits for the handshakes.
fn exchange_cluster_meets(nodes: &[Server]) {
    for node in nodes {
        for peer in nodes.iter().filter(|peer| peer.port() != node.port()) {
            node.query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &peer.port().to_string()]);
        }
    }
    wait_until("all cluster handshakes complete", || {
        nodes.iter().all(|node| {
            let members: String = node.query(&["CLUSTER", "NODES"]);
            members.lines().count() == nodes.len() && !members.contains("handshake")
        })
    });
}

fn get_node_id(node: &Server) -> String {
    node.query(&["CLUSTER", "MYID"])
}

/// Returns the first slot, last slot and primary ID of each range in `node`'s `CLUSTER SLOTS`.
fn query_slot_map(node: &Server) -> Vec<(u16, u16, String)> {
    let parse_slot = |value: &Value| from_redis_value(value.clone()).expect("not a number");
    let ranges: Vec<Vec<Value>> = node.query(&["CLUSTER", "SLOTS"]);
    let mut map: Vec<_> = (ranges.iter())
        .map(|range| {
            let primary = range[2].as_sequence().expect("not a node");
            let owner = from_redis_value(primary[2].clone()).expect("not an id");
            (parse_slot(&range[0]), parse_slot(&range[1]), owner)
        })
        .collect();
    map.sort_unstable();
    map
}
