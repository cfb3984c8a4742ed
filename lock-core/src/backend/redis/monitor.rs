//! The observed state of one server: its clock, its start, its replicas and its eviction policy.

use std::collections::HashMap;
use std::time::Duration;

use redis::{InfoDict, Value, cmd};

use super::config::RedisConfig;
use super::connection::{Connection, ReconnectingConnection, decode_reply};
use super::info::{self, MemoryConfig};
use super::replica_set::{ReplicaSet, ReplicationReport, Suspicion};
use super::url::Topology;
use super::{RedisContext, errors};
use crate::model::{BackendError, BackendErrorKind, BackendEvent, Timestamp};
use crate::runtime::read_clock;
use crate::sync::{Mutex, MutexGuard, lock};
use crate::telemetry;

/// A server grants nothing until it is this old. If it restarted without its data, the previous
/// holders notice within one heartbeat and one reconnection, and stop.
const STARTUP_DELAY: Duration = Duration::from_millis(1250);

pub(super) struct ServerMonitor {
    state: Mutex<ServerState>,
    /// `WAIT` blocks its connection, so counting replicas with it needs a separate one.
    pub(super) wait_connection: ReconnectingConnection,
}

#[derive(Default)]
pub(super) struct ServerState {
    is_probed: bool,
    /// The server's clock minus the local one. It errs low, by the latency of a reply.
    clock_offset_ms: i64,
    /// Changes with each start of the server. `None` if the server does not reveal it.
    run_id: Option<String>,
    startup_delay_end: Timestamp,
    pub(super) replicas: ReplicaSet,
    pub(super) eviction_error: Option<BackendError>,
    pub(super) is_info_denied: bool,
    pub(super) has_passed_self_test: bool,
}

fn convert_to_millis(time: Timestamp) -> i64 {
    (time.as_nanos() / 1_000_000) as i64
}

impl ServerState {
    pub(super) fn convert_to_server_ms(&self, time: Timestamp) -> i64 {
        convert_to_millis(time) + self.clock_offset_ms
    }

    /// Whether a grant is valid as soon as the primary has made it.
    pub(super) fn allows_direct_handoff(&self, config: &RedisConfig) -> bool {
        self.is_probed
            && self.eviction_error.is_none()
            && config.replica_acks.map_or(self.replicas.is_unreplicated(), |count| count == 0)
    }

    /// Fails if an acquire must not be sent now.
    pub(super) fn check_can_grant(&self) -> Result<(), BackendError> {
        self.eviction_error.clone().map_or(Ok(()), Err)?;
        let remaining = self.startup_delay_end - read_clock();
        if remaining.is_zero() {
            return Ok(());
        }
        let message = format!(
            "the server has just started, and grants no locks in its first {STARTUP_DELAY:?}"
        );
        Err(BackendError::new(BackendErrorKind::Starting(remaining), message))
    }
}

impl ServerMonitor {
    pub(super) fn new(wait_connection: ReconnectingConnection) -> ServerMonitor {
        ServerMonitor { state: Mutex::default(), wait_connection }
    }

    pub(super) fn lock_state(&self) -> MutexGuard<'_, ServerState> {
        lock(&self.state)
    }

    /// `is_new_connection` adds the checks that cannot change while a connection lasts.
    pub(super) async fn probe_server(
        &self,
        connection: &Connection,
        is_new_connection: bool,
        context: &RedisContext,
    ) -> Result<(), BackendError> {
        let (config, was_info_denied) = (&context.config, self.lock_state().is_info_denied);
        let sections: &[&str] = match (is_new_connection, was_info_denied) {
            (true, _) => &["server", "cluster", "replication", "memory"],
            (false, false) => &["replication", "memory"],
            (false, true) => &[],
        };
        let mut commands = redis::pipe();
        // Redis 6 accepts only one section for each command.
        sections.iter().for_each(|section| _ = commands.cmd("INFO").arg(section));
        let mut replies = connection.send_pipeline(commands.cmd("TIME")).await?;
        let (seconds, micros): (i64, i64) =
            decode_reply(replies.pop().unwrap_or_default()).map_err(explain_time_error)?;
        let probed_at = read_clock();
        self.lock_state().clock_offset_ms =
            seconds * 1000 + micros / 1000 - convert_to_millis(probed_at);

        let info =
            match replies.into_iter().map(decode_reply::<String>).collect::<Result<String, _>>() {
                Ok(text) => (!sections.is_empty()).then(|| InfoDict::new(&text)),
                Err(error) if errors::is_command_unavailable(&error) => None,
                Err(error) => return Err(error),
            };
        match &info {
            Some(info) => self.record_info(info, config)?,
            None if !was_info_denied => self.count_replicas_with_wait(config).await?,
            None => {}
        }
        let eviction_error = check_eviction(info.as_ref(), connection, config).await?;

        let mut state = self.lock_state();
        let run_id = info.as_ref().and_then(|info| info.get::<String>("run_id"));
        run_id.clone().map(|run_id| connection.run_id.set(run_id));
        // Without a run id, any new connection may follow a restart.
        if is_new_connection && (run_id.is_none() || run_id != state.run_id) {
            let uptime = info
                .as_ref()
                .map_or(Duration::ZERO, |info| info::estimate_min_uptime(info, micros as u64));
            state.startup_delay_end = probed_at + STARTUP_DELAY.saturating_sub(uptime);
            (state.run_id, state.has_passed_self_test) = (run_id, false);
            if state.is_probed {
                context.client.send_event(BackendEvent::Reconnected);
            }
        }
        (state.eviction_error, state.is_info_denied, state.is_probed) =
            (eviction_error, info.is_none(), true);
        Ok(())
    }

    pub(super) fn record_info(
        &self,
        info: &InfoDict,
        config: &RedisConfig,
    ) -> Result<(), BackendError> {
        let has_value =
            |name: &str, value: &str| info.get::<String>(name).is_some_and(|it| it == value);
        if has_value("cluster_enabled", "1") && config.topology != Topology::Cluster {
            return Err(errors::build_cluster_node_error());
        }
        if has_value("role", "slave") {
            return Err(errors::build_read_only_error());
        }
        self.record_report(&info::parse_replication(info), config);
        Ok(())
    }

    /// `WAIT` returns the number of replicas if it requests more than exist.
    pub(super) async fn count_replicas_with_wait(
        &self,
        config: &RedisConfig,
    ) -> Result<(), BackendError> {
        const MAX_WAIT_TIMEOUT: Duration = Duration::from_millis(100);
        if config.replica_acks.is_none() {
            let timeout_ms = MAX_WAIT_TIMEOUT.min(config.response_timeout / 4).as_millis() as u64;
            let ack_count =
                self.wait_connection.query(cmd("WAIT").arg(10_000).arg(timeout_ms)).await;
            self.record_report(
                &info::build_anonymous_report(ack_count.map_err(errors::explain_wait_error)?),
                config,
            );
        }
        Ok(())
    }

    fn record_report(&self, report: &ReplicationReport, config: &RedisConfig) {
        if config.replica_acks.is_none() {
            self.lock_state().replicas.record_report(report, read_clock());
            self.expire_suspicion();
        }
    }

    pub(super) fn expire_suspicion(&self) {
        let expired = self.lock_state().replicas.expire_suspicion(read_clock());
        expired.inspect(|&suspicion| self.log_replica_loss(suspicion));
    }

    pub(super) fn log_replica_loss(&self, suspicion: Suspicion) {
        let Suspicion { expected_count: expected, healthy_count: online, .. } = suspicion;
        let address = self.wait_connection.info.addr();
        tracing::warn!(target: telemetry::TARGET, %address, expected, online, "locks go on with fewer replicas");
    }
}

/// Returns the reason why the server is unsafe, if it is. An error means that the connection failed.
async fn check_eviction(
    info: Option<&InfoDict>,
    connection: &Connection,
    config: &RedisConfig,
) -> Result<Option<BackendError>, BackendError> {
    if config.allow_eviction {
        return Ok(None);
    }
    let mut memory = info.map(MemoryConfig::parse).unwrap_or_default();
    if memory.can_evict().is_none() {
        let mut commands = redis::pipe();
        commands
            .cmd("CONFIG")
            .arg(&["GET", "maxmemory"])
            .cmd("CONFIG")
            .arg(&["GET", "maxmemory-policy"]);
        let decode_values =
            |reply: Value| decode_reply::<HashMap<String, String>>(reply).unwrap_or_default();
        let mut values: HashMap<_, _> = connection
            .send_pipeline(&commands)
            .await?
            .into_iter()
            .flat_map(decode_values)
            .collect();
        memory.max_bytes =
            memory.max_bytes.or(values.get("maxmemory").and_then(|text| text.parse().ok()));
        memory.policy = memory.policy.or(values.remove("maxmemory-policy"));
    }
    let cause = match (memory.can_evict(), memory.policy) {
        (Some(false), _) => return Ok(None),
        (_, Some(policy)) => format!("the server may evict a held lock (maxmemory-policy is {policy}): set it to noeviction"),
        (_, None) => "neither INFO nor CONFIG GET reveals maxmemory-policy, so the server may evict a held lock: grant +info".into(),
    };
    let message = format!("{cause}, or accept the risk with allow_eviction=true");
    Ok(Some(BackendError::new(BackendErrorKind::UnsafeServer, message)))
}

fn explain_time_error(error: BackendError) -> BackendError {
    if error.kind != BackendErrorKind::Unsupported {
        return error;
    }
    let message = "the server has no TIME command; if it is a sentinel, write redis+sentinel://host:port/name";
    BackendError::new(BackendErrorKind::Invalid, message)
}
