//! The names of the keys and channels that a client uses, and their hash slots.

use std::borrow::Cow;
use std::sync::LazyLock;

use smallvec::SmallVec;
use uuid::Uuid;

use crate::model::ClientIdentity;

/// No UTF-8 text contains it, so it marks the keys that are not locks.
pub(super) const RESERVED_BYTE: u8 = 0xff;

/// How the value of a fencing counter starts.
pub(super) const COUNTER_TAG: &[u8] = b"redis-lock-fence/1 ";

const SLOT_COUNT: usize = 16384;

/// For each slot, a hash tag of four letters. The numbers below `SLOT_COUNT`, written with one
/// letter for each hex digit, reach every slot exactly once, so no search is needed.
static HASH_TAGS: LazyLock<Vec<[u8; 6]>> = LazyLock::new(|| {
    let mut tags = vec![*b"{....}"; SLOT_COUNT];
    for number in 0..SLOT_COUNT {
        let tag = [12, 8, 4, 0].map(|shift| b'@' + (number >> shift & 0xF) as u8);
        tags[usize::from(compute_slot(&tag))][1..5].copy_from_slice(&tag);
    }
    tags
});

pub(crate) struct KeyNames {
    pub(super) client_id: Uuid,
    /// The client's process, as records store it.
    pub(super) process: String,
    pub(super) prefix: String,
    /// Followed by a client's id, this is the channel of that client.
    pub(crate) channel_prefix: String,
}

impl KeyNames {
    pub(crate) fn new(prefix: &str, ClientIdentity { id, process }: &ClientIdentity) -> KeyNames {
        KeyNames {
            client_id: *id,
            process: format!("{} {}", process.pid, process.host),
            prefix: prefix.into(),
            channel_prefix: format!("{prefix}inbox:"),
        }
    }

    pub(super) fn get_slot(&self, name: &str) -> u16 {
        let mut key = SmallVec::<u8, 128>::from(self.prefix.as_bytes());
        key.extend(name.as_bytes());
        compute_slot(&key)
    }

    /// No lock can have one of these keys, since a name is never empty and always UTF-8.
    pub(super) fn get_counter_key(&self, slot: Option<u16>) -> Cow<'_, [u8]> {
        let prefix = self.prefix.as_bytes();
        match slot {
            // The prefix is also the counter of its own slot. A client that has not yet detected
            // hash slots therefore uses the same counter as one that has.
            Some(slot) if slot != compute_slot(prefix) => {
                [prefix, &[RESERVED_BYTE], get_hash_tag(slot).as_bytes()].concat().into()
            }
            _ => prefix.into(),
        }
    }

    /// What precedes the hash tag and the name in the key of a run record.
    pub(super) fn get_run_key_prefix(&self) -> Vec<u8> {
        [self.prefix.as_bytes(), &[RESERVED_BYTE], b"run"].concat()
    }

    /// It is in the slot of its lock on any server, so that it never depends on the topology.
    pub(super) fn get_run_key(&self, name: &str) -> Vec<u8> {
        [&self.get_run_key_prefix(), get_hash_tag(self.get_slot(name)).as_bytes(), name.as_bytes()]
            .concat()
    }

    /// The name of a lock that only this client uses. A hash tag in the prefix overrides `slot`.
    pub(super) fn build_self_test_name(&self, slot: Option<u16>) -> String {
        format!(
            "{}self-test:{}",
            slot.map(get_hash_tag).unwrap_or_default(),
            self.client_id.simple()
        )
    }

    pub(super) fn build_scratch_key(&self, slot: Option<u16>, index: usize) -> Vec<u8> {
        let name = format!("{}:{index}", self.build_self_test_name(slot));
        [self.prefix.as_bytes(), &[RESERVED_BYTE], name.as_bytes()].concat()
    }

    pub(super) fn get_sharded_channel_prefix(&self, slot: u16) -> String {
        format!("{}{}", self.channel_prefix, get_hash_tag(slot))
    }

    /// An unmatched brace would capture the hash tag that puts a counter in the slot of its locks.
    pub(super) fn supports_hash_slots(&self) -> bool {
        !self.prefix.contains('{') || find_hash_tag(self.prefix.as_bytes()).is_some()
    }
}

pub(super) fn get_hash_tag(slot: u16) -> &'static str {
    str::from_utf8(&HASH_TAGS[usize::from(slot)]).expect("a hash tag is ASCII")
}

fn find_hash_tag(key: &[u8]) -> Option<&[u8]> {
    let after_brace = &key[key.iter().position(|&byte| byte == b'{')? + 1..];
    let tag = &after_brace[..after_brace.iter().position(|&byte| byte == b'}')?];
    (!tag.is_empty()).then_some(tag)
}

fn compute_slot(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(find_hash_tag(key).unwrap_or(key)) % SLOT_COUNT as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slot_has_a_stable_hash_tag() {
        for slot in 0..SLOT_COUNT as u16 {
            assert_eq!(compute_slot(get_hash_tag(slot).as_bytes()), slot);
        }
        assert_eq!(get_hash_tag(compute_slot(b"a")), "{BBGA}");
    }
}
