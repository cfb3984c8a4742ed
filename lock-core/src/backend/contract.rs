//! The interface between a client and the system that stores its locks.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

use super::activity::Activity;
use crate::model::{BackendError, BackendEvent, ClientIdentity, Key, Operation, Response};
use crate::runtime::{ApplicationRuntime, Runtime};

pub(crate) const DEFAULT_RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Stores lock records for one client.
///
/// # Contract
///
/// Exclusion depends on these rules, and on nothing else about a backend.
///
/// 1. **Semantics.** Each operation changes its record atomically, as
///    [`LockRecord::apply_operation`](super::record::LockRecord::apply_operation) does. Operations
///    on one key execute in the order of their batch.
/// 2. **Leases.** After `Granted`, or `Done` for a `Renew`, no incompatible entry is granted until
///    the lease has elapsed, counted from the operation's `sent_at`, unless the entry is released.
///    A backend that cannot ensure this, for example across a failover, responds with `Failed`.
/// 3. **Idempotence.** Any operation may be repeated or delayed.
/// 4. **Deadline.** An `Acquire` never takes effect later than `response_timeout` after its
///    `sent_at`. The engine releases an indeterminate entry once more after that time.
/// 5. **Errors.** `Failed` sets `is_indeterminate` unless the operation certainly had no effect.
/// 6. **Fencing.** Successive grants of a key have increasing, disjoint token blocks below 2^53.
/// 7. **Events** may be lost or delayed, but are never false. `Handoff` has a grant only if rule 2
///    holds for it, counted from the handoff.
/// 8. **Progress.** Every future completes within a small multiple of `response_timeout`.
///
/// Any task of the client's [`Runtime`] may call these methods, concurrently.
pub(crate) trait Backend: Any + Send + Sync {
    /// The result never changes.
    fn get_capabilities(&self) -> Capabilities;

    /// Groups operations into batches that can execute concurrently. The operations of one key are
    /// adjacent. They must stay in one batch and in order, except for unordered operations.
    fn split_into_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        vec![operations]
    }

    /// Returns one response for each operation of a nonempty batch, in order.
    fn execute_batch<'a>(&'a self, batch: &'a [Operation]) -> BoxFuture<'a, Vec<Response>>;

    /// Like [`execute_batch`](Self::execute_batch), for a future that a task of `runtime` polls. It
    /// may use a socket on that runtime. It is dropped if the runtime stalls.
    fn execute_batch_on<'a>(
        &'a self,
        batch: &'a [Operation],
        _runtime: &'a Arc<ApplicationRuntime>,
    ) -> BoxFuture<'a, Vec<Response>> {
        self.execute_batch(batch)
    }

    /// Checks that the server is reachable and safe for locks, even if it cannot grant one now. A
    /// backend must also ensure this before its first grant.
    fn verify_server(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        self.check_health()
    }

    /// Checks that a free lock would be granted now.
    fn check_health(&self) -> BoxFuture<'_, Result<(), BackendError>>;

    /// Returns the names that start with `prefix` and may be locks, in any order, possibly repeated.
    fn list_keys<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>>;

    /// Like [`list_keys`](Self::list_keys), for the names that have a run record.
    fn list_jobs<'a>(&'a self, _prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        Box::pin(async { Ok(Vec::new()) })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Capabilities {
    /// Names the backend in an error message: "a quorum".
    pub(crate) description: &'static str,
    /// Names the server's product in log events.
    pub(crate) server_name: &'static str,
    /// Whether [`Backend::execute_batch_on`] saves thread switches.
    pub(crate) supports_application_runtime: bool,
    /// Whether it supports `Mode::Shared` and `Mode::Permits` besides `Mode::Exclusive`.
    pub(crate) supports_multiple_holders: bool,
    /// How long an `Acquire` keeps its queue position. Without a queue, waiting clients poll.
    pub(crate) waiter_ttl: Option<Duration>,
    pub(crate) supports_watch: bool,
    /// Whether it executes a [`RunOperation`](crate::model::RunOperation), as
    /// [`RunRecord`](super::run_record::RunRecord) does.
    pub(crate) supports_jobs: bool,
    pub(crate) response_timeout: Duration,
    /// `execute_batch` completes on its first poll, on any thread. Callers then execute their own
    /// operations, so a test with a paused clock never waits for the background thread.
    pub(crate) is_in_process: bool,
}

/// What a backend receives from its client.
#[derive(Clone)]
pub(crate) struct BackendContext {
    pub(crate) identity: ClientIdentity,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) activity: Arc<Activity>,
    events: mpsc::UnboundedSender<BackendEvent>,
}

impl BackendContext {
    pub(crate) fn new(
        identity: ClientIdentity,
        runtime: Arc<dyn Runtime>,
    ) -> (BackendContext, mpsc::UnboundedReceiver<BackendEvent>) {
        let (events, receiver) = mpsc::unbounded_channel();
        let activity = Arc::new(Activity::new(runtime.now()));
        (BackendContext { identity, runtime, activity, events }, receiver)
    }

    pub(crate) fn send_event(&self, event: BackendEvent) {
        // It fails only after the client has ended.
        let _ = self.events.send(event);
    }
}
