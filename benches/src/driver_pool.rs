//! Starts driver processes, and keeps them between runs so that they stay connected and warm.

use std::collections::{HashMap, HashSet};
use std::env;
use std::num::NonZero;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::implementation::{Implementation, Language};
use crate::job::{Job, KeyScope, Workload};
use crate::process::Driver;
use crate::{get_output_directory, get_repository_root};

/// A job that exceeds its duration by this much is reported as stalled.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a new JVM runs each of its warm-up jobs.
const JIT_WARM_UP: Duration = Duration::from_secs(3);
/// How long a JVM runs a row's own job before its first timed run.
const ROW_WARM_UP: Duration = Duration::from_millis(1500);

pub(crate) struct DriverPool {
    workers: Option<NonZero<usize>>,
    /// Keyed by the driver's owner and the process index.
    idle_drivers: HashMap<(Implementation, usize), Driver>,
    /// The Java peers that have run the current row's job.
    warm_peers: HashSet<Implementation>,
}

impl DriverPool {
    pub(crate) fn new(workers: Option<NonZero<usize>>) -> Self {
        Self { workers, idle_drivers: HashMap::new(), warm_peers: HashSet::new() }
    }

    /// Runs each job in its own process, concurrently. The processes are kept only if all succeed.
    pub(crate) fn run_jobs(&mut self, jobs: &[Job], duration: Duration) -> Result<Vec<Vec<u64>>> {
        let drivers = jobs.iter().enumerate().map(|(index, job)| self.take_driver(job, index));
        let mut drivers = drivers.collect::<Result<Vec<_>>>()?;
        drivers.iter_mut().zip(jobs).try_for_each(|(driver, job)| driver.send(job))?;
        let replies = drivers.iter().map(|driver| driver.receive_reply(duration + STALL_TIMEOUT));
        let replies = replies.collect::<Result<_>>()?;
        let owners = jobs.iter().map(|job| job.lock.implementation.get_driver_owner());
        self.idle_drivers.extend(owners.zip(0..).zip(drivers));
        Ok(replies)
    }

    /// Runs `jobs` untimed if they are a Java peer's first in this row, to fill its connection
    /// pools and compile the code that only this row uses.
    pub(crate) fn warm_up_jvms(&mut self, mut jobs: Vec<Job>) -> Result<()> {
        let implementation = jobs[0].lock.implementation;
        if implementation.get_language() != Language::Java
            || !self.warm_peers.insert(implementation)
        {
            return Ok(());
        }
        for job in &mut jobs {
            job.key += "warm-up:";
            job.workload = job.workload.with_duration(ROW_WARM_UP);
        }
        self.run_jobs(&jobs, ROW_WARM_UP).map(drop)
    }

    /// Returns an idle driver for `job`, or spawns one.
    pub(crate) fn take_driver(&mut self, job: &Job, process_index: usize) -> Result<Driver> {
        let owner = job.lock.implementation.get_driver_owner();
        if let Some(driver) = self.idle_drivers.remove(&(owner, process_index)) {
            return Ok(driver);
        }
        let mut driver = self.spawn_driver(owner)?;
        if owner.get_language() == Language::Java {
            println!("  warming up a JVM for {owner}");
            warm_up_jit(&mut driver, job)?;
        }
        Ok(driver)
    }

    pub(crate) fn spawn_driver(&self, implementation: Implementation) -> Result<Driver> {
        match implementation.get_language() {
            Language::Java => spawn_peer("java"),
            Language::Go => spawn_peer("go"),
            Language::Rust => {
                let workers = self.workers.map(|count| format!("--workers={count}"));
                Driver::spawn(Command::new(env::current_exe()?).arg("--driver").args(workers))
            }
        }
    }

    /// Stops the drivers, so that their clients do not disturb the next row. A JVM takes too long
    /// to warm up again, so it only disconnects.
    pub(crate) fn disconnect_clients(&mut self) {
        self.warm_peers.clear();
        self.idle_drivers.retain(|(owner, _), driver| {
            owner.get_language() == Language::Java && driver.disconnect(STALL_TIMEOUT).is_ok()
        });
    }
}

fn warm_up_jit(driver: &mut Driver, job: &Job) -> Result<()> {
    let (owner, duration_ms) =
        (job.lock.implementation.get_driver_owner(), JIT_WARM_UP.as_millis() as u64);
    let build_cycles =
        |task_count| Workload::Cycles { key_scope: KeyScope::Task, task_count, duration_ms };
    let contended = Workload::Contended { task_count: 2, duration_ms, hold_ms: 0 };
    let mut steps = vec![(owner, 1, build_cycles(64)), (owner, 4, contended)];
    if owner == Implementation::Redisson {
        steps.extend([(Implementation::RedissonFair, 4, contended), (owner, 1, build_cycles(16))]);
    }
    for (index, (lock, client_count, workload)) in steps.into_iter().enumerate() {
        let key = format!("{}warm-up{index}:", job.key);
        let job = Job { workload, lock: lock.into(), key, client_count, ..job.clone() };
        driver.execute(&job, JIT_WARM_UP + STALL_TIMEOUT)?;
    }
    driver.disconnect(STALL_TIMEOUT)
}

fn spawn_peer(directory: &str) -> Result<Driver> {
    let script = get_repository_root().join("benches/peers/start");
    Driver::spawn(Command::new(script).arg(directory).arg(get_output_directory()))
}

/// A peer's driver is built when it first starts.
pub(crate) fn build_peers() -> Result<()> {
    ["java", "go"].into_iter().try_for_each(|directory| spawn_peer(directory).map(drop))
}
