//! Executes script calls on one primary, and counts the replicas that acknowledge their writes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::{Cmd, ConnectionAddr, ConnectionInfo, RedisError, Value, cmd};
use tokio::sync::{Mutex, Notify, Semaphore, SemaphorePermit};

use super::connection::{Connection, ReconnectingConnection, Subscriber, decode_reply};
use super::monitor::ServerMonitor;
use super::replication::{Acknowledgements, needs_replication};
use super::script::{ScriptCall, ServerArguments};
use super::self_test::{self, SelfTestError};
use super::{RedisContext, errors};
use crate::model::{BackendError, BackendErrorKind, Operation, OperationKind, Response, Timestamp};
use crate::runtime::{ApplicationRuntime, BackgroundTask, read_clock};

/// No grant relies on an older probe of the server than this.
const MAX_PROBE_AGE: Duration = Duration::from_millis(100);

/// Detects replicas that connect and disconnect between calls.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Without a subscriber, only probes detect a restart, and must do so within the startup delay.
const UNSUBSCRIBED_PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// For an idle client, whose next call would otherwise have to wait out the loss of a replica.
const IDLE_PROBE_INTERVAL: Duration = Duration::from_secs(61);

/// The limit on in-flight work: some thousands of operations, or 4 MiB of keys. Under overload the
/// rest waits here, or every request would exceed its deadline before the server read it.
const MAX_IN_FLIGHT_COST: u32 = 16_384;

pub(super) struct Node {
    pub(super) server: Arc<Server>,
    /// Notified when the topology no longer lists this node as a primary.
    pub(super) replaced: Notify,
    _probe_task: BackgroundTask,
}

pub(super) struct Server {
    context: Arc<RedisContext>,
    pub(super) monitor: Arc<ServerMonitor>,
    pub(super) main_connection: ReconnectingConnection,
    /// Used with replicas, so that a renewal never queues behind the `WAIT` of another call.
    renewal_connection: ReconnectingConnection,
    pub(super) subscriber: Subscriber,
    /// When the last self-test that failed ended, and its error. Locked while one is in flight.
    last_self_test: Mutex<Option<(Timestamp, SelfTestError)>>,
    in_flight_limit: Semaphore,
}

#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    /// The call follows an `ASK` redirection to a node that is importing the slot.
    pub(super) is_asking: bool,
    /// Set if a task of that runtime polls the call.
    pub(super) runtime: Option<&'a Arc<ApplicationRuntime>>,
}

pub(super) enum CallResult {
    Executed(Vec<Response>, Acknowledgements),
    Rejected(RedisError),
    /// The batch was not sent, because the server must not grant a lock now.
    AcquireRefused(BackendError),
}

impl CallResult {
    fn is_every_lock_busy(&self) -> bool {
        let is_refusal =
            |it: &Response| matches!(it, Response::Busy { .. } | Response::QueueFull { .. });
        matches!(self, CallResult::Executed(responses, _) if responses.iter().all(is_refusal))
    }
}

impl Node {
    pub(super) fn open(info: ConnectionInfo, context: &Arc<RedisContext>) -> Arc<Node> {
        let create_connection = || ReconnectingConnection::new(&info, &context.config.connector);
        let monitor = Arc::new(ServerMonitor::new(create_connection()));
        let subscriber = Subscriber::start(&info, context, &monitor);
        let server = Arc::new(Server {
            context: context.clone(),
            monitor,
            main_connection: create_connection(),
            renewal_connection: create_connection(),
            subscriber,
            last_self_test: Mutex::default(),
            in_flight_limit: Semaphore::new(MAX_IN_FLIGHT_COST as usize),
        });
        let _probe_task = BackgroundTask::spawn(Arc::clone(&server).probe_periodically());
        Arc::new(Node { server, replaced: Notify::new(), _probe_task })
    }

    pub(super) fn get_info(&self) -> &ConnectionInfo {
        &self.server.main_connection.info
    }

    pub(super) fn get_address(&self) -> &ConnectionAddr {
        self.get_info().addr()
    }

    pub(super) async fn execute(
        &self,
        call: ScriptCall<'_>,
        route: Route<'_>,
    ) -> Result<CallResult, BackendError> {
        tokio::select! {
            biased;
            result = self.server.execute(call, route) => result,
            () = self.replaced.notified() => {
                let message = format!("{} is no longer the primary", self.get_address());
                Err(BackendError::new(BackendErrorKind::Interrupted, message).into_indeterminate())
            }
        }
    }
}

fn is_probe_fresh(probed_at: Option<Timestamp>, now: Timestamp) -> bool {
    probed_at.is_some_and(|probed_at| now - probed_at < MAX_PROBE_AGE)
}

impl Server {
    pub(super) async fn probe(&self) -> Result<(), BackendError> {
        let probe = |connection: Arc<Connection>| async move {
            self.refresh_state(&connection, MAX_PROBE_AGE).await
        };
        self.main_connection.run_idempotent(probe).await
    }

    pub(super) fn reconnect_if_older_than(&self, age: Duration) {
        self.main_connection.reconnect_if_older_than(age);
        self.renewal_connection.reconnect_if_older_than(age);
    }

    /// Errors are ignored: calls get the same ones, and can report them.
    async fn probe_periodically(self: Arc<Self>) {
        let (activity, config) = (&self.context.client.activity, &self.context.config);
        loop {
            let is_subscribed = self.subscriber.is_subscribed();
            tokio::time::sleep(if is_subscribed {
                PROBE_INTERVAL
            } else {
                UNSUBSCRIBED_PROBE_INTERVAL
            })
            .await;
            let (has_timed_suspicion, has_unmanaged_replicas, is_info_denied) = {
                let state = self.monitor.lock_state();
                let is_unmanaged = !state.replicas.has_authority() && !state.replicas.is_empty();
                (
                    is_unmanaged && state.replicas.get_suspicion().is_some(),
                    is_unmanaged,
                    state.is_info_denied,
                )
            };
            if has_timed_suspicion || !activity.is_idle(read_clock()) {
                if self.probe().await.is_ok() && is_info_denied {
                    let _ = self.monitor.count_replicas_with_wait(config).await;
                }
            } else if tokio::time::timeout(
                IDLE_PROBE_INTERVAL,
                activity.wait_until_active(read_clock()),
            )
            .await
            .is_err()
                && has_unmanaged_replicas
            {
                // One command, unlike a probe.
                if is_info_denied {
                    let _ = self.monitor.count_replicas_with_wait(config).await;
                } else if let Ok(info) =
                    self.main_connection.query(cmd("INFO").arg("replication")).await
                {
                    let _ = self.monitor.record_info(&info, config);
                }
            }
        }
    }

    async fn refresh_state(
        &self,
        connection: &Connection,
        max_age: Duration,
    ) -> Result<(), BackendError> {
        // Read before waiting for another call's probe, or a distant server would get one for each call.
        let requested_at = read_clock();
        let mut probed_at = connection.probed_at.lock().await;
        if probed_at.is_none_or(|probed_at| probed_at + max_age <= requested_at) {
            let (sent_at, is_new_connection) = (read_clock(), probed_at.is_none());
            let was_info_denied = self.monitor.lock_state().is_info_denied;
            let result =
                self.monitor.probe_server(connection, is_new_connection, &self.context).await;
            result.map_err(|error| {
                if is_new_connection { errors::explain_closed_connection(error) } else { error }
            })?;
            *probed_at = Some(sent_at);
            if !(was_info_denied && self.monitor.lock_state().is_info_denied) {
                let _ = connection.replicas_counted.set(());
            }
        }
        Ok(())
    }

    /// Returns why the acquires of a call in `slot` must not be sent, if they must not.
    async fn find_refusal(
        &self,
        connection: &Connection,
        slot: Option<u16>,
    ) -> Result<Option<CallResult>, BackendError> {
        self.refresh_state(connection, MAX_PROBE_AGE).await?;
        let mut last_failure = self.last_self_test.lock().await;
        last_failure.take_if(|(failed_at, _)| !is_probe_fresh(Some(*failed_at), read_clock()));
        let result = match &*last_failure {
            _ if self.monitor.lock_state().has_passed_self_test => Ok(()),
            Some((_, error)) => Err(error.clone()),
            None => self_test::run_self_test(connection, &self.context.names, slot).await,
        };
        self.monitor.lock_state().has_passed_self_test = result.is_ok();
        match result {
            Ok(()) => Ok(self
                .monitor
                .lock_state()
                .check_can_grant()
                .err()
                .map(CallResult::AcquireRefused)),
            Err(SelfTestError::Misrouted(error)) => Ok(Some(CallResult::Rejected(error))),
            Err(SelfTestError::Failed(error)) if error.kind == BackendErrorKind::Interrupted => {
                Err(error)
            }
            Err(SelfTestError::Failed(error)) => {
                last_failure.get_or_insert((read_clock(), SelfTestError::Failed(error.clone())));
                Ok(Some(CallResult::AcquireRefused(error)))
            }
        }
    }

    /// Without `INFO`, probes count no replicas, and a new connection may lead to another server.
    async fn count_replicas_once(&self, connection: &Connection) -> Result<(), BackendError> {
        let count = || {
            self.monitor.wait_connection.reconnect_if_older_than(Duration::ZERO);
            self.monitor.count_replicas_with_wait(&self.context.config)
        };
        connection
            .replicas_counted
            .get_or_try_init(count)
            .await
            .copied()
            .map_err(BackendError::into_indeterminate)
    }

    fn count_awaited_replicas(&self) -> usize {
        self.context
            .config
            .replica_acks
            .unwrap_or_else(|| self.monitor.lock_state().replicas.count_awaited())
    }

    /// Renewals are exempt, so they never queue behind more than the limit.
    async fn reserve_capacity(
        &self,
        batch: &[Operation],
    ) -> Result<SemaphorePermit<'_>, BackendError> {
        let cost =
            8 + batch.iter().map(|operation| 1 + operation.key.len() as u32 / 256).sum::<u32>();
        let cost = if batch[0].kind.is_renewal() { 0 } else { cost.min(MAX_IN_FLIGHT_COST) };
        if let Ok(permit) = self.in_flight_limit.try_acquire_many(cost) {
            return Ok(permit);
        }
        let timeout = self.context.config.response_timeout / 2;
        let permit =
            Box::pin(tokio::time::timeout(timeout, self.in_flight_limit.acquire_many(cost))).await;
        permit.ok().and_then(Result::ok).ok_or_else(|| {
            let address = self.main_connection.info.addr();
            let message = format!("in-flight request limit for {address} still reached after {timeout:?} (response_timeout / 2)");
            BackendError::new(BackendErrorKind::Interrupted, message)
        })
    }

    /// How long a connection may have been unresponsive and still be used for `batch`.
    fn get_max_unresponsive_time(&self, batch: &[Operation]) -> Duration {
        let default = self.context.config.response_timeout / 2;
        let limits = batch.iter().filter_map(|operation| match operation.kind {
            // Just under the interval between renewal attempts, so that each gets a new connection.
            OperationKind::Renew { lease, .. } => Some((lease / 16).max(Duration::from_millis(20))),
            _ => None,
        });
        limits.fold(default, Ord::min)
    }

    async fn execute(
        &self,
        call: ScriptCall<'_>,
        route: Route<'_>,
    ) -> Result<CallResult, BackendError> {
        let _permit = self.reserve_capacity(call.batch).await?;
        let connection = match call.batch[0].kind.is_renewal() && self.count_awaited_replicas() > 0
        {
            true => &self.renewal_connection,
            false => &self.main_connection,
        };
        let (is_sent, has_acquire) =
            (&AtomicBool::new(false), call.batch.iter().any(|it| it.kind.is_acquire()));
        let send = |connection: Arc<Connection>| async move {
            if !connection.has_sent_script.load(Relaxed) {
                // Boxed, like every rare path here, to keep the future of each call small.
                Box::pin(self.refresh_state(&connection, MAX_PROBE_AGE)).await?;
            }
            let can_grant = || {
                let state = self.monitor.lock_state();
                state.has_passed_self_test && state.check_can_grant().is_ok()
            };
            if has_acquire
                && !can_grant()
                && let Some(refusal) = Box::pin(self.find_refusal(&connection, call.slot)).await?
            {
                return Ok((refusal, connection));
            }
            is_sent.store(true, Relaxed);
            Ok((self.send_and_probe(&connection, call, route).await?, connection))
        };
        let result = connection.run(self.get_max_unresponsive_time(call.batch), send);
        // A call that was never sent needs no cleanup, so cleanups do not accumulate in an outage.
        let (result, connection) = result.await.map_err(|error| BackendError {
            is_indeterminate: error.is_indeterminate && is_sent.load(Relaxed),
            ..error
        })?;
        // This is slow, so it must neither delay a renewal nor count as an unresponsive connection.
        if has_acquire && is_sent.load(Relaxed) && !connection.replicas_counted.initialized() {
            Box::pin(self.count_replicas_once(&connection)).await?;
        }
        Ok(result)
    }

    /// Ensures that the state of the server is current when the result is evaluated.
    async fn send_and_probe(
        &self,
        connection: &Connection,
        call: ScriptCall<'_>,
        route: Route<'_>,
    ) -> Result<CallResult, BackendError> {
        let refresh = async |max_age| {
            Box::pin(self.refresh_state(connection, max_age))
                .await
                .map_err(BackendError::into_indeterminate)
        };
        let refresh_if_stale = async || {
            let is_fresh =
                connection.probed_at.try_lock().is_ok_and(|at| is_probe_fresh(*at, read_clock()));
            if is_fresh { Ok(()) } else { refresh(MAX_PROBE_AGE).await }
        };
        // A probe costs more than a poll, and most polls are rejected again.
        let is_poll =
            call.batch.iter().all(|it| it.metadata.rejection_count > 0 && it.kind.is_acquire());
        let refresh_meanwhile = async { if is_poll { Ok(()) } else { refresh_if_stale().await } };
        let (result, refreshed) =
            tokio::join!(biased; self.send_script(connection, call, route), refresh_meanwhile);
        let result = refreshed.and(result)?;
        if is_poll && !result.is_every_lock_busy() {
            Box::pin(refresh_if_stale()).await?;
        }
        // Only a report shows that a replica has disconnected if no `WAIT` covers it.
        let has_unawaited_replica = self.monitor.lock_state().replicas.has_unawaited_replica();
        if has_unawaited_replica && call.batch.iter().any(needs_replication) {
            refresh(Duration::ZERO).await?;
        }
        if let CallResult::Executed(_, Acknowledgements { requested: requested @ 1.., received }) =
            result
        {
            if received < requested {
                refresh(Duration::ZERO).await?;
            }
            self.monitor.lock_state().replicas.record_acks(requested, received, read_clock());
        }
        Ok(result)
    }

    async fn send_script(
        &self,
        connection: &Connection,
        call: ScriptCall<'_>,
        route: Route<'_>,
    ) -> Result<CallResult, BackendError> {
        let (config, sent_at) = (&self.context.config, call.batch[0].metadata.sent_at);
        let mut arguments = {
            let state = self.monitor.lock_state();
            ServerArguments {
                acquire_deadline_ms: state.convert_to_server_ms(sent_at + config.response_timeout),
                accepts_direct_handoff: state.allows_direct_handoff(config),
                is_script_cached: connection.has_sent_script.swap(true, Relaxed),
            }
        };
        let requested = if call.batch.iter().any(needs_replication) {
            self.count_awaited_replicas()
        } else {
            0
        };
        // A renewal must not wait for an application's runtime to reach the server.
        let runtime = route.runtime.filter(|_| !call.batch[0].kind.is_renewal());
        let companion = runtime.and_then(|it| self.main_connection.find_companion(connection, it));
        let (connection, is_asking) = (companion.as_deref().unwrap_or(connection), route.is_asking);
        loop {
            let script = call.build_command(arguments);
            let (reply, received) = match (is_asking, requested) {
                (false, 0) => (connection.send(&script).await?, 0),
                _ => Box::pin(self.send_and_wait(connection, script, is_asking, requested)).await?,
            };
            match reply {
                Value::ServerError(error)
                    if arguments.is_script_cached && error.code() == "NOSCRIPT" =>
                {
                    arguments.is_script_cached = false;
                }
                Value::ServerError(error) => return Ok(CallResult::Rejected(error.into())),
                reply => {
                    return Ok(CallResult::Executed(
                        call.parse_reply(reply)?,
                        Acknowledgements { requested, received },
                    ));
                }
            }
        }
    }

    /// `WAIT` covers only the writes of its own connection, and blocks that connection. So one is in
    /// flight at a time, and the calls that complete meanwhile share the next.
    async fn send_and_wait(
        &self,
        connection: &Connection,
        script: Cmd,
        is_asking: bool,
        replica_count: usize,
    ) -> Result<(Value, usize), BackendError> {
        let mut wait = cmd("WAIT");
        wait.arg(replica_count).arg((self.context.config.response_timeout / 4).as_millis() as u64);
        let decode_count = |reply| {
            decode_reply(reply)
                .map_err(|error| errors::explain_wait_error(error).into_indeterminate())
        };

        let mut commands = redis::pipe();
        if is_asking {
            commands.cmd("ASKING");
        }
        commands.add_command(script);
        let wait_guard = connection.last_wait.try_lock().ok().filter(|_| replica_count > 0);
        if wait_guard.is_some() {
            commands.add_command(wait.clone());
        }
        let mut replies =
            connection.send_pipeline(&commands).await?.into_iter().skip(usize::from(is_asking));
        let reply = replies.next().unwrap_or_default();
        if replica_count == 0 || matches!(reply, Value::ServerError(_)) {
            return Ok((reply, 0));
        }
        if let Some(count) = replies.next() {
            return Ok((reply, decode_count(count)?));
        }
        let executed_by = read_clock();
        let mut last_wait = connection.last_wait.lock().await;
        if last_wait.0 <= executed_by {
            *last_wait = (read_clock(), decode_count(connection.send(&wait).await?)?);
        }
        Ok((reply, last_wait.1))
    }
}
