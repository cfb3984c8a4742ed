//! The connections of one client. It opens one for each concurrent statement, and keeps one.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::config::PostgresConfig;
use super::connection::Connection;
use super::{errors, events};
use crate::backend::{BackendContext, fetch_credentials};
use crate::model::{BackendError, BackendErrorKind, BackendEvent, Timestamp};
use crate::sync::lock;

/// Short enough that maintenance closes a spare connection before the client becomes idle.
const SPARE_CONNECTION_TTL: Duration = Duration::from_secs(4);

const PRIMARY_SEARCH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Pool {
    pub(super) config: Arc<PostgresConfig>,
    pub(super) context: BackendContext,
    /// Limits listing and maintenance to one connection. The executor limits its own statements.
    pub(super) admin_permit: Semaphore,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The last one is used next.
    idle_connections: Vec<Connection>,
    /// The liveness of the connection that has run `LISTEN`.
    listener: Weak<()>,
    /// The host that is tried first.
    host_index: usize,
    next_primary_search_at: Timestamp,
    /// Events may have been lost since the last `Reconnected`.
    has_lost_connection: bool,
}

impl State {
    fn is_listener(&self, connection: &Connection) -> bool {
        self.listener.ptr_eq(&connection.liveness)
    }

    fn discard(&mut self, connection: Connection) {
        if self.is_listener(&connection) || !connection.is_direct {
            (self.listener, self.has_lost_connection) = (Weak::new(), true);
        }
    }

    fn discard_all(&mut self) {
        self.idle_connections.clear();
        (self.listener, self.has_lost_connection) = (Weak::new(), true);
    }
}

impl Pool {
    pub(super) fn new(config: PostgresConfig, context: &BackendContext) -> Pool {
        Pool {
            config: Arc::new(config),
            context: context.clone(),
            admin_permit: Semaphore::new(1),
            state: Mutex::default(),
        }
    }

    pub(super) fn is_listening(&self) -> bool {
        lock(&self.state).listener.strong_count() > 0
    }

    /// The caller passes it to [`put_back`](Self::put_back), or else it is closed. An idle connection
    /// that has had no reply since `stalled_since` may be half-open, and is not used.
    pub(super) async fn take_connection(
        &self,
        stalled_since: Option<Timestamp>,
    ) -> Result<Connection, BackendError> {
        let idle_connection = {
            let mut state = lock(&self.state);
            let count = state.idle_connections.len();
            state.idle_connections.retain(|connection| !connection.is_broken());
            state.has_lost_connection |= state.idle_connections.len() < count;
            let is_usable = |it: &Connection| stalled_since < Some(it.last_used_at);
            match state.idle_connections.iter().rposition(is_usable) {
                Some(index) => Some(state.idle_connections.remove(index)),
                None => {
                    // The new connection replaces them.
                    let listener = state.listener.clone();
                    state.idle_connections.retain(|it| listener.ptr_eq(&it.liveness));
                    None
                }
            }
        };
        let mut connection = match idle_connection {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        if connection.is_direct && !self.is_listening() {
            lock(&self.state).listener = connection.liveness.clone();
            let channel = events::build_channel_name(self.context.identity.id);
            if let Err(error) = connection.query(&format!("LISTEN {channel}")).await {
                return Err(BackendError { is_indeterminate: false, ..error });
            }
        }
        if std::mem::take(&mut lock(&self.state).has_lost_connection) {
            self.context.send_event(BackendEvent::Reconnected);
        }
        Ok(connection)
    }

    pub(super) fn put_back(&self, mut connection: Connection) {
        let mut state = lock(&self.state);
        if connection.host_index != state.host_index {
            return state.discard(connection);
        } else if connection.is_broken() {
            // The others probably lead to the same unresponsive or demoted server.
            return state.discard_all();
        }
        connection.last_used_at = self.context.runtime.now();
        // The listener stays last, so that the others become spare.
        let mut index = state.idle_connections.len();
        if state.idle_connections.last().is_some_and(|last| state.is_listener(last)) {
            index -= 1;
        }
        state.idle_connections.insert(index, connection);
    }

    /// Closes only this connection.
    pub(super) fn discard(&self, connection: Connection) {
        lock(&self.state).discard(connection);
    }

    /// A deposed primary still accepts writes. Switches to a host on a later timeline than that of
    /// `current`, and returns whether there is one.
    pub(super) async fn switch_to_promoted_host(&self, current: &mut Connection) -> bool {
        let PostgresConfig { hosts, response_timeout, credentials_provider, .. } = &*self.config;
        {
            let (mut state, now) = (lock(&self.state), self.context.runtime.now());
            if hosts.len() == 1 || now < state.next_primary_search_at {
                return current.host_index != state.host_index;
            }
            state.next_primary_search_at = now + PRIMARY_SEARCH_INTERVAL;
        }
        let credentials = fetch_credentials(credentials_provider.as_ref(), *response_timeout).await;
        let (Ok(credentials), Some(timeline)) = (credentials, fetch_timeline(current).await) else {
            return false;
        };
        let probe_host = async |index| {
            let connect =
                Connection::connect(index, credentials.as_ref(), &self.config, &self.context);
            let probe = async { fetch_timeline(&mut connect.await.ok()?).await };
            Some((timeout(*response_timeout / 4, probe).await.ok()??, index))
        };
        let probes = (0..hosts.len()).filter(|index| *index != current.host_index);
        let probes = Vec::from_iter(probes.map(probe_host));
        let latest = join_all(probes).await.into_iter().flatten().max();
        let Some((_, index)) = latest.filter(|(latest, _)| *latest > timeline) else {
            return false;
        };
        let mut state = lock(&self.state);
        state.host_index = index;
        state.discard_all();
        true
    }

    pub(super) fn close_spare_connections(&self) {
        let min_last_used_at = self.context.runtime.now() - SPARE_CONNECTION_TTL;
        let connections = &mut lock(&self.state).idle_connections;
        let last = connections.pop();
        connections.retain(|connection| min_last_used_at < connection.last_used_at);
        connections.extend(last);
    }

    /// Connects to the first host that accepts writes.
    async fn connect(&self) -> Result<Connection, BackendError> {
        let PostgresConfig { hosts, response_timeout, credentials_provider, .. } = &*self.config;
        let credentials =
            fetch_credentials(credentials_provider.as_ref(), *response_timeout).await?;
        // Leaves time for the next host, and for the request.
        let max_wait = *response_timeout / if hosts.len() > 1 { 2 } else { 1 };
        let first_index = lock(&self.state).host_index;
        let mut errors: Vec<BackendError> = Vec::new();
        for index in (first_index..hosts.len()).chain(0..first_index) {
            let host = &hosts[index];
            let connect =
                Connection::connect(index, credentials.as_ref(), &self.config, &self.context);
            match timeout(max_wait, connect).await {
                Ok(Ok(mut connection)) => {
                    lock(&self.state).host_index = index;
                    let result = connection.initialize().await;
                    // No lock operation has been sent.
                    return (result.map(|()| connection))
                        .map_err(|error| BackendError { is_indeterminate: false, ..error });
                }
                Ok(Err(error)) => errors.push(error),
                Err(_) => errors.push(BackendError {
                    message: format!(
                        "no response from PostgreSQL at {} within {max_wait:?}",
                        host.address
                    )
                    .into(),
                    ..BackendError::timeout(max_wait)
                }),
            }
        }
        let message = Vec::from_iter(errors.iter().map(|error| &*error.message)).join("; ");
        // The error is permanent only if no host could recover.
        let is_transient = |error: &&BackendError| error.kind == BackendErrorKind::Unreachable;
        let error = errors.iter().find(is_transient).unwrap_or(&errors[0]);
        Err(BackendError { message: message.into(), ..error.clone() })
    }
}

/// Returns 8 hexadecimal digits.
async fn fetch_timeline(connection: &mut Connection) -> Option<String> {
    let row = connection.query_row("SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)").await;
    errors::parse_column(&row.ok()?, 0).ok()
}
