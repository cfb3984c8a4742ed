//! What a client remembers about one key, and the steps that all operations on it share.

use std::sync::Arc;
use std::time::Duration;

use super::Store;
use super::batcher::Write;
use super::format::{EntryData, EntryOwner};
use super::queue::Queue;
use super::session::{CommitResult, NodeReservation, Session};
use crate::model::{BackendError, EntryId, Operation, OperationKind, Response, Timestamp};
use crate::runtime::{BackgroundTask, read_clock};

pub(super) struct KeyState {
    pub(super) path: String,
    pub(super) entries: Vec<LocalEntry>,
    /// Whether the lock's node existed, and had entries of others, when it was last seen. These
    /// only select the request that is tried first.
    pub(super) has_directory: bool,
    pub(super) is_contended: bool,
    pub(super) used_at: Timestamp,
    /// When a retention node of this client ends. Curator would never delete it.
    pub(super) evict_at: Timestamp,
}

/// An entry of this client that may have an ephemeral node.
pub(super) struct LocalEntry {
    pub(super) id: EntryId,
    pub(super) reservation: NodeReservation,
    /// The path and data of that node. `None` while a write has an unknown result, so that the next
    /// operation reads the lock, even if this one is cancelled.
    pub(super) node: Option<(String, EntryData)>,
    pub(super) creation: Creation,
    pub(super) has_retention: bool,
    /// The node is then deleted, although its session lives.
    pub(super) expires_at: Timestamp,
    /// Of the operation that last set the permit count.
    pub(super) sequence_number: u64,
    pub(super) watch: Option<BackgroundTask>,
}

/// What is known about the request that creates an entry's node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Creation {
    /// The entry has never had a node.
    NotApplied,
    /// It may still be applied, and only a request of the same session is certain to follow it.
    Indeterminate,
    Applied,
}

impl KeyState {
    pub(super) fn new(path: String) -> KeyState {
        KeyState {
            path,
            entries: Vec::new(),
            has_directory: false,
            is_contended: false,
            used_at: Timestamp::MIN,
            evict_at: Timestamp::MAX,
        }
    }

    pub(super) fn find_entry(&mut self, id: EntryId) -> Option<&mut LocalEntry> {
        self.entries.iter_mut().find(|entry| entry.id == id)
    }

    pub(super) fn remove_entry(&mut self, id: EntryId) {
        self.entries.retain(|entry| entry.id != id);
    }

    pub(super) fn schedule_eviction(&mut self, delay: Duration) {
        self.evict_at = self.evict_at.min(read_clock() + delay);
    }
}

/// One operation, with exclusive access to the state of its key.
pub(super) struct Execution<'a> {
    pub(super) store: &'a Store,
    pub(super) state: &'a mut KeyState,
    pub(super) operation: &'a Operation,
}

impl Execution<'_> {
    pub(super) async fn execute(&mut self) -> Result<Response, BackendError> {
        self.state.used_at = read_clock();
        match self.operation.kind {
            OperationKind::Acquire { mode, permit_count, lease, is_waiting } => {
                self.acquire(mode, permit_count, lease, is_waiting).await
            }
            OperationKind::Release { retention, permit_count } => {
                self.release(retention, permit_count).await
            }
            OperationKind::Renew { fencing_token, lease, min_hold, merge } => {
                self.renew(fencing_token, lease, min_hold, merge).await
            }
            OperationKind::Resize { fencing_token, permit_count } => {
                self.resize(fencing_token, permit_count).await
            }
            OperationKind::Watch => self.watch_holder().await,
            OperationKind::Inspect => self.inspect().await,
            OperationKind::ForceRelease { client_id } => self.force_release(client_id).await,
            // Only the members of a quorum receive it.
            OperationKind::AdvanceFencingCounter { .. } => Ok(Response::NotFound),
        }
    }

    pub(super) fn get_owner(&self) -> EntryOwner {
        EntryOwner {
            client_id: self.store.context.identity.id,
            entry_id: self.operation.entry_id,
            key_length: self.operation.key.len(),
        }
    }

    pub(super) fn find_local_entry(&mut self) -> Option<&mut LocalEntry> {
        self.state.find_entry(self.operation.entry_id)
    }

    /// The entry's session, in which every earlier write of the entry precedes the next request.
    pub(super) fn find_live_session(&mut self) -> Option<Arc<Session>> {
        let session = &self.find_local_entry()?.reservation.session;
        (!session.is_terminated()).then(|| Arc::clone(session))
    }

    /// Forgets the entry if it has never had a node, and returns whether that is the case.
    pub(super) fn discard_unstored_entry(&mut self) -> bool {
        let is_unstored =
            self.find_local_entry().is_some_and(|it| it.creation == Creation::NotApplied);
        if is_unstored {
            self.state.remove_entry(self.operation.entry_id);
        }
        is_unstored
    }

    pub(super) fn take_known_node(&mut self) -> Option<(String, EntryData)> {
        self.find_local_entry()?.node.take()
    }

    pub(super) fn set_known_node(&mut self, path: String, data: EntryData) {
        if let Some(entry) = self.find_local_entry() {
            (entry.node, entry.creation) = (Some((path, data)), Creation::Applied);
        }
    }

    pub(super) async fn read_queue(&mut self, session: &Session) -> Result<Queue, BackendError> {
        let (owner, key) = (self.get_owner(), &self.operation.key);
        let run_operation = self.operation.get_run_operation();
        let run_path = run_operation.map(|_| self.store.config.layout.build_run_path(key));
        let queue = Queue::read(session, &self.state.path, run_path.as_deref(), owner).await?;
        self.state.has_directory = queue.has_directory;
        self.state.is_contended = queue.entries.iter().any(|it| it.get_owner() != Some(owner));
        Ok(queue)
    }

    /// Commits `writes` together with the evictions of `queue`.
    pub(super) async fn commit_changes(
        &self,
        session: &Session,
        queue: &Queue,
        writes: impl IntoIterator<Item = Write>,
    ) -> Result<CommitResult, BackendError> {
        let writes: Vec<Write> = queue.evictions.iter().cloned().chain(writes).collect();
        if writes.is_empty() { Ok(Ok(Vec::new())) } else { session.commit(writes).await }
    }
}
