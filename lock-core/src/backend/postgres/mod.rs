//! The PostgreSQL backend: one row for each key, changed by compare-and-swap.
//!
//! The client reads a row together with the server's clock, applies its operations to the
//! [`LockRecord`](super::record::LockRecord) in it, and writes the result if the row's version is
//! unchanged. Acquiring a free lock and releasing a lock without waiters skip the read. Each
//! statement is its own transaction and uses no session state, so a frozen client holds no row
//! lock, and a pooler in transaction mode changes nothing.

mod config;
mod connection;
mod errors;
mod events;
mod executor;
mod key_update;
mod pool;
mod round;
mod schema;
mod standbys;
mod statements;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use self::config::PostgresConfig;
use self::executor::Executor;
pub use self::schema::build_postgres_schema;
use self::statements::Listing;
use super::record::WAITER_TTL;
use super::{Backend, BackendContext, BackendUrl, Capabilities, Settings};
use crate::model::{
    BackendError, BackendErrorKind, Key, Mode, Operation, OperationKind, Response, limits,
};
use crate::runtime::BackgroundTask;

/// How often a client that is in use deletes idle rows and closes spare connections.
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct PostgresBackend {
    executor: Arc<Executor>,
    _maintenance: BackgroundTask,
}

impl PostgresBackend {
    pub(crate) fn open(
        url: BackendUrl,
        settings: &Settings,
        context: &BackendContext,
    ) -> Result<Arc<dyn Backend>, String> {
        let executor = Arc::new(Executor::new(PostgresConfig::new(url, settings)?, context));
        let _maintenance = BackgroundTask::spawn(run_maintenance(Arc::clone(&executor)));
        Ok(Arc::new(PostgresBackend { executor, _maintenance }))
    }

    async fn list(&self, listing: Listing, prefix: &str) -> Result<Vec<Key>, BackendError> {
        statements::list_keys(&self.executor.pool, listing, prefix).await
    }
}

async fn run_maintenance(executor: Arc<Executor>) {
    let pool = &executor.pool;
    let BackendContext { activity, runtime, .. } = &pool.context;
    loop {
        activity.wait_until_active(runtime.now()).await;
        tokio::time::sleep(MAINTENANCE_INTERVAL).await;
        // It also replaces a lost listener. Lock operations report the same errors to their callers.
        while let Ok(true) = statements::delete_idle_rows(pool).await {}
        pool.close_spare_connections();
    }
}

impl Backend for PostgresBackend {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            description: "PostgreSQL",
            server_name: "PostgreSQL",
            supports_application_runtime: false,
            supports_multiple_holders: true,
            waiter_ttl: Some(WAITER_TTL),
            supports_watch: true,
            supports_jobs: true,
            response_timeout: self.executor.pool.config.response_timeout,
            is_in_process: false,
        }
    }

    fn split_into_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        executor::split_into_batches(operations)
    }

    fn execute_batch<'a>(&'a self, batch: &'a [Operation]) -> BoxFuture<'a, Vec<Response>> {
        self.executor.execute_batch(batch).boxed()
    }

    fn verify_server(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        Box::pin(async {
            match self.check_health().await {
                Err(error) if error.kind != BackendErrorKind::Rejected => return Err(error),
                _ => {}
            }
            // A process such as `lockctl run` may end before its first maintenance.
            let _ = statements::delete_idle_rows(&self.executor.pool).await;
            Ok(())
        })
    }

    fn check_health(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        Box::pin(async {
            let context = &self.executor.pool.context;
            let key = Key::from(format!("\0health:{}", context.identity.id));
            let acquire = OperationKind::Acquire {
                mode: Mode::Exclusive,
                permit_count: 1,
                lease: *limits::LEASE_RANGE.start(),
                is_waiting: false,
            };
            // One write applies both, so the lock is never visible.
            let mut batch =
                [acquire, OperationKind::RELEASE_NOW].map(|it| Operation::new(key.clone(), 0, it));
            batch[0].metadata.sent_at = context.runtime.now();
            let mut responses = self.execute_batch(&batch).await;
            if responses[0].as_error().is_some_and(|it| it.kind == BackendErrorKind::Interrupted) {
                responses = self.execute_batch(&batch).await;
            }
            responses[0].as_error().cloned().map_or(Ok(()), Err)
        })
    }

    fn list_keys<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        self.list(Listing::Locks, prefix).boxed()
    }

    fn list_jobs<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        self.list(Listing::Jobs, prefix).boxed()
    }
}
