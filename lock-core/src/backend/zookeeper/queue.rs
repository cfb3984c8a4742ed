//! A snapshot of the children of a lock, and who holds the lock according to it.
//!
//! An entry holds the lock if the entries before it have its mode and leave a permit. A waiter counts
//! with all the permits that it requests, and that number never rises, so a grant needs no agreement
//! with the entries after it.

use std::time::Duration;

use zookeeper_client::Stat;

use super::batcher::{MAX_REQUEST_BYTES, OPERATION_OVERHEAD_BYTES, Read, Write};
use super::format::{EntryData, EntryName, EntryOwner, MAX_ENTRY_NAME_BYTES, is_contender};
use super::session::Session;
use crate::backend::record::WAITER_TTL;
use crate::model::{
    BackendError, Holder, LockInfo, Mode, ProcessIdentity, RecordSnapshot, Response,
};

/// Bounds the size of the transaction that deletes them. The rest follow in later ones.
const MAX_EVICTION_COUNT: usize = 32;

#[derive(Clone)]
pub(super) struct Node {
    pub(super) path: String,
    pub(super) stat: Stat,
}

pub(super) struct Entry {
    /// `None` for a node that this library did not write.
    pub(super) name: Option<EntryName>,
    pub(super) data: EntryData,
    pub(super) ephemeral: Option<Node>,
    /// The persistent node that keeps a `min_hold`, with the time at which that ends.
    pub(super) retention: Option<(Node, u64)>,
}

#[derive(Default)]
pub(super) struct Queue {
    /// In order of creation, without what `evictions` deletes.
    pub(super) entries: Vec<Entry>,
    /// Deletions of silent waiters and ended retentions. A grant must commit them.
    pub(super) evictions: Vec<Write>,
    pub(super) has_directory: bool,
    pub(super) run_node: Option<(Vec<u8>, Stat)>,
    pub(super) now_ms: u64,
}

impl Queue {
    /// Reads the lock at `path`, and the run record at `run_path` in the same snapshot. The
    /// `requester` is not evicted.
    pub(super) async fn read(
        session: &Session,
        path: &str,
        run_path: Option<&str>,
        requester: EntryOwner,
    ) -> Result<Queue, BackendError> {
        loop {
            let now_ms = session.estimate_server_time().await?;
            let reads = [Read::Children(path.into())].into_iter();
            let reads = reads.chain(run_path.map(|path| Read::Data(path.into())));
            let mut results = session.read(reads.collect()).await?;
            let children = results.take_children()?;
            let run_node = if run_path.is_some() { results.take_data()? } else { None };
            let mut queue =
                Queue { has_directory: children.is_some(), run_node, now_ms, ..Queue::default() };

            let contenders = list_contenders(path, children.unwrap_or_default());
            let entry_bytes = 2 * (path.len() + MAX_ENTRY_NAME_BYTES + OPERATION_OVERHEAD_BYTES);
            let chunk_size = (MAX_REQUEST_BYTES / entry_bytes).max(1);
            let mut is_consistent = true;
            for chunk in contenders.chunks(chunk_size) {
                let earlier_count = queue.entries.len();
                let paths = chunk.iter().flat_map(|(_, paths)| paths.iter().flatten());
                let mut results = session.read(paths.cloned().map(Read::Data).collect()).await?;
                for (name, paths) in chunk {
                    let mut take_node = |path: &Option<String>| {
                        let Some(path) = path.clone() else { return Ok(None) };
                        let node = results.take_data()?;
                        Ok::<_, BackendError>(node.map(|(data, stat)| (Node { path, stat }, data)))
                    };
                    let nodes = [take_node(&paths[0])?, take_node(&paths[1])?];
                    if let (Some(name), [None, None]) = (name, &nodes) {
                        // It may have finished a run, or moved its permits to an entry of its client
                        // that an earlier chunk has read without them.
                        let may_have_its_permits = |entry: &Entry| {
                            matches!(entry.data.mode, Mode::Permits(_))
                                && entry
                                    .get_owner()
                                    .is_some_and(|it| it.client_id == name.owner.client_id)
                        };
                        is_consistent &= run_path.is_none()
                            && !queue.entries[..earlier_count].iter().any(may_have_its_permits);
                    }
                    queue.add_entry(name.clone(), nodes, requester);
                }
            }
            if is_consistent {
                queue.entries.sort_by_key(|entry| entry.data.zxid);
                return Ok(queue);
            }
        }
    }

    fn add_entry(
        &mut self,
        name: Option<EntryName>,
        [ephemeral, retention]: [Option<(Node, Vec<u8>)>; 2],
        requester: EntryOwner,
    ) {
        let is_requester = name.as_ref().is_some_and(|name| name.owner == requester);
        let decode = |(node, bytes): (Node, Vec<u8>)| {
            let data = name.as_ref().and_then(|_| EntryData::decode(&bytes));
            let mut data = data.unwrap_or_else(build_foreign_data);
            if data.zxid == 0 {
                data.zxid = node.stat.czxid as u64;
            }
            if data.granted_at_ms == 0 {
                data.granted_at_ms = node.stat.ctime as u64;
            }
            (node, data)
        };
        let ephemeral = ephemeral.map(decode).filter(|(node, data)| {
            !data.is_waiting || is_requester || !self.evict_after(node, get_waiter_deadline(node))
        });
        let retention = retention.map(decode).and_then(|(node, data)| {
            // `mtime` is rounded down.
            let deadline_ms = (node.stat.mtime as u64 + 1).saturating_add(data.duration_ms);
            (!self.evict_after(&node, deadline_ms)).then_some(((node, deadline_ms), data))
        });
        let ((ephemeral, ephemeral_data), (retention, retention_data)) =
            (ephemeral.unzip(), retention.unzip());
        if let Some(data) = ephemeral_data.or(retention_data) {
            let name = name.filter(|_| data.mode != Mode::Foreign);
            self.entries.push(Entry { name, data, ephemeral, retention });
        }
    }

    /// Returns whether the node is evicted. Its version makes the deletion fail if its owner has
    /// written it since, so exclusion does not depend on this clock.
    fn evict_after(&mut self, node: &Node, deadline_ms: u64) -> bool {
        let is_evicted = deadline_ms <= self.now_ms && self.evictions.len() < MAX_EVICTION_COUNT;
        if is_evicted {
            let version = Some(node.stat.version);
            self.evictions.push(Write::Delete { path: node.path.clone(), version });
        }
        is_evicted
    }

    pub(super) fn find_entry(&self, owner: EntryOwner) -> Option<usize> {
        self.entries.iter().position(|entry| entry.get_owner() == Some(owner))
    }

    /// For an entry at `index`, which may be the end of the queue.
    pub(super) fn count_available_permits(&self, index: usize, mode: Mode) -> u32 {
        self.entries[..index].iter().fold(mode.get_capacity(), |available, entry| {
            match entry.data.mode == mode {
                true => available.saturating_sub(entry.data.permit_count.max(1)),
                false => 0,
            }
        })
    }

    /// The nodes that must change before the waiter at `index` can hold the lock.
    pub(super) fn find_blocking_nodes(&self, index: usize, mode: Mode) -> Vec<Node> {
        let mut predecessors = self.entries[..index].iter().rev().peekable();
        let entries: Vec<&Entry> = match mode {
            Mode::Shared => predecessors.find(|it| it.data.mode != mode).into_iter().collect(),
            Mode::Permits(_) if predecessors.peek().is_some_and(|it| !it.data.is_waiting) => {
                predecessors.collect()
            }
            _ => predecessors.take(1).collect(),
        };
        entries.into_iter().filter_map(|entry| entry.iter_nodes().next().cloned()).collect()
    }

    /// The time until one of the entries before `index` can be evicted.
    pub(super) fn find_next_eviction(&self, index: usize) -> Option<Duration> {
        let deadlines = self.entries[..index].iter().filter_map(|entry| match &entry.ephemeral {
            Some(node) => entry.data.is_waiting.then(|| get_waiter_deadline(node)),
            None => entry.retention.as_ref().map(|(_, deadline_ms)| *deadline_ms),
        });
        deadlines.min().map(|deadline_ms| self.compute_time_until(deadline_ms))
    }

    /// Deletes the released readers that a reader with this `retention` makes redundant.
    pub(super) fn delete_retained_readers(
        &self,
        retention: Duration,
    ) -> impl Iterator<Item = Write> {
        let readers =
            self.entries.iter().filter(|it| it.data.mode == Mode::Shared && it.ephemeral.is_none());
        (readers.filter_map(|reader| reader.retention.as_ref()))
            .filter(move |(_, deadline_ms)| self.compute_time_until(*deadline_ms) <= retention)
            .map(|(node, _)| node.build_deletion())
            .take(MAX_EVICTION_COUNT)
    }

    pub(super) fn compute_time_until(&self, time_ms: u64) -> Duration {
        Duration::from_millis(time_ms.saturating_sub(self.now_ms))
    }

    pub(super) fn get_first_holder(&self) -> Option<ProcessIdentity> {
        self.entries.first().filter(|it| it.name.is_some()).map(|it| it.data.process.clone())
    }

    /// The response to an `Inspect`. Its waiter count excludes those of the inspecting client.
    pub(super) fn describe(&self, key: &str, inspector: EntryOwner) -> Response {
        let Some(mode) = self.entries.first().map(|entry| entry.data.mode) else {
            return Response::NotFound;
        };
        let (mut holders, mut entries, mut waiter_count) = (Vec::new(), Vec::new(), 0);
        let mut available = mode.get_capacity();
        for (index, entry) in self.entries.iter().enumerate() {
            let count =
                if entry.data.mode == mode { entry.data.permit_count.min(available) } else { 0 };
            available = if count == 0 { 0 } else { available - count };
            match entry.get_owner() {
                Some(owner) if count > 0 => {
                    holders.push(self.describe_holder(entry, count));
                    entries.push((owner.client_id, owner.entry_id));
                }
                Some(owner) if owner.client_id == inspector.client_id => {}
                _ if index > 0 => waiter_count += entry.data.permit_count as usize,
                _ => {}
            }
        }
        let info = LockInfo::new(key, mode, holders, waiter_count);
        Response::Found(Box::new(RecordSnapshot { info, entries }))
    }

    fn describe_holder(&self, entry: &Entry, count: u32) -> Holder {
        let Entry { data, ephemeral, retention, .. } = entry;
        let lease_end_ms = ephemeral.as_ref().map(|it| it.stat.mtime as u64 + data.duration_ms);
        let end_ms = lease_end_ms.max(retention.as_ref().map(|(_, deadline_ms)| *deadline_ms));
        Holder {
            host: data.process.host.clone(),
            pid: data.process.pid,
            identity: data.process.identity.clone(),
            is_released: ephemeral.is_none(),
            fence: data.build_grant().first_fencing_token,
            count,
            age: Duration::from_millis(self.now_ms.saturating_sub(data.granted_at_ms)),
            time_left: self.compute_time_until(end_ms.unwrap_or_default()),
        }
    }
}

impl Entry {
    pub(super) fn get_owner(&self) -> Option<EntryOwner> {
        self.name.as_ref().map(|name| name.owner)
    }

    fn iter_nodes(&self) -> impl Iterator<Item = &Node> {
        self.ephemeral.iter().chain(self.retention.iter().map(|(node, _)| node))
    }

    pub(super) fn build_deletions(&self) -> impl Iterator<Item = Write> {
        self.iter_nodes().map(Node::build_deletion)
    }
}

impl Node {
    pub(super) fn build_deletion(&self) -> Write {
        Write::Delete { path: self.path.clone(), version: Some(self.stat.version) }
    }
}

fn get_waiter_deadline(node: &Node) -> u64 {
    node.stat.mtime as u64 + WAITER_TTL.as_millis() as u64
}

/// Returns the paths of the ephemeral and the retention node of each entry. Both are always read,
/// because a release can replace one with the other after the children were listed.
fn list_contenders(
    path: &str,
    children: Vec<String>,
) -> Vec<(Option<EntryName>, [Option<String>; 2])> {
    let locate = |child: String| match EntryName::parse(&child) {
        Some(name) => {
            let paths = [name.build_ephemeral_path(path), name.build_retention_path(path)];
            (Some(name), paths.map(Some))
        }
        None => (None, [Some(format!("{path}/{child}")), None]),
    };
    let mut contenders: Vec<_> =
        children.into_iter().filter(|child| is_contender(child)).map(locate).collect();
    contenders.sort_unstable();
    contenders.dedup();
    contenders
}

fn build_foreign_data() -> EntryData {
    EntryData {
        is_waiting: false,
        mode: Mode::Foreign,
        permit_count: 1,
        duration_ms: u64::MAX,
        granted_at_ms: 0,
        zxid: 0,
        process: ProcessIdentity { host: String::new(), pid: 0, identity: None },
    }
}
