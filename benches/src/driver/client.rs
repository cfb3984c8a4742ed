//! A common interface to the Rust implementations: run a body while holding a key.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use distributed_lock_core::traits::{
    DistributedReaderWriterLock, DistributedSemaphore, LockHandle, ReaderWriterLockProvider,
    SemaphoreProvider,
};
use distributed_lock_redis::RedisLockProvider;
use fred::prelude::{Builder, ClientLike, RedisConfig};
use lock_core::Locks;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, IntoConnectionInfo};
use rslock::LockManager;

use super::library;
use super::retry_loop::RetryLoop;
use crate::implementation::{Implementation, LockApi, LockVariant};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;

/// This library's default, applied to every peer.
pub(super) const LEASE: Duration = Duration::from_secs(30);
/// This library's maximum, so that no task waits for a permit.
pub(super) const PERMIT_COUNT: u32 = 10_000;
/// rslock's retry delay is a random integer number of milliseconds below this.
const EAGER_MAX_RETRY_DELAY: Duration = Duration::from_millis(3);

#[derive(Clone)]
pub(super) enum Client {
    LockCore(Locks, LockApi),
    RetryLoop(RetryLoop, MultiplexedConnection),
    ClusterRetryLoop(RetryLoop, ClusterConnection),
    Rslock(LockManager),
    DistributedShared(Arc<RedisLockProvider>),
    DistributedPermits(Arc<RedisLockProvider>),
    Unlocked,
}

impl Client {
    pub(super) async fn connect(lock: LockVariant, url: &str) -> Result<Self> {
        Ok(match (lock.implementation, lock.api) {
            (Implementation::LockCore, api) => Self::LockCore(library::connect(url).await?, api),
            (Implementation::LockCoreBackground, LockApi::Exclusive) => {
                Self::LockCore(library::connect(url).await?, LockApi::Background)
            }
            (Implementation::SetNx | Implementation::Fenced, LockApi::Exclusive) => {
                let is_fenced = lock.implementation == Implementation::Fenced;
                match url.strip_prefix("redis+cluster://") {
                    None => Self::RetryLoop(
                        RetryLoop { is_fenced, is_cluster: false },
                        open_connection(url).await?,
                    ),
                    Some(addresses) => Self::ClusterRetryLoop(
                        RetryLoop { is_fenced, is_cluster: true },
                        open_cluster_connection(addresses).await?,
                    ),
                }
            }
            (Implementation::Rslock | Implementation::RslockEager, LockApi::Exclusive) => {
                let mut manager = LockManager::from_clients(vec![create_nodelay_client(url)?]);
                if lock.implementation == Implementation::RslockEager {
                    manager.set_retry(u32::MAX, EAGER_MAX_RETRY_DELAY);
                }
                Self::Rslock(manager)
            }
            (Implementation::DistributedLock, LockApi::Shared) => {
                Self::DistributedShared(create_provider(url).await?)
            }
            (Implementation::DistributedLock, LockApi::Permits) => {
                Self::DistributedPermits(create_provider(url).await?)
            }
            (Implementation::Unlocked, LockApi::Exclusive) => Self::Unlocked,
            _ => bail!("the Rust driver does not support {lock}"),
        })
    }

    /// Waits indefinitely for the lock, runs `body`, and releases.
    pub(super) async fn run_locked<T>(
        &self,
        key: &str,
        body: impl Future<Output = T>,
    ) -> Result<T> {
        match self {
            Self::LockCore(locks, api) => library::run_locked(locks, *api, key, body).await,
            Self::Unlocked => Ok(body.await),
            Self::RetryLoop(lock, connection) => lock.run(connection.clone(), key, body).await,
            Self::ClusterRetryLoop(lock, connection) => {
                lock.run(connection.clone(), key, body).await
            }
            Self::Rslock(manager) => {
                let lock = manager.acquire_no_guard(key, LEASE).await?;
                let value = body.await;
                manager.unlock(&lock).await;
                Ok(value)
            }
            Self::DistributedShared(provider) => {
                let lock = provider.create_reader_writer_lock(key);
                run_and_release(lock.acquire_read(None).await?, body).await
            }
            Self::DistributedPermits(provider) => {
                let semaphore = provider.create_semaphore(key, PERMIT_COUNT);
                run_and_release(semaphore.acquire(None).await?, body).await
            }
        }
    }
}

async fn run_and_release<T>(handle: impl LockHandle, body: impl Future<Output = T>) -> Result<T> {
    let value = body.await;
    handle.release().await?;
    Ok(value)
}

async fn create_provider(url: &str) -> Result<Arc<RedisLockProvider>> {
    let client = Builder::from_config(RedisConfig::from_url(url)?)
        .with_connection_config(|config| config.tcp.nodelay = Some(true))
        .build()?;
    client.init().await?;
    let provider = RedisLockProvider::builder().client(client).build().await?;
    Ok(Arc::new(provider))
}

/// Has no response timeout, because the harness bounds every run.
pub(super) async fn open_connection(url: &str) -> Result<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    let client = create_nodelay_client(url)?;
    Ok((client.get_multiplexed_async_connection_with_config(&config)).await?)
}

async fn open_cluster_connection(addresses: &str) -> Result<ClusterConnection> {
    let urls = addresses.split(',').map(|address| format!("redis://{address}"));
    let settings = TcpSettings::default().set_nodelay(true);
    let client = ClusterClient::builder(urls).tcp_settings(settings).build()?;
    Ok(client.get_async_connection().await?)
}

fn create_nodelay_client(url: &str) -> Result<redis::Client> {
    let settings = TcpSettings::default().set_nodelay(true);
    let info = url.into_connection_info()?.set_tcp_settings(settings);
    Ok(redis::Client::open(info)?)
}
