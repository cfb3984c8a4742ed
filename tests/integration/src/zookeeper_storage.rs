//! The nodes of the ZooKeeper backend, for clients without a slash in their prefix.

use std::collections::BTreeSet;

use lock_core::Builder;
use percent_encoding::percent_decode_str;

use crate::*;

const CHROOT: &str = "/conformance";

impl Storage for ZooKeeper {
    fn create_builder(&self) -> Builder {
        Locks::builder(self.url() + CHROOT)
    }

    fn has_lock(&self, prefix: &str, key: &str) -> bool {
        list_entries(self, &format!("{prefix}{key}")).iter().any(|(rest, _)| rest.is_empty())
    }

    fn delete_lock(&self, prefix: &str, key: &str) -> bool {
        let entries = list_entries(self, &format!("{prefix}{key}")).into_iter();
        let paths = Vec::from_iter(entries.filter(|(rest, _)| rest.is_empty()).map(|it| it.1));
        !paths.is_empty() && self.delete_nodes(&paths)
    }

    fn list_stored_keys(&self, prefix: &str) -> BTreeSet<String> {
        list_entries(self, prefix).into_iter().map(|(key, _)| key).collect()
    }
}

/// For each entry of a lock whose name starts with `prefix`: the rest of that name, and its path.
fn list_entries(zookeeper: &ZooKeeper, prefix: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8().unwrap().into_owned();
    let first_segment = prefix.split('/').next().unwrap_or_default();
    let parse_entry = |path: String| {
        let name = decode(path[CHROOT.len() + 1..].rsplit_once("/_c_")?.0);
        Some((name.strip_prefix(prefix)?.to_owned(), path))
    };
    (zookeeper.list_children(CHROOT).iter())
        .filter(|child| decode(child).starts_with(first_segment))
        .flat_map(|child| zookeeper.list_descendants(&format!("{CHROOT}/{child}")))
        .filter_map(parse_entry)
        .collect()
}
