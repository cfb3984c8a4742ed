//! Throughput of every API and deployment at each load.

use anyhow::Result;
use lock_test_support::Deployment;

use super::Row;
use crate::endpoint::Endpoint;
use crate::harness::{Harness, Load};
use crate::implementation::Implementation::LockCore;
use crate::implementation::LockApi;
use crate::job::{KeyScope, Workload};
use crate::measurement::{Direction, Measurement};

const TABLE: &str = "matrix";
const LOADS: [Load; 3] = [Load::new(1, 1), Load::new(1, 100), Load::new(1, 10_000)];
/// Leaves room for the suffix that the workload appends, within the 4,096-byte key limit.
const LONG_KEY_BYTES: usize = 4072;
/// This table has many runs, so each lasts this fraction of `--seconds`.
const DURATION_FACTOR: f64 = 0.4;

pub(super) fn define_rows() -> Vec<Row> {
    let define_api_row = |name: &'static str, api| {
        Row::new(format!("wide/{name}"), move |harness| {
            measure_loads(harness, name, api, &harness.redis.url.clone(), 0)
        })
    };
    let define_deployment_row = |name: &'static str, start: fn() -> Deployment| {
        Row::new(format!("wide/{name}"), move |harness| {
            let endpoint = Endpoint::from_redis(start(), harness.delay)?;
            measure_loads(harness, name, LockApi::Exclusive, &endpoint.url, 0)
        })
    };
    vec![
        define_api_row("attribute", LockApi::Exclusive),
        define_api_row("guard", LockApi::Guard),
        define_api_row("blocking", LockApi::Blocking),
        define_api_row("shared", LockApi::Shared),
        define_api_row("permits", LockApi::Permits),
        define_api_row("three-keys", LockApi::Keys(3)),
        define_deployment_row("tls", Deployment::tls),
        define_deployment_row("replicas", Deployment::replicated),
        define_deployment_row("quorum", Deployment::quorum),
        Row::new("extra/memory", |harness| {
            measure_loads(harness, "memory", LockApi::Exclusive, "memory://", 0)
        }),
        Row::new("extra/long-keys", |harness| {
            let url = harness.redis.url.clone();
            measure_loads(harness, "4 KiB keys", LockApi::Exclusive, &url, LONG_KEY_BYTES)
        }),
    ]
}

fn measure_loads(
    harness: &mut Harness,
    name: &str,
    api: LockApi,
    url: &str,
    min_key_bytes: usize,
) -> Result<Vec<Measurement>> {
    let duration_ms = harness.options.duration.mul_f64(DURATION_FACTOR).as_millis() as u64;
    let [cells] = harness.run_interleaved(&LOADS, |harness, &Load { task_count, .. }| {
        let workload = Workload::Cycles { key_scope: KeyScope::Cycle, task_count, duration_ms };
        let mut job = harness.create_job(LockCore.with_api(api), url, workload);
        job.key = format!("{:x<min_key_bytes$}", job.key);
        Ok([harness.measure_throughput(&job)?.into()])
    })?;
    Ok(vec![Measurement::new(TABLE, format!("{name}, cycles/s"), Direction::HigherIsBetter, cells)])
}
