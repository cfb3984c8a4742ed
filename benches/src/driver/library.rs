//! This library's APIs, with default options except for an unbounded wait.

use std::time::Duration;

use anyhow::{Result, bail};
use lock_core::{Guard, LockError, Locks, redis_lock};
use tokio::task::JoinSet;

use super::client::PERMIT_COUNT;
use crate::implementation::LockApi;
use crate::job::QUORUM_SEPARATOR;

const ACQUIRE_CONCURRENCY: usize = 256;

pub(super) async fn connect(url: &str) -> Result<Locks, LockError> {
    if url.contains(QUORUM_SEPARATOR) {
        Locks::quorum(url.split(QUORUM_SEPARATOR)).await
    } else {
        Locks::connect(url).await
    }
}

pub(super) async fn run_locked<T>(
    locks: &Locks,
    api: LockApi,
    key: &str,
    body: impl Future<Output = T>,
) -> Result<T> {
    Ok(match api {
        LockApi::Exclusive => run_exclusive(locks, key, body).await?,
        LockApi::Background => run_with_background_release(locks, key, body).await?,
        LockApi::SharedMinHold => run_shared_with_min_hold(locks, key, body).await?,
        LockApi::Shared => run_shared(locks, key, body).await?,
        LockApi::Permits => run_with_permit(locks, key, body).await?,
        LockApi::Keys(count) => {
            let keys = (0..count).map(|index| format!("{key}:{index}"));
            run_with_keys(locks, keys.collect(), body).await?
        }
        LockApi::Run => locks.lock(key).run(body).await?,
        LockApi::Guard => {
            let guard = locks.lock(key).await?;
            let value = body.await;
            guard.release().await?;
            value
        }
        LockApi::Blocking => bail!("the blocking API cannot run a future"),
    })
}

#[redis_lock(key = "{key}", client = locks, max_wait_ms = u64::MAX)]
async fn run_exclusive<F: Future>(
    locks: &Locks,
    key: &str,
    body: F,
) -> Result<F::Output, LockError> {
    Ok(body.await)
}

#[redis_lock(key = "{key}", client = locks, max_wait_ms = u64::MAX, shared)]
async fn run_shared<F: Future>(locks: &Locks, key: &str, body: F) -> Result<F::Output, LockError> {
    Ok(body.await)
}

#[redis_lock(key = "{key}", client = locks, max_wait_ms = u64::MAX, shared, min_hold = "10s")]
async fn run_shared_with_min_hold<F: Future>(
    locks: &Locks,
    key: &str,
    body: F,
) -> Result<F::Output, LockError> {
    Ok(body.await)
}

#[redis_lock(key = "{key}", client = locks, max_wait_ms = u64::MAX, release = "background")]
async fn run_with_background_release<F: Future>(
    locks: &Locks,
    key: &str,
    body: F,
) -> Result<F::Output, LockError> {
    Ok(body.await)
}

#[redis_lock(key = "{key}", client = locks, max_wait_ms = u64::MAX, permits = PERMIT_COUNT)]
async fn run_with_permit<F: Future>(
    locks: &Locks,
    key: &str,
    body: F,
) -> Result<F::Output, LockError> {
    Ok(body.await)
}

#[redis_lock(keys = &keys, client = locks, max_wait_ms = u64::MAX)]
async fn run_with_keys<F: Future>(
    locks: &Locks,
    keys: Vec<String>,
    body: F,
) -> Result<F::Output, LockError> {
    Ok(body.await)
}

#[redis_lock(key = "{key}", client = locks, max_wait_ms = u64::MAX)]
pub(super) fn run_blocking(locks: &Locks, key: &str) -> Result<(), LockError> {
    Ok(())
}

pub(super) async fn acquire_many(
    locks: &Locks,
    prefix: &str,
    count: u64,
    lease: Duration,
) -> Result<Vec<Guard>> {
    let mut guards = Vec::with_capacity(count as usize);
    let mut pending = JoinSet::new();
    for index in 0..count {
        let request = locks.try_lock(format!("{prefix}{index}")).expire(lease);
        pending.spawn(request.into_future());
        if pending.len() == ACQUIRE_CONCURRENCY
            && let Some(guard) = pending.join_next().await
        {
            guards.push(guard??);
        }
    }
    for guard in pending.join_all().await {
        guards.push(guard?);
    }
    Ok(guards)
}
