//! Why a backend operation failed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::{ErrorKind, LockError};

#[derive(Clone, Debug)]
pub(crate) struct BackendError {
    pub(crate) kind: BackendErrorKind,
    /// The operation may have taken effect, or may still take effect before its deadline.
    pub(crate) is_indeterminate: bool,
    /// For people only: no control flow depends on it. It must not contain a password.
    pub(crate) message: Arc<str>,
    /// Becomes the `source()` of the [`LockError`]. It must not contain a password either.
    pub(crate) source: Option<Arc<io::Error>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BackendErrorKind {
    /// The connection broke or led to the wrong server. Even a call that does not wait retries.
    Interrupted,
    /// The server could not be reached, or did not respond in time.
    Unreachable,
    /// The server responded, but cannot grant locks in its current state.
    Rejected,
    /// The server has just started, and grants nothing for this much longer. Calls wait for that
    /// regardless of `max_wait`.
    Starting(Duration),
    /// The server does not implement a command.
    Unsupported,
    /// The server responded with an error that has no known cause.
    Unexpected,
    /// The server's configuration could admit a second holder.
    UnsafeServer,
    Unauthenticated,
    PermissionDenied,
    /// The request or the configuration is wrong.
    Invalid,
}

impl BackendError {
    pub(crate) fn new(kind: BackendErrorKind, message: impl Into<Arc<str>>) -> BackendError {
        BackendError { kind, is_indeterminate: false, message: message.into(), source: None }
    }

    pub(crate) fn timeout(response_timeout: Duration) -> BackendError {
        let message =
            format!("no response from the server (response_timeout is {response_timeout:?})");
        BackendError::new(BackendErrorKind::Unreachable, message)
            .with_source(io::ErrorKind::TimedOut)
    }

    pub(crate) fn permit_mismatch(requested: u32, held: u32) -> BackendError {
        let message =
            format!("permits is {requested}, but the current holders use permits = {held}");
        BackendError::new(BackendErrorKind::Invalid, message)
    }

    pub(crate) fn with_source(self, source: impl Into<io::Error>) -> BackendError {
        BackendError { source: Some(Arc::new(source.into())), ..self }
    }

    pub(crate) fn into_indeterminate(self) -> BackendError {
        BackendError { is_indeterminate: true, ..self }
    }

    /// Whether retrying would only hide the error. Other errors are retried until `max_wait`.
    pub(crate) fn is_permanent(&self) -> bool {
        use BackendErrorKind::{PermissionDenied, Unauthenticated};
        self.is_invalid() || matches!(self.kind, Unauthenticated | PermissionDenied)
    }

    pub(crate) fn is_starting(&self) -> bool {
        matches!(self.kind, BackendErrorKind::Starting(_))
    }

    pub(crate) fn is_invalid(&self) -> bool {
        matches!(self.kind, BackendErrorKind::Invalid | BackendErrorKind::UnsafeServer)
    }

    pub(crate) fn to_lock_error(&self, key: &str) -> LockError {
        let kind = if self.is_invalid() { ErrorKind::Invalid } else { ErrorKind::Unavailable };
        LockError::new(kind, key, &*self.message).with_source(self.source.clone())
    }
}
