//! A worker's `once_per` job and leader election, which the released version lacks.

use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use lock_core::{LockError, Locks};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::body::{Body, record_poll_times};
use crate::history::{CallOutcome, JobRun, Report, get_monotonic_time};
use crate::topology::Topology;
use crate::worker::classify_error;
use crate::workload::{JOB_PERIOD, Workload};

pub(crate) fn spawn_tasks(
    tasks: &mut JoinSet<()>,
    locks: &Locks,
    topology: Topology,
    rng: &mut Rng,
) {
    let lease = topology.get_lease();
    if Workload::list_supported(topology).contains(&Workload::Job) {
        tasks.spawn(record_poll_times(repeat_job(locks.clone(), lease, rng.fork())));
    }
    tasks.spawn(repeat_election(locks.clone(), lease, rng.fork()));
}

fn create_body(workload: Workload, rng: &mut Rng) -> Body {
    Body::new(workload, workload.choose_keys(rng), workload.choose_body_duration(rng))
}

/// Uses the wall clock, which the servers share.
fn get_current_period() -> u64 {
    let now = UNIX_EPOCH.elapsed().expect("the clock precedes the epoch");
    (now.as_millis() / JOB_PERIOD.as_millis()) as u64
}

async fn repeat_job(locks: Locks, lease: Duration, mut rng: Rng) {
    loop {
        let body = create_body(Workload::Job, &mut rng);
        let (called_at, first_period) = (get_monotonic_time(), get_current_period());
        let result = locks.try_lock(&body.keys[0]).expire(lease).once_per(JOB_PERIOD).run(async {
            // Reported first, so that a run counts even if its worker is killed.
            let periods = first_period..=get_current_period();
            let run = JobRun { called_at, started_at: get_monotonic_time(), periods };
            println!("{}", Report::JobRun(run));
            body.run().await;
            Ok::<(), LockError>(())
        });
        let report = match result.await.flatten() {
            Ok(()) => body.take_section(CallOutcome::Success).map(Report::Section),
            Err(error) => Some(classify_error(&error, &body)),
        };
        if let Some(report) = report {
            println!("{report}");
        }
        sleep(JOB_PERIOD.mul_f64(rng.f64() / 2.0)).await;
    }
}

/// Campaigns for a random time, resigns, and campaigns again.
async fn repeat_election(locks: Locks, lease: Duration, mut rng: Rng) {
    loop {
        let body = create_body(Workload::Leader, &mut rng);
        let election = locks.leader_election(&body.keys[0]).expire(lease);
        let handle = election.identity(std::process::id().to_string()).spawn(move || {
            let term = Term(body.clone());
            async move { term.0.run_until_cancelled().await }
        });
        sleep(Duration::from_millis(rng.u64(500..5_000))).await;
        handle.resign().await;
    }
}

/// Reports a leader's term when its task is dropped.
struct Term(Body);

impl Drop for Term {
    fn drop(&mut self) {
        if let Some(section) = self.0.take_section(CallOutcome::Cancelled) {
            println!("{}", Report::Section(section));
        }
    }
}
