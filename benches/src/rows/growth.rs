//! Bursts of calls on one key at two sizes, and their effect on another client's lock.

use anyhow::{Result, bail};
use lock_test_support::Deployment;

use super::Row;
use super::backends::{start_postgres, start_zookeeper};
use super::scaling::{SIZE_COLUMNS, get_column_size};
use crate::driver_pool::STALL_TIMEOUT;
use crate::endpoint::Endpoint;
use crate::harness::{Harness, Totals};
use crate::implementation::Implementation::LockCore;
use crate::implementation::LockApi;
use crate::job::{Job, Workload};
use crate::measurement::{Direction, Measurement, Sample};

const TABLE: &str = "growth";
/// The clients of a burst are divided among this many processes. Each has its own connections.
const PROCESS_COUNT: u64 = 4;

#[derive(Clone, Copy)]
enum Callers {
    /// Each holds the key for 1 ms.
    Clients,
    /// The tasks of one client, with an empty body.
    Tasks,
}

pub(super) fn define_rows() -> Vec<Row> {
    let define_row = |name, label: &'static str, api, callers, base_size| {
        Row::new(name, move |harness| {
            // A separate server, so that the entries that a burst leaves do not affect other rows.
            let endpoint = Endpoint::from_redis(Deployment::single(), harness.delay)?;
            measure_growth(harness, &endpoint, label, api, callers, base_size)
        })
    };
    let define_backend_row = |name, label, start_server: fn(&mut Harness) -> Result<Endpoint>| {
        Row::new(name, move |harness| {
            let endpoint = start_server(harness)?;
            measure_growth(harness, &endpoint, label, LockApi::Exclusive, Callers::Clients, 12)
        })
    };
    vec![
        define_backend_row(
            "extra/postgres-growth",
            "12 and 120 PostgreSQL clients",
            start_postgres,
        ),
        define_backend_row(
            "extra/zookeeper-growth",
            "12 and 120 ZooKeeper clients",
            start_zookeeper,
        ),
        define_row(
            "growth/exclusive",
            "100 and 1,000 clients, exclusive",
            LockApi::Exclusive,
            Callers::Clients,
            100,
        ),
        define_row(
            "growth/shared",
            "100 and 1,000 clients, shared",
            LockApi::Shared,
            Callers::Clients,
            100,
        ),
        define_row(
            "growth/min-hold",
            "1,000 and 10,000 `min_hold` readers",
            LockApi::SharedMinHold,
            Callers::Tasks,
            1000,
        ),
    ]
}

fn measure_growth(
    harness: &mut Harness,
    endpoint: &Endpoint,
    label: &str,
    api: LockApi,
    callers: Callers,
    base_size: u64,
) -> Result<Vec<Measurement>> {
    let cells = harness.run_interleaved(&SIZE_COLUMNS, |harness, column| {
        let size = get_column_size(column, base_size);
        let (process_count, client_count, workload) = match callers {
            Callers::Tasks => (1, 1, Workload::Burst { task_count: size, hold_ms: 0 }),
            Callers::Clients => {
                (PROCESS_COUNT, size / PROCESS_COUNT, Workload::Burst { task_count: 1, hold_ms: 1 })
            }
        };
        let job = harness.create_job(LockCore.with_api(api), &endpoint.url, workload);
        let samples = sample_burst(harness, &Job { client_count, ..job }, process_count as usize);
        harness.drivers.disconnect_clients();
        samples
    })?;
    let metrics = ["total time, ms", "failed calls", "worst latency of an unrelated lock, ms"];
    let measurements = metrics.into_iter().zip(cells).map(|(metric, cells)| {
        Measurement::new(TABLE, format!("{label}, {metric}"), Direction::LowerIsBetter, cells)
    });
    Ok(measurements.collect())
}

fn sample_burst(harness: &mut Harness, job: &Job, process_count: usize) -> Result<[Sample; 3]> {
    let connect = job.with_workload(Workload::Burst { task_count: 0, hold_ms: 0 });
    harness.drivers.run_jobs(&vec![connect; process_count], STALL_TIMEOUT)?;
    let mut probe = harness.drivers.spawn_driver(LockCore)?;
    let probe_job = harness.create_job(LockCore, &job.url, Workload::StartProbe);
    probe.execute(&probe_job, STALL_TIMEOUT)?;

    let replies = harness.drivers.run_jobs(&vec![job.clone(); process_count], STALL_TIMEOUT)?;
    let Totals { count: failure_count, elapsed } = Totals::from_replies(&replies)?;
    let reply = probe.execute(&probe_job.with_workload(Workload::StopProbe), STALL_TIMEOUT)?;
    let [probe_failure_count, max_latency_us] = reply[..] else {
        bail!("expected a failure count and a latency, got {reply:?}");
    };
    let failure_count = (failure_count + probe_failure_count) as f64;
    Ok([elapsed.as_secs_f64() * 1e3, failure_count, max_latency_us as f64 / 1e3].map(Sample::from))
}
