//! The public error type.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

/// Why a body did not run, or did not complete under its lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Another holder had the lock until `max_wait` elapsed. The body did not run.
    Busy,
    /// The server was unreachable or rejected the request, or the client was shut down. The body did not run.
    Unavailable,
    /// The request or the configuration is wrong, so a retry fails too. The body did not run.
    Invalid,
    /// The lease ended while the body ran, or before it could start. See [`LockError::body_completed`].
    Lost,
}

/// A lock could not be acquired, or was lost.
///
/// The message names the key and the cause. If the network or the server caused the error,
/// [`source`](std::error::Error::source) is an [`io::Error`]. Neither contains a password.
///
/// ```
/// use lock_core::{ErrorKind, LockError};
///
/// let error = LockError::new(ErrorKind::Busy, "stock:7", "held by web-2 (pid 41)");
/// assert_eq!(error.to_string(), r#"lock "stock:7" is busy: held by web-2 (pid 41)"#);
/// ```
#[derive(Clone)]
pub struct LockError(Arc<ErrorDetails>);

#[derive(Clone)]
struct ErrorDetails {
    kind: ErrorKind,
    key: String,
    cause: String,
    body_completed: bool,
    is_invalid_key: bool,
    is_already_run: bool,
    /// With `is_already_run`, if the call should wait for the next period.
    next_period_in: Option<Duration>,
    source: Option<Arc<io::Error>>,
}

impl LockError {
    /// Builds an error, for tests of code that handles one.
    pub fn new(kind: ErrorKind, key: impl Into<String>, cause: impl Into<String>) -> LockError {
        let (key, cause) = (key.into(), cause.into());
        LockError(Arc::new(ErrorDetails {
            kind,
            key,
            cause,
            body_completed: false,
            is_invalid_key: false,
            is_already_run: false,
            next_period_in: None,
            source: None,
        }))
    }

    /// Sets what [`body_completed`](Self::body_completed) returns.
    #[must_use]
    pub fn with_body_completed(mut self, completed: bool) -> LockError {
        Arc::make_mut(&mut self.0).body_completed = completed;
        self
    }

    /// The category of the error, for matching.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The lock's name, without the prefix. Empty if the error is not specific to one lock.
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// Whether the body ran to completion, although the lease was [lost](ErrorKind::Lost).
    pub fn body_completed(&self) -> bool {
        self.0.body_completed
    }

    /// Whether the error is [`Invalid`](ErrorKind::Invalid) because a key is empty or too long, or
    /// because the call has no keys or too many. Keys usually come from request data, so a handler
    /// should respond with 400.
    pub fn is_invalid_key(&self) -> bool {
        self.0.is_invalid_key
    }

    /// Whether the error is [`Busy`](ErrorKind::Busy) because the job has already run, or is running,
    /// in this [period](crate::Request::once_per) or for this [tick](crate::Request::tick).
    pub fn is_already_run(&self) -> bool {
        self.0.is_already_run
    }

    pub(crate) fn already_run(key: &str, next_period_in: Option<Duration>) -> LockError {
        let mut error = LockError::new(ErrorKind::Busy, key, "this period or tick has already run");
        let details = Arc::make_mut(&mut error.0);
        (details.is_already_run, details.next_period_in) = (true, next_period_in);
        error
    }

    pub(crate) fn get_next_period_delay(&self) -> Option<Duration> {
        self.0.next_period_in
    }

    pub(crate) fn invalid_key(key: impl Into<String>, cause: impl Into<String>) -> LockError {
        let mut error = LockError::new(ErrorKind::Invalid, key, cause);
        Arc::make_mut(&mut error.0).is_invalid_key = true;
        error
    }

    pub(crate) fn with_key(mut self, key: String) -> LockError {
        Arc::make_mut(&mut self.0).key = key;
        self
    }

    pub(crate) fn with_source(mut self, source: Option<Arc<io::Error>>) -> LockError {
        Arc::make_mut(&mut self.0).source = source;
        self
    }

    pub(crate) fn invalid_configuration(cause: impl Into<String>) -> LockError {
        LockError::new(ErrorKind::Invalid, "", cause)
    }
}

impl fmt::Display for LockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ErrorDetails { kind, key, cause, .. } = &*self.0;
        // Keys can contain untrusted input: `Debug` escapes control characters.
        match (kind, key.is_empty()) {
            (ErrorKind::Invalid, true) => write!(f, "invalid use of locks: {cause}"),
            (ErrorKind::Unavailable, true) => write!(f, "locks are unavailable: {cause}"),
            (ErrorKind::Invalid, _) => write!(f, "invalid request for lock {key:?}: {cause}"),
            (ErrorKind::Unavailable, _) => write!(f, "lock {key:?} is unavailable: {cause}"),
            (ErrorKind::Busy, _) => write!(f, "lock {key:?} is busy: {cause}"),
            (ErrorKind::Lost, _) => write!(f, "lock {key:?} was lost: {cause}"),
        }
    }
}

impl fmt::Debug for LockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `main` and `unwrap` print this form, so it carries the whole message.
        write!(f, "{:?}({self})", self.kind())
    }
}

impl std::error::Error for LockError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

impl From<LockError> for io::Error {
    fn from(error: LockError) -> io::Error {
        // Not `WouldBlock` or `Interrupted`, which callers retry automatically.
        let kind = match error.kind() {
            ErrorKind::Busy => io::ErrorKind::ResourceBusy,
            ErrorKind::Invalid => io::ErrorKind::InvalidInput,
            ErrorKind::Unavailable | ErrorKind::Lost => io::ErrorKind::Other,
        };
        io::Error::new(kind, error)
    }
}
