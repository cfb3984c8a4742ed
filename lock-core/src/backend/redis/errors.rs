//! Converts errors from Redis and redis-rs into typed [`BackendError`]s. Only this module reads
//! their text.

use std::io;

use redis::{ConnectionInfo, ErrorKind, RedisError};

use crate::model::{BackendError, BackendErrorKind};

const REQUIRED_PERMISSIONS: &str = "locks need +eval +evalsha +time +get +mget +set +del +pttl +pexpire on the keys under the prefix";

// Phrases as well as codes, because redis-rs drops the code of an error in its handshake.
const PERMISSION_PATTERNS: &[&str] =
    &["NOPERM", "NoPerm", "no permissions", "ACL failure", "user executing the script"];
const AUTHENTICATION_PATTERNS: &[&str] = &[
    "NOAUTH",
    "WRONGPASS",
    "AuthenticationFailed",
    "Authentication required",
    "without any password configured",
];

/// States that pass without any change to the client.
const TEMPORARY_PATTERNS: &[&str] = &[
    "OOM ",
    "BUSY",
    "LOADING",
    "MISCONF",
    "NOREPLICAS",
    "CLUSTERDOWN",
    "MASTERDOWN",
    "TRYAGAIN",
    "MOVED",
    "ASK ",
    "max number of clients",
    "Not enough good",
];

const CLOSED_CONNECTION_HINT: &str =
    "a server closes a new connection when it has reached maxclients, or expects TLS";

/// Matches on text, because Redis 6 wraps an error inside a script in a generic `ERR`.
pub(super) fn classify_reply_text(text: &str) -> BackendError {
    use BackendErrorKind::{
        Invalid, PermissionDenied, Rejected, Unauthenticated, Unexpected, Unsupported,
    };
    // An unknown command is echoed with its arguments, which can be credentials.
    let text = text.split(", with args").next().unwrap_or(text);
    let contains_any = |patterns: &[&str]| patterns.iter().any(|pattern| text.contains(pattern));
    let error = if contains_any(PERMISSION_PATTERNS) {
        BackendError::new(
            PermissionDenied,
            format!("Redis denied a command: {text} ({REQUIRED_PERMISSIONS})"),
        )
    } else if contains_any(AUTHENTICATION_PATTERNS) {
        BackendError::new(
            Unauthenticated,
            format!(
                "Redis rejected the credentials; check the user and password, and that a URL has % as %25: {text}"
            ),
        )
    } else if contains_any(&["READONLY", "ReadOnly", "UNBLOCKED"]) {
        build_read_only_error()
    } else if contains_any(&["DB index is out of range", "SELECT is not allowed"]) {
        BackendError::new(
            Invalid,
            format!("the server has no database with the number in the URL: {text}"),
        )
    } else if contains_any(&["cluster support disabled"]) {
        BackendError::new(
            Invalid,
            "the server is not a cluster node: write redis:// (or rediss://) in the URL",
        )
    } else {
        let other_kind = if contains_any(&["unknown command"]) { Unsupported } else { Unexpected };
        let kind = if contains_any(TEMPORARY_PATTERNS) { Rejected } else { other_kind };
        BackendError::new(kind, format!("Redis rejected the request: {text}"))
    };
    let source_kind = match error.kind {
        PermissionDenied | Unauthenticated => io::ErrorKind::PermissionDenied,
        _ => io::ErrorKind::Other,
    };
    error.with_source(io::Error::new(source_kind, text))
}

pub(super) fn classify_reply(error: &RedisError) -> BackendError {
    classify_reply_text(&get_reply_text(error))
}

pub(super) fn classify_connect_error(info: &ConnectionInfo, error: &RedisError) -> BackendError {
    if error.kind() == ErrorKind::Io {
        let message = format!("cannot connect to Redis at {}: {error}", info.addr());
        let error = BackendError::new(BackendErrorKind::Unreachable, message)
            .with_source(convert_to_io_error(error));
        return explain_closed_connection(error);
    }
    remove_password(classify_reply(error), info.redis_settings().password().unwrap_or_default())
}

/// A server or proxy can echo an authentication command in any format.
pub(super) fn remove_password(error: BackendError, password: &str) -> BackendError {
    if password.is_empty() || !error.message.contains(password) {
        return error;
    }
    BackendError::new(error.kind, error.message.replace(password, "<password>"))
}

/// For an error before the first reply on a connection. The server's own explanation is usually lost.
pub(super) fn explain_closed_connection(error: BackendError) -> BackendError {
    if error.source.as_ref().is_none_or(|source| source.kind() != io::ErrorKind::ConnectionReset) {
        return error;
    }
    BackendError {
        message: format!("{} ({CLOSED_CONNECTION_HINT})", error.message).into(),
        ..error
    }
}

/// Some proxies put the code after a generic `ERR`.
pub(super) fn is_cross_slot(error: &RedisError) -> bool {
    get_reply_text(error).contains("CROSSSLOT")
}

/// The connection failed while a request was in flight.
pub(super) fn classify_connection_error(error: &RedisError) -> BackendError {
    let message = format!("the connection to Redis was interrupted: {error}");
    BackendError::new(BackendErrorKind::Interrupted, message)
        .with_source(convert_to_io_error(error))
        .into_indeterminate()
}

pub(super) fn build_read_only_error() -> BackendError {
    BackendError::new(
        BackendErrorKind::Interrupted,
        "the server is a read-only replica, not the primary",
    )
}

pub(super) fn build_cluster_node_error() -> BackendError {
    let message =
        "the server is a cluster node: write redis+cluster:// (or rediss+cluster://) in the URL";
    BackendError::new(BackendErrorKind::Invalid, message)
}

/// Whether the server does not let this client run the command at all.
pub(super) fn is_command_unavailable(error: &BackendError) -> bool {
    matches!(error.kind, BackendErrorKind::PermissionDenied | BackendErrorKind::Unsupported)
}

pub(super) fn explain_wait_error(error: BackendError) -> BackendError {
    if !is_command_unavailable(&error) {
        return error;
    }
    let message = "WAIT is denied, so replication of a lock cannot be confirmed: grant +wait and +info, \
                   or accept the risk with ?replica_acks=0";
    BackendError { kind: BackendErrorKind::PermissionDenied, message: message.into(), ..error }
}

fn get_reply_text(error: &RedisError) -> String {
    match (error.code(), error.detail()) {
        (Some(code), Some(detail)) => format!("{code} {detail}"),
        _ => error.to_string(),
    }
}

/// Keeps redis-rs types out of the public error chain.
fn convert_to_io_error(error: &RedisError) -> io::Error {
    let kind = if error.is_connection_refusal() {
        io::ErrorKind::ConnectionRefused
    } else if error.is_timeout() {
        io::ErrorKind::TimedOut
    } else if error.is_connection_dropped() {
        io::ErrorKind::ConnectionReset
    } else {
        io::ErrorKind::Other
    };
    io::Error::new(kind, error.to_string())
}
