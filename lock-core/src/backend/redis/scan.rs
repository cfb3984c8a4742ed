//! Finds the keys of the locks and jobs under this client's prefix.

use std::collections::BTreeSet;

use redis::cmd;

use super::connection::{ReconnectingConnection, decode_reply};
use super::keys::{COUNTER_TAG, KeyNames, RESERVED_BYTE};
use crate::model::{BackendError, Key};

/// Returns the names on one server that start with `name_prefix`. It omits the locks of clients with
/// a longer key prefix, which are recognized by their fencing counter.
pub(super) async fn list_lock_names(
    connection: &ReconnectingConnection,
    key_names: &KeyNames,
    name_prefix: &str,
) -> Result<Vec<Key>, BackendError> {
    let (mut names, mut nested_prefixes) = (BTreeSet::<Key>::new(), Vec::<Key>::new());
    // Not filtered by `name_prefix` on the server, since that may extend beyond such a counter's key.
    let key_prefix = &key_names.prefix;
    let visit = |suffix: &[u8]| {
        let text = suffix.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let is_relevant =
            !text.is_empty() && (text.starts_with(name_prefix) || name_prefix.starts_with(text));
        match suffix.get(text.len()) {
            None if is_relevant => _ = names.insert(text.into()),
            // The counter of one hash slot, or a run record.
            Some(&RESERVED_BYTE) if is_relevant => nested_prefixes.push(text.into()),
            _ => {}
        }
    };
    scan_keys(connection, key_prefix.as_bytes(), visit).await?;

    // In sorted order, a name that is a prefix of any other is a prefix of the next.
    let candidates =
        names.iter().zip(names.iter().skip(1)).filter(|(name, next)| next.starts_with(&***name));
    for chunk in candidates.map(|(name, _)| name.clone()).collect::<Vec<_>>().chunks(1000) {
        let mut commands = redis::pipe();
        chunk.iter().for_each(|name| _ = commands.cmd("GET").arg(format!("{key_prefix}{name}")));
        let replies = connection.query_pipeline(&commands).await?;
        let is_counter = |reply| {
            decode_reply::<Vec<u8>>(reply).is_ok_and(|value| value.starts_with(COUNTER_TAG))
        };
        nested_prefixes.extend(
            chunk
                .iter()
                .zip(replies)
                .filter_map(|(name, reply)| is_counter(reply).then(|| name.clone())),
        );
    }
    nested_prefixes.sort_unstable();
    nested_prefixes.dedup();
    let is_own = |name: &Key| {
        name.starts_with(name_prefix)
            && !nested_prefixes.iter().any(|prefix| name.starts_with(&**prefix))
    };
    Ok(names.into_iter().filter(is_own).collect())
}

pub(super) async fn list_job_names(
    connection: &ReconnectingConnection,
    key_names: &KeyNames,
    name_prefix: &str,
) -> Result<Vec<Key>, BackendError> {
    let mut names = Vec::new();
    let visit = |suffix: &[u8]| {
        let after_hash_tag = str::from_utf8(suffix).ok().and_then(|text| text.split_once('}'));
        names.extend(
            after_hash_tag
                .filter(|(_, name)| name.starts_with(name_prefix))
                .map(|(_, name)| name.into()),
        );
    };
    scan_keys(connection, &key_names.get_run_key_prefix(), visit).await?;
    Ok(names)
}

/// Calls `visit` with the rest of each key that starts with `key_prefix`.
async fn scan_keys(
    connection: &ReconnectingConnection,
    key_prefix: &[u8],
    mut visit: impl FnMut(&[u8]),
) -> Result<(), BackendError> {
    let escape = |&byte: &u8| b"*?[]\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
    let pattern: Vec<u8> = key_prefix.iter().flat_map(escape).chain(*b"*").collect();
    let mut cursor = 0;
    loop {
        let mut scan = cmd("SCAN");
        scan.arg(cursor).arg("MATCH").arg(&pattern).arg(&["COUNT", "1000", "TYPE", "string"]);
        let (next_cursor, keys): (u64, Vec<Vec<u8>>) = connection.query(&scan).await?;
        keys.iter().filter_map(|key| key.strip_prefix(key_prefix)).for_each(&mut visit);
        cursor = next_cursor;
        if cursor == 0 {
            return Ok(());
        }
    }
}
