//! Plain data that all layers share.

mod backend_error;
pub(crate) mod backoff;
mod credentials;
mod error;
mod info;
mod job;
pub(crate) mod limits;
mod protocol;
mod time;

pub(crate) use backend_error::{BackendError, BackendErrorKind};
pub use credentials::Credentials;
pub(crate) use credentials::CredentialsProvider;
pub use error::{ErrorKind, LockError};
pub(crate) use info::{ClientIdentity, ProcessIdentity};
pub use info::{Holder, LockInfo, Mode};
pub(crate) use job::{JobSchedule, RunEnd, RunOperation, StoredRun};
pub use job::{RunInfo, RunOutcome, RunSchedule};
pub(crate) use protocol::{
    BackendEvent, EntryId, EntryMerge, Extension, Grant, Key, Operation, OperationKind,
    RecordSnapshot, RequestMetadata, Response,
};
pub(crate) use time::{Timestamp, round_up_to_millis};
