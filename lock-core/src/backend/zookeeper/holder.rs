//! The operations of an entry that holds a lock.

use std::sync::Arc;
use std::time::Duration;

use zookeeper_client::CreateMode;

use super::batcher::Write;
use super::format::{EntryData, EntryOwner};
use super::key_state::{Creation, Execution};
use super::queue::{Entry, Node, Queue};
use super::session::Session;
use crate::model::{BackendError, BackendEvent, EntryMerge, Mode, Response, round_up_to_millis};
use crate::runtime::{BackgroundTask, read_clock};

impl Execution<'_> {
    pub(super) async fn release(
        &mut self,
        retention: Duration,
        permit_count: u32,
    ) -> Result<Response, BackendError> {
        if self.discard_unstored_entry() {
            return Ok(Response::NotFound);
        }
        let session = self.select_release_session().await?;
        let has_retention = self.find_local_entry().is_none_or(|entry| {
            entry.watch = None;
            entry.has_retention
        });
        let is_plain =
            retention.is_zero() && !has_retention && self.operation.get_run_operation().is_none();
        let was_holder = match self.take_known_node().filter(|_| is_plain) {
            Some((path, _)) => {
                session.commit(vec![Write::Delete { path, version: None }]).await?.is_ok()
            }
            None => self.release_stored_entry(&session, retention, permit_count).await?,
        };
        self.state.remove_entry(self.operation.entry_id);
        Ok(if was_holder { Response::Done } else { Response::NotFound })
    }

    /// Also finds the node of a creation whose reply was lost.
    async fn release_stored_entry(
        &mut self,
        session: &Session,
        retention: Duration,
        permit_count: u32,
    ) -> Result<bool, BackendError> {
        session.synchronize().await?;
        loop {
            let queue = self.read_queue(session).await?;
            let entry = queue.find_entry(self.get_owner()).map(|index| &queue.entries[index]);
            let mut writes = Vec::from_iter(self.evaluate_run_operation(&queue, None)?.1);
            match entry {
                Some(entry @ Entry { ephemeral: Some(node), data, .. })
                    if !retention.is_zero() && !data.is_waiting =>
                {
                    let permit_count = permit_count.min(data.permit_count);
                    let data = EntryData { permit_count, ..data.clone() };
                    writes.extend(self.build_retention(entry, &data, retention));
                    writes.push(node.build_deletion());
                    if data.mode == Mode::Shared {
                        writes.extend(queue.delete_retained_readers(retention));
                    }
                }
                // A repeated release does not change the retention.
                Some(Entry { ephemeral: None, .. }) if !retention.is_zero() => {}
                Some(entry) => writes.extend(entry.build_deletions()),
                None => {}
            }
            if self.commit_changes(session, &queue, writes).await?.is_ok() {
                return Ok(entry.is_some());
            }
        }
    }

    /// Deletes the node of an entry that was neither renewed nor released. A `min_hold` remains.
    pub(super) async fn expire_entry(&mut self) -> Result<(), BackendError> {
        // The server deletes the nodes of a session that has ended.
        if self.discard_unstored_entry() || self.find_live_session().is_none() {
            self.state.remove_entry(self.operation.entry_id);
            return Ok(());
        }
        let session = self.select_release_session().await?;
        self.take_known_node();
        session.synchronize().await?;
        loop {
            let queue = self.read_queue(&session).await?;
            let entry = queue.find_entry(self.get_owner()).map(|index| &queue.entries[index]);
            let deletion = entry.and_then(|it| it.ephemeral.as_ref()).map(Node::build_deletion);
            if self.commit_changes(&session, &queue, deletion).await?.is_ok() {
                self.state.remove_entry(self.operation.entry_id);
                return Ok(());
            }
        }
    }

    pub(super) async fn renew(
        &mut self,
        fencing_token: Option<u64>,
        lease: Duration,
        min_hold: Duration,
        merge: Option<EntryMerge>,
    ) -> Result<Response, BackendError> {
        let Some(session) = self.find_live_session() else { return Ok(Response::NotFound) };
        let sequence_number = self.operation.metadata.sequence_number;
        let Some(entry) = self.find_local_entry() else { return Ok(Response::NotFound) };
        entry.expires_at = entry.expires_at.max(read_clock() + lease);
        let merge = merge.filter(|_| entry.sequence_number < sequence_number);
        let is_holder = match entry.node.as_ref().filter(|_| merge.is_none() && min_hold <= lease) {
            Some((path, data)) => {
                let write = Write::Set { path: path.clone(), data: data.encode(), version: None };
                is_grant(data, fencing_token) && session.commit(vec![write]).await?.is_ok()
            }
            None => {
                let min_hold = if lease < min_hold { min_hold } else { Duration::ZERO };
                self.update_holder(&session, fencing_token, min_hold, merge, u32::MAX).await?
            }
        };
        if !is_holder {
            return Ok(Response::NotFound);
        }
        session.confirm_alive_until(self.operation.metadata.sent_at + lease).await?;
        Ok(Response::Done)
    }

    pub(super) async fn resize(
        &mut self,
        fencing_token: u64,
        permit_count: u32,
    ) -> Result<Response, BackendError> {
        let Some(session) = self.find_live_session() else { return Ok(Response::NotFound) };
        let sequence_number = self.operation.metadata.sequence_number;
        let Some(entry) = self.find_local_entry() else { return Ok(Response::NotFound) };
        if sequence_number <= entry.sequence_number {
            return Ok(Response::Done);
        }
        let is_holder = match entry.node.take().filter(|(_, it)| is_grant(it, Some(fencing_token)))
        {
            Some((path, mut data)) => {
                data.permit_count = data.permit_count.min(permit_count);
                let write = Write::Set { path: path.clone(), data: data.encode(), version: None };
                let is_holder = session.commit(vec![write]).await?.is_ok();
                entry.node = Some((path, data));
                is_holder
            }
            None => {
                let token = Some(fencing_token);
                self.update_holder(&session, token, Duration::ZERO, None, permit_count).await?
            }
        };
        self.record_sequence_number();
        Ok(if is_holder { Response::Done } else { Response::NotFound })
    }

    /// Rewrites the entry from its stored state. Returns whether it holds the lock.
    async fn update_holder(
        &mut self,
        session: &Session,
        fencing_token: Option<u64>,
        min_hold: Duration,
        merge: Option<EntryMerge>,
        max_permit_count: u32,
    ) -> Result<bool, BackendError> {
        self.take_known_node();
        session.synchronize().await?;
        loop {
            let (queue, owner) = (self.read_queue(session).await?, self.get_owner());
            let Some((entry, node)) = find_holder(&queue, owner)
                .filter(|(entry, _)| is_grant(&entry.data, fencing_token))
            else {
                return Ok(false);
            };
            let (mut data, mut writes) = (entry.data.clone(), Vec::new());
            data.permit_count = data.permit_count.min(max_permit_count);
            if let Some(EntryMerge { source_id, permit_count }) = merge {
                match find_holder(&queue, EntryOwner { entry_id: source_id, ..owner }) {
                    Some((source, _)) => writes.extend(source.build_deletions()),
                    // An earlier attempt has merged it.
                    None if permit_count <= data.permit_count => {}
                    None => return Ok(false),
                }
                data.permit_count = permit_count;
            }
            let reserved = entry.retention.as_ref().map(|(_, at)| queue.compute_time_until(*at));
            if reserved.unwrap_or_default() < min_hold {
                writes.extend(self.build_retention(entry, &data, min_hold));
            }
            writes.push(Write::Set { path: node.path.clone(), data: data.encode(), version: None });
            if self.commit_changes(session, &queue, writes).await?.is_ok() {
                self.set_known_node(node.path.clone(), data);
                if let Some(merge) = merge {
                    self.state.remove_entry(merge.source_id);
                    self.record_sequence_number();
                }
                return Ok(true);
            }
        }
    }

    /// Builds the write that keeps the entry for `duration`, whatever happens to its session.
    fn build_retention(
        &mut self,
        entry: &Entry,
        data: &EntryData,
        duration: Duration,
    ) -> Option<Write> {
        self.store.persistent_node_written.notify_one();
        self.state.schedule_eviction(duration);
        if let Some(entry) = self.find_local_entry() {
            entry.has_retention = true;
        }
        let path = entry.name.as_ref()?.build_retention_path(&self.state.path);
        let data = EntryData { duration_ms: round_up_to_millis(duration), ..data.clone() }.encode();
        Some(match &entry.retention {
            Some(_) => Write::Set { path, data, version: None },
            None => Write::Create { path, data, mode: CreateMode::Persistent },
        })
    }

    pub(super) async fn watch_holder(&mut self) -> Result<Response, BackendError> {
        let (context, key) = (self.store.context.clone(), self.operation.key.clone());
        let Some(entry) = self.find_local_entry() else { return Ok(Response::NotFound) };
        let Some((path, _)) = entry.node.clone() else {
            // The renewal that confirms this response restores `node`, and the engine then retries.
            context.send_event(BackendEvent::Changed { key });
            return Ok(Response::NotFound);
        };
        let (Some(_), watcher) = entry.reservation.session.watch_node(&path).await? else {
            return Ok(Response::NotFound);
        };
        entry.watch = Some(BackgroundTask::spawn(async move {
            watcher.changed().await;
            context.send_event(BackendEvent::Changed { key });
        }));
        Ok(Response::Watching { min_interval: Duration::ZERO })
    }

    /// Any session can delete a node, so a release need not wait for the entry's own to reconnect.
    async fn select_release_session(&mut self) -> Result<Arc<Session>, BackendError> {
        let needs_order =
            self.find_local_entry().is_some_and(|it| it.creation == Creation::Indeterminate);
        match self.find_live_session().filter(|session| needs_order || session.is_usable()) {
            Some(session) => Ok(session),
            None => self.store.pool.get_admin_session().await,
        }
    }

    fn record_sequence_number(&mut self) {
        let sequence_number = self.operation.metadata.sequence_number;
        if let Some(entry) = self.find_local_entry() {
            entry.sequence_number = sequence_number;
        }
    }
}

fn is_grant(data: &EntryData, fencing_token: Option<u64>) -> bool {
    !data.is_waiting && fencing_token.is_none_or(|it| it == data.build_grant().first_fencing_token)
}

fn find_holder(queue: &Queue, owner: EntryOwner) -> Option<(&Entry, &Node)> {
    let entry = &queue.entries[queue.find_entry(owner)?];
    Some((entry, entry.ephemeral.as_ref()?))
}
