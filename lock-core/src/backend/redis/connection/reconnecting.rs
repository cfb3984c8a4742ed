//! A connection to one address that is replaced when it breaks or stops responding.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use redis::{AsyncConnectionConfig, Cmd, ConnectionInfo, FromRedisValue, Pipeline, Value};

use super::{Connection, Connector, decode_reply};
use crate::model::{BackendError, BackendErrorKind, Timestamp};
use crate::runtime::{ApplicationRuntime, read_clock};
use crate::sync::{Mutex, lock};

/// A NAT or load balancer may have dropped a connection that was unused for longer, without notice.
const MAX_IDLE_TIME: Duration = Duration::from_secs(90);

pub(crate) struct ReconnectingConnection {
    pub(crate) info: ConnectionInfo,
    connector: Connector,
    current: Mutex<Option<Arc<ConnectionAttempt>>>,
}

/// One attempt to connect and, if it succeeds, the lifetime of that connection.
struct ConnectionAttempt {
    connection: Shared<BoxFuture<'static, Result<Arc<Connection>, BackendError>>>,
    started_at: Timestamp,
    activity: Mutex<Activity>,
}

#[derive(Default)]
struct Activity {
    in_flight_count: usize,
    /// Since when a response has been outstanding without any arriving.
    unresponsive_since: Option<Timestamp>,
    last_request_at: Option<Timestamp>,
}

impl ReconnectingConnection {
    pub(crate) fn new(info: &ConnectionInfo, connector: &Connector) -> Self {
        ReconnectingConnection {
            info: info.clone(),
            connector: connector.clone(),
            current: Mutex::new(None),
        }
    }

    pub(crate) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, BackendError> {
        self.run_idempotent(
            |connection| async move { decode_reply(connection.send(command).await?) },
        )
        .await
    }

    pub(crate) async fn query_pipeline(
        &self,
        commands: &Pipeline,
    ) -> Result<Vec<Value>, BackendError> {
        self.run_idempotent(|connection| async move { connection.send_pipeline(commands).await })
            .await
    }

    /// Repeats `request` once if the connection was interrupted.
    pub(crate) async fn run_idempotent<T, F: Future<Output = Result<T, BackendError>>>(
        &self,
        request: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, BackendError> {
        let max_unresponsive_time = self.connector.response_timeout / 2;
        match self.run(max_unresponsive_time, &request).await {
            Err(error) if error.kind == BackendErrorKind::Interrupted => {
                self.run(max_unresponsive_time, &request).await
            }
            result => result,
        }
    }

    /// Runs `request` within the response timeout. It gets a new connection if the current one has
    /// been unresponsive for `max_unresponsive_time`; requests on the old one can still complete.
    pub(crate) async fn run<T, F: Future<Output = Result<T, BackendError>>>(
        &self,
        max_unresponsive_time: Duration,
        request: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<T, BackendError> {
        let attempt = self.get_or_connect(max_unresponsive_time);
        let mut in_flight = InFlightGuard::new(&attempt);
        let mut is_connected = false;
        let connect_and_run = async {
            let connection = attempt.connection.clone().await?;
            is_connected = true;
            request(connection).await
        };
        let Ok(result) =
            tokio::time::timeout(self.connector.response_timeout, connect_and_run).await
        else {
            if attempt.get_unresponsive_time() >= self.connector.response_timeout / 2 {
                self.discard(&attempt);
            } else if let Some(Ok(connection)) = attempt.connection.peek() {
                // The responses may all have come from the other socket.
                connection.companion.disconnect();
            }
            let (address, timeout) = (self.info.addr(), self.connector.response_timeout);
            let message = format!(
                "no response from Redis at {address} within {timeout:?} (response_timeout)"
            );
            let error = BackendError::new(BackendErrorKind::Unreachable, message)
                .with_source(io::ErrorKind::TimedOut);
            return Err(BackendError { is_indeterminate: is_connected, ..error });
        };
        in_flight.has_response = true;
        let needs_new_connection = |error: &BackendError| {
            !is_connected || error.kind == BackendErrorKind::Interrupted || error.is_permanent()
        };
        if result.as_ref().is_err_and(needs_new_connection) {
            self.discard(&attempt);
        }
        result
    }

    /// Returns a socket on `runtime` to the same server process as `connection`, once there is one.
    pub(crate) fn find_companion(
        &self,
        connection: &Connection,
        runtime: &Arc<ApplicationRuntime>,
    ) -> Option<Arc<Connection>> {
        let run_id = connection.run_id.get()?;
        connection.companion.get_or_connect(runtime, run_id, &self.info, &self.connector)
    }

    /// The next request gets a new connection, in case the address now leads to another server.
    pub(crate) fn reconnect_if_older_than(&self, age: Duration) {
        lock(&self.current).take_if(|attempt| read_clock() - attempt.started_at >= age);
    }

    fn get_or_connect(&self, max_unresponsive_time: Duration) -> Arc<ConnectionAttempt> {
        let mut current = lock(&self.current);
        current.take_if(|attempt| {
            let last_request_at = lock(&attempt.activity).last_request_at;
            attempt.get_unresponsive_time() >= max_unresponsive_time
                || last_request_at.is_some_and(|at| read_clock() - at > MAX_IDLE_TIME)
                || matches!(attempt.connection.peek(), Some(Err(_)))
        });
        let connect = || {
            let open = self.connector.clone().connect(
                self.info.clone(),
                AsyncConnectionConfig::new(),
                None,
            );
            // A task of its own, so that it continues if the first request is cancelled.
            let (task, connection) = open.map(|result| result.map(Arc::new)).remote_handle();
            tokio::spawn(task);
            let connection = connection.boxed().shared();
            Arc::new(ConnectionAttempt {
                connection,
                started_at: read_clock(),
                activity: Mutex::default(),
            })
        };
        Arc::clone(current.get_or_insert_with(connect))
    }

    fn discard(&self, attempt: &Arc<ConnectionAttempt>) {
        lock(&self.current).take_if(|current| Arc::ptr_eq(current, attempt));
    }
}

impl ConnectionAttempt {
    fn get_unresponsive_time(&self) -> Duration {
        lock(&self.activity).unresponsive_since.map_or(Duration::ZERO, |since| read_clock() - since)
    }
}

/// A request in flight. If it is cancelled, the connection still counts as unresponsive.
struct InFlightGuard<'a> {
    attempt: &'a ConnectionAttempt,
    has_response: bool,
}

impl InFlightGuard<'_> {
    fn new(attempt: &ConnectionAttempt) -> InFlightGuard<'_> {
        let mut activity = lock(&attempt.activity);
        activity.in_flight_count += 1;
        let now = *activity.last_request_at.insert(read_clock());
        activity.unresponsive_since.get_or_insert(now);
        InFlightGuard { attempt, has_response: false }
    }
}

impl Drop for InFlightGuard<'_> {
    fn drop(&mut self) {
        let mut activity = lock(&self.attempt.activity);
        activity.in_flight_count -= 1;
        if self.has_response {
            activity.unresponsive_since = (activity.in_flight_count > 0).then(read_clock);
        }
    }
}
