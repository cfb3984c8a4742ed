//! Direct access to the storage of a backend, so that tests check it without the library.

use std::any::Any;
use std::collections::BTreeSet;

use lock_core::Builder;
use redis::FromRedisValue;

use crate::*;

/// The running servers of one row of the backend table. `prefix` is that of a client.
pub trait Storage: Any + Send + Sync {
    /// Returns a builder with the URL of the servers.
    fn create_builder(&self) -> Builder;

    fn has_lock(&self, prefix: &str, key: &str) -> bool;

    /// Deletes the lock without the library. Returns whether it was stored.
    fn delete_lock(&self, prefix: &str, key: &str) -> bool;

    /// Returns the keys of the locks that have a holder or a waiter, without `prefix`. It includes
    /// those of a client whose prefix extends `prefix`.
    fn list_stored_keys(&self, prefix: &str) -> BTreeSet<String>;

    /// For a backend that grants a lock before its slowest server has it.
    fn wait_until_stored_on_all_servers(&self, _prefix: &str, _key: &str) {}
}

impl Storage for Deployment {
    fn create_builder(&self) -> Builder {
        create_builder(self)
    }

    /// On a quorum, whether a majority has it.
    fn has_lock(&self, prefix: &str, key: &str) -> bool {
        let copies = query_primaries::<bool>(self, &["EXISTS", &format!("{prefix}{key}")]);
        2 * copies.iter().filter(|&&exists| exists).count() > copies.len()
    }

    fn delete_lock(&self, prefix: &str, key: &str) -> bool {
        query_primaries::<bool>(self, &["DEL", &format!("{prefix}{key}")]).contains(&true)
    }

    fn list_stored_keys(&self, prefix: &str) -> BTreeSet<String> {
        let pattern = format!("{prefix}?*");
        (self.find_primaries().iter())
            .flat_map(|server| server.query::<Vec<Vec<u8>>>(&["KEYS", &pattern]))
            // The counters of a cluster have names that are not UTF-8.
            .filter_map(|key| String::from_utf8(key[prefix.len()..].to_vec()).ok())
            .collect()
    }

    fn wait_until_stored_on_all_servers(&self, prefix: &str, key: &str) {
        wait_until("every server has the lock", || {
            !query_primaries::<bool>(self, &["EXISTS", &format!("{prefix}{key}")]).contains(&false)
        });
    }
}

/// Runs `command` on each Redis primary that owns its key.
pub(crate) fn query_primaries<T: FromRedisValue>(
    deployment: &Deployment,
    command: &[&str],
) -> Vec<T> {
    (deployment.find_primaries().iter())
        .filter_map(|server| match server.try_query(command) {
            Err(error) if error.code() == Some("MOVED") => None,
            reply => Some(reply.unwrap()),
        })
        .collect()
}
