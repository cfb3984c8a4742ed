//! The names and data of the nodes. `docs/zookeeper.md` describes them.

use uuid::Uuid;

use crate::model::{EntryId, Grant, Mode, ProcessIdentity};

/// The data of a container that this library created, and may therefore delete.
pub(super) const CONTAINER_DATA: &[u8] = b"lock-core/1";

/// An upper bound of what the name of an entry's node adds to an encoded path.
pub(super) const MAX_ENTRY_NAME_BYTES: usize = 96;

const ENTRY_HEADER: &str = "lock-core/1\n";
const SEQUENCE_LENGTH: usize = 10;

const BLOCK_SIZE: u64 = 256;
const BLOCK_TOKEN_LIMIT: u64 = 1 << 52;

/// Whether a child of a lock is in its queue: an entry, or a node of Curator's mutex or read-write
/// lock. The sequence number is negative once the parent's counter has overflowed.
pub(super) fn is_contender(name: &str) -> bool {
    let parts = name.split_at_checked(name.len().saturating_sub(SEQUENCE_LENGTH));
    parts.is_some_and(|(stem, sequence)| {
        let stem = stem.strip_suffix("lock--").map_or(stem, |_| "lock-");
        ["lock-", "__READ__", "__WRIT__"].iter().any(|marker| stem.ends_with(marker))
            && sequence.parse::<i64>().is_ok()
    })
}

/// What the name of an entry's node says about its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EntryOwner {
    pub(super) client_id: Uuid,
    pub(super) entry_id: EntryId,
    /// In bytes, without the prefix.
    pub(super) key_length: usize,
}

impl EntryOwner {
    /// The server appends the sequence number.
    pub(super) fn build_path_prefix(&self, lock_path: &str) -> String {
        format!("{lock_path}/_c_{}-{}-{}-lock-", self.client_id, self.entry_id, self.key_length)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EntryName {
    pub(super) owner: EntryOwner,
    sequence: String,
}

impl EntryName {
    /// Accepts the name of an ephemeral node or of a retention node.
    pub(super) fn parse(name: &str) -> Option<EntryName> {
        let (client_id, rest) = name.strip_prefix("_c_")?.split_at_checked(36)?;
        let (numbers, sequence) = rest.strip_prefix('-')?.split_once("-lock-")?;
        let (entry_id, key_length) = numbers.trim_end_matches("-retained").split_once('-')?;
        let owner = EntryOwner {
            client_id: client_id.parse().ok()?,
            entry_id: entry_id.parse().ok()?,
            key_length: key_length.parse().ok()?,
        };
        Some(EntryName { owner, sequence: sequence.into() })
    }

    pub(super) fn is_retention_node(name: &str) -> bool {
        name.contains("-retained-lock-")
    }

    pub(super) fn build_ephemeral_path(&self, lock_path: &str) -> String {
        self.owner.build_path_prefix(lock_path) + &self.sequence
    }

    /// It has the sequence number of the ephemeral node, so Curator sorts it in the same position.
    pub(super) fn build_retention_path(&self, lock_path: &str) -> String {
        let prefix = self.owner.build_path_prefix(lock_path);
        format!("{}retained-lock-{}", prefix.trim_end_matches("lock-"), self.sequence)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct EntryData {
    /// Other clients may delete a waiter whose node has not been written for the waiter TTL.
    pub(super) is_waiting: bool,
    pub(super) mode: Mode,
    pub(super) permit_count: u32,
    /// From the node's `mtime`: the lease or, in a retention node, the rest of the `min_hold`.
    pub(super) duration_ms: u64,
    /// Zero stands for the node's `ctime`.
    pub(super) granted_at_ms: u64,
    /// The entry's position in the queue. Zero stands for the node's `czxid`.
    pub(super) zxid: u64,
    pub(super) process: ProcessIdentity,
}

impl EntryData {
    pub(super) fn encode(&self) -> Vec<u8> {
        let EntryData { permit_count, duration_ms, granted_at_ms, zxid, process, .. } = self;
        let state = if self.is_waiting { 'W' } else { 'H' };
        let mode = match self.mode {
            Mode::Permits(count) => &*count.to_string(),
            Mode::Shared => "S",
            Mode::Exclusive | Mode::Foreign => "X",
        };
        let ProcessIdentity { pid, host, identity } = process;
        let mut text = format!(
            "{ENTRY_HEADER}{state} {mode} {permit_count} {duration_ms} {granted_at_ms} {zxid} {pid} {host}"
        );
        text.extend(identity.iter().flat_map(|identity| ["\t", identity]));
        text.into_bytes()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<EntryData> {
        let mut fields = str::from_utf8(bytes).ok()?.strip_prefix(ENTRY_HEADER)?.splitn(8, ' ');
        let parse_number = |text: &str| text.parse().ok().filter(|&it| it < BLOCK_TOKEN_LIMIT);
        Some(EntryData {
            is_waiting: fields.next()? == "W",
            mode: match fields.next()? {
                "X" => Mode::Exclusive,
                "S" => Mode::Shared,
                count => Mode::Permits(count.parse().ok()?),
            },
            permit_count: fields.next()?.parse().ok()?,
            duration_ms: parse_number(fields.next()?)?,
            granted_at_ms: parse_number(fields.next()?)?,
            zxid: parse_number(fields.next()?)?,
            process: decode_process(fields.next()?, fields.next()?)?,
        })
    }

    /// Each zxid has a block of 256 tokens during the ensemble's first 4,096 leader epochs. After
    /// them it has one token, which keeps tokens below 2^53 for another million epochs.
    pub(super) fn build_grant(&self) -> Grant {
        let (first_fencing_token, token_count) = match self.zxid < BLOCK_TOKEN_LIMIT / BLOCK_SIZE {
            true => (self.zxid * BLOCK_SIZE, BLOCK_SIZE),
            false => (BLOCK_TOKEN_LIMIT + self.zxid, 1),
        };
        let last_fencing_token = first_fencing_token + token_count - 1;
        Grant { first_fencing_token, last_fencing_token, permit_count: self.permit_count }
    }
}

fn decode_process(pid: &str, rest: &str) -> Option<ProcessIdentity> {
    let (host, identity) =
        rest.split_once('\t').map_or((rest, None), |(host, identity)| (host, Some(identity)));
    let identity = identity.map(Into::into);
    Some(ProcessIdentity { host: host.into(), pid: pid.parse().ok()?, identity })
}
