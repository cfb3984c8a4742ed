//! The worker processes of one topology, and their recorded history.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use clap::ValueEnum;
use lock_test_support::{Process, wait_until};

use crate::RunConfig;
use crate::environment::TestEnvironment;
use crate::history::{CallOutcome, History, Report, Version, WorkerIdentity, get_monotonic_time};
use crate::topology::Topology;
use crate::worker::{BLOCK_COMMAND, STALL_COMMAND};
use crate::workload::Workload;

pub(crate) const WORKER_COUNT: usize = 3;

/// The worker whose version [`WorkerPool::switch_version`] changes.
const SWITCHED_WORKER_INDEX: usize = 0;

/// This worker always runs the current version, which has a sender task.
const BLOCKED_WORKER_INDEX: usize = 1;

/// The workers must make progress within this many of their topology's leases.
const PROGRESS_TIMEOUT_FACTOR: u32 = 20;

/// The time after a fault until every worker completed one workload, and all workloads.
pub(crate) struct Recovery {
    pub(crate) first_success_time: Duration,
    pub(crate) all_workloads_time: Duration,
}

struct Worker {
    process: Process,
    /// Each line is a command, and closing the pipe stops the workloads.
    stdin: Option<ChildStdin>,
}

pub(crate) struct WorkerPool<'a> {
    config: &'a RunConfig,
    topology: Topology,
    urls_by_worker: [Vec<String>; WORKER_COUNT],
    workers: Vec<Worker>,
    spawn_count: u64,
    switched_version: Version,
    history: Arc<Mutex<History>>,
}

impl<'a> WorkerPool<'a> {
    pub(crate) fn start(config: &'a RunConfig, environment: &dyn TestEnvironment) -> Self {
        let mut pool = Self {
            config,
            topology: environment.topology(),
            urls_by_worker: std::array::from_fn(|index| environment.list_urls(index)),
            workers: Vec::new(),
            spawn_count: 0,
            switched_version: Version::Current,
            history: Arc::default(),
        };
        pool.workers = (0..WORKER_COUNT).map(|index| pool.spawn(index)).collect();
        pool
    }

    /// Kills the worker at `index` and starts a replacement.
    pub(crate) fn replace(&mut self, index: usize) {
        self.workers[index].process.kill();
        self.workers[index] = self.spawn(index);
    }

    /// Makes one worker run `version`. The others always run the current one.
    pub(crate) fn switch_version(&mut self, version: Version) {
        if std::mem::replace(&mut self.switched_version, version) != version {
            self.replace(SWITCHED_WORKER_INDEX);
        }
    }

    pub(crate) fn get_process(&self, index: usize) -> &Process {
        &self.workers[index].process
    }

    /// Returns once the worker at `index` has received a handoff and stops itself with SIGSTOP.
    pub(crate) fn stall_after_handoff(&mut self, index: usize) {
        let stall_count = self.lock_history().stall_count;
        self.send_command(index, STALL_COMMAND);
        wait_until("the worker gets a handoff", || self.lock_history().stall_count > stall_count);
    }

    /// Makes a worker block its runtime for `duration`, and returns whether it had a sender task.
    pub(crate) fn block_runtime(&mut self, duration: Duration) -> bool {
        // A client has no sender task for 10 s after any slow response, so this needs a new one.
        self.replace(BLOCKED_WORKER_INDEX);
        let block_count = self.lock_history().block_count;
        let sender_count = self.lock_history().blocked_sender_count;
        self.send_command(
            BLOCKED_WORKER_INDEX,
            &format!("{BLOCK_COMMAND}{}", duration.as_millis()),
        );
        wait_until("the runtime runs again", || self.lock_history().block_count > block_count);
        self.lock_history().blocked_sender_count > sender_count
    }

    fn send_command(&mut self, index: usize, command: &str) {
        let stdin = self.workers[index].stdin.as_mut().expect("the workloads have stopped");
        writeln!(stdin, "{command}").expect("the worker has exited");
    }

    /// Signals the workers to cancel their calls and start no new ones.
    pub(crate) fn stop_workloads(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.stdin = None);
    }

    /// Distinguishes a worker that has exited from one that hangs.
    pub(crate) fn print_exit_statuses(&mut self) {
        for (index, worker) in self.workers.iter_mut().enumerate() {
            if let Some(status) = worker.process.try_wait() {
                eprintln!("worker {index} has exited: {status}");
            }
        }
    }

    pub(crate) fn lock_history(&self) -> MutexGuard<'_, History> {
        self.history.lock().expect("a reader panicked")
    }

    /// Waits until every worker completes a new section of every workload. Returns the recovery
    /// times, or an error that lists the missing worker and workload pairs.
    pub(crate) fn wait_for_progress(&self) -> Result<Recovery, String> {
        let since = get_monotonic_time();
        let mut scanned_count = self.lock_history().sections.len();
        let mut missing: HashSet<_> = (Workload::list_supported(self.topology).into_iter())
            .filter(|workload| workload.requires_progress())
            .flat_map(|workload| (0..WORKER_COUNT).map(move |worker| (worker, workload)))
            .collect();
        let mut first_success = [None; WORKER_COUNT];
        let timeout = PROGRESS_TIMEOUT_FACTOR * self.topology.get_lease();
        while get_monotonic_time() - since < timeout {
            thread::sleep(Duration::from_millis(10));
            let history = self.lock_history();
            for section in &history.sections[scanned_count..] {
                if section.start > since && section.outcome == CallOutcome::Success {
                    let worker = section.worker.index;
                    first_success[worker].get_or_insert(section.start - since);
                    // A quorum has no waiter queue, so it does not guarantee fairness on a
                    // contended key.
                    let any_worker_suffices =
                        self.topology == Topology::Quorum && section.workload != Workload::Try;
                    missing.retain(|&(worker_index, workload)| {
                        workload != section.workload
                            || (worker_index != worker && !any_worker_suffices)
                    });
                }
            }
            scanned_count = history.sections.len();
            if missing.is_empty() {
                return Ok(Recovery {
                    first_success_time: first_success
                        .into_iter()
                        .flatten()
                        .max()
                        .unwrap_or_default(),
                    all_workloads_time: get_monotonic_time() - since,
                });
            }
        }
        let error = &self.lock_history().last_error;
        Err(format!("no progress in {timeout:?} (last error: {error}) for {missing:?}"))
    }

    fn spawn(&mut self, index: usize) -> Worker {
        let seed = self.config.seed.wrapping_add(self.spawn_count);
        self.spawn_count += 1;
        let version =
            if index == SWITCHED_WORKER_INDEX { self.switched_version } else { Version::Current };
        let executable = match version {
            Version::Current => std::env::current_exe().expect("cannot find this program"),
            Version::Released => self.config.released_worker.clone().expect("no --released-worker"),
        };
        let append_parameters = |url: &String| match &self.config.url_parameters {
            Some(parameters) => format!("{url}?{parameters}"),
            None => url.clone(),
        };
        let mut process = Process::spawn(
            Command::new(executable)
                .arg(format!("--seed={seed}"))
                .arg(format!("--pause-ms={}", self.config.pause_ms))
                .arg(format!("--try-tasks={}", self.config.try_tasks))
                .args(self.config.broken.then_some("--broken"))
                .arg("worker")
                .arg(
                    self.topology.to_possible_value().expect("the topology has no name").get_name(),
                )
                .args(self.urls_by_worker[index].iter().map(append_parameters))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped()),
        );
        let identity = WorkerIdentity { index, version };
        let (output, history) = (process.take_stdout(), self.history.clone());
        // Each line is one atomic pipe write, so SIGKILL cannot truncate it.
        thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                let mut history = history.lock().expect("a reader panicked");
                history.add(Report::parse(&line, identity).expect("malformed report line"));
            }
        });
        Worker { stdin: Some(process.take_stdin()), process }
    }
}
