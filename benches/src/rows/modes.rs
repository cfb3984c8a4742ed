//! Shared locks and permits compared with a peer.

use anyhow::Result;

use super::Row;
use crate::harness::Harness;
use crate::implementation::Implementation::{DistributedLock, LockCore};
use crate::implementation::LockApi;
use crate::job::{KeyScope, Workload};
use crate::measurement::{Direction, Measurement};

const TABLE: &str = "modes";
const TASK_COUNT: u64 = 256;

pub(super) fn define_rows() -> Vec<Row> {
    let define_row = |(name, api)| {
        Row::new(format!("wide/{name}-peer"), move |harness| compare_with_peer(harness, name, api))
    };
    [("shared", LockApi::Shared), ("permits", LockApi::Permits)].map(define_row).into()
}

fn compare_with_peer(harness: &mut Harness, name: &str, api: LockApi) -> Result<Vec<Measurement>> {
    let (url, duration_ms) =
        (harness.redis.url.clone(), harness.options.duration.as_millis() as u64);
    let implementations = harness.filter_implementations(&[LockCore, DistributedLock]);
    let mut measurements = Vec::new();
    for (keys, key_scope) in [("one key", KeyScope::Process), ("own keys", KeyScope::Cycle)] {
        let workload = Workload::Cycles { key_scope, task_count: TASK_COUNT, duration_ms };
        let [cells] = harness.run_interleaved(&implementations, |harness, implementation| {
            let job = harness.create_job(implementation.with_api(api), &url, workload);
            Ok([harness.measure_throughput(&job)?.into()])
        })?;
        let label = format!("{name}, {keys} 1×{TASK_COUNT}, cycles/s");
        measurements.push(Measurement::new(TABLE, label, Direction::HigherIsBetter, cells));
    }
    Ok(measurements)
}
