//! One connection, which runs one transaction at a time.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::timeout;
use tokio_postgres::{AsyncMessage, Client, SimpleQueryMessage, SimpleQueryRow};

use super::config::PostgresConfig;
use super::{errors, events, schema};
use crate::backend::BackendContext;
use crate::model::{BackendError, BackendErrorKind, Credentials, Timestamp};

pub(super) struct Connection {
    client: Client,
    config: Arc<PostgresConfig>,
    context: BackendContext,
    driver: tokio::task::AbortHandle,
    /// Has a strong reference for as long as the socket is open.
    pub(super) liveness: Weak<()>,
    /// No pooler is in between, so `LISTEN` works.
    pub(super) is_direct: bool,
    pub(super) host_index: usize,
    pub(super) last_used_at: Timestamp,
    /// A reading of the server's clock in microseconds, and when it was received.
    clock_sample: (u64, Timestamp),
    is_awaiting_reply: bool,
    is_interrupted: bool,
}

impl Connection {
    pub(super) async fn connect(
        host_index: usize,
        credentials: Option<&Credentials>,
        config: &Arc<PostgresConfig>,
        context: &BackendContext,
    ) -> Result<Connection, BackendError> {
        let host = &config.hosts[host_index];
        let mut host_config = host.config.clone();
        if let Some(Credentials { username, password, .. }) = credentials {
            host_config.password(password);
            if let Some(username) = username {
                host_config.user(username);
            }
        }
        let (client, mut socket) = (host_config.connect(config.tls.clone()).await)
            .map_err(|error| errors::classify_connect_error(&host.address, &error))?;
        let liveness_owner = Arc::new(());
        let liveness = Arc::downgrade(&liveness_owner);
        let (prefix, event_context) = (config.prefix.clone(), context.clone());
        let driver = tokio::spawn(async move {
            let _liveness_owner = liveness_owner;
            while let Some(Ok(message)) = poll_fn(|context| socket.poll_message(context)).await {
                if let AsyncMessage::Notification(notification) = message
                    && let Some(event) = events::decode_event(notification.payload(), &prefix)
                {
                    event_context.send_event(event);
                }
            }
        });
        Ok(Connection {
            client,
            config: Arc::clone(config),
            context: context.clone(),
            driver: driver.abort_handle(),
            liveness,
            is_direct: false,
            host_index,
            last_used_at: Timestamp::MIN,
            clock_sample: (0, Timestamp::MIN),
            is_awaiting_reply: false,
            is_interrupted: false,
        })
    }

    pub(super) async fn initialize(&mut self) -> Result<(), BackendError> {
        schema::ensure_schema(self).await?;
        // A pooler opens its own sessions, and applies a client's startup parameters with `SET`.
        let sql = "SELECT (source = 'client' AND setting <> 'pgbouncer')::text, \
                   distributed_lock.to_microseconds(clock_timestamp()) \
                   FROM pg_settings WHERE name = 'application_name'";
        let row = self.query_row(sql).await?;
        self.is_direct = errors::parse_column(&row, 0)?;
        self.record_server_time(errors::parse_column(&row, 1)?);
        Ok(())
    }

    /// Runs `sql` as one transaction, in one round trip.
    ///
    /// Only a simple query can also set the isolation level. It has no parameters, so `sql` must
    /// contain a user's text only in base64.
    pub(super) async fn query(&mut self, sql: &str) -> Result<Vec<SimpleQueryRow>, BackendError> {
        self.query_verbatim(&build_transaction(sql)).await
    }

    pub(super) async fn query_verbatim(
        &mut self,
        sql: &str,
    ) -> Result<Vec<SimpleQueryRow>, BackendError> {
        let response_timeout = self.config.response_timeout;
        self.is_awaiting_reply = true;
        let reply = (timeout(response_timeout, self.client.simple_query(sql)).await)
            .map_err(|_| BackendError::timeout(response_timeout).into_indeterminate())?;
        self.is_awaiting_reply = false;
        let messages = reply.map_err(|error| errors::classify_query_error(&error));
        self.is_interrupted |=
            messages.as_ref().is_err_and(|error| error.kind == BackendErrorKind::Interrupted);
        let get_row = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        };
        Ok(messages?.into_iter().filter_map(get_row).collect())
    }

    pub(super) async fn query_row(&mut self, sql: &str) -> Result<SimpleQueryRow, BackendError> {
        self.query(sql).await?.pop().ok_or_else(errors::build_reply_error)
    }

    pub(super) fn has_timed_out(&self) -> bool {
        self.is_awaiting_reply
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_awaiting_reply || self.is_interrupted || self.client.is_closed()
    }

    pub(super) fn record_server_time(&mut self, now_micros: u64) {
        self.clock_sample = (now_micros, self.context.runtime.now());
    }

    /// Returns a reading that the server's clock reaches no later than `time`, allowing 1% of drift.
    pub(super) fn estimate_server_time(&self, time: Timestamp) -> u64 {
        let (sample_micros, received_at) = self.clock_sample;
        let to_micros = |duration: Duration| duration.as_micros() as u64;
        (sample_micros + to_micros(time - received_at) * 99 / 100)
            .saturating_sub(to_micros(received_at - time))
    }
}

pub(super) fn build_transaction(sql: &str) -> String {
    format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {sql}")
}

impl Drop for Connection {
    /// Cancels an unanswered statement. Otherwise each timeout would leave a server process behind,
    /// waiting for a row lock or a synchronous standby.
    fn drop(&mut self) {
        if !self.is_awaiting_reply {
            return;
        }
        let (token, driver) = (self.client.cancel_token(), self.driver.clone());
        let config = Arc::clone(&self.config);
        let cancel = async move {
            let _ = timeout(config.response_timeout, token.cancel_query(config.tls.clone())).await;
            driver.abort();
        };
        self.context.runtime.spawn(cancel.boxed());
    }
}
