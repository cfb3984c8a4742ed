//! One socket to one server.

mod companion;
mod connector;
mod reconnecting;
mod subscriber;

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, Pipeline, Value};
use tokio::sync::{Mutex, OnceCell};

use self::companion::Companion;
pub(super) use self::connector::Connector;
pub(super) use self::reconnecting::ReconnectingConnection;
pub(super) use self::subscriber::Subscriber;
use super::errors;
use crate::model::{BackendError, BackendErrorKind, Timestamp};
use crate::runtime::BackgroundTask;

/// The fields are valid only for this socket: the next one may lead to another server.
pub(super) struct Connection {
    socket: MultiplexedConnection,
    pub(super) has_sent_script: AtomicBool,
    /// When the last successful probe of the server was sent. Locked while one is in flight.
    pub(super) probed_at: Mutex<Option<Timestamp>>,
    pub(super) replicas_counted: OnceCell<()>,
    /// When the last `WAIT` was sent, and its result. Locked while one is in flight.
    pub(super) last_wait: Mutex<(Timestamp, usize)>,
    /// Set by the first probe, if the server reveals it.
    pub(super) run_id: OnceLock<String>,
    companion: Companion,
    _reauthentication_task: Option<BackgroundTask>,
}

impl Connection {
    fn new(
        socket: MultiplexedConnection,
        reauthentication_task: Option<BackgroundTask>,
    ) -> Connection {
        Connection {
            socket,
            has_sent_script: AtomicBool::new(false),
            probed_at: Mutex::default(),
            replicas_counted: OnceCell::new(),
            last_wait: Mutex::default(),
            run_id: OnceLock::new(),
            companion: Companion::default(),
            _reauthentication_task: reauthentication_task,
        }
    }

    /// The reply may be a server error.
    pub(super) async fn send(&self, command: &Cmd) -> Result<Value, BackendError> {
        let reply = self.socket.clone().send_packed_command(command).await;
        reply.map_err(|error| errors::classify_connection_error(&error))
    }

    /// No other command is interleaved. Any reply may be a server error.
    pub(super) async fn send_pipeline(
        &self,
        commands: &Pipeline,
    ) -> Result<Vec<Value>, BackendError> {
        let replies = self.socket.clone().send_packed_commands(commands, 0, commands.len()).await;
        replies.map_err(|error| errors::classify_connection_error(&error))
    }
}

pub(super) fn decode_reply<T: FromRedisValue>(reply: Value) -> Result<T, BackendError> {
    let reply = reply.extract_error().map_err(|error| errors::classify_reply(&error))?;
    T::from_redis_value(reply).map_err(|_| {
        BackendError::new(BackendErrorKind::Rejected, "the reply from Redis has an unexpected type")
    })
}
