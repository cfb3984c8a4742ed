//! Queries the sentinels for the address of the primary.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::{ConnectionAddr, ConnectionInfo, cmd};

use super::{ALL_SLOTS, Shard, TopologyProvider, collect_responses};
use crate::backend::redis::RedisContext;
use crate::backend::redis::connection::{Connector, ReconnectingConnection};
use crate::backend::redis::replica_set::Suspicion;
use crate::model::{BackendError, BackendErrorKind, Timestamp};
use crate::runtime::read_clock;
use crate::sync::{Mutex, lock};

/// The leader of a failover detects the promotion within a second, and propagates it within two more.
const SENTINEL_PROPAGATION_TIMEOUT: Duration = Duration::from_secs(3);

/// A sentinel pings its primary once a second.
const MAX_PING_INTERVAL: Duration = Duration::from_millis(1500);

pub(super) struct SentinelProvider {
    context: Arc<RedisContext>,
    primary_name: String,
    sentinels: Vec<ReconnectingConnection>,
    /// The highest epoch that a sentinel has reported, and when one last did.
    latest_epoch: Mutex<(u64, Timestamp)>,
}

/// What one sentinel reports.
struct SentinelView {
    primary: ConnectionInfo,
    /// Increases with each failover.
    epoch: u64,
    replica_count: usize,
    /// Only a reachable replica can have been promoted.
    reachable_replica_count: usize,
    sentinel_count: usize,
    /// The time since the primary last responded to this sentinel.
    primary_silence: Duration,
    /// The sentinel is replacing `primary`, or may be about to.
    is_failover_possible: bool,
}

impl SentinelProvider {
    pub(super) fn new(context: &Arc<RedisContext>, primary_name: &str) -> SentinelProvider {
        // The sentinels have credentials of their own.
        let connector =
            Connector { credentials_provider: None, ..context.config.connector.clone() };
        let create_connection = |seed| ReconnectingConnection::new(seed, &connector);
        SentinelProvider {
            context: context.clone(),
            primary_name: primary_name.into(),
            sentinels: context.config.seeds.iter().map(create_connection).collect(),
            latest_epoch: Mutex::default(),
        }
    }

    async fn fetch_view(
        &self,
        sentinel: &ReconnectingConnection,
    ) -> Result<SentinelView, BackendError> {
        let build_query =
            |subcommand: &str| cmd("SENTINEL").arg(subcommand).arg(&self.primary_name).take();
        // The leader of a failover reports the new address here first, and in the details only at the end.
        let address: Option<(String, u16)> =
            sentinel.query(&build_query("GET-MASTER-ADDR-BY-NAME")).await?;
        let Some((host, port)) = address else {
            let message = format!(
                "the sentinel at {} has no primary named {:?}",
                sentinel.info.addr(),
                self.primary_name
            );
            return Err(BackendError::new(BackendErrorKind::Invalid, message));
        };
        let details: HashMap<String, String> = sentinel.query(&build_query("MASTER")).await?;
        let replicas: Vec<HashMap<String, String>> =
            sentinel.query(&build_query("REPLICAS")).await?;
        // Not by the `disconnected` flag, which a promotion sets too.
        let is_reachable = |replica: &&HashMap<String, String>| {
            parse_silence(replica) < SENTINEL_PROPAGATION_TIMEOUT
        };
        let get_field = |name: &str| details.get(name).map_or("", String::as_str);
        let is_failover_in_progress = get_field("flags").contains("failover_in_progress");
        Ok(SentinelView {
            primary: self.context.config.build_node_info(&sentinel.info, &host, port),
            epoch: get_field("config-epoch").parse().unwrap_or(0),
            replica_count: replicas.len(),
            reachable_replica_count: replicas.iter().filter(is_reachable).count(),
            sentinel_count: get_field("num-other-sentinels").parse().unwrap_or(0) + 1,
            primary_silence: parse_silence(&details),
            is_failover_possible: if get_field("ip") == host
                && get_field("port") == port.to_string()
            {
                is_failover_in_progress || get_field("flags").contains("_down")
            } else {
                !is_failover_in_progress
            },
        })
    }

    async fn fetch_views(&self, min_count: usize) -> Result<Vec<SentinelView>, BackendError> {
        collect_responses(self.sentinels.iter().map(|it| self.fetch_view(it)).collect(), min_count)
            .await
    }
}

/// The time since an instance last responded to the sentinel that describes it.
fn parse_silence(instance: &HashMap<String, String>) -> Duration {
    Duration::from_millis(
        instance.get("last-ok-ping-reply").and_then(|ms| ms.parse().ok()).unwrap_or(0),
    )
}

fn find_latest_view(views: &[SentinelView]) -> Option<&SentinelView> {
    views.iter().max_by_key(|view| (view.epoch, !view.is_failover_possible))
}

impl TopologyProvider for SentinelProvider {
    fn fetch_shards(&self) -> BoxFuture<'_, Result<Vec<Shard>, BackendError>> {
        Box::pin(async {
            let views = self.fetch_views(1).await?;
            let (latest_epoch, reported_at) = &mut *lock(&self.latest_epoch);
            // A lower epoch is accepted after the timeout: reinstalled sentinels start from zero.
            let is_current = |view: &&SentinelView| {
                *latest_epoch <= view.epoch
                    || read_clock() - *reported_at >= SENTINEL_PROPAGATION_TIMEOUT
            };
            let view = find_latest_view(&views).filter(is_current).ok_or_else(|| {
                BackendError::new(
                    BackendErrorKind::Rejected,
                    "the sentinels that responded have a stale epoch",
                )
            })?;
            (*latest_epoch, *reported_at) = (view.epoch, read_clock());
            Ok(vec![Shard {
                slots: ALL_SLOTS,
                primary: view.primary.clone(),
                listed_replica_count: Some(view.replica_count),
            }])
        })
    }

    fn confirm_primary<'a>(
        &'a self,
        address: &'a ConnectionAddr,
        suspicion: Suspicion,
    ) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            let elapsed = read_clock() - suspicion.since;
            let majority_size = self.sentinels.len() / 2 + 1;
            let views = self.fetch_views(majority_size).await.unwrap_or_default();
            let lists_server = |view: &&SentinelView| view.primary.addr() == address;
            // At first only its leader knows of a failover, so one report is enough.
            let is_failover_possible =
                views.iter().filter(lists_server).any(|view| view.is_failover_possible);
            // That leader may be slow, or missing from the URL.
            let rules_out_unseen_failover = |view: &SentinelView| {
                view.sentinel_count <= views.len()
                    || view.reachable_replica_count <= suspicion.healthy_count
            };
            // A sentinel that is cut off from the primary reports no failure until
            // `down-after-milliseconds`. The replica has been silent for longer than this.
            let reaches_server = |view: &&SentinelView| {
                !suspicion.has_silent_replica || view.primary_silence < MAX_PING_INTERVAL
            };
            !is_failover_possible
                && (elapsed >= SENTINEL_PROPAGATION_TIMEOUT
                    || views.iter().all(rules_out_unseen_failover))
                && find_latest_view(&views).filter(lists_server).is_some()
                && views.iter().filter(lists_server).filter(reaches_server).count() >= majority_size
        })
    }
}
