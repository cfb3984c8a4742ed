//! The Redis backend: a standalone endpoint, a primary behind sentinels, or a cluster.

pub(crate) mod batches;
mod config;
mod connection;
mod errors;
mod info;
pub(crate) mod keys;
mod monitor;
mod node;
pub(crate) mod replica_set;
mod replication;
mod scan;
pub(crate) mod script;
mod self_test;
mod topology;
mod url;
mod watch;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all, try_join_all};
use redis::RedisError;

use self::config::RedisConfig;
use self::keys::KeyNames;
use self::node::{CallResult, Node, Route};
use self::replication::{Acknowledgements, needs_replication};
use self::script::ScriptCall;
use self::topology::Router;
use self::url::Topology;
use super::record::WAITER_TTL;
use super::{Backend, BackendContext, BackendUrl, Capabilities, Settings};
use crate::model::{BackendError, BackendErrorKind, Key, Operation, OperationKind, Response};
use crate::runtime::{ApplicationRuntime, BackgroundTask};

/// How often a waiter rechecks while it has no subscription.
const UNSUBSCRIBED_RECHECK_INTERVAL: Duration = Duration::from_millis(100);

const MAX_REDIRECTIONS: usize = 4;

pub(crate) fn open(
    url: BackendUrl,
    settings: &Settings,
    client: &BackendContext,
) -> Result<Arc<dyn Backend>, String> {
    Ok(RedisBackend::start(RedisConfig::new(url, settings)?, client))
}

pub(crate) fn open_quorum_members(
    urls: Vec<BackendUrl>,
    settings: &Settings,
    client: &BackendContext,
) -> Result<Vec<Arc<dyn Backend>>, String> {
    let configs = urls
        .into_iter()
        .map(|url| RedisConfig::new(url, settings))
        .collect::<Result<Vec<_>, _>>()?;
    let first = configs.first().ok_or("a quorum needs the URLs of its servers: three, or five")?;
    for (index, config) in configs.iter().enumerate() {
        if configs[..index].iter().any(|earlier| earlier.is_same_server(config)) {
            return Err(format!(
                "{} is in the quorum twice, and would vote twice",
                config.seeds[0].addr()
            ));
        }
        // Another client that used one of these prefixes throughout could have a majority too.
        if config.prefix != first.prefix {
            return Err(format!(
                "the URLs of a quorum must have the same `prefix`, not {:?} and {:?}",
                first.prefix, config.prefix
            ));
        }
    }
    Ok(configs.into_iter().map(|config| RedisBackend::start(config, client)).collect())
}

struct RedisBackend {
    context: Arc<RedisContext>,
    router: Arc<Router>,
    /// Set for a cluster, and for a standalone endpoint that has responded with `CROSSSLOT`.
    has_hash_slots: AtomicBool,
    /// Set once the deployment has been found safe. From then on, an unsafe state is presumably
    /// temporary, so calls wait for its end instead of failing as `Invalid`.
    was_verified: AtomicBool,
    _refresh_task: BackgroundTask,
}

/// What all parts of the backend share.
struct RedisContext {
    config: RedisConfig,
    names: KeyNames,
    client: BackendContext,
}

enum BatchError {
    /// The operations may succeed in separate calls.
    Splittable(BackendError),
    Final(BackendError),
}

impl From<BackendError> for BatchError {
    fn from(error: BackendError) -> BatchError {
        BatchError::Final(error)
    }
}

impl BatchError {
    fn into_error(self) -> BackendError {
        let (BatchError::Splittable(error) | BatchError::Final(error)) = self;
        error
    }

    fn into_responses(self, count: usize) -> Vec<Response> {
        vec![Response::Failed(self.into_error()); count]
    }
}

impl Backend for RedisBackend {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            description: "Redis",
            server_name: "Redis",
            supports_application_runtime: true,
            supports_multiple_holders: true,
            waiter_ttl: Some(WAITER_TTL),
            supports_watch: true,
            supports_jobs: true,
            response_timeout: self.context.config.response_timeout,
            is_in_process: false,
        }
    }

    fn split_into_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        batches::split_into_batches(operations, |key| self.get_slot(key))
    }

    fn execute_batch<'a>(&'a self, batch: &'a [Operation]) -> BoxFuture<'a, Vec<Response>> {
        self.execute(batch, None)
    }

    fn execute_batch_on<'a>(
        &'a self,
        batch: &'a [Operation],
        runtime: &'a Arc<ApplicationRuntime>,
    ) -> BoxFuture<'a, Vec<Response>> {
        self.execute(batch, Some(runtime))
    }

    fn verify_server(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        Box::pin(async move {
            self.validate_prefix()?;
            let verify_node = |(slot, node): (u16, Arc<Node>)| async move {
                node.server.probe().await?;
                let (result, ()) = tokio::join!(
                    self.run_health_check(slot),
                    node.server.subscriber.wait_for_first_attempt()
                );
                // A server that is full, starting or short of replicas will recover.
                result.or_else(|error| if error.is_permanent() { Err(error) } else { Ok(()) })?;
                node.server.monitor.lock_state().eviction_error.clone().map_or(Ok(()), Err)
            };
            let results =
                join_all(self.router.list_nodes().await?.into_iter().map(verify_node)).await;
            // A cluster with a node down still serves the slots of the other nodes.
            let has_healthy_node = results.iter().any(Result::is_ok);
            let mut errors = results.into_iter().filter_map(Result::err);
            errors.find(|error| error.is_permanent() || !has_healthy_node).map_or(Ok(()), Err)?;
            self.was_verified.store(true, Relaxed);
            Ok(())
        })
    }

    fn check_health(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        let check_node = move |(slot, _): (u16, Arc<Node>)| async move {
            match self.run_health_check(slot).await {
                // As a call would: it waits out the startup delay, and retries one interruption.
                Err(BackendError { kind: BackendErrorKind::Starting(remaining), .. }) => {
                    tokio::time::sleep(remaining).await
                }
                Err(BackendError { kind: BackendErrorKind::Interrupted, .. }) => {}
                result => return result,
            }
            self.run_health_check(slot).await
        };
        Box::pin(async move {
            try_join_all(self.router.list_nodes().await?.into_iter().map(check_node))
                .await
                .map(drop)
        })
    }

    fn list_keys<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        Box::pin(self.scan_nodes(move |node| async move {
            scan::list_lock_names(&node.server.main_connection, &self.context.names, prefix).await
        }))
    }

    fn list_jobs<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        Box::pin(self.scan_nodes(move |node| async move {
            scan::list_job_names(&node.server.main_connection, &self.context.names, prefix).await
        }))
    }
}

impl RedisBackend {
    fn start(config: RedisConfig, client: &BackendContext) -> Arc<dyn Backend> {
        let names = KeyNames::new(&config.prefix, &client.identity);
        let has_hash_slots = AtomicBool::new(config.topology == Topology::Cluster);
        let context = Arc::new(RedisContext { config, names, client: client.clone() });
        let router = Arc::new(Router::new(&context));
        let _refresh_task = BackgroundTask::spawn(Arc::clone(&router).refresh_periodically());
        Arc::new(RedisBackend {
            context,
            router,
            has_hash_slots,
            was_verified: AtomicBool::new(false),
            _refresh_task,
        })
    }

    fn get_slot(&self, key: &str) -> Option<u16> {
        self.has_hash_slots.load(Relaxed).then(|| self.context.names.get_slot(key))
    }

    fn validate_prefix(&self) -> Result<(), BackendError> {
        if self.has_hash_slots.load(Relaxed) && !self.context.names.supports_hash_slots() {
            let message = format!(
                "on a cluster, a {{ in the prefix must open a complete hash tag, as in {{shop}}:, but prefix is {:?}",
                self.context.names.prefix
            );
            return Err(BackendError::new(BackendErrorKind::Invalid, message));
        }
        Ok(())
    }

    async fn scan_nodes<F>(&self, scan: impl Fn(Arc<Node>) -> F) -> Result<Vec<Key>, BackendError>
    where
        F: Future<Output = Result<Vec<Key>, BackendError>>,
    {
        let (_, nodes): (Vec<_>, Vec<_>) = self.router.list_nodes().await?.into_iter().unzip();
        Ok(try_join_all(nodes.into_iter().map(scan)).await?.concat())
    }

    async fn run_health_check(&self, slot: u16) -> Result<(), BackendError> {
        let slot = (self.context.config.topology == Topology::Cluster).then_some(slot);
        let batch = self_test::build_health_check(&self.context.names, slot);
        let responses = self.execute_call(&batch, None).await.map_err(BatchError::into_error)?;
        responses.iter().find_map(Response::as_error).cloned().map_or(Ok(()), Err)
    }

    fn classify_unsafe_state(&self, error: BackendError) -> BackendError {
        match error.kind == BackendErrorKind::UnsafeServer && self.was_verified.load(Relaxed) {
            true => BackendError { kind: BackendErrorKind::Rejected, ..error },
            false => error,
        }
    }

    fn execute<'a>(
        &'a self,
        batch: &'a [Operation],
        runtime: Option<&'a Arc<ApplicationRuntime>>,
    ) -> BoxFuture<'a, Vec<Response>> {
        Box::pin(async move {
            if !batch.array_windows().all(|[first, second]| script::can_share_call(first, second)) {
                return Box::pin(self.execute_in_groups(batch, runtime, script::can_share_call))
                    .await;
            }
            match self.execute_call(batch, runtime).await {
                Ok(responses) => responses,
                Err(BatchError::Splittable(_)) if batch.len() > 1 => {
                    Box::pin(self.execute_in_groups(batch, runtime, |_, _| false)).await
                }
                Err(error) => error.into_responses(batch.len()),
            }
        })
    }

    /// Acquires still go last, so that they find free what the other operations release.
    async fn execute_in_groups(
        &self,
        batch: &[Operation],
        runtime: Option<&Arc<ApplicationRuntime>>,
        can_share_call: fn(&Operation, &Operation) -> bool,
    ) -> Vec<Response> {
        let (others, acquires) = batch.split_at(batch.partition_point(|it| !it.kind.is_acquire()));
        let mut responses = Vec::new();
        for operations in [others, acquires] {
            let calls: Vec<_> = operations
                .chunk_by(can_share_call)
                .map(|group| self.execute(group, runtime))
                .collect();
            responses.extend(join_all(calls).await.into_iter().flatten());
        }
        responses
    }

    async fn execute_call(
        &self,
        batch: &[Operation],
        runtime: Option<&Arc<ApplicationRuntime>>,
    ) -> Result<Vec<Response>, BatchError> {
        self.validate_prefix()?;
        let call =
            ScriptCall { batch, names: &self.context.names, slot: self.get_slot(&batch[0].key) };
        let (mut node, mut is_asking) =
            (self.router.get_node_for_slot(call.slot.unwrap_or(0)).await?, false);
        if batch[0].kind == OperationKind::Watch {
            return Ok(
                Box::pin(watch::watch_records(&node.server.subscriber, call.names, batch)).await?
            );
        }
        for _ in 0..MAX_REDIRECTIONS {
            match node
                .execute(call, Route { is_asking, runtime })
                .await
                .inspect_err(|_| self.router.request_refresh())?
            {
                CallResult::Executed(mut responses, acknowledgements) => {
                    self.validate_responses(&node, call, &mut responses, acknowledgements).await;
                    return Ok(responses);
                }
                CallResult::AcquireRefused(error) => {
                    return Err(BatchError::Splittable(self.classify_unsafe_state(error)));
                }
                CallResult::Rejected(error)
                    if errors::is_cross_slot(&error) && call.slot.is_none() =>
                {
                    self.has_hash_slots.store(true, Relaxed);
                    return Box::pin(self.execute_call(batch, runtime)).await;
                }
                CallResult::Rejected(error) => {
                    (node, is_asking) = self.follow_redirection(&node, &error)?
                }
            }
        }
        let message = format!("the cluster redirected a request {MAX_REDIRECTIONS} times");
        Err(BatchError::Splittable(BackendError::new(BackendErrorKind::Interrupted, message)))
    }

    /// Returns the node for a rejected call, and whether that node is still importing the slot.
    fn follow_redirection(
        &self,
        node: &Node,
        reply: &RedisError,
    ) -> Result<(Arc<Node>, bool), BatchError> {
        let target = reply.redirect_node().and_then(|(target, _)| target.rsplit_once(':'));
        let Some((host, Ok(port))) = target.map(|(host, port)| (host, port.parse())) else {
            let error = errors::classify_reply(reply);
            self.handle_error(node, &error);
            return Err(match reply.code() {
                _ if errors::is_cross_slot(reply) => BatchError::Splittable(error),
                Some("TRYAGAIN" | "NOPERM") => BatchError::Splittable(error),
                Some("CLUSTERDOWN" | "LOADING" | "BUSY" | "NOAUTH") => BatchError::Final(error),
                // A script that fails midway keeps its earlier writes.
                _ => BatchError::Final(error.into_indeterminate()),
            });
        };
        if self.context.config.topology != Topology::Cluster {
            return Err(errors::build_cluster_node_error().into());
        }
        let is_asking = reply.code() == Some("ASK");
        if !is_asking {
            self.router.request_refresh();
        }
        let info = self.context.config.build_node_info(node.get_info(), host, port);
        Ok((self.router.get_or_open_node(info), is_asking))
    }

    fn handle_error(&self, node: &Node, error: &BackendError) {
        match error.kind {
            BackendErrorKind::Interrupted => {
                node.server.reconnect_if_older_than(Duration::ZERO);
                self.router.request_refresh();
            }
            // A server that can no longer release must stop granting.
            BackendErrorKind::PermissionDenied => {
                node.server.monitor.lock_state().has_passed_self_test = false
            }
            _ => {}
        }
    }

    /// Replaces with errors the successes that could be lost to a failover or to eviction.
    async fn validate_responses(
        &self,
        node: &Node,
        call: ScriptCall<'_>,
        responses: &mut [Response],
        acknowledgements: Acknowledgements,
    ) {
        let replication_error = match call.batch.iter().any(needs_replication) {
            true => self.check_replication(node, acknowledgements).await.err(),
            false => None,
        };
        let eviction_error = node.server.monitor.lock_state().eviction_error.clone();
        let eviction_error = eviction_error.map(|error| self.classify_unsafe_state(error));
        for (operation, response) in call.batch.iter().zip(responses) {
            let error = eviction_error.as_ref().filter(|_| operation.kind.is_acquire());
            let error =
                error.or(replication_error.as_ref().filter(|_| needs_replication(operation)));
            match (&mut *response, error) {
                (Response::Failed(error), _) => self.handle_error(node, error),
                (Response::NotFound, _) => {}
                (_, Some(error)) => {
                    *response = Response::Failed(error.clone().into_indeterminate())
                }
                (Response::Queued { recheck_after, .. }, None) => {
                    if !node.server.subscriber.is_subscribed() {
                        *recheck_after = UNSUBSCRIBED_RECHECK_INTERVAL.min(*recheck_after);
                    }
                    call.slot.inspect(|&slot| node.server.subscriber.subscribe_to_slot(slot));
                }
                (Response::Granted(_), None) => self.was_verified.store(true, Relaxed),
                _ => {}
            }
        }
    }
}
