//! Background deletion of what the server would keep: entries that were neither renewed nor released,
//! unused containers, ended retention nodes and expired run records.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use zookeeper_client::CreateMode;

use super::batcher::{Read, Write};
use super::format::{CONTAINER_DATA, EntryName};
use super::key_state::Execution;
use super::{MAX_BATCH_SIZE, SharedKeyState, Store};
use crate::model::{
    BackendError, Extension, Key, Operation, OperationKind, RunOperation, Timestamp,
};
use crate::runtime::read_clock;
use crate::sync::lock;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// How long the node of a free lock is kept. Deleting it with each release would cost more writes,
/// and make Curator exhaust its retries between creating that node and its child.
const CONTAINER_IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// The minimum interval between searches, by any client, for the persistent nodes of exited clients.
const SCAN_INTERVAL: Duration = Duration::from_mins(10);

/// Failures are not reported: a later pass repeats the work.
pub(super) async fn run_cleanup(store: Arc<Store>) {
    let check_keys = async {
        let mut unused_paths = BTreeSet::new();
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let now = read_clock();
            store.pool.close_idle_sessions(now);
            let (due_keys, paths) = store.collect_cleanup_work(now);
            unused_paths.extend(paths);
            for chunk in due_keys.chunks(MAX_BATCH_SIZE) {
                let expiries = chunk.iter().map(|(key, state)| store.expire_key(key, state));
                let _ = store.run_with_timeout(join_all(expiries).map(Ok)).await;
            }
            let _ = store.delete_containers(&mut unused_paths).await;
        }
    };
    let scan = async {
        loop {
            store.persistent_node_written.notified().await;
            let _ = store.delete_expired_persistent_nodes().await;
            tokio::time::sleep(SCAN_INTERVAL).await;
        }
    };
    tokio::join!(check_keys, scan);
}

impl Store {
    /// Forgets unused keys. Returns the keys with something to expire, and the unused containers.
    fn collect_cleanup_work(
        &self,
        now: Timestamp,
    ) -> (Vec<(Key, SharedKeyState)>, BTreeSet<String>) {
        let (mut due_keys, mut unused_paths) = (Vec::new(), BTreeSet::new());
        let mut keys = lock(&self.keys);
        keys.retain(|key, shared_state| {
            let Ok(state) = shared_state.try_lock() else { return true };
            if state.evict_at <= now || state.entries.iter().any(|entry| entry.expires_at <= now) {
                due_keys.push((key.clone(), Arc::clone(shared_state)));
            }
            let is_unused = state.entries.is_empty()
                && state.evict_at == Timestamp::MAX
                && state.used_at + CONTAINER_IDLE_TIMEOUT <= now
                && Arc::strong_count(shared_state) == 1;
            unused_paths.extend((is_unused && state.has_directory).then(|| state.path.clone()));
            !is_unused
        });
        if keys.is_empty() {
            keys.shrink_to_fit();
        }
        (due_keys, unused_paths)
    }

    async fn expire_key(&self, key: &Key, state: &SharedKeyState) -> Result<(), BackendError> {
        let (state, now) = (&mut *state.lock().await, read_clock());
        while let Some(entry) = state.entries.iter().find(|entry| entry.expires_at <= now) {
            let operation = &Operation::new(key.clone(), entry.id, OperationKind::RELEASE_NOW);
            Execution { store: self, state, operation }.expire_entry().await?;
        }
        if state.evict_at <= now {
            let operation = &Operation::new(key.clone(), 0, OperationKind::Inspect);
            Execution { store: self, state, operation }.inspect().await?;
        }
        Ok(())
    }

    /// Deletes the empty ones among `paths`, and then among their ancestors. The server would also
    /// do that, but by default only for 10,000 a minute. After an error, `paths` has what remains.
    async fn delete_containers(&self, paths: &mut BTreeSet<String>) -> Result<(), BackendError> {
        while !paths.is_empty() {
            let chunk = Vec::from_iter(paths.iter().rev().take(MAX_BATCH_SIZE).cloned());
            let deletions = join_all(chunk.iter().map(|path| self.delete_container(path)));
            let results = self.run_with_timeout(deletions.map(Ok)).await?;
            // Parents are added afterwards, because one may have been in this chunk and not yet empty.
            let mut parents = Vec::new();
            let mut status = Ok(());
            for (path, result) in chunk.iter().zip(results) {
                match result {
                    Ok(true) => parents.extend(self.config.layout.get_parent(path)),
                    Err(error) if !error.is_permanent() => {
                        status = Err(error);
                        continue;
                    }
                    _ => {}
                }
                paths.remove(path);
            }
            paths.extend(parents.into_iter().map(String::from));
            status?;
        }
        Ok(())
    }

    /// Returns whether the node is gone. One with the data of an application must stay.
    async fn delete_container(&self, path: &str) -> Result<bool, BackendError> {
        let session = self.pool.get_admin_session().await?;
        match session.read(vec![Read::Data(path.into())]).await?.take_data()? {
            Some((data, stat)) if data == CONTAINER_DATA && stat.num_children == 0 => {
                let deletion = Write::Delete { path: path.into(), version: Some(stat.version) };
                Ok(session.commit(vec![deletion]).await?.is_ok())
            }
            node => Ok(node.is_none()),
        }
    }

    /// Returns whether a scan is due, in which case no other client starts one.
    async fn claim_scan(&self) -> Result<bool, BackendError> {
        let session = self.pool.get_admin_session().await?;
        let (path, data) = (self.config.layout.scan_marker.clone(), Vec::new());
        let now_ms = session.estimate_server_time().await?;
        let write = match session.read(vec![Read::Data(path.clone())]).await?.take_data()? {
            None => Write::Create { path, data, mode: CreateMode::Persistent },
            Some((_, stat))
                if now_ms.abs_diff(stat.mtime as u64) < SCAN_INTERVAL.as_millis() as u64 =>
            {
                return Ok(false);
            }
            Some((_, stat)) => Write::Set { path, data, version: Some(stat.version) },
        };
        Ok(session.commit(vec![write]).await?.is_ok())
    }

    async fn delete_expired_persistent_nodes(&self) -> Result<(), BackendError> {
        if !self.run_with_timeout(self.claim_scan()).await? {
            return Ok(());
        }
        let inspect = |key| Operation::new(key, 0, OperationKind::Inspect);
        let extension = Arc::new(Extension { identity: None, run: Some(RunOperation::Fetch) });
        let fetch = |key| Operation { extension: Some(Arc::clone(&extension)), ..inspect(key) };
        let locks = self.find_locks("", EntryName::is_retention_node).await?;
        let jobs = self.find_jobs("").await?;
        let mut operations =
            Vec::from_iter(locks.into_iter().map(inspect).chain(jobs.into_iter().map(fetch)));
        // A process may exit during its scan, so each client starts at another index.
        let start_index = self.context.identity.id.as_u128() % (operations.len() as u128 + 1);
        operations.rotate_left(start_index as usize);
        for batch in operations.chunks(MAX_BATCH_SIZE) {
            self.execute_batch(batch).await;
        }
        Ok(())
    }
}
