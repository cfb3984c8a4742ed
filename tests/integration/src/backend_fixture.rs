//! Per-test access to a backend: two clients, a unique key prefix and direct access to the storage.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use redis::FromRedisValue;

use crate::storage::query_primaries;
use crate::*;

#[derive(Clone)]
pub struct BackendFixture {
    pub client: Locks,
    /// Represents another process. The in-memory backend has one client, so there it is a clone.
    pub other_client: Locks,
    pub prefix: String,
    storage: Option<&'static dyn Storage>,
}

impl BackendFixture {
    pub fn run(storage: Option<&'static dyn Storage>, test: impl AsyncFnOnce(Self)) {
        static NEXT_TEST_ID: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("lock:{}:", NEXT_TEST_ID.fetch_add(1, Relaxed));
        let (client, other_client) = match storage {
            Some(storage) => (connect(storage, &prefix), connect(storage, &prefix)),
            None => {
                let locks = Locks::in_memory();
                (locks.clone(), locks)
            }
        };
        block_on(test(Self { client, other_client, prefix, storage }));
    }

    /// Creates another client with the same prefix.
    pub fn create_client(&self) -> Locks {
        match self.storage {
            Some(storage) => connect(storage, &self.prefix),
            None => self.client.clone(),
        }
    }

    /// Creates a client of the same servers with another `prefix`.
    pub fn create_client_with_prefix(&self, prefix: &str) -> Locks {
        connect(self.get_storage(), prefix)
    }

    fn get_storage(&self) -> &'static dyn Storage {
        self.storage.expect("this test needs a server")
    }

    /// Runs `command <prefix><key> args` on each Redis primary that owns the key.
    pub fn query_key<T: FromRedisValue>(&self, command: &str, key: &str, args: &[&str]) -> Vec<T> {
        let storage: &dyn Any = self.get_storage();
        let deployment = storage.downcast_ref().expect("this test needs Redis");
        let key = format!("{}{key}", self.prefix);
        query_primaries(deployment, &[&[command, &key], args].concat())
    }

    /// Whether the backend stores the lock. On a quorum, whether a majority does.
    pub fn has_lock(&self, key: &str) -> bool {
        match self.storage {
            Some(storage) => storage.has_lock(&self.prefix, key),
            None => pollster::block_on(self.client.inspect(key)).unwrap().is_some(),
        }
    }

    /// A quorum grants a lock before its slowest server has it.
    pub fn wait_until_stored_on_all_servers(&self, key: &str) {
        if let Some(storage) = self.storage {
            storage.wait_until_stored_on_all_servers(&self.prefix, key);
        }
    }

    /// Deletes the lock from the storage, without the library.
    pub fn delete_lock(&self, key: &str) {
        self.wait_until_stored_on_all_servers(key);
        assert!(self.get_storage().delete_lock(&self.prefix, key), "{key} was not stored");
    }

    /// Returns the keys of the locks that are stored under the prefix.
    pub fn list_stored_keys(&self) -> BTreeSet<String> {
        let Some(storage) = self.storage else {
            let locks = pollster::block_on(self.client.list("")).unwrap();
            return locks.into_iter().map(|info| info.key).collect();
        };
        storage.list_stored_keys(&self.prefix)
    }

    pub async fn wait_until_empty(&self) {
        wait_until_async("no lock is stored", async || self.list_stored_keys().is_empty()).await;
    }

    /// Asserts that `other_client` acquires the lock at its first attempt.
    pub async fn assert_free(&self, key: &str) {
        let attempt = tokio::spawn(self.other_client.try_lock(key).run(async {}));
        attempt.await.unwrap().unwrap();
    }

    pub async fn assert_held(&self, key: &str) {
        assert!(self.has_lock(key), "{key} is not stored");
        assert_busy(self.other_client.lock(key)).await;
    }

    /// Force-releases the lock from `other_client`, and asserts that it was held.
    pub async fn force_release(&self, key: &str) {
        assert!(self.other_client.force_release(key).await.unwrap());
    }
}

fn connect(storage: &dyn Storage, prefix: &str) -> Locks {
    // All tests share the library's background thread, so large multi-key tests delay the others.
    let builder = storage.create_builder().prefix(prefix).response_timeout(TEST_TIMEOUT / 2);
    builder.connect_blocking().unwrap()
}
