//! `once_per` jobs: many that are due together, and the cost of a skipped call.

use anyhow::{Result, bail, ensure};
use lock_test_support::Deployment;

use super::Row;
use super::held::{BULK_TIMEOUT, COSTS_TABLE};
use super::scaling::{SCALING_TABLE, SIZE_COLUMNS, get_column_size};
use crate::endpoint::Endpoint;
use crate::harness::Harness;
use crate::implementation::Implementation::LockCore;
use crate::job::Workload;
use crate::latency_proxy;
use crate::measurement::{Direction, Measurement};

const SKIPPED_CALL_COUNT: u64 = 500;

pub(super) fn define_rows() -> Vec<Row> {
    vec![
        Row::new("wide/due-jobs", measure_due_jobs),
        Row::new("wide/skipped-job", measure_skipped_call),
    ]
}

fn measure_due_jobs(harness: &mut Harness) -> Result<Vec<Measurement>> {
    // Run records outlive the measurement, so it uses a separate server.
    let endpoint = Endpoint::from_redis(Deployment::single(), harness.delay)?;
    let [cells] = harness.run_interleaved(&SIZE_COLUMNS, |harness, column| {
        let count = get_column_size(column, 1000);
        let job = harness.create_job(LockCore, &endpoint.url, Workload::DueJobs { count });
        let [elapsed_us] = harness.run_job(&job, BULK_TIMEOUT)?[0][..] else {
            bail!("expected a duration in the reply");
        };
        Ok([(elapsed_us as f64 / 1e3).into()])
    })?;
    let label = "1,000 and 10,000 jobs due together, ms";
    Ok(vec![Measurement::new(SCALING_TABLE, label, Direction::LowerIsBetter, cells)])
}

fn measure_skipped_call(harness: &mut Harness) -> Result<Vec<Measurement>> {
    let url = harness.redis.url.clone();
    let [cells] = harness.run_interleaved(&[LockCore], |harness, _| {
        let first_call = harness.create_job(LockCore, &url, Workload::RepeatedJob { count: 1 });
        harness.run_job(&first_call, BULK_TIMEOUT)?;
        let job = first_call.with_workload(Workload::RepeatedJob { count: SKIPPED_CALL_COUNT });
        let [skipped_count, median_us] = harness.run_job(&job, BULK_TIMEOUT)?[0][..] else {
            bail!("expected a call count and a duration in the reply");
        };
        ensure!(
            skipped_count == SKIPPED_CALL_COUNT,
            "skipped {skipped_count} calls, expected {SKIPPED_CALL_COUNT}"
        );
        let ping_us = latency_proxy::measure_rtt(&url)?.as_secs_f64() * 1e6;
        Ok([(median_us as f64 / ping_us).into()])
    })?;
    let label = "a call of a job that has already run, multiple of a `PING`";
    Ok(vec![Measurement::new(COSTS_TABLE, label, Direction::LowerIsBetter, cells)])
}
