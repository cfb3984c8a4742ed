//! The connection on which one server pushes handoffs, forced releases and key invalidations.
//!
//! It only reduces latency. Waiters also recheck and holders also renew, so any push may be lost.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use redis::{
    AsyncConnectionConfig, Cmd, ConnectionInfo, ProtocolVersion, PushInfo, PushKind, Value, cmd,
};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Connection, decode_reply};
use crate::backend::redis::monitor::ServerMonitor;
use crate::backend::redis::url::Topology;
use crate::backend::redis::{RedisContext, script};
use crate::model::{BackendError, BackendErrorKind, BackendEvent, backoff};
use crate::runtime::{BackgroundTask, read_clock};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// After the server has rejected a command, as it does for a user without the permission.
const REJECTION_RETRY_DELAY: Duration = Duration::from_secs(5);
const SHARDED_CHANNEL_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// A server disconnects a subscriber whose unread replies exceed a limit.
const MAX_CONCURRENT_READS: usize = 4;

pub(crate) struct Subscriber {
    inputs: mpsc::UnboundedSender<Input>,
    /// `None` until the first attempt to connect has ended.
    status: watch::Receiver<Option<Status>>,
    read_limit: Semaphore,
    response_timeout: Duration,
    _task: BackgroundTask,
}

#[derive(Clone)]
struct Status {
    is_connected: bool,
    is_subscribed: bool,
    /// The connection, if client-side tracking is enabled on it.
    tracking: Result<Arc<Connection>, BackendError>,
}

enum Input {
    WaiterQueued { slot: u16 },
    SlotMoved,
}

struct SubscriberTask {
    info: ConnectionInfo,
    context: Arc<RedisContext>,
    monitor: Arc<ServerMonitor>,
    input_sender: mpsc::UnboundedSender<Input>,
    inputs: mpsc::UnboundedReceiver<Input>,
    status: watch::Sender<Option<Status>>,
}

impl Subscriber {
    pub(crate) fn start(
        info: &ConnectionInfo,
        context: &Arc<RedisContext>,
        monitor: &Arc<ServerMonitor>,
    ) -> Subscriber {
        // Sharded messages and invalidations need RESP3.
        let settings = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        let (input_sender, inputs) = mpsc::unbounded_channel();
        let (status_sender, status) = watch::channel(None);
        let task = SubscriberTask {
            info: info.clone().set_redis_settings(settings),
            context: Arc::clone(context),
            monitor: Arc::clone(monitor),
            input_sender: input_sender.clone(),
            inputs,
            status: status_sender,
        };
        Subscriber {
            inputs: input_sender,
            status,
            read_limit: Semaphore::new(MAX_CONCURRENT_READS),
            response_timeout: context.config.response_timeout,
            _task: BackgroundTask::spawn(task.run()),
        }
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        self.status.borrow().as_ref().is_some_and(|status| status.is_subscribed)
    }

    pub(crate) async fn wait_for_first_attempt(&self) {
        let _ = self.status.clone().wait_for(Option::is_some).await;
    }

    /// With a sharded subscription, the cluster need not broadcast the handoffs in this slot.
    pub(crate) fn subscribe_to_slot(&self, slot: u16) {
        if self.is_subscribed() {
            let _ = self.inputs.send(Input::WaiterQueued { slot });
        }
    }

    /// Runs a read command. The server then pushes one invalidation when any of its keys changes.
    pub(crate) async fn read_and_track(&self, command: &Cmd) -> Result<Value, BackendError> {
        let _permit = self.read_limit.acquire().await;
        let status = self.status.borrow().clone();
        let connection =
            status.map_or_else(|| Err(build_disconnected_error()), |status| status.tracking)?;
        send_with_timeout(&connection, command, self.response_timeout).await
    }
}

impl SubscriberTask {
    async fn run(mut self) {
        let mut failing_since = read_clock();
        loop {
            let result = self.run_connection().await;
            let now = read_clock();
            if self.status.borrow().as_ref().is_some_and(|status| status.is_connected) {
                failing_since = now;
            }
            if let Err(error) = result {
                let is_network_error = matches!(
                    error.kind,
                    BackendErrorKind::Interrupted | BackendErrorKind::Unreachable
                );
                self.status.send_replace(Some(Status {
                    is_connected: false,
                    is_subscribed: false,
                    tracking: Err(error),
                }));
                let delay = match is_network_error {
                    true => backoff::compute_outage_backoff(now - failing_since, now),
                    false => REJECTION_RETRY_DELAY,
                };
                sleep(delay).await;
            }
            self.context.client.activity.wait_until_active(read_clock()).await;
        }
    }

    /// Returns `Ok` only when it disconnects deliberately.
    async fn run_connection(&mut self) -> Result<(), BackendError> {
        let (close_sender, mut closed) = mpsc::channel(1);
        let (context, monitor, inputs) =
            (self.context.clone(), self.monitor.clone(), self.input_sender.clone());
        let handle_push = move |push: PushInfo| {
            match push.kind {
                PushKind::Disconnection => drop(close_sender.try_send(())),
                PushKind::SUnsubscribe => drop(inputs.send(Input::SlotMoved)),
                _ => forward_push(&push, &context, &monitor),
            }
            Ok::<(), Infallible>(())
        };
        let (context, config) =
            (Arc::clone(&self.context), AsyncConnectionConfig::new().set_push_sender(handle_push));
        let connection = Arc::new(
            context.config.connector.clone().connect(self.info.clone(), config, None).await?,
        );
        let send = async |command: &Cmd| {
            send_with_timeout(&connection, command, context.config.response_timeout).await
        };
        let (names, activity) = (&context.names, &context.client.activity);
        let client_id = names.client_id.simple();

        let (mut slots, mut last_queued_at) = (HashSet::new(), Instant::now());
        let (mut heartbeat_at, mut setup_at) = (Instant::now(), Some(Instant::now()));
        let mut enabled_features = None;
        loop {
            if setup_at.is_some_and(|setup_at| setup_at <= Instant::now()) {
                let subscribe =
                    cmd("SUBSCRIBE").arg(format!("{}{client_id}", names.channel_prefix)).take();
                let track = cmd("CLIENT").arg(&["TRACKING", "ON"]).take();
                let (subscribed, tracking) = tokio::try_join!(send(&subscribe), send(&track))?;
                let is_subscribed = decode_reply::<Value>(subscribed).is_ok();
                let tracking = decode_reply::<Value>(tracking)
                    .map(|_| Arc::clone(&connection))
                    .map_err(|error| BackendError { kind: BackendErrorKind::Unsupported, ..error });
                let features = (is_subscribed, tracking.is_ok());
                setup_at =
                    (features != (true, true)).then(|| Instant::now() + REJECTION_RETRY_DELAY);
                heartbeat_at = Instant::now() + HEARTBEAT_INTERVAL;
                self.status.send_replace(Some(Status {
                    is_connected: true,
                    is_subscribed,
                    tracking,
                }));
                if enabled_features.replace(features) != Some(features) {
                    context.client.send_event(BackendEvent::Reconnected);
                }
            }
            let heartbeat_due = async {
                sleep_until(heartbeat_at).await;
                activity.wait_until_active(read_clock()).await;
            };
            tokio::select! {
                _ = closed.recv() => return Err(build_disconnected_error()),
                Some(input) = self.inputs.recv() => match input {
                    Input::SlotMoved => slots.clear(),
                    Input::WaiterQueued { slot } => {
                        last_queued_at = Instant::now();
                        if slots.insert(slot) {
                            // If this is rejected, the script finds no subscriber and broadcasts.
                            let channel = format!("{}{client_id}", names.get_sharded_channel_prefix(slot));
                            send(cmd("SSUBSCRIBE").arg(channel)).await?;
                        }
                    }
                },
                () = heartbeat_due => {
                    // redis-rs drops the reply to SUNSUBSCRIBE, so this reconnects instead.
                    if !slots.is_empty() && last_queued_at.elapsed() > SHARDED_CHANNEL_IDLE_TIMEOUT {
                        return Ok(());
                    }
                    send(&cmd("PING")).await?;
                    heartbeat_at = Instant::now() + HEARTBEAT_INTERVAL;
                }
            }
        }
    }
}

fn build_disconnected_error() -> BackendError {
    BackendError::new(BackendErrorKind::Interrupted, "the subscriber is not connected")
}

async fn send_with_timeout(
    connection: &Connection,
    command: &Cmd,
    response_timeout: Duration,
) -> Result<Value, BackendError> {
    let reply = timeout(response_timeout, connection.send(command)).await;
    reply.unwrap_or_else(|_| Err(BackendError::timeout(response_timeout)))
}

fn forward_push(push: &PushInfo, context: &RedisContext, monitor: &ServerMonitor) {
    let send_event = |event| context.client.send_event(event);
    match (&push.kind, &push.data[..]) {
        (PushKind::Message | PushKind::SMessage, [_, Value::BulkString(text)]) => {
            // A cluster broadcast may come from a shard whose replicas this monitor does not know.
            let is_from_this_server =
                push.kind == PushKind::SMessage || context.config.topology != Topology::Cluster;
            let accepts_direct_handoff =
                is_from_this_server && monitor.lock_state().allows_direct_handoff(&context.config);
            script::parse_message(text, &context.names, accepts_direct_handoff).map(send_event);
        }
        (PushKind::Invalidate, [Value::Array(keys)]) => {
            for key in keys {
                if let Value::BulkString(key) = key
                    && let Some(name) = str::from_utf8(key)
                        .ok()
                        .and_then(|key| key.strip_prefix(&context.names.prefix))
                {
                    send_event(BackendEvent::Changed { key: name.into() });
                }
            }
        }
        // A flush invalidates every key.
        (PushKind::Invalidate, _) => send_event(BackendEvent::Reconnected),
        _ => {}
    }
}
