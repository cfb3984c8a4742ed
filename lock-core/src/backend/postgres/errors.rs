//! Classifies the errors of tokio-postgres. They never contain a password.

use std::error::Error as _;
use std::io;
use std::str::FromStr;

use tokio_postgres::error::{DbError, Severity};
use tokio_postgres::{Error, SimpleQueryRow};

use crate::model::{BackendError, BackendErrorKind};

pub(super) fn classify_connect_error(address: &str, error: &Error) -> BackendError {
    let io_error = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    let kind = match error.as_db_error() {
        // Class 28 is "invalid authorization". PgBouncer uses 08P01 for every error.
        Some(error) if error.code().code().starts_with("28") => BackendErrorKind::Unauthenticated,
        Some(error) if error.message().ends_with("authentication failed") => {
            BackendErrorKind::Unauthenticated
        }
        Some(error) if error.code().code() == "3D000" => BackendErrorKind::Invalid,
        Some(error) if error.code().code() == "42501" => BackendErrorKind::PermissionDenied,
        // The client itself gave up: the URL lacks a password, or the server lacks TLS.
        None if io_error.is_none() && !error.is_closed() => BackendErrorKind::Unauthenticated,
        _ => BackendErrorKind::Unreachable,
    };
    let message = format!("cannot connect to PostgreSQL at {address}: {}", describe_error(error));
    let classified = BackendError::new(kind, message);
    match io_error {
        Some(source) => classified.with_source(source.kind()),
        None => classified,
    }
}

pub(super) fn classify_query_error(error: &Error) -> BackendError {
    match error.as_db_error() {
        Some(error)
            if error.parsed_severity() == Some(Severity::Error)
                && !error.code().code().starts_with("08") =>
        {
            classify_rollback(error)
        }
        // The connection has ended, or that of a pooler (class 08), possibly after the commit.
        _ => {
            let message = format!("lost the connection to PostgreSQL: {}", describe_error(error));
            BackendError::new(BackendErrorKind::Interrupted, message).into_indeterminate()
        }
    }
}

fn classify_rollback(error: &DbError) -> BackendError {
    let code = error.code().code();
    let (kind, hint) = match code {
        "42501" => (
            BackendErrorKind::PermissionDenied,
            "; have an administrator run the SQL that `lockctl schema --grant ROLE` prints",
        ),
        // The server is read-only, or the schema was dropped. A new connection resolves either.
        "25006" | "3F000" | "42P01" | "42883" => (BackendErrorKind::Interrupted, ""),
        // `schema.sql` raises these.
        "LK001" => (BackendErrorKind::Invalid, ""),
        "LK003" => (BackendErrorKind::Unreachable, ""),
        // Insufficient resources, and operator intervention.
        _ if code.starts_with("53") || code.starts_with("57") => (BackendErrorKind::Rejected, ""),
        _ => (BackendErrorKind::Unexpected, ""),
    };
    let message = format!("PostgreSQL responded: {} ({code}){hint}", error.message());
    let classified = BackendError::new(kind, message);
    match code {
        // `lock_timeout` elapsed, or `fence_floor` rose.
        "55P03" | "LK002" => classified.with_source(io::ErrorKind::WouldBlock),
        _ => classified,
    }
}

/// Whether a concurrent transaction caused a rollback, so that the statement can be repeated.
pub(super) fn is_conflict(error: &BackendError) -> bool {
    error.source.as_ref().is_some_and(|source| source.kind() == io::ErrorKind::WouldBlock)
}

pub(super) fn describe_error(error: &Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(error), _) => error.message().into(),
        (None, Some(source)) => format!("{error}: {source}"),
        (None, None) => error.to_string(),
    }
}

pub(super) fn build_reply_error() -> BackendError {
    let message = "the reply of PostgreSQL does not match the schema of `lockctl schema`";
    BackendError::new(BackendErrorKind::Unexpected, message).into_indeterminate()
}

pub(super) fn parse_column<T: FromStr>(
    row: &SimpleQueryRow,
    index: usize,
) -> Result<T, BackendError> {
    let text = row.try_get(index).ok().flatten();
    text.and_then(|text| text.parse().ok()).ok_or_else(build_reply_error)
}
