//! The cost of bulk operations at a base size and at ten times that size.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use lock_test_support::Server;

use super::Row;
use super::held::BULK_TIMEOUT;
use crate::get_repository_root;
use crate::harness::{Harness, Load, WARM_UP};
use crate::implementation::Implementation::LockCore;
use crate::implementation::LockApi;
use crate::job::{KeyScope, Workload};
use crate::measurement::Direction::{HigherIsBetter, LowerIsBetter};
use crate::measurement::Measurement;
use crate::process::{build_cargo_command, run_to_completion};

pub(super) const SCALING_TABLE: &str = "scaling";
pub(crate) const SIZE_COLUMNS: [&str; 2] = ["base size", "10× size"];
const BUILD_TIMEOUT: Duration = Duration::from_mins(30);

pub(super) fn define_rows() -> Vec<Row> {
    vec![
        Row::new("wide/many-keys", measure_multi_key_acquire),
        Row::new("wide/lockctl", measure_lockctl),
        Row::new("extra/list", measure_list),
        Row::new("extra/contended-tasks", measure_contended_tasks),
    ]
}

/// Returns the input size for one of the `SIZE_COLUMNS`.
pub(super) fn get_column_size(column: &str, base_size: u64) -> u64 {
    if column == SIZE_COLUMNS[0] { base_size } else { base_size * 10 }
}

fn measure_multi_key_acquire(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let (url, duration_ms) =
        (harness.redis.url.clone(), harness.options.duration.as_millis() as u64);
    let workload = Workload::Cycles { key_scope: KeyScope::Cycle, task_count: 1, duration_ms };
    let [cells] = harness.run_interleaved(&SIZE_COLUMNS, |harness, column| {
        let lock = LockCore.with_api(LockApi::Keys(get_column_size(column, 100) as usize));
        let job = harness.create_job(lock, &url, workload);
        Ok([(1e3 / harness.measure_throughput(&job)?).into()])
    })?;
    let label = "100 and 1,000 free keys in one call, ms";
    Ok(vec![Measurement::new(SCALING_TABLE, label, LowerIsBetter, cells)])
}

fn measure_list(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let [duration, memory] = harness.run_interleaved(&SIZE_COLUMNS, |harness, column| {
        // `SCAN` visits every key, so each size uses a separate server.
        let server = Server::start();
        let mut holder = harness.drivers.spawn_driver(LockCore)?;
        let mut lister = harness.drivers.spawn_driver(LockCore)?;
        let (count, lease_ms) = (get_column_size(column, 10_000), BULK_TIMEOUT.as_millis() as u64);
        let job = harness.create_job(LockCore, &server.url(), Workload::List);
        lister.execute(&job, BULK_TIMEOUT)?;
        let before = lister.read_peak_rss()?;
        holder.execute(&job.with_workload(Workload::Hold { count, lease_ms }), BULK_TIMEOUT)?;
        let [listed_count, elapsed_us] = lister.execute(&job, BULK_TIMEOUT)?[..] else {
            bail!("expected a lock count and a duration in the reply");
        };
        ensure!(listed_count == count, "listed {listed_count} locks, expected {count}");
        let mib = (lister.read_peak_rss()? - before) / f64::from(1 << 20);
        Ok([(elapsed_us as f64 / 1e3).into(), mib.into()])
    })?;
    let build_measurement = |unit, cells| {
        let label = format!("`list` of 10,000 and 100,000 locks, {unit}");
        Measurement::new(SCALING_TABLE, label, LowerIsBetter, cells)
    };
    Ok(vec![build_measurement("ms", duration), build_measurement("MiB", memory)])
}

fn measure_contended_tasks(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let (endpoint, duration) = (harness.redis.clone(), harness.options.duration);
    let [cells] = harness.run_interleaved(&SIZE_COLUMNS, |harness, column| {
        let load = Load::new(1, get_column_size(column, 1000));
        let (sections, _) =
            harness.run_contended(LockCore, &endpoint, load, WARM_UP + duration, 0)?;
        Ok([sections.compute_throughput(WARM_UP, duration).into()])
    })?;
    let label = "1,000 and 10,000 tasks on one key, cycles/s";
    Ok(vec![Measurement::new(SCALING_TABLE, label, HigherIsBetter, cells)])
}

/// Builds `lockctl` in this program's profile, and returns its path.
pub(crate) fn build_lockctl() -> Result<PathBuf> {
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    let args = ["build", "--quiet", "--profile", profile, "--package", "lock-cli"];
    run_to_completion([build_cargo_command(get_repository_root(), &args)], BUILD_TIMEOUT)?;
    Ok(env::current_exe()?.with_file_name("lockctl"))
}

fn measure_lockctl(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let (program, url) = (build_lockctl()?, harness.redis.url.clone());
    let build_command = |number: u64| {
        let mut command = Command::new(&program);
        command.args(["run", &format!("command{number}"), "--", "true"]);
        command.env("LOCK_URL", &url).env("REDIS_LOCK_URL", &url);
        command
    };
    let mut measurements = Vec::new();
    for base_size in [1, 10] {
        let [cells] = harness.run_interleaved(&SIZE_COLUMNS, |_, column| {
            let commands = (0..get_column_size(column, base_size)).map(build_command);
            let start = Instant::now();
            run_to_completion(commands, BULK_TIMEOUT)?;
            Ok([(start.elapsed().as_secs_f64() * 1e3).into()])
        })?;
        let label =
            format!("{base_size} and {base_size}0 concurrent `lockctl run KEY -- true`, ms");
        measurements.push(Measurement::new(SCALING_TABLE, label, LowerIsBetter, cells));
    }
    Ok(measurements)
}
