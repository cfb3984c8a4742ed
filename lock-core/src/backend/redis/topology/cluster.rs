//! Queries the nodes of a cluster for its slot map.
//!
//! The cluster connection of redis-rs is unsuitable: `WAIT` and `INFO` must go to a known server on
//! a known socket, and it hides both.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use redis::{ConnectionAddr, ConnectionInfo, InfoDict, Value, cmd};

use super::{Shard, TopologyProvider, collect_responses};
use crate::backend::redis::RedisContext;
use crate::backend::redis::connection::{ReconnectingConnection, decode_reply};
use crate::backend::redis::replica_set::Suspicion;
use crate::model::{BackendError, BackendErrorKind};
use crate::sync::{Mutex, lock};

/// With more than one, an unreachable node does not delay a refresh.
const NODES_PER_REFRESH: usize = 2;

type NodeConnection = Arc<ReconnectingConnection>;

pub(super) struct ClusterProvider {
    context: Arc<RedisContext>,
    seeds: Vec<NodeConnection>,
    /// With their node ids.
    primaries: Mutex<Vec<(String, NodeConnection)>>,
    refresh_count: AtomicUsize,
}

/// What one node reports.
struct ClusterView {
    /// Increases with each failover and each slot migration.
    epoch: u64,
    /// With the node id of each primary.
    shards: Vec<(String, Shard)>,
}

impl ClusterProvider {
    pub(super) fn new(context: &Arc<RedisContext>) -> ClusterProvider {
        ClusterProvider {
            context: context.clone(),
            seeds: context
                .config
                .seeds
                .iter()
                .map(|seed| create_connection(seed, context))
                .collect(),
            primaries: Mutex::default(),
            refresh_count: AtomicUsize::new(0),
        }
    }

    async fn fetch_view(&self, node: &ReconnectingConnection) -> Result<ClusterView, BackendError> {
        let ranges: Vec<Vec<Value>> =
            node.query(cmd("CLUSTER").arg("SLOTS")).await.map_err(explain_cluster_error)?;
        let info: InfoDict =
            node.query(cmd("CLUSTER").arg("INFO")).await.map_err(explain_cluster_error)?;
        let shards = ranges.into_iter().map(|range| self.parse_shard(&node.info, range));
        let shards = shards.collect::<Result<Vec<_>, _>>()?;
        if shards.is_empty() {
            return Err(BackendError::new(
                BackendErrorKind::Rejected,
                "the cluster has no slots assigned",
            ));
        }
        Ok(ClusterView { epoch: info.get("cluster_current_epoch").unwrap_or(0), shards })
    }

    /// Parses `[first slot, last slot, [host, port, id, ..], replicas..]`.
    fn parse_shard(
        &self,
        source: &ConnectionInfo,
        range: Vec<Value>,
    ) -> Result<(String, Shard), BackendError> {
        let mut fields = range.into_iter();
        let mut take_field = || fields.next().unwrap_or_default();
        let slots = decode_reply(take_field())?..=decode_reply(take_field())?;
        let mut primary_fields = decode_reply::<Vec<Value>>(take_field())?.into_iter();
        let mut take_field = || primary_fields.next().unwrap_or_default();
        let host: Option<String> = decode_reply(take_field())?;
        let (port, node_id) = (decode_reply(take_field())?, decode_reply(take_field())?);
        let primary = self.context.config.build_node_info(source, &host.unwrap_or_default(), port);
        Ok((node_id, Shard { slots, primary, listed_replica_count: Some(fields.len()) }))
    }

    fn update_primaries(&self, view: &ClusterView) {
        let mut primaries = lock(&self.primaries);
        let previous = std::mem::take(&mut *primaries);
        for (node_id, shard) in &view.shards {
            if primaries.iter().all(|(known_id, _)| known_id != node_id) {
                let mut connections = previous.iter().map(|(_, it)| it).chain(&self.seeds);
                let existing =
                    connections.find(|it| it.info.addr() == shard.primary.addr()).cloned();
                let connection =
                    existing.unwrap_or_else(|| create_connection(&shard.primary, &self.context));
                primaries.push((node_id.clone(), connection));
            }
        }
    }

    /// All seeds at first, and then the known nodes in rotation.
    fn select_nodes_to_query(&self) -> Vec<NodeConnection> {
        let mut nodes: Vec<_> = lock(&self.primaries).iter().map(|(_, it)| it.clone()).collect();
        if nodes.is_empty() {
            return self.seeds.clone();
        }
        let other_seeds =
            self.seeds.iter().filter(|seed| !nodes.iter().any(|node| Arc::ptr_eq(node, seed)));
        nodes.extend(other_seeds.cloned().collect::<Vec<_>>());
        let first_index = self.refresh_count.fetch_add(1, Relaxed) % nodes.len();
        nodes.rotate_left(first_index);
        nodes.truncate(NODES_PER_REFRESH);
        nodes
    }
}

fn create_connection(info: &ConnectionInfo, context: &RedisContext) -> NodeConnection {
    Arc::new(ReconnectingConnection::new(info, &context.config.connector))
}

fn explain_cluster_error(error: BackendError) -> BackendError {
    if error.kind != BackendErrorKind::PermissionDenied {
        return error;
    }
    let message = "CLUSTER is denied: grant +cluster|slots +cluster|info +cluster|nodes";
    BackendError { message: message.into(), ..error }
}

/// Whether the output of `CLUSTER NODES` lists the node as a primary with slots, no failure flag and
/// no unanswered ping.
fn is_healthy_primary(cluster_nodes: &str, node_id: &str) -> bool {
    let line = cluster_nodes.lines().find(|line| line.starts_with(node_id));
    let fields: Vec<&str> = line.unwrap_or_default().split(' ').collect();
    fields.len() > 8
        && fields[4] == "0"
        && fields[2].split(',').all(|flag| ["master", "nofailover"].contains(&flag))
}

impl TopologyProvider for ClusterProvider {
    fn fetch_shards(&self) -> BoxFuture<'_, Result<Vec<Shard>, BackendError>> {
        Box::pin(async {
            let nodes = self.select_nodes_to_query();
            let views =
                collect_responses(nodes.iter().map(|node| self.fetch_view(node)).collect(), 1)
                    .await?;
            let latest = views
                .into_iter()
                .max_by_key(|view| view.epoch)
                .expect("there is at least one view");
            self.update_primaries(&latest);
            let has_other_primaries = lock(&self.primaries).len() > 1;
            let build_shard = |(_, shard): (_, Shard)| Shard {
                listed_replica_count: shard.listed_replica_count.filter(|_| has_other_primaries),
                ..shard
            };
            Ok(latest.shards.into_iter().map(build_shard).collect())
        })
    }

    fn confirm_primary<'a>(
        &'a self,
        address: &'a ConnectionAddr,
        _: Suspicion,
    ) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            let primaries = lock(&self.primaries).clone();
            let (matching, others): (Vec<_>, Vec<_>) =
                primaries.into_iter().partition(|(_, it)| it.info.addr() == address);
            let Some((node_id, _)) = matching.first() else { return false };
            let (majority_size, command) =
                (others.len() / 2 + 1, cmd("CLUSTER").arg("NODES").take());
            let queries = others.iter().map(|(_, node)| node.query::<String>(&command)).collect();
            let responses = collect_responses(queries, majority_size).await.unwrap_or_default();
            responses.len() >= majority_size
                && responses.iter().all(|it| is_healthy_primary(it, node_id))
        })
    }
}
