//! The smallest Redis locks: the caller retries one command, and nothing renews the lease.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use redis::Script;
use redis::aio::ConnectionLike;

use super::client::LEASE;

const RETRY_DELAY: Duration = Duration::from_millis(1);
/// On Cluster a fencing counter must be in its lock's hash slot, so both get one of this many tags.
const HASH_TAG_COUNT: u64 = 4096;

static FENCED_ACQUIRE_SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("fenced_acquire.lua")));
static RELEASE_SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new("return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1]) or 0")
});

#[derive(Clone, Copy)]
pub(super) struct RetryLoop {
    /// Whether the acquire also allocates a fencing token, instead of being a bare `SET NX PX`.
    pub(super) is_fenced: bool,
    pub(super) is_cluster: bool,
}

impl RetryLoop {
    pub(super) async fn run<T>(
        self,
        mut connection: impl ConnectionLike,
        key: &str,
        body: impl Future<Output = T>,
    ) -> Result<T> {
        let (owner, lease_ms) = (rand::random::<[u8; 16]>(), LEASE.as_millis() as u64);
        let tagged_keys = (self.is_fenced && self.is_cluster).then(|| {
            let tag = BuildHasherDefault::<DefaultHasher>::new().hash_one(key) % HASH_TAG_COUNT;
            (format!("{{{tag}}}{key}"), format!("{{{tag}}}fence"))
        });
        let (key, counter_key) =
            tagged_keys.as_ref().map_or((key, "fence"), |(key, counter_key)| (key, counter_key));

        if self.is_fenced {
            let mut acquire = FENCED_ACQUIRE_SCRIPT.key(key);
            acquire.key(counter_key).arg(&owner).arg(lease_ms);
            while acquire.invoke_async::<Option<u64>>(&mut connection).await?.is_none() {
                tokio::time::sleep(RETRY_DELAY).await;
            }
        } else {
            let mut acquire = redis::cmd("SET");
            acquire.arg(key).arg(&owner).arg("NX").arg("PX").arg(lease_ms);
            while !acquire.query_async::<bool>(&mut connection).await? {
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
        let value = body.await;
        let mut release = RELEASE_SCRIPT.key(key);
        let is_released: bool = release.arg(&owner).invoke_async(&mut connection).await?;
        ensure!(is_released, "the lock on {key:?} was lost");
        Ok(value)
    }
}
