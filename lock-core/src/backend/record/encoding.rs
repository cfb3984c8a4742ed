//! A [`LockRecord`] as JSON, for a backend that stores it as a whole: an array of entries, with the
//! holders first. It is part of PostgreSQL's schema version 1.

use uuid::Uuid;

use super::{Entry, EntryState, LockRecord};
use crate::model::{ClientIdentity, EntryId, Grant, Mode, ProcessIdentity};

/// Client, entry id, state, mode, permit count, first and last token, lease, deadline, time of the
/// grant, sequence number, whether it is a job, host, pid and identity.
type StoredEntry = (
    Uuid,
    EntryId,
    char,
    String,
    u32,
    u64,
    u64,
    u64,
    u64,
    u64,
    u64,
    bool,
    String,
    u32,
    Option<String>,
);

const STATES: [(EntryState, char); 4] = [
    (EntryState::Waiting, 'W'),
    (EntryState::Holding, 'H'),
    (EntryState::Reserved, 'P'),
    (EntryState::Retained, 'R'),
];

impl LockRecord {
    /// Returns `None` if the record is empty.
    pub(crate) fn encode(&self) -> Option<Vec<u8>> {
        let entries = Vec::from_iter(self.holders.iter().chain(&self.waiters).map(encode_entry));
        (!entries.is_empty()).then(|| serde_json::to_vec(&entries).expect("tuples are valid JSON"))
    }

    pub(crate) fn decode(json: &[u8]) -> Option<LockRecord> {
        let mut record = LockRecord::default();
        for stored in serde_json::from_slice::<Vec<StoredEntry>>(json).ok()? {
            match decode_entry(stored)? {
                entry if entry.state == EntryState::Waiting => record.waiters.push_back(entry),
                entry => record.holders.push(entry),
            }
        }
        Some(record)
    }

    /// Sets the times and tokens of a record whose only entry was granted at time 0 without tokens.
    pub(crate) fn complete_first_grant(&mut self, deadline_ms: u64, fencing_tokens: (u64, u64)) {
        for holder in &mut self.holders {
            holder.granted_at_ms = deadline_ms.saturating_sub(holder.lease_ms);
            holder.deadline_ms = deadline_ms;
            (holder.grant.first_fencing_token, holder.grant.last_fencing_token) = fencing_tokens;
        }
    }

    /// The entry whose release would leave the record empty, and notify nobody.
    pub(crate) fn get_sole_holder(&self) -> Option<(Uuid, EntryId)> {
        let [holder] = &self.holders[..] else { return None };
        (self.waiters.is_empty() && holder.state != EntryState::Retained)
            .then_some((holder.client.id, holder.id))
    }

    /// Counts from 1.
    pub(crate) fn get_queue_position(&self, entry: (Uuid, EntryId)) -> u32 {
        1 + self.waiters.iter().take_while(|waiter| !waiter.is(entry)).count() as u32
    }

    /// Whether the records differ at most in the deadlines of waiters, by less than `tolerance_ms`.
    pub(crate) fn is_equivalent(&self, other: &LockRecord, tolerance_ms: u64) -> bool {
        let is_equivalent_waiter = |(own, other): (&Entry, &Entry)| {
            own.deadline_ms.abs_diff(other.deadline_ms) < tolerance_ms
                && *own == Entry { deadline_ms: own.deadline_ms, ..other.clone() }
        };
        self.holders == other.holders
            && self.waiters.len() == other.waiters.len()
            && self.waiters.iter().zip(&other.waiters).all(is_equivalent_waiter)
    }
}

fn encode_entry(entry: &Entry) -> StoredEntry {
    let ProcessIdentity { host, pid, identity } = entry.client.process.clone();
    let (_, state) = STATES.iter().find(|(it, _)| *it == entry.state).expect("it has every state");
    let mode = match entry.mode {
        Mode::Exclusive | Mode::Foreign => "exclusive".into(),
        Mode::Shared => "shared".into(),
        Mode::Permits(count) => count.to_string(),
    };
    (
        entry.client.id,
        entry.id,
        *state,
        mode,
        entry.grant.permit_count,
        entry.grant.first_fencing_token,
        entry.grant.last_fencing_token,
        entry.lease_ms,
        entry.deadline_ms,
        entry.granted_at_ms,
        entry.sequence_number,
        entry.is_job,
        host,
        pid,
        identity,
    )
}

fn decode_entry(stored: StoredEntry) -> Option<Entry> {
    let (
        client_id,
        id,
        state,
        mode,
        permit_count,
        first_fencing_token,
        last_fencing_token,
        lease_ms,
        deadline_ms,
        granted_at_ms,
        sequence_number,
        is_job,
        host,
        pid,
        identity,
    ) = stored;
    Some(Entry {
        client: ClientIdentity { id: client_id, process: ProcessIdentity { host, pid, identity } },
        id,
        is_job,
        state: STATES.iter().find(|(_, code)| *code == state)?.0,
        mode: match &*mode {
            "exclusive" => Mode::Exclusive,
            "shared" => Mode::Shared,
            count => Mode::Permits(count.parse().ok()?),
        },
        grant: Grant { first_fencing_token, last_fencing_token, permit_count },
        lease_ms,
        deadline_ms,
        granted_at_ms,
        sequence_number,
    })
}
