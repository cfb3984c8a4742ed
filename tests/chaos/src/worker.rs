//! A worker process: it runs every workload until its stdin closes, and reports on stdout.
//!
//! `scripts/chaos` also builds it against the released version, so it uses only that version's API.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use lock_core::{Builder, ErrorKind, LockError, Locks, OnLost, Request, redis_lock};
use rustix::process::{Signal, getpid, kill_process};
use tokio::runtime::Handle;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::RunConfig;
use crate::body::{Body, record_poll_times};
use crate::history::{CallOutcome, Report, get_monotonic_time};
use crate::topology::{Backend, Topology};
use crate::workload::{PERMIT_COUNT, Workload};

/// A call waits for at most this many of its topology's leases.
const MAX_WAIT_FACTOR: u32 = 5;

/// A call that waited this long found its lock held.
const MIN_HANDOFF_WAIT: Duration = Duration::from_millis(50);

/// A line on stdin: stop this process after the next handoff.
pub(crate) const STALL_COMMAND: &str = "stall";

/// A line on stdin, with a number of ms after it: block the runtime's only thread.
pub(crate) const BLOCK_COMMAND: &str = "block ";

/// How long a block waits for the client to start its sender task.
const SENDER_TIMEOUT: Duration = Duration::from_secs(2);

/// Set by [`STALL_COMMAND`].
static IS_STALL_REQUESTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn run_worker(config: &RunConfig, topology: Topology, urls: &[String]) -> ! {
    let builder = match urls {
        [url] => Locks::builder(url),
        _ => Builder::quorum(urls),
    };
    let locks = builder.connect_lazy().expect("bad URL");
    let mut rng = Rng::with_seed(config.seed);
    // With an I/O driver, a busy Redis client sends from a task on this runtime.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("cannot start a runtime");
    runtime.block_on(async {
        let mut tasks = JoinSet::new();
        for workload in Workload::list_supported(topology) {
            for _ in 0..workload.get_task_count(config.try_tasks) {
                let task = Task {
                    locks: locks.clone(),
                    workload,
                    lease: workload.lease().max(topology.get_lease()),
                    max_wait: MAX_WAIT_FACTOR * topology.get_lease(),
                    rng: rng.fork(),
                    on_lost: if config.broken { OnLost::Finish } else { OnLost::Cancel },
                };
                tasks.spawn(record_poll_times(task.repeat(workload.get_pause_ms(config.pause_ms))));
            }
        }
        #[cfg(feature = "coordination")]
        crate::coordination::spawn_tasks(&mut tasks, &locks, topology, &mut rng);
        let task_count = tasks.len();
        drop(spawn_blocking(move || execute_commands(topology, task_count)).await);
        tasks.shutdown().await;
        // The client stays alive, so that a lock it wrongly keeps renewing is reported as a leaked
        // key. The runtime keeps running, so that the election can resign.
        std::future::pending().await
    })
}

/// Returns when stdin closes. The workloads have `task_count` tasks.
fn execute_commands(topology: Topology, task_count: usize) {
    for line in io::stdin().lines().map_while(Result::ok) {
        if line == STALL_COMMAND {
            IS_STALL_REQUESTED.store(true, Relaxed);
        } else {
            let duration_ms = line.strip_prefix(BLOCK_COMMAND).and_then(|text| text.parse().ok());
            let duration = Duration::from_millis(duration_ms.expect("malformed command line"));
            tokio::spawn(block_runtime(duration, topology, task_count));
        }
    }
}

async fn block_runtime(duration: Duration, topology: Topology, workload_task_count: usize) {
    // The only other tasks are this one and the election's campaign.
    let has_sender = || Handle::current().metrics().num_alive_tasks() > workload_task_count + 2;
    let deadline = get_monotonic_time() + SENDER_TIMEOUT;
    while topology.backend() == Backend::Redis && !has_sender() && get_monotonic_time() < deadline {
        sleep(Duration::from_millis(10)).await;
    }
    // The sender connects meanwhile.
    sleep(Duration::from_millis(100)).await;
    let had_sender = has_sender();
    std::thread::sleep(duration);
    println!("{}", Report::Unblocked { had_sender });
}

struct Task {
    locks: Locks,
    workload: Workload,
    lease: Duration,
    max_wait: Duration,
    rng: Rng,
    on_lost: OnLost,
}

impl Task {
    async fn repeat(mut self, pause_ms: u64) {
        loop {
            let keys = self.workload.choose_keys(&mut self.rng);
            let duration = self.workload.choose_body_duration(&mut self.rng);
            let body = Body::new(self.workload, keys, duration);
            let report = match self.call(&body).await {
                Ok(outcome) => body.take_section(outcome).map(Report::Section),
                Err(error) => Some(classify_error(&error, &body)),
            };
            if let Some(report) = report {
                println!("{report}");
            }
            sleep(Duration::from_millis(self.rng.u64(..=2 * pause_ms))).await;
        }
    }

    async fn call(&mut self, body: &Body) -> Result<CallOutcome, LockError> {
        let request = self.build_request(&body.keys);
        match self.workload {
            Workload::Attribute => run_with_attribute(self, body).await?,
            Workload::Guard => {
                let guard = request.await?;
                body.run_until_lost(&guard.lease()).await;
                guard.release().await?;
            }
            Workload::Blocking | Workload::LongBlocking => {
                let (body, workload) = (body.clone(), self.workload);
                let call = move || run_blocking(request, &body, workload);
                spawn_blocking(call).await.expect("the body panicked")?;
            }
            Workload::Nested => {
                let inner = self.build_request(&body.keys);
                request.run(async { inner.run(body.run()).await }).await??;
            }
            Workload::Cancelled => {
                let cancel_after = Duration::from_millis(self.rng.u64(..10));
                match timeout(cancel_after, request.run(body.run())).await {
                    Ok(result) => result?,
                    Err(_) => return Ok(CallOutcome::Cancelled),
                }
            }
            _ => request.run(body.run()).await?,
        }
        Ok(CallOutcome::Success)
    }

    fn build_request(&self, keys: &[String]) -> Request {
        let request = (self.locks.lock_all(keys).max_wait(self.max_wait))
            .expire(self.lease)
            .on_lost(self.on_lost);
        match self.workload {
            Workload::Try => request.max_wait(Duration::ZERO),
            Workload::MinHold => request.min_hold(Duration::from_millis(30)),
            Workload::Reader => request.shared(),
            Workload::Permit => request.permits(PERMIT_COUNT),
            _ => request,
        }
    }
}

#[redis_lock(key = body.keys[0], client = task.locks, max_wait_ms = task.max_wait.as_secs() * 1_000, expire_s = task.lease.as_secs())]
async fn run_with_attribute(task: &Task, body: &Body) -> Result<(), LockError> {
    body.run().await;
    Ok(())
}

fn run_blocking(request: Request, body: &Body, workload: Workload) -> Result<(), LockError> {
    let called_at = get_monotonic_time();
    // The worker stops itself, because a signal from outside would arrive too late.
    let stall_if_requested = || {
        let is_handoff = get_monotonic_time() - called_at >= MIN_HANDOFF_WAIT;
        if workload == Workload::LongBlocking
            && is_handoff
            && IS_STALL_REQUESTED.swap(false, Relaxed)
        {
            println!("{}", Report::Stalling);
            kill_process(getpid(), Signal::STOP).expect("cannot stop this process");
        }
    };
    request.run_blocking(|| body.run_blocking(called_at, stall_if_requested))
}

pub(crate) fn classify_error(error: &LockError, body: &Body) -> Report {
    match error.kind() {
        ErrorKind::Busy => Report::Busy,
        ErrorKind::Unavailable => Report::Unavailable(error.to_string()),
        ErrorKind::Lost => {
            body.take_section(CallOutcome::Lost).map_or(Report::LostBeforeStart, Report::Section)
        }
        // The task ends, and the run fails for lack of progress.
        _ => panic!("unexpected error kind: {error}"),
    }
}
