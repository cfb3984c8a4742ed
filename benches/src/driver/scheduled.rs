//! The workloads for `once_per` jobs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lock_core::{LockError, Locks};
use tokio::task::JoinSet;

/// The maximum, so that a measurement is unlikely to cross a period boundary.
const PERIOD: Duration = Duration::from_hours(366 * 24);

async fn run_job(locks: &Locks, key: &str) -> Result<(), LockError> {
    locks.try_lock(key).once_per(PERIOD).run(async { Ok::<(), LockError>(()) }).await?
}

pub(super) async fn run_due_jobs(locks: &Locks, prefix: &str, count: u64) -> Result<Vec<u64>> {
    let start = Instant::now();
    let mut join_set = JoinSet::new();
    for index in 0..count {
        let (locks, key) = (locks.clone(), format!("{prefix}{index}"));
        join_set.spawn(async move { run_job(&locks, &key).await });
    }
    join_set.join_all().await.into_iter().collect::<Result<(), _>>()?;
    Ok(vec![start.elapsed().as_micros() as u64])
}

pub(super) async fn repeat_job(locks: &Locks, key: &str, count: u64) -> Result<Vec<u64>> {
    let (mut skipped_count, mut durations_us) = (0, Vec::new());
    for _ in 0..count {
        let start = Instant::now();
        match run_job(locks, key).await {
            Err(error) if error.is_already_run() => skipped_count += 1,
            result => result?,
        }
        durations_us.push(start.elapsed().as_micros() as u64);
    }
    durations_us.sort_unstable();
    let median_us = durations_us.get(durations_us.len() / 2).context("count is 0")?;
    Ok(vec![skipped_count, *median_us])
}
