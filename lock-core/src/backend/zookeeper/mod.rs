//! Locks on ZooKeeper, as queues of ephemeral sequential nodes that Apache Curator also honours.
//!
//! ZooKeeper runs no code of its clients, so each operation reads the children of its lock, decides
//! locally and commits a transaction. The contract of [`Backend`] holds as follows.
//!
//! - **Leases.** An entry lives as long as its session, whose timeout exceeds the lease. A grant or
//!   renewal is reported only once [`liveness`] shows that the session outlasts it.
//! - **Idempotence and deadline.** A node's name identifies its entry, and the requests of a session
//!   execute in order. A `Release` therefore finds the node of every earlier `Acquire`.
//! - **Fencing.** Entries are granted in the order of the zxid that created them, which is the token.

mod acquire;
mod admin;
mod batcher;
mod cleanup;
mod config;
mod errors;
mod format;
mod holder;
mod jobs;
mod key_state;
mod liveness;
mod paths;
mod pool;
mod queue;
mod session;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use tokio::sync::{Notify, Semaphore};

use self::config::Config;
use self::key_state::{Execution, KeyState};
use self::pool::SessionPool;
use self::session::Session;
use super::record::WAITER_TTL;
use super::{Backend, BackendContext, BackendUrl, Capabilities, Settings};
use crate::model::{BackendError, Key, Operation, OperationKind, Response};
use crate::runtime::BackgroundTask;
use crate::sync::{AtomicUsize, Mutex, lock};

const MAX_BATCH_SIZE: usize = 256;

/// Further batches wait in the client, so that renewals and heartbeats do not queue behind them.
const MAX_CONCURRENT_BATCHES: usize = 8;

pub(crate) fn open(
    url: &BackendUrl,
    settings: &Settings,
    context: &BackendContext,
) -> Result<Arc<dyn Backend>, String> {
    // The library's sockets are polled by a global thread, which a forked child does not inherit.
    static OWNER_PROCESS_ID: LazyLock<u32> = LazyLock::new(std::process::id);
    if *OWNER_PROCESS_ID != std::process::id() {
        return Err("a forked child cannot use ZooKeeper if its parent has created a ZooKeeper client; fork first".into());
    }
    let store = Arc::new(Store::new(Config::parse(url, settings)?, context));
    let _cleanup = BackgroundTask::spawn(cleanup::run_cleanup(Arc::clone(&store)));
    Ok(Arc::new(ZooKeeperBackend { store, _cleanup }))
}

struct ZooKeeperBackend {
    store: Arc<Store>,
    _cleanup: BackgroundTask,
}

/// The operations of one key execute one at a time.
type SharedKeyState = Arc<tokio::sync::Mutex<KeyState>>;

/// What the backend shares with its cleanup task.
struct Store {
    config: Arc<Config>,
    context: BackendContext,
    pool: SessionPool,
    keys: Mutex<HashMap<Key, SharedKeyState>>,
    /// For each depth of a path, how many containers the last new lock of that depth needed.
    missing_container_counts: [AtomicUsize; paths::MAX_DEPTH],
    batch_permits: Semaphore,
    persistent_node_written: Notify,
}

impl Store {
    fn new(config: Config, context: &BackendContext) -> Store {
        let config = Arc::new(config);
        Store {
            pool: SessionPool::new(&config, context),
            config,
            context: context.clone(),
            keys: Mutex::default(),
            missing_container_counts: std::array::from_fn(|_| AtomicUsize::new(1)),
            batch_permits: Semaphore::new(MAX_CONCURRENT_BATCHES),
            persistent_node_written: Notify::new(),
        }
    }

    /// Keys execute concurrently, and the [`batcher`] combines their requests.
    async fn execute_batch(&self, batch: &[Operation]) -> Vec<Response> {
        let mut responses = vec![None; batch.len()];
        let mut remaining = &mut responses[..];
        let mut executions = FuturesUnordered::new();
        for operations in batch.chunk_by(|a, b| a.key == b.key) {
            let responses = remaining.split_off_mut(..operations.len()).unwrap_or_default();
            executions.push(self.execute_operations(operations, responses));
        }
        let execute_all = async move {
            let _permit = match batch[0].kind.is_unordered() {
                true => None,
                false => Some(self.batch_permits.acquire().await),
            };
            while executions.next().await.is_some() {}
        };
        let timeout = self.config.response_timeout;
        let _ = tokio::time::timeout(timeout, execute_all).await;
        let fail = || Response::Failed(BackendError::timeout(timeout).into_indeterminate());
        responses.into_iter().map(|response| response.unwrap_or_else(fail)).collect()
    }

    async fn execute_operations(
        &self,
        operations: &[Operation],
        responses: &mut [Option<Response>],
    ) {
        let key = &operations[0].key;
        let create_state =
            || Arc::new(KeyState::new(self.config.layout.build_lock_path(key)).into());
        let state = Arc::clone(lock(&self.keys).entry(key.clone()).or_insert_with(create_state));
        let state = &mut *state.lock().await;
        for (operation, response) in operations.iter().zip(responses) {
            let mut execution = Execution { store: self, state, operation };
            *response = Some(match execution.execute().await {
                Ok(response) => response,
                // An `Acquire` registers its entry before its first write.
                Err(error)
                    if operation.kind.is_acquire()
                        && (execution.find_local_entry().is_none()
                            || execution.discard_unstored_entry()) =>
                {
                    Response::Failed(error)
                }
                Err(error) => Response::Failed(error.into_indeterminate()),
            });
        }
    }

    /// Proves that a quorum commits this client's writes, and makes its reads current.
    async fn get_synchronized_session(&self) -> Result<Arc<Session>, BackendError> {
        self.run_with_timeout(async {
            let session = self.pool.get_admin_session().await?;
            session.synchronize().await.map(|()| session)
        })
        .await
    }

    async fn run_with_timeout<T>(
        &self,
        future: impl Future<Output = Result<T, BackendError>>,
    ) -> Result<T, BackendError> {
        let timeout = self.config.response_timeout;
        tokio::time::timeout(timeout, future).await.map_err(|_| BackendError::timeout(timeout))?
    }
}

impl Backend for ZooKeeperBackend {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            description: "ZooKeeper",
            server_name: "ZooKeeper",
            supports_application_runtime: false,
            supports_multiple_holders: true,
            waiter_ttl: Some(WAITER_TTL),
            supports_watch: true,
            supports_jobs: true,
            response_timeout: self.store.config.response_timeout,
            is_in_process: false,
        }
    }

    /// A batch completes with its slowest session, so renewals are grouped by their lease.
    fn split_into_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        let mut groups = BTreeMap::<_, Vec<Vec<Operation>>>::new();
        for operation in operations {
            let group = match operation.kind {
                OperationKind::Renew { lease, .. } => Some(lease),
                OperationKind::Watch => Some(Duration::ZERO),
                _ => None,
            };
            let batches = groups.entry(group).or_default();
            let has_capacity = |batch: &&mut Vec<Operation>| {
                batch.len() < MAX_BATCH_SIZE || batch[batch.len() - 1].key == operation.key
            };
            match batches.last_mut().filter(has_capacity) {
                Some(batch) => batch.push(operation),
                None => batches.push(vec![operation]),
            }
        }
        groups.into_values().flatten().collect()
    }

    fn execute_batch<'a>(&'a self, batch: &'a [Operation]) -> BoxFuture<'a, Vec<Response>> {
        self.store.execute_batch(batch).boxed()
    }

    fn check_health(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        self.store.get_synchronized_session().map_ok(drop).boxed()
    }

    fn list_keys<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        self.store.find_locks(prefix, |_| true).boxed()
    }

    fn list_jobs<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        self.store.find_jobs(prefix).boxed()
    }
}
