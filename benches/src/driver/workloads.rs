//! The measured workload loops.

use std::future::ready;
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use lock_core::Locks;
use redis::AsyncTypedCommands;
use redis::aio::MultiplexedConnection;
use tokio::task::{JoinSet, block_in_place};

use super::client::{self, Client};
use super::library;
use crate::implementation::LockApi;
use crate::job::{Job, KeyScope};

const THREAD_STACK_SIZE: usize = 256 * 1024;

#[derive(Clone)]
pub(super) struct KeyFormat {
    prefix: String,
    scope: KeyScope,
}

impl KeyFormat {
    pub(super) fn new(prefix: &str, scope: KeyScope) -> Self {
        Self { prefix: prefix.to_owned(), scope }
    }

    fn format_key(&self, task_index: u64, iteration: u64) -> String {
        match self.scope {
            KeyScope::Cycle => format!("{}{task_index}:{iteration}", self.prefix),
            KeyScope::Task => format!("{}{task_index}", self.prefix),
            KeyScope::Process => self.prefix.clone(),
        }
    }
}

pub(super) async fn run_cycles(
    client: &Client,
    keys: KeyFormat,
    task_count: u64,
    duration: Duration,
) -> Result<Vec<u64>> {
    if let Client::LockCore(locks, LockApi::Blocking) = client {
        return block_in_place(|| run_cycles_on_threads(locks, &keys, task_count, duration));
    }
    let start = Instant::now();
    let mut join_set = JoinSet::new();
    for task_index in 0..task_count {
        let (client, keys) = (client.clone(), keys.clone());
        join_set.spawn(async move {
            let mut cycle_count = 0;
            while start.elapsed() < duration {
                client.run_locked(&keys.format_key(task_index, cycle_count), ready(())).await?;
                cycle_count += 1;
            }
            Ok(cycle_count)
        });
    }
    let cycle_count = join_set.join_all().await.into_iter().sum::<Result<u64>>()?;
    build_totals_reply(cycle_count, start)
}

fn run_cycles_on_threads(
    locks: &Locks,
    keys: &KeyFormat,
    thread_count: u64,
    duration: Duration,
) -> Result<Vec<u64>> {
    // Spawning and joining thousands of threads is slow, so both are excluded from the timing.
    let (started, ended) = (OnceLock::<Instant>::new(), OnceLock::new());
    let (sender, receiver) = mpsc::channel();
    let run = |task_index| {
        let (start, mut cycle_count) = (started.wait(), 0);
        while start.elapsed() < duration {
            library::run_blocking(locks, &keys.format_key(task_index, cycle_count))?;
            cycle_count += 1;
        }
        Ok(cycle_count)
    };
    thread::scope(|scope| {
        let spawned = (0..thread_count).try_for_each(|task_index| {
            let (sender, ended) = (sender.clone(), &ended);
            let thread = thread::Builder::new().stack_size(THREAD_STACK_SIZE);
            let thread_main = move || sender.send(run(task_index)).map(|()| ended.wait()).is_ok();
            thread.spawn_scoped(scope, thread_main).map(drop)
        });
        let start = *started.get_or_init(Instant::now);
        let reply = (spawned.with_context(|| format!("cannot spawn {thread_count} threads")))
            .map(|()| receiver.iter().take(thread_count as usize).collect::<Vec<_>>())
            .and_then(|cycle_counts| cycle_counts.into_iter().sum::<Result<u64>>())
            .and_then(|cycle_count| build_totals_reply(cycle_count, start));
        ended.get_or_init(|| ());
        reply
    })
}

/// Returns `count`, and the timestamps of `start` and of now.
pub(super) fn build_totals_reply(count: u64, start: Instant) -> Result<Vec<u64>> {
    let ended_at = read_unix_micros()?;
    Ok(vec![count, ended_at - start.elapsed().as_micros() as u64, ended_at])
}

pub(super) async fn run_open_loop(
    client: &Client,
    prefix: &str,
    calls_per_second: u64,
    duration: Duration,
) -> Result<Vec<u64>> {
    let mut join_set = JoinSet::new();
    // Sleeps on this thread, which is not a worker: tokio's timer has millisecond resolution.
    let (start, mut arrival_offset) = (Instant::now(), Duration::ZERO);
    while arrival_offset < duration {
        thread::sleep(arrival_offset.saturating_sub(start.elapsed()));
        let (client, key) = (client.clone(), format!("{prefix}{}", join_set.len()));
        let arrival = Instant::now();
        join_set.spawn(async move {
            client.run_locked(&key, ready(())).await?;
            Ok(arrival.elapsed().as_micros() as u64)
        });
        let exponential = -(1.0 - rand::random::<f64>()).ln();
        arrival_offset += Duration::from_secs_f64(exponential / calls_per_second as f64);
    }
    join_set.join_all().await.into_iter().collect()
}

pub(super) async fn run_contended(
    client: &Client,
    job: &Job,
    task_count: u64,
    duration: Duration,
    hold_duration: Duration,
) -> Result<Vec<u64>> {
    let data = client::open_connection(&job.data_url).await?;
    let start = Instant::now();
    let mut join_set = JoinSet::new();
    for _ in 0..task_count {
        let (client, mut data) = (client.clone(), data.clone());
        let (key, counter) = (job.key.clone(), job.format_counter_key());
        join_set.spawn(async move {
            let mut timestamps = Vec::new();
            while start.elapsed() < duration {
                // This process has one client, so its index is 0.
                timestamps.extend([0, read_unix_micros()?]);
                let body = run_critical_section(&mut data, &counter, hold_duration);
                timestamps.extend(client.run_locked(&key, body).await??);
                sleep_if_nonzero(hold_duration / 4).await;
            }
            anyhow::Ok(timestamps)
        });
    }
    // Every call has completed, so the stalled call count is 0.
    let mut reply = vec![0];
    for timestamps in join_set.join_all().await {
        reply.extend(timestamps?);
    }
    Ok(reply)
}

/// Returns the start and end timestamps.
async fn run_critical_section(
    data: &mut MultiplexedConnection,
    counter: &str,
    hold_duration: Duration,
) -> Result<[u64; 2]> {
    let started = read_unix_micros()?;
    let count = data.get_int(counter).await?.unwrap_or(0);
    data.set(counter, count + 1).await?;
    sleep_if_nonzero(hold_duration).await;
    Ok([started, read_unix_micros()?])
}

/// tokio's `sleep` rounds a zero duration up to the next timer tick.
pub(super) async fn sleep_if_nonzero(duration: Duration) {
    if !duration.is_zero() {
        tokio::time::sleep(duration).await;
    }
}

/// Uses the wall clock so that timestamps are comparable across processes.
fn read_unix_micros() -> Result<u64> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_micros() as u64)
}
