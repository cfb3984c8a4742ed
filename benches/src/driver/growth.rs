//! A burst of calls on one key, and the probe that measures its effect on an unrelated lock.

use std::future::ready;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

use super::client::Client;
use super::workloads::{build_totals_reply, sleep_if_nonzero};

/// A call of a burst that takes longer has failed.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const PROBE_INTERVAL: Duration = Duration::from_millis(2);

pub(super) async fn run_burst(
    clients: &[Client],
    key: &str,
    task_count: u64,
    hold_duration: Duration,
) -> Result<Vec<u64>> {
    let start = Instant::now();
    let mut join_set = JoinSet::new();
    for client in clients {
        for _ in 0..task_count {
            let (client, key) = (client.clone(), key.to_owned());
            join_set.spawn(async move {
                let call = client.run_locked(&key, sleep_if_nonzero(hold_duration));
                timeout(CALL_TIMEOUT, call).await?
            });
        }
    }
    let errors: Vec<_> = join_set.join_all().await.into_iter().filter_map(Result::err).collect();
    if let Some(error) = errors.first() {
        eprintln!("  {} calls failed, the first with: {error:#}", errors.len());
    }
    build_totals_reply(errors.len() as u64, start)
}

pub(super) struct Probe {
    /// Dropped to stop the task.
    stop_sender: oneshot::Sender<()>,
    task: JoinHandle<Vec<u64>>,
}

impl Probe {
    pub(super) fn start(client: Client, key: String) -> Self {
        let (stop_sender, mut stop_receiver) = oneshot::channel();
        let task = tokio::spawn(async move {
            let (mut failure_count, mut max_latency) = (0, Duration::ZERO);
            loop {
                let start = Instant::now();
                failure_count += u64::from(client.run_locked(&key, ready(())).await.is_err());
                max_latency = max_latency.max(start.elapsed());
                if timeout(PROBE_INTERVAL, &mut stop_receiver).await.is_ok() {
                    return vec![failure_count, max_latency.as_micros() as u64];
                }
            }
        });
        Self { stop_sender, task }
    }

    pub(super) async fn stop(self) -> Result<Vec<u64>> {
        drop(self.stop_sender);
        Ok(self.task.await?)
    }
}
