//! The size of the PostgreSQL table while a client locks a million distinct keys.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use lock_test_support::{PostgresServer, wait_until};

use super::Row;
use super::backends::start_postgres;
use crate::harness::{Harness, Totals};
use crate::implementation::Implementation::LockCore;
use crate::job::{KeyScope, Workload};
use crate::measurement::{Cell, Direction, Measurement};

const SIZE_TABLE: &str = "postgres-size";
const KEY_COUNT: u64 = 1_000_000;
const JOB_DURATION: Duration = Duration::from_secs(10);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
const ROW_COUNT_QUERY: &str = "SELECT count(*) FROM distributed_lock.locks";
const MIB_QUERY: &str = "SELECT pg_total_relation_size('distributed_lock.locks') >> 20";

pub(super) fn define_rows() -> Vec<Row> {
    vec![Row::new("extra/postgres-size", measure_table_size)]
}

fn measure_table_size(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let endpoint = start_postgres(harness)?;
    let server = endpoint.get_postgres_server().context("the endpoint is not PostgreSQL")?;
    let duration_ms = JOB_DURATION.as_millis() as u64;
    let workload = Workload::Cycles { key_scope: KeyScope::Cycle, task_count: 256, duration_ms };
    let warm_up = harness.create_job(LockCore, &endpoint.url, workload);
    harness.warm_up(&warm_up)?;

    let mut peaks = [0, 0];
    let mut key_count = 0;
    while key_count < KEY_COUNT {
        let job = harness.create_job(LockCore, &endpoint.url, workload);
        let replies = thread::scope(|scope| {
            scope.spawn(|| update_peaks(server, &mut peaks));
            harness.run_job(&job, JOB_DURATION)
        })?;
        key_count += Totals::from_replies(&replies)?.count;
    }
    wait_until("every row is deleted", || server.query_number(ROW_COUNT_QUERY) == 0);

    let build_measurement = |(unit, peak)| {
        let cells = vec![Cell::new(LockCore, [(peak as f64).into()])];
        let label = format!("1,000,000 distinct keys, largest table size, {unit}");
        let measurement = Measurement::new(SIZE_TABLE, label, Direction::LowerIsBetter, cells);
        Measurement { server: endpoint.server_name.clone(), ..measurement }
    };
    Ok(["rows", "MiB"].into_iter().zip(peaks).map(build_measurement).collect())
}

/// Samples the row count and the size in MiB for the duration of one job.
fn update_peaks(server: &PostgresServer, peaks: &mut [i64; 2]) {
    for _ in 0..JOB_DURATION.div_duration_f64(SAMPLE_INTERVAL) as usize {
        thread::sleep(SAMPLE_INTERVAL);
        for (peak, query) in peaks.iter_mut().zip([ROW_COUNT_QUERY, MIB_QUERY]) {
            *peak = server.query_number(query).max(*peak);
        }
    }
}
