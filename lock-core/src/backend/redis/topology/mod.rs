//! Maps hash slots to primaries, and keeps that map current from the sentinels or the cluster.

#[cfg(feature = "cluster")]
mod cluster;
#[cfg(feature = "sentinel")]
mod sentinel;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::{ConnectionAddr, ConnectionInfo};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::RedisContext;
use super::node::Node;
use super::replica_set::Suspicion;
use crate::model::{BackendError, BackendErrorKind, BackendEvent};
use crate::runtime::read_clock;
use crate::sync::{Mutex, lock};

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(50);

const ALL_SLOTS: RangeInclusive<u16> = 0..=16383;

pub(super) struct Shard {
    slots: RangeInclusive<u16>,
    primary: ConnectionInfo,
    /// `None` if there is no other server that could confirm the primary.
    listed_replica_count: Option<usize>,
}

/// The authority on which servers are primaries.
pub(super) trait TopologyProvider: Send + Sync {
    fn fetch_shards(&self) -> BoxFuture<'_, Result<Vec<Shard>, BackendError>>;

    /// Whether a majority still lists the server as a primary, and reports no failover.
    fn confirm_primary<'a>(
        &'a self,
        address: &'a ConnectionAddr,
        suspicion: Suspicion,
    ) -> BoxFuture<'a, bool>;
}

/// Sorted by slot.
type Routes = Arc<[(RangeInclusive<u16>, Arc<Node>)]>;

pub(super) struct Router {
    context: Arc<RedisContext>,
    /// `None` for a standalone endpoint.
    pub(super) provider: Option<Box<dyn TopologyProvider>>,
    /// `None` until the first refresh has ended. After a successful one, never an error.
    routes: watch::Sender<Option<Result<Routes, BackendError>>>,
    /// The targets of redirections that `routes` does not contain.
    unrouted_nodes: Mutex<Vec<Arc<Node>>>,
    refresh_requested: Notify,
    /// Set while refreshes are suspended for an idle client.
    is_stale: watch::Sender<bool>,
}

impl Router {
    pub(super) fn new(context: &Arc<RedisContext>) -> Router {
        let provider: Option<Box<dyn TopologyProvider>> = match &context.config.topology {
            #[cfg(feature = "sentinel")]
            super::Topology::Sentinel { primary_name } => {
                Some(Box::new(sentinel::SentinelProvider::new(context, primary_name)))
            }
            #[cfg(feature = "cluster")]
            super::Topology::Cluster => Some(Box::new(cluster::ClusterProvider::new(context))),
            _ => None,
        };
        let router = Router {
            context: context.clone(),
            provider,
            routes: watch::Sender::new(None),
            unrouted_nodes: Mutex::default(),
            refresh_requested: Notify::new(),
            is_stale: watch::Sender::new(false),
        };
        if router.provider.is_none() {
            let primary = context.config.seeds[0].clone();
            router.replace_routes(vec![Shard {
                slots: ALL_SLOTS,
                primary,
                listed_replica_count: None,
            }]);
        }
        router
    }

    pub(super) async fn refresh_periodically(self: Arc<Self>) {
        let Some(provider) = &self.provider else { return };
        loop {
            match provider.fetch_shards().await {
                Ok(shards) => self.replace_routes(shards),
                Err(error) if self.get_routes().is_none() => {
                    drop(self.routes.send_replace(Some(Err(error))))
                }
                Err(_) => {}
            }
            self.is_stale.send_replace(false);
            sleep(MIN_REFRESH_INTERVAL).await;
            let requested =
                timeout(REFRESH_INTERVAL - MIN_REFRESH_INTERVAL, self.refresh_requested.notified());
            let activity = &self.context.client.activity;
            if requested.await.is_err() && activity.is_idle(read_clock()) {
                self.is_stale.send_replace(true);
                tokio::select! {
                    () = self.refresh_requested.notified() => {}
                    () = activity.wait_until_active(read_clock()) => {}
                }
            }
        }
    }

    pub(super) fn request_refresh(&self) {
        self.refresh_requested.notify_one();
    }

    pub(super) async fn get_node_for_slot(&self, slot: u16) -> Result<Arc<Node>, BackendError> {
        let routes = self.wait_for_routes().await?;
        let route = routes.get(routes.partition_point(|(slots, _)| *slots.end() < slot));
        let (_, node) = route.filter(|(slots, _)| slots.contains(&slot)).ok_or_else(|| {
            BackendError::new(
                BackendErrorKind::Rejected,
                format!("no node of the cluster serves slot {slot}"),
            )
        })?;
        Ok(Arc::clone(node))
    }

    /// Returns each primary, with one of its slots.
    pub(super) async fn list_nodes(&self) -> Result<Vec<(u16, Arc<Node>)>, BackendError> {
        Ok(list_distinct_nodes(&self.wait_for_routes().await?))
    }

    pub(super) fn get_or_open_node(&self, info: ConnectionInfo) -> Arc<Node> {
        let (mut unrouted_nodes, routes) = (lock(&self.unrouted_nodes), self.get_routes());
        let routed_nodes = routes.iter().flat_map(|routes| routes.iter()).map(|(_, node)| node);
        let existing =
            routed_nodes.chain(&*unrouted_nodes).find(|node| node.get_address() == info.addr());
        existing
            .cloned()
            .unwrap_or_else(|| Arc::clone(unrouted_nodes.push_mut(Node::open(info, &self.context))))
    }

    fn get_routes(&self) -> Option<Routes> {
        self.routes.borrow().clone()?.ok()
    }

    async fn wait_for_routes(&self) -> Result<Routes, BackendError> {
        if *self.is_stale.borrow() {
            // The primary may have changed while the client was idle.
            self.request_refresh();
            let (mut is_stale, max_wait) =
                (self.is_stale.subscribe(), self.context.config.response_timeout / 4);
            let _ = Box::pin(timeout(max_wait, is_stale.wait_for(|is_stale| !is_stale))).await;
        }
        if let Some(routes) = self.get_routes() {
            return Ok(routes);
        }
        let mut receiver = self.routes.subscribe();
        let result =
            Box::pin(receiver.wait_for(Option::is_some)).await.ok().and_then(|it| it.clone());
        result.expect("the sender is alive, and the value is set")
    }

    fn replace_routes(&self, mut shards: Vec<Shard>) {
        shards.sort_by_key(|shard| *shard.slots.start());
        let build_route = |shard: Shard| {
            let node = self.get_or_open_node(shard.primary);
            node.server
                .monitor
                .lock_state()
                .replicas
                .record_listed_count(shard.listed_replica_count);
            (shard.slots, node)
        };
        let routes: Routes = shards.into_iter().map(build_route).collect();
        let previous_nodes =
            self.get_routes().map(|routes| list_distinct_nodes(&routes)).unwrap_or_default();
        self.routes.send_replace(Some(Ok(routes.clone())));
        lock(&self.unrouted_nodes).clear();
        for (_, previous) in previous_nodes {
            if !routes.iter().any(|(_, node)| Arc::ptr_eq(node, &previous)) {
                previous.replaced.notify_waiters();
                self.context.client.send_event(BackendEvent::Reconnected);
            }
        }
    }
}

fn list_distinct_nodes(routes: &Routes) -> Vec<(u16, Arc<Node>)> {
    let mut nodes: Vec<_> =
        routes.iter().map(|(slots, node)| (*slots.start(), Arc::clone(node))).collect();
    nodes.sort_by_key(|(_, node)| Arc::as_ptr(node));
    nodes.dedup_by_key(|(_, node)| Arc::as_ptr(node));
    nodes
}

/// Awaits the queries of several servers, but only briefly after `min_count` have succeeded. It
/// returns at least one response, or an error.
#[cfg(any(feature = "sentinel", feature = "cluster"))]
async fn collect_responses<T>(
    queries: Vec<impl Future<Output = Result<T, BackendError>>>,
    min_count: usize,
) -> Result<Vec<T>, BackendError> {
    use futures_util::stream::{FuturesUnordered, StreamExt};
    const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(150);

    let mut pending: FuturesUnordered<_> = queries.into_iter().collect();
    let mut responses = Vec::new();
    let mut error = BackendError::new(BackendErrorKind::Unreachable, "no server responded");
    loop {
        let max_wait = if responses.len() < min_count { Duration::MAX } else { STRAGGLER_TIMEOUT };
        match timeout(max_wait, pending.next()).await {
            Ok(Some(Ok(response))) => responses.push(response),
            // A permanent error is more informative than an unreachable server.
            Ok(Some(Err(next_error))) if !error.is_permanent() => error = next_error,
            Ok(Some(Err(_))) => {}
            _ if responses.is_empty() => {
                return Err(BackendError { is_indeterminate: false, ..error });
            }
            _ => return Ok(responses),
        }
    }
}
