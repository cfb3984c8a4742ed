//! The operations that the engine sends to a backend, and the responses and events that it receives.
//!
//! A backend stores a *record* for each key, with an *entry* for each holder and waiter.

use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::{BackendError, LockInfo, Mode, ProcessIdentity, RunInfo, RunOperation, Timestamp};

/// A lock's name, without the prefix.
pub(crate) type Key = Arc<str>;

/// Identifies an entry, together with its key and client. It is the sequence number of the entry's
/// first `Acquire`, so keys that are acquired together share it and encode compactly.
pub(crate) type EntryId = u64;

#[derive(Clone, Debug)]
pub(crate) struct Operation {
    pub(crate) key: Key,
    pub(crate) entry_id: EntryId,
    pub(crate) kind: OperationKind,
    pub(crate) extension: Option<Arc<Extension>>,
    pub(crate) metadata: RequestMetadata,
}

/// What few operations have.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Extension {
    /// Stored with the entry that an `Acquire` creates.
    pub(crate) identity: Option<String>,
    pub(crate) run: Option<RunOperation>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RequestMetadata {
    /// Routes the response inside the engine. Backends ignore it.
    pub(crate) state_index: usize,
    /// Increases with each set of operations that a client sends.
    pub(crate) sequence_number: u64,
    /// No later than the moment when the operation was sent.
    pub(crate) sent_at: Timestamp,
    /// For an `Acquire`: how many consecutive times the client was neither granted nor queued.
    pub(crate) rejection_count: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OperationKind {
    /// Removes the entry. With a nonzero `retention`, up to `permit_count` of its permits instead
    /// stay taken for that long, and it can no longer be renewed.
    Release {
        retention: Duration,
        permit_count: u32,
    },
    /// Restarts the lease of a holder. It never creates an entry.
    Renew {
        /// If set, the entry must also have this first fencing token.
        fencing_token: Option<u64>,
        lease: Duration,
        /// If longer than `lease`, it replaces it, and no later renewal shortens it.
        min_hold: Duration,
        merge: Option<EntryMerge>,
    },
    /// Lowers the permit count of a holder, unless a higher sequence number has already set it.
    Resize {
        fencing_token: u64,
        permit_count: u32,
    },
    /// Grants the lock, or else enqueues the entry if a call `is_waiting` and the backend has a queue.
    /// Repeated, it keeps the entry's queue position, or restarts its lease if it has been granted.
    Acquire {
        mode: Mode,
        permit_count: u32,
        lease: Duration,
        is_waiting: bool,
    },
    /// Raises the fencing counter to `fencing_token`, if the entry holds the lock.
    AdvanceFencingCounter {
        fencing_token: u64,
    },
    /// Removes an entry of any client, and notifies that client.
    ForceRelease {
        client_id: Uuid,
    },
    /// Checks that the entry is a holder, and requests a `Changed` event for the record's next change.
    /// `NotFound` is only a hint: the engine confirms it with a renewal.
    Watch,
    Inspect,
}

/// Moves the permits of another entry of the same client into the renewed entry, atomically.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EntryMerge {
    pub(crate) source_id: EntryId,
    /// The sum over both entries.
    pub(crate) permit_count: u32,
}

#[derive(Clone, Debug)]
pub(crate) enum Response {
    Done,
    /// The entry is not a holder. For `Inspect`, the lock is free.
    NotFound,
    Granted(Grant),
    /// The entry is in the queue. The client must repeat the `Acquire` within `recheck_after`.
    Queued {
        fencing_token: u64,
        holder: Option<ProcessIdentity>,
        recheck_after: Duration,
    },
    /// The lock is held, and the entry is not in the queue.
    Busy {
        holder: Option<ProcessIdentity>,
    },
    /// The entry is not in the queue, which has reached a bound. The bound must rise with
    /// `rejection_count`, so that no client starves.
    QueueFull {
        holder: Option<ProcessIdentity>,
    },
    /// The next `Watch` of this entry must wait for `min_interval`.
    Watching {
        min_interval: Duration,
    },
    Found(Box<RecordSnapshot>),
    /// The period or tick of a claim is consumed, and the entry has been removed. If the next period
    /// is imminent, the call waits for it.
    AlreadyRun {
        next_period_in: Option<Duration>,
    },
    Run(Box<RunInfo>),
    Failed(BackendError),
}

/// Permits on a lock, and a block of fencing tokens for the calls that use them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) first_fencing_token: u64,
    pub(crate) last_fencing_token: u64,
    pub(crate) permit_count: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct RecordSnapshot {
    /// Its `waiters` excludes those of the inspecting client.
    pub(crate) info: LockInfo,
    /// The client and entry of each of `info.holders`.
    pub(crate) entries: Vec<(Uuid, EntryId)>,
}

/// An unsolicited notification. Events only reduce latency: any of them may be lost or delayed.
#[derive(Clone, Debug)]
pub(crate) enum BackendEvent {
    /// With a `grant`, a queued entry became a holder, and its full lease has started. Without one, it
    /// may have become a holder, and the client must repeat the `Acquire` before it starts a body.
    Handoff {
        key: Key,
        entry_id: EntryId,
        grant: Option<Grant>,
    },
    ForceReleased {
        key: Key,
        entry_id: EntryId,
    },
    /// A watched record was changed, deleted or evicted.
    Changed {
        key: Key,
    },
    /// The response to an unordered operation, while the rest of its batch is still undecided. The
    /// batch repeats it.
    EarlyResponse(Operation, Response),
    /// A connection was replaced, so events may have been lost and any record may have changed.
    Reconnected,
}

impl OperationKind {
    pub(crate) const RELEASE_NOW: OperationKind =
        OperationKind::Release { retention: Duration::ZERO, permit_count: 0 };

    pub(crate) fn is_renewal(&self) -> bool {
        matches!(self, OperationKind::Renew { .. })
    }

    /// Whether it may overtake, or be overtaken by, the other operations of its key.
    pub(crate) fn is_unordered(&self) -> bool {
        matches!(self, OperationKind::Renew { .. } | OperationKind::Watch)
    }

    pub(crate) fn is_acquire(&self) -> bool {
        matches!(self, OperationKind::Acquire { .. })
    }
}

impl Operation {
    pub(crate) fn get_run_operation(&self) -> Option<RunOperation> {
        self.extension.as_ref()?.run
    }

    pub(crate) fn get_identity(&self) -> Option<&str> {
        self.extension.as_ref()?.identity.as_deref()
    }

    /// For a backend without a queue.
    pub(crate) fn without_queueing(&self) -> Operation {
        let mut operation = self.clone();
        if let OperationKind::Acquire { is_waiting, .. } = &mut operation.kind {
            *is_waiting = false;
        }
        operation
    }

    /// An operation that bypasses the engine.
    pub(crate) fn new(key: Key, entry_id: EntryId, kind: OperationKind) -> Operation {
        Operation { key, entry_id, kind, extension: None, metadata: RequestMetadata::default() }
    }
}

impl Response {
    pub(crate) fn as_error(&self) -> Option<&BackendError> {
        match self {
            Response::Failed(error) => Some(error),
            _ => None,
        }
    }
}
