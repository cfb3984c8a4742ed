//! The driver process for the Rust implementations, which share its runtime and workload code.

mod client;
mod growth;
mod library;
mod retry_loop;
mod scheduled;
mod workloads;

use std::io;
use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use lock_core::{Guard, Locks};
use tokio::runtime::Builder;
use tokio::task::JoinSet;

use self::client::Client;
use self::growth::Probe;
use self::workloads::KeyFormat;
use crate::job::{Job, Workload};

const CONNECT_CONCURRENCY: usize = 8;

#[derive(Default)]
struct Driver {
    /// The previous job's clients, reused while `client_cache_key` matches.
    clients: Vec<Client>,
    client_cache_key: String,
    held: Option<(Locks, Vec<Guard>)>,
    probe: Option<Probe>,
}

pub(crate) fn serve(workers: Option<NonZero<usize>>) -> Result<()> {
    let mut builder = Builder::new_multi_thread();
    if let Some(workers) = workers {
        builder.worker_threads(workers.get());
    }
    let runtime = builder.enable_all().build()?;
    let mut driver = Driver::default();
    println!("ok");
    for line in io::stdin().lines() {
        match runtime.block_on(driver.run(line?.parse()?)) {
            Ok(numbers) => {
                let numbers: Vec<String> = numbers.iter().map(u64::to_string).collect();
                println!("ok {}", numbers.join(" "));
            }
            Err(error) => println!("error {}", format!("{error:#}").replace('\n', " ")),
        }
    }
    Ok(())
}

impl Driver {
    async fn run(&mut self, job: Job) -> Result<Vec<u64>> {
        match job.workload {
            Workload::Cycles { key_scope, task_count, duration_ms } => {
                let client = &self.get_or_connect_clients(&job).await?[0];
                let (keys, duration) =
                    (KeyFormat::new(&job.key, key_scope), Duration::from_millis(duration_ms));
                workloads::run_cycles(client, keys, task_count, duration).await
            }
            Workload::OpenLoop { calls_per_second, duration_ms } => {
                let client = &self.get_or_connect_clients(&job).await?[0];
                let duration = Duration::from_millis(duration_ms);
                workloads::run_open_loop(client, &job.key, calls_per_second, duration).await
            }
            Workload::Contended { task_count, duration_ms, hold_ms } => {
                let client = &self.get_or_connect_clients(&job).await?[0];
                let [duration, hold] = [duration_ms, hold_ms].map(Duration::from_millis);
                workloads::run_contended(client, &job, task_count, duration, hold).await
            }
            Workload::Burst { task_count, hold_ms } => {
                let clients = self.get_or_connect_clients(&job).await?;
                let hold_duration = Duration::from_millis(hold_ms);
                growth::run_burst(clients, &job.key, task_count, hold_duration).await
            }
            Workload::StartProbe => {
                let client = self.get_or_connect_clients(&job).await?[0].clone();
                self.probe = Some(Probe::start(client, job.key));
                Ok(vec![])
            }
            Workload::StopProbe => self.probe.take().context("no probe is running")?.stop().await,
            Workload::Hold { count, lease_ms } => {
                let locks = library::connect(&job.url).await?;
                let lease = Duration::from_millis(lease_ms);
                let guards = library::acquire_many(&locks, &job.key, count, lease).await?;
                self.held = Some((locks, guards));
                Ok(vec![])
            }
            Workload::Release => {
                let mut lost_count = 0;
                if let Some((locks, guards)) = self.held.take() {
                    lost_count = guards.len() - locks.release_many(guards).await?;
                }
                Ok(vec![lost_count as u64])
            }
            Workload::List => {
                let locks = library::connect(&job.url).await?;
                let start = Instant::now();
                let listed = locks.list(&job.key).await?;
                Ok(vec![listed.len() as u64, start.elapsed().as_micros() as u64])
            }
            Workload::DueJobs { count } => {
                scheduled::run_due_jobs(self.get_or_connect_library(&job).await?, &job.key, count)
                    .await
            }
            Workload::RepeatedJob { count } => {
                scheduled::repeat_job(self.get_or_connect_library(&job).await?, &job.key, count)
                    .await
            }
        }
    }

    async fn get_or_connect_library(&mut self, job: &Job) -> Result<&Locks> {
        match self.get_or_connect_clients(job).await? {
            [Client::LockCore(locks, _)] => Ok(locks),
            _ => bail!("{} does not support workload {:?}", job.lock, job.workload),
        }
    }

    async fn get_or_connect_clients(&mut self, job: &Job) -> Result<&[Client]> {
        let cache_key = format!("{} {} {}", job.client_count, job.lock, job.url);
        if cache_key != self.client_cache_key {
            self.client_cache_key.clear();
            self.clients.clear();
            let mut pending = JoinSet::new();
            for _ in 0..job.client_count {
                pending.spawn(connect_client(job.clone()));
                if pending.len() == CONNECT_CONCURRENCY
                    && let Some(client) = pending.join_next().await
                {
                    self.clients.push(client??);
                }
            }
            for client in pending.join_all().await {
                self.clients.push(client?);
            }
            self.client_cache_key = cache_key;
        }
        Ok(&self.clients)
    }
}

/// Also takes one lock, since clients defer part of their set-up until then.
async fn connect_client(job: Job) -> Result<Client> {
    let client = Client::connect(job.lock, &job.url).await?;
    let key = format!("connect:{}", rand::random::<u64>());
    match &client {
        Client::LockCore(locks, _) => locks.lock(key).run(async {}).await?,
        _ => client.run_locked(&key, async {}).await?,
    }
    Ok(client)
}
