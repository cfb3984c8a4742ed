//! `Acquire`: creates the entry's node, and decides from the nodes before it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join;
use futures_util::stream::FuturesUnordered;
use zookeeper_client::{CreateMode, MultiWriteResult};

use super::batcher::{Read, Write};
use super::errors::Conflict;
use super::format::{CONTAINER_DATA, EntryData, MAX_ENTRY_NAME_BYTES, is_contender};
use super::key_state::{Creation, Execution, LocalEntry};
use super::queue::{Node, Queue};
use super::session::{Session, find_stat};
use crate::backend::record::WAITER_TTL;
use crate::model::{
    BackendError, BackendEvent, JobSchedule, Mode, Response, RunOperation, round_up_to_millis,
};
use crate::runtime::{BackgroundTask, read_clock};

/// A waiter writes its node if it is older than this, which is just below the engine's interval.
const WAITER_REFRESH_AGE_MS: u64 = 400;

impl Execution<'_> {
    pub(super) async fn acquire(
        &mut self,
        mode: Mode,
        permit_count: u32,
        lease: Duration,
        is_waiting: bool,
    ) -> Result<Response, BackendError> {
        self.store.config.layout.validate_key(&self.operation.key)?;
        let is_new = self.find_local_entry().is_none();
        let session = self.register_entry(lease).await?;
        let mut process = self.store.context.identity.process.clone();
        process.identity = self.operation.get_identity().map(Into::into);
        let requested = EntryData {
            is_waiting: true,
            mode,
            permit_count,
            duration_ms: round_up_to_millis(lease),
            granted_at_ms: 0,
            zxid: 0,
            process,
        };
        let is_job = self.operation.get_run_operation().is_some();
        let mut response = None;
        if is_new && !is_job {
            response = self.create_first_node(&session, &requested, is_waiting).await?;
        } else if self.take_known_node().is_none() || is_job || !is_waiting {
            session.synchronize().await?;
        }
        loop {
            if let Some(response) = response {
                if let Response::Granted(_) = response {
                    session.confirm_alive_until(self.operation.metadata.sent_at + lease).await?;
                }
                return Ok(response);
            }
            let queue = self.read_queue(&session).await?;
            response = self.apply_queue(&session, &queue, &requested, is_waiting).await?;
        }
    }

    async fn register_entry(&mut self, lease: Duration) -> Result<Arc<Session>, BackendError> {
        let session = match self.find_live_session() {
            Some(session) => session,
            None => {
                let path_bytes = self.state.path.len() + MAX_ENTRY_NAME_BYTES;
                let session_lease = self.select_session_lease(lease).await?;
                let reservation = self.store.pool.reserve_node(session_lease, path_bytes).await?;
                let session = Arc::clone(&reservation.session);
                let has_old_session = self.find_local_entry().is_some();
                self.state.remove_entry(self.operation.entry_id);
                self.state.entries.push(LocalEntry {
                    id: self.operation.entry_id,
                    reservation,
                    node: None,
                    creation: if has_old_session {
                        Creation::Applied
                    } else {
                        Creation::NotApplied
                    },
                    has_retention: false,
                    expires_at: Default::default(),
                    sequence_number: 0,
                    watch: None,
                });
                session
            }
        };
        if let Some(entry) = self.find_local_entry() {
            (entry.expires_at, entry.watch) = (read_clock() + lease, None);
        }
        Ok(session)
    }

    /// A short period is its job's default lease, which the caller did not choose. It is not
    /// rejected below the server's minimum, since a longer session also protects it.
    async fn select_session_lease(&self, lease: Duration) -> Result<Duration, BackendError> {
        match self.operation.get_run_operation() {
            Some(RunOperation::Claim { schedule, .. })
                if schedule == JobSchedule::Period(lease) =>
            {
                Ok(lease.max(self.store.pool.get_min_lease().await?))
            }
            _ => Ok(lease),
        }
    }

    /// Acquires a free lock in one round trip. Otherwise it leaves a node unless the call is likely to
    /// fail, because the node of a failing call could make another call fail.
    async fn create_first_node(
        &mut self,
        session: &Session,
        requested: &EntryData,
        is_waiting: bool,
    ) -> Result<Option<Response>, BackendError> {
        if self.state.is_contended {
            match is_waiting {
                true => drop(self.create_node(session, requested, true).await?),
                false => session.synchronize().await?,
            }
            return Ok(None);
        }
        let permit_count = requested.permit_count.min(requested.mode.get_capacity());
        let data = EntryData { is_waiting: false, permit_count, ..requested.clone() };
        let Some((path, zxid)) = self.create_node(session, &data, is_waiting).await? else {
            return Ok(None);
        };
        let data = EntryData { zxid, ..data };
        let grant = data.build_grant();
        self.set_known_node(path, data);
        Ok(Some(Response::Granted(grant)))
    }

    /// Creates the node and its missing ancestors. Returns its path and zxid if it is certainly the
    /// only entry. Without `can_enqueue`, it creates nothing in a lock that another client has made.
    async fn create_node(
        &mut self,
        session: &Session,
        data: &EntryData,
        can_enqueue: bool,
    ) -> Result<Option<(String, u64)>, BackendError> {
        let (layout, lock_path) = (&self.store.config.layout, self.state.path.clone());
        let directories: Vec<&str> =
            std::iter::successors(Some(&*lock_path), |path| layout.get_parent(path)).collect();
        let last_missing_count = &self.store.missing_container_counts[directories.len() - 1];
        let mut missing_count =
            if self.state.has_directory { 0 } else { last_missing_count.load(Relaxed) };
        loop {
            // In one transaction, because the server never removes a container that had no child.
            let containers = directories[..missing_count].iter().rev().map(|&path| Write::Create {
                path: path.into(),
                data: CONTAINER_DATA.into(),
                mode: CreateMode::Container,
            });
            let node = Write::Create {
                path: self.get_owner().build_path_prefix(&lock_path),
                data: data.encode(),
                mode: CreateMode::EphemeralSequential,
            };
            let list_children = async {
                if missing_count > 0 || data.is_waiting {
                    return Ok(None);
                }
                session.read(vec![Read::Children(lock_path.clone())]).await?.take_children()
            };
            self.state.has_directory = true;
            let previous_creation = self.replace_creation(Creation::Indeterminate);
            let (result, children) =
                join(session.commit(containers.chain([node]).collect()), list_children).await;
            self.replace_creation(match &result {
                Ok(Ok(_)) => Creation::Applied,
                Err(error) if !error.is_permanent() => Creation::Indeterminate,
                _ => previous_creation,
            });
            match result? {
                Ok(mut results) => {
                    last_missing_count.store(missing_count.max(1), Relaxed);
                    let zxid = find_stat(&results).map(|stat| stat.czxid as u64);
                    let Some(MultiWriteResult::Create { path, .. }) = results.pop() else {
                        return Ok(None);
                    };
                    // The list may be from before a retried transaction, and then lacks the node.
                    let is_alone = missing_count > 0
                        || children?.is_some_and(|children| {
                            let contenders = children.iter().filter(|it| is_contender(it));
                            contenders.eq([&path[lock_path.len() + 1..]])
                        });
                    return Ok(zxid.filter(|_| is_alone).map(|zxid| (path, zxid)));
                }
                Err(Conflict::NoNode) if missing_count < directories.len() => missing_count += 1,
                Err(Conflict::NoNode) => session.create_directories(&layout.base).await?,
                // A failed transaction is ordered like any other, so the next read is current.
                Err(_) if missing_count == 1 && !can_enqueue => return Ok(None),
                Err(_) => missing_count = missing_count.saturating_sub(1),
            }
        }
    }

    fn replace_creation(&mut self, creation: Creation) -> Creation {
        self.find_local_entry().map_or(creation, |it| std::mem::replace(&mut it.creation, creation))
    }

    /// Returns `None` if the queue has changed, and must be read again.
    async fn apply_queue(
        &mut self,
        session: &Arc<Session>,
        queue: &Queue,
        requested: &EntryData,
        is_waiting: bool,
    ) -> Result<Option<Response>, BackendError> {
        let (mode, own_index) = (requested.mode, queue.find_entry(self.get_owner()));
        let index = own_index.unwrap_or(queue.entries.len());
        let own_entry = queue.entries.get(index);
        let deletions = || own_entry.into_iter().flat_map(|entry| entry.build_deletions());
        let available_count = queue.count_available_permits(index, mode);
        let holder = queue.get_first_holder();

        let (already_run, run_write) = self.evaluate_claim(queue, available_count > 0)?;
        let refusal = match (mode, queue.entries[..index].first().map(|it| it.data.mode)) {
            (Mode::Permits(count), Some(Mode::Permits(held_count))) if count != held_count => {
                Some(Response::Failed(BackendError::permit_mismatch(count, held_count)))
            }
            _ if already_run.is_some() => already_run,
            _ if available_count == 0 && !is_waiting => {
                Some(Response::Busy { holder: holder.clone() })
            }
            _ => None,
        };
        if refusal.is_some() {
            if self.commit_changes(session, queue, deletions()).await?.is_err() {
                return Ok(None);
            }
            self.state.remove_entry(self.operation.entry_id);
            return Ok(refusal);
        }

        let own_node = own_entry.and_then(|entry| Some((entry.ephemeral.as_ref()?, &entry.data)));
        let Some((node, stored)) =
            own_node.filter(|(node, _)| node.stat.ephemeral_owner == session.get_id())
        else {
            // Any node that the entry has belongs to a session that this client has given up.
            if self.commit_changes(session, queue, deletions()).await?.is_ok()
                && own_entry.is_none()
            {
                self.create_node(session, requested, true).await?;
            }
            return Ok(None);
        };
        let mut data = EntryData { zxid: stored.zxid, ..requested.clone() };
        if let Mode::Permits(_) = mode {
            data.permit_count = data.permit_count.min(stored.permit_count);
        }
        if available_count > 0 {
            data.permit_count = data.permit_count.min(available_count);
            (data.is_waiting, data.granted_at_ms) = (false, queue.now_ms);
        }
        let is_current = data.is_waiting
            && (stored.is_waiting, stored.permit_count) == (true, data.permit_count)
            && queue.now_ms < node.stat.mtime as u64 + WAITER_REFRESH_AGE_MS;
        let update = (!is_current).then(|| Write::Set {
            path: node.path.clone(),
            data: data.encode(),
            version: None,
        });
        let is_creating_run_record = matches!(run_write, Some(Write::Create { .. }));
        match self.commit_changes(session, queue, update.into_iter().chain(run_write)).await? {
            Ok(_) => {}
            Err(Conflict::NoNode) if is_creating_run_record => {
                session.create_directories(&self.store.config.layout.runs_directory).await?;
                return Ok(None);
            }
            Err(_) => return Ok(None),
        }
        let grant = data.build_grant();
        self.set_known_node(node.path.clone(), data);
        if available_count > 0 {
            return Ok(Some(Response::Granted(grant)));
        }
        self.watch_predecessors(session, queue.find_blocking_nodes(index, mode));
        let recheck_after = queue.find_next_eviction(index).unwrap_or(WAITER_TTL);
        Ok(Some(Response::Queued {
            fencing_token: grant.first_fencing_token,
            holder,
            recheck_after,
        }))
    }

    /// Makes the engine repeat the `Acquire` as soon as one of `nodes` changes.
    fn watch_predecessors(&mut self, session: &Arc<Session>, nodes: Vec<Node>) {
        let (session, context) = (Arc::clone(session), self.store.context.clone());
        let (key, entry_id) = (self.operation.key.clone(), self.operation.entry_id);
        let task = BackgroundTask::spawn(async move {
            let wait_for_change = async |node: &Node| match session.watch_node(&node.path).await {
                Ok((Some(stat), watcher)) if stat.mzxid == node.stat.mzxid => {
                    watcher.changed().await;
                    true
                }
                result => result.is_ok(),
            };
            let mut changes = FuturesUnordered::new();
            for node in &nodes {
                changes.push(wait_for_change(node));
            }
            if changes.next().await == Some(true) {
                context.send_event(BackendEvent::Handoff { key, entry_id, grant: None });
            }
        });
        if let Some(entry) = self.find_local_entry() {
            entry.watch = Some(task);
        }
    }
}
