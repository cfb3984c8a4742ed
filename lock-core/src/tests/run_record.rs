//! The run record's rules, checked on the job script and `RunRecord` side by side.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;

use super::differential::ComparedServers;
use super::{list_seeds, ms};
use crate::model::{
    Extension, JobSchedule, Mode, Operation, OperationKind, Response, RunEnd, RunOperation,
    RunOutcome,
};

const LEASE_MS: u64 = 500;

fn build_operation(entry_id: u64, run_operation: RunOperation) -> Operation {
    let kind = match run_operation {
        RunOperation::Claim { .. } => OperationKind::Acquire {
            mode: Mode::Exclusive,
            permit_count: 1,
            lease: ms(LEASE_MS),
            is_waiting: false,
        },
        RunOperation::Finish(_) => OperationKind::RELEASE_NOW,
        RunOperation::Fetch | RunOperation::Reset => OperationKind::Inspect,
    };
    let extension = Some(Arc::new(Extension { identity: None, run: Some(run_operation) }));
    Operation { extension, ..Operation::new("job".into(), entry_id, kind) }
}

/// Returns whether a call at `time_s` ran. If so, it succeeds.
fn try_run(servers: &mut ComparedServers, time_s: u64, period_s: u64) -> bool {
    servers.elapsed_micros = time_s * 1_000_000;
    let schedule = JobSchedule::Period(ms(period_s * 1000));
    let claim = build_operation(time_s + 1, RunOperation::Claim { schedule, retry_failed: false });
    let is_granted = matches!(servers.execute(0, &[claim])[..], [Response::Granted(_)]);
    let end = RunEnd { outcome: Some(RunOutcome::Succeeded), exit_code: None };
    servers.execute(0, &[build_operation(time_s + 1, RunOperation::Finish(end))]);
    is_granted
}

#[test]
fn changed_period_runs_unless_the_last_run_started_in_it() {
    let servers = &mut ComparedServers::new();
    let calls = [
        (5, 100, true),
        (8, 10, false),
        (12, 10, true),
        (50, 100, false),
        (101, 100, true),
        (900, 1000, false),
        (1000, 1000, true),
    ];
    for (time_s, period_s, expected) in calls {
        assert_eq!(try_run(servers, time_s, period_s), expected, "at {time_s} s");
    }
}

#[test]
fn repeated_claim_is_granted_only_to_its_own_entry_while_it_runs() {
    let mut servers = ComparedServers::new();
    let claim = RunOperation::Claim { schedule: JobSchedule::Tick(7), retry_failed: true };
    let end = RunEnd { outcome: Some(RunOutcome::Failed), exit_code: None };
    let mut execute =
        |client_index, run| servers.execute(client_index, &[build_operation(1, run)]).remove(0);
    assert!(matches!(execute(0, claim), Response::Granted(_)));
    assert!(matches!(execute(1, claim), Response::AlreadyRun { .. }));
    assert!(matches!(execute(0, claim), Response::Granted(_)));
    execute(0, RunOperation::Finish(end));
    assert!(matches!(execute(0, claim), Response::AlreadyRun { .. }));
    assert!(matches!(execute(1, claim), Response::Granted(_)));
}

fn generate_run_operation(rng: &mut Rng) -> RunOperation {
    let schedules = [
        JobSchedule::Period(ms(1000)),
        JobSchedule::Period(ms(3000)),
        JobSchedule::Tick(rng.u64(..4)),
        JobSchedule::Tick(u64::MAX - rng.u64(..2)),
    ];
    let outcomes = [RunOutcome::Succeeded, RunOutcome::Failed, RunOutcome::Abandoned];
    match rng.u8(..20) {
        0..10 => {
            RunOperation::Claim { schedule: schedules[rng.usize(..4)], retry_failed: rng.bool() }
        }
        10..19 => RunOperation::Finish(RunEnd {
            outcome: outcomes.get(rng.usize(..4)).copied(),
            exit_code: rng.bool().then(|| rng.i32(..)),
        }),
        _ => RunOperation::Reset,
    }
}

#[test]
fn script_matches_the_reference_on_random_run_operations() {
    let mut seen_outcomes = BTreeSet::new();
    for seed in list_seeds() {
        let (mut rng, mut servers) = (Rng::with_seed(seed), ComparedServers::new());
        for step in 0..60 {
            let max_delay_ms = if step == 40 { 500 * 86_400_000 } else { LEASE_MS * (step % 3) };
            servers.elapsed_micros += rng.u64(..=max_delay_ms * 1000);
            let mut operation = build_operation(rng.u64(1..=2), generate_run_operation(&mut rng));
            if let OperationKind::Acquire { is_waiting, .. } = &mut operation.kind {
                *is_waiting = rng.bool();
            }
            servers.execute(rng.usize(..2), &[operation]);
            if let [Response::Run(run)] =
                &servers.execute(0, &[build_operation(0, RunOperation::Fetch)])[..]
            {
                seen_outcomes.insert(format!("{:?}", run.outcome));
            }
        }
    }
    assert_eq!(seen_outcomes.len(), 4, "{seen_outcomes:?}");
}
