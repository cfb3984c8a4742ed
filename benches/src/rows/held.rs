//! Steady-state cost of many held locks and of many waiting tasks.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lock_test_support::Server;

use super::Row;
use crate::endpoint::{read_cpu_seconds, read_info};
use crate::harness::Harness;
use crate::implementation::Implementation::{self, LockCore, Redisson, Rslock, SetNx};
use crate::job::Workload;
use crate::measurement::{Cell, Direction, Measurement, Sample};
use crate::process::StallError;

pub(super) const COSTS_TABLE: &str = "costs";
const LOCK_COUNT: u64 = 100_000;
/// Shorter than the default, to shorten the run. Both implementations renew every third of it.
const LEASE: Duration = Duration::from_secs(6);
/// Timeout for acquiring or releasing `LOCK_COUNT` locks.
pub(super) const BULK_TIMEOUT: Duration = Duration::from_mins(2);
const WAITER_COUNT: u64 = 1000;

pub(super) fn define_rows() -> Vec<Row> {
    vec![
        Row::new("wide/held-locks", measure_held_locks),
        Row::new("extra/idle-waiters", measure_idle_waiters),
    ]
}

fn measure_held_locks(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let mut measurements: [Vec<Cell>; 4] = Default::default();
    for implementation in harness.filter_implementations(&[LockCore, Redisson]) {
        let samples = match sample_held_locks(harness, implementation) {
            Err(error) if error.is::<StallError>() => [Sample::STALL; 4],
            result => result.with_context(|| implementation)?,
        };
        (measurements.iter_mut().zip(samples))
            .for_each(|(cells, sample)| cells.push(Cell::new(implementation, [sample])));
    }
    let metrics = [
        "lost in three leases",
        "Redis CPU, % of a core",
        "bytes per lock in the process",
        "bytes per lock in Redis",
    ];
    let measurements = metrics.into_iter().zip(measurements).map(|(metric, cells)| {
        let label = format!("100,000 held locks, {metric}");
        Measurement::new(COSTS_TABLE, label, Direction::LowerIsBetter, cells)
    });
    Ok(measurements.collect())
}

fn sample_held_locks(harness: &mut Harness, implementation: Implementation) -> Result<[Sample; 4]> {
    // A new server and process have no freed memory to reuse, which would hide allocations.
    let server = Server::start();
    let lease_ms = LEASE.as_millis() as u64;
    let hold = |count| Workload::Hold { count, lease_ms };
    let job = harness.create_job(implementation, &server.url(), hold(1));
    let mut driver = harness.drivers.take_driver(&job, 0)?;
    let read_used_memory = || read_info(&server, "memory")?("used_memory");
    driver.execute(&job, BULK_TIMEOUT)?;
    driver.execute(&job.with_workload(Workload::Release), BULK_TIMEOUT)?;
    let (process_before, redis_before) = (driver.read_peak_rss()?, read_used_memory()?);

    driver.execute(&job.with_workload(hold(LOCK_COUNT)), BULK_TIMEOUT)?;
    let cpu_percent = measure_rate_of_change(LEASE * 3, || read_cpu_seconds(&server))? * 100.0;
    let process_bytes = (driver.read_peak_rss()? - process_before) / LOCK_COUNT as f64;
    let redis_bytes = (read_used_memory()? - redis_before) / LOCK_COUNT as f64;
    let lost_count = driver.execute(&job.with_workload(Workload::Release), BULK_TIMEOUT)?;
    // A JVM's resident size follows its heap settings, not its locks.
    let process_bytes = Sample::from((implementation == LockCore).then_some(process_bytes));
    let lost_count = *lost_count.first().context("empty driver reply")? as f64;
    Ok([lost_count.into(), cpu_percent.into(), process_bytes, redis_bytes.into()])
}

fn measure_idle_waiters(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let duration = harness.options.duration;
    let [cells] = harness.run_interleaved(
        &harness.filter_implementations(&[LockCore, SetNx, Rslock]),
        |harness, &implementation| {
            let server = Server::start();
            let (mut holder, mut waiters) = (
                harness.drivers.spawn_driver(implementation)?,
                harness.drivers.spawn_driver(implementation)?,
            );
            // Longer than the run; both drivers are killed when it ends.
            let hold_ms = (duration + BULK_TIMEOUT).as_millis() as u64;
            let duration_ms = duration.as_millis() as u64;
            let workload = Workload::Contended { task_count: 1, duration_ms, hold_ms };
            let job = harness.create_job(implementation, &server.url(), workload);
            let data = &harness.redis.get_redis_nodes()[0];
            let read_counter = || data.query::<Option<u64>>(&["GET", &job.format_counter_key()]);
            holder.send(&job)?;
            lock_test_support::wait_until("the holder has the lock", || read_counter().is_some());
            let workload =
                Workload::Contended { task_count: WAITER_COUNT, duration_ms, hold_ms: 0 };
            waiters.send(&job.with_workload(workload))?;
            thread::sleep(Duration::from_millis(300));

            // `commandstats` also counts commands called by scripts, so count only top-level ones.
            let commands: &[&str] = match implementation {
                LockCore => &["eval", "evalsha"],
                _ => &["eval", "evalsha", "set"],
            };
            // The peers do not renew, so the measurement must end before their lease expires.
            let calls = measure_rate_of_change(duration.min(LEASE), || {
                Ok(commands.iter().map(|command| server.count_calls(command) as f64).sum())
            })?;
            ensure!(read_counter() == Some(1), "a waiter acquired a held lock");
            Ok([calls.into()])
        },
    )?;
    let label = "1,000 waiters, calls/s to Redis";
    Ok(vec![Measurement::new(COSTS_TABLE, label, Direction::LowerIsBetter, cells)])
}

fn measure_rate_of_change(duration: Duration, read: impl Fn() -> Result<f64>) -> Result<f64> {
    let (before, start) = (read()?, Instant::now());
    thread::sleep(duration);
    Ok((read()? - before) / start.elapsed().as_secs_f64())
}
