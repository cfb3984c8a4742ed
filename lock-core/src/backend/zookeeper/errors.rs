//! Classifies the errors of the client library.

use std::io;

use zookeeper_client::Error;

use crate::model::{BackendError, BackendErrorKind};

/// A transaction had no effect, because a node was not in the state that it assumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Conflict {
    NoNode,
    NodeExists,
    Changed,
}

pub(super) fn classify_write_error(error: Error) -> Result<Conflict, BackendError> {
    match error {
        Error::NoNode => Ok(Conflict::NoNode),
        Error::NodeExists => Ok(Conflict::NodeExists),
        Error::BadVersion | Error::NotEmpty => Ok(Conflict::Changed),
        error => Err(convert_error(error)),
    }
}

pub(super) fn convert_error(error: Error) -> BackendError {
    use BackendErrorKind::*;
    let (kind, summary) = match error {
        Error::NoHosts | Error::Timeout => (Unreachable, "cannot connect to ZooKeeper"),
        Error::ConnectionLoss
        | Error::SessionExpired
        | Error::SessionMoved
        | Error::ClientClosed
        | Error::Custom(_) => (Interrupted, "the connection to ZooKeeper was interrupted"),
        Error::AuthFailed => (Unauthenticated, "ZooKeeper rejected the credentials"),
        Error::NoAuth => (PermissionDenied, "the ACL of a ZooKeeper node denies access"),
        Error::Unimplemented => (Unsupported, "locks need ZooKeeper 3.6 or later"),
        Error::NotReadOnly | Error::QuotaExceeded | Error::Throttled => {
            (Rejected, "ZooKeeper rejected the request")
        }
        Error::BadArguments(_) | Error::NoChildrenForEphemerals => {
            (Invalid, "ZooKeeper cannot use the address or path")
        }
        _ => (Unexpected, "ZooKeeper returned an error"),
    };
    BackendError::new(kind, format!("{summary}: {error}")).with_source(io::Error::other(error))
}
