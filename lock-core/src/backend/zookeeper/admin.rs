//! Inspection, forced release and listing.

use futures_util::future::try_join_all;
use uuid::Uuid;

use super::Store;
use super::batcher::Read;
use super::format::{EntryName, is_contender};
use super::key_state::Execution;
use super::paths::decode_segment;
use super::session::Session;
use crate::model::{BackendError, BackendErrorKind, Key, Response, Timestamp};

/// How many nodes a listing reads at a time.
const LISTING_CHUNK_SIZE: usize = 512;

impl Execution<'_> {
    /// Also deletes what has expired, in the lock and in its run record.
    pub(super) async fn inspect(&mut self) -> Result<Response, BackendError> {
        let session = self.store.pool.get_admin_session().await?;
        session.synchronize().await?;
        loop {
            let (queue, owner) = (self.read_queue(&session).await?, self.get_owner());
            let (run_response, run_write) = self.evaluate_run_operation(&queue, None)?;
            if self.commit_changes(&session, &queue, run_write).await?.is_err() {
                continue;
            }
            self.state.evict_at = Timestamp::MAX;
            for entry in &queue.entries {
                if let (Some(holder), Some((_, deadline_ms))) =
                    (entry.get_owner(), &entry.retention)
                    && holder.client_id == owner.client_id
                {
                    self.state.schedule_eviction(queue.compute_time_until(*deadline_ms));
                }
            }
            return Ok(run_response.unwrap_or_else(|| queue.describe(&self.operation.key, owner)));
        }
    }

    /// The owner learns of it from the watch on its node.
    pub(super) async fn force_release(
        &mut self,
        client_id: Uuid,
    ) -> Result<Response, BackendError> {
        let session = self.store.pool.get_admin_session().await?;
        let target = Some((client_id, self.operation.entry_id));
        session.synchronize().await?;
        loop {
            let queue = self.read_queue(&session).await?;
            let mut entries = queue.entries.iter();
            let Some(entry) =
                entries.find(|it| it.get_owner().map(|it| (it.client_id, it.entry_id)) == target)
            else {
                return Ok(Response::NotFound);
            };
            if session.commit(entry.build_deletions().collect()).await?.is_ok() {
                return Ok(Response::Done);
            }
        }
    }
}

impl Store {
    /// Returns the keys that start with `prefix` and have an entry whose node name `is_selected`.
    pub(super) async fn find_locks(
        &self,
        prefix: &str,
        is_selected: fn(&str) -> bool,
    ) -> Result<Vec<Key>, BackendError> {
        let (session, layout) = (self.get_synchronized_session().await?, &self.config.layout);
        let (mut keys, mut paths) = (Vec::new(), vec![layout.base.clone()]);
        while !paths.is_empty() {
            let chunk = paths.split_off(paths.len().saturating_sub(LISTING_CHUNK_SIZE));
            let listings =
                try_join_all(chunk.iter().map(|path| self.list_children(&session, path)));
            for (path, children) in chunk.iter().zip(self.run_with_timeout(listings).await?) {
                for child in children {
                    if !is_contender(&child) {
                        let path = format!("{path}/{child}");
                        paths.extend(layout.can_contain(&path, prefix).then_some(path));
                    } else if let Some(name) =
                        EntryName::parse(&child).filter(|_| is_selected(&child))
                        && let Some(key) = layout.parse_lock_path(path, name.owner.key_length)
                        && key.starts_with(prefix)
                    {
                        keys.push(key.into());
                    }
                }
            }
        }
        Ok(keys)
    }

    pub(super) async fn find_jobs(&self, prefix: &str) -> Result<Vec<Key>, BackendError> {
        let session = self.get_synchronized_session().await?;
        let listing = self.list_children(&session, &self.config.layout.runs_directory);
        let names = self.run_with_timeout(listing).await?;
        let keys = names.iter().filter_map(|name| decode_segment(name));
        Ok(keys.filter(|key| key.starts_with(prefix)).map(Key::from).collect())
    }

    async fn list_children(
        &self,
        session: &Session,
        path: &str,
    ) -> Result<Vec<String>, BackendError> {
        let layout = &self.config.layout;
        let read = Read::Children(if path.is_empty() { "/" } else { path }.into());
        match session.read(vec![read]).await?.take_children() {
            // The base may also contain the nodes of other applications.
            Err(error)
                if error.kind == BackendErrorKind::PermissionDenied
                    && path != layout.base
                    && path != layout.runs_directory =>
            {
                Ok(Vec::new())
            }
            result => result.map(Option::unwrap_or_default),
        }
    }
}
