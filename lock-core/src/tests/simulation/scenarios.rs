//! Random and fixed workloads for the simulation, with the time bounds that each must meet.

use std::time::Duration;

use fastrand::Rng;

use super::{CallOutcome, CallPlan, Report, Scenario};
use crate::tests::{RESPONSE_TIMEOUT, list_seeds, ms};
use crate::{ErrorKind, Mode};

const DEFAULT_LEASE: Duration = Duration::from_secs(30);

fn plan_call(client_index: usize, mode: Mode, arrives_at_ms: u64, work_ms: u64) -> CallPlan {
    CallPlan {
        client_index,
        keys: vec!["k"],
        mode,
        lease: DEFAULT_LEASE,
        arrives_at: ms(arrives_at_ms),
        max_wait: Duration::MAX,
        work: ms(work_ms),
        min_hold: Duration::ZERO,
        max_hold: Duration::MAX,
        cancel_after: None,
        reentry_count: 0,
        stalls: Vec::new(),
    }
}

fn choose<T: Clone>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())].clone()
}

/// Every fourth seed uses a quorum.
fn generate_scenario(seed: u64) -> (Scenario, Rng) {
    let (mut rng, is_quorum) = (Rng::with_seed(seed), seed % 4 == 3);
    let all_modes = [Mode::Exclusive, Mode::Shared, Mode::Permits(8)];
    let modes =
        choose(&mut rng, &[&all_modes[..], &all_modes[..2], &all_modes[2..], &all_modes[..1]]);
    let leases = choose(&mut rng, &[&[30_000][..], &[400], &[400, 1000, 30_000]]);
    let arrival_period_ms = choose(&mut rng, &[20, 500, 5000]);
    let mut generate_call = |_| {
        let rng = &mut rng;
        let mode = if is_quorum { Mode::Exclusive } else { choose(rng, modes) };
        let (arrives_at_ms, work_ms) =
            (rng.u64(..arrival_period_ms), choose(rng, &[0, 0, 0, 1, 5, 60, 600]));
        CallPlan {
            keys: choose(rng, &[&["a"][..], &["a"], &["a"], &["b"], &["b", "a"], &["a", "b", "c"]])
                .to_vec(),
            lease: ms(choose(rng, leases)),
            max_wait: choose(rng, &[ms(0), ms(30), ms(2500), Duration::MAX, Duration::MAX]),
            min_hold: if rng.u8(..25) == 0 { ms(700) } else { Duration::ZERO },
            max_hold: if rng.u8(..10) == 0 { ms(50) } else { Duration::MAX },
            cancel_after: (rng.u8(..8) == 0)
                .then(|| Duration::from_micros(rng.u64(..2000) * rng.u64(1..50))),
            reentry_count: choose(rng, &[0, 0, 0, 0, 0, 1, 3]),
            ..plan_call(rng.usize(..3), mode, arrives_at_ms, work_ms)
        }
    };
    let calls = (0..60).map(&mut generate_call).collect();
    (Scenario { seed, server_count: if is_quorum { 3 } else { 1 }, calls, ..Scenario::new(3) }, rng)
}

/// The time until the body started or the call failed, on a clock that may be 1% slow.
fn get_wait_time(plan: &CallPlan, outcome: &CallOutcome) -> Duration {
    (outcome.started_at.or(outcome.ended_at).unwrap() - plan.arrives_at).mul_f64(0.99)
}

fn get_start_time(report: &Report, call_index: usize) -> Duration {
    report.outcomes[call_index].started_at.unwrap()
}

/// No fault in these scenarios lasts half of the default lease.
fn assert_default_leases_survive(scenario: &Scenario, report: &Report) {
    for (plan, outcome) in scenario.calls.iter().zip(&report.outcomes) {
        let can_be_lost = plan.lease < DEFAULT_LEASE || plan.max_hold != Duration::MAX;
        assert!(
            can_be_lost || outcome.error != Some(ErrorKind::Lost),
            "seed {}: {plan:?} was lost",
            scenario.seed
        );
    }
}

#[test]
fn without_faults_calls_meet_max_wait_and_max_hold() {
    for seed in list_seeds() {
        let (scenario, _) = generate_scenario(seed);
        let report = scenario.run();
        for (plan, outcome) in scenario.calls.iter().zip(&report.outcomes) {
            let (context, wait_time) =
                (format!("seed {seed}: {plan:?} {outcome:?}"), get_wait_time(plan, outcome));
            assert!(wait_time <= plan.max_wait.saturating_add(ms(10)), "{context}");
            let hold_time =
                outcome.started_at.map(|started_at| outcome.ended_at.unwrap() - started_at);
            assert!(
                hold_time.unwrap_or_default() <= plan.max_hold.saturating_add(ms(10)),
                "{context}"
            );
            match outcome.error {
                None => {}
                Some(ErrorKind::Busy) => {
                    assert!(plan.max_wait <= wait_time.mul_f64(1.02), "{context}")
                }
                Some(ErrorKind::Lost) => {
                    assert!(plan.max_hold <= hold_time.unwrap().mul_f64(1.02), "{context}")
                }
                Some(_) => panic!("{context}"),
            }
        }
        assert_eq!(report.remaining_entry_count, 0, "seed {seed}");
    }
}

#[test]
fn under_network_faults_calls_end_on_time_and_leave_nothing() {
    for seed in list_seeds() {
        let scenario = Scenario { faults_end: ms(8000), ..generate_scenario(seed).0 };
        let report = scenario.run();
        for (plan, outcome) in scenario.calls.iter().zip(&report.outcomes) {
            let context = format!("seed {seed}: {plan:?} {outcome:?}");
            // Each later step of a call gets 250 ms even after the deadline.
            let later_step_count =
                2 * u32::from(plan.keys.len() > 1) + 2 * u32::from(!plan.min_hold.is_zero());
            let limit = plan
                .max_wait
                .max(RESPONSE_TIMEOUT)
                .saturating_add(later_step_count * ms(250) + ms(2));
            assert!(get_wait_time(plan, outcome) <= limit, "{context}");
            let must_start = plan.max_wait == Duration::MAX && plan.cancel_after.is_none();
            assert!(!must_start || outcome.started_at.is_some(), "{context}");
        }
        assert_default_leases_survive(&scenario, &report);
        // On a minority of a quorum, an entry whose release was lost stays until it expires.
        assert!(scenario.server_count > 1 || report.remaining_entry_count == 0, "seed {seed}");
    }
}

#[test]
fn frozen_processes_and_stalled_executors_cause_no_overlap_and_leave_nothing() {
    for seed in list_seeds() {
        let (mut scenario, mut rng) = generate_scenario(seed);
        scenario.faults_end = ms(8000 * (seed % 2));
        for _ in 0..6 {
            let start = ms(rng.u64(..6000));
            scenario.freezes[rng.usize(..3)].push(start..start + ms(rng.u64(..3000)));
        }
        for _ in 0..5 * (seed % 5) {
            let plan = &mut scenario.calls[rng.usize(..60)];
            let start = plan.arrives_at + Duration::from_micros(rng.u64(..2000) * rng.u64(1..100));
            plan.stalls.push(start..start + ms(rng.u64(..4000)));
        }
        let report = scenario.run();
        assert_default_leases_survive(&scenario, &report);
        assert!(scenario.server_count > 1 || report.remaining_entry_count == 0, "seed {seed}");
    }
}

#[test]
fn same_seed_gives_the_same_run() {
    for seed in 0..4 {
        let scenario = Scenario { faults_end: ms(8000), ..generate_scenario(seed).0 };
        assert_eq!(
            format!("{:?}", scenario.run().outcomes),
            format!("{:?}", scenario.run().outcomes)
        );
    }
}

#[test]
fn freeze_right_after_a_handoff_keeps_the_lease() {
    let mut scenario = Scenario::new(3);
    scenario.calls =
        (0..3).map(|index| plan_call(index, Mode::Exclusive, 10 * index as u64, 100)).collect();
    scenario.freezes[1].push(ms(103)..ms(2603));
    let report = scenario.run();
    assert!(get_start_time(&report, 1) < ms(103) && report.outcomes[1].error.is_none());
    assert!(get_start_time(&report, 2) > ms(2603));
}

#[test]
fn stall_of_a_shared_multi_key_call_leaves_nothing() {
    for stall_micros in
        (1_380_000..1_420_000).step_by(400).chain((900_000..2_300_000).step_by(20_000))
    {
        let mut scenario = Scenario::new(2);
        let stalls = vec![ms(99)..Duration::from_micros(stall_micros)];
        scenario.calls = vec![
            CallPlan { keys: vec!["b"], ..plan_call(1, Mode::Exclusive, 0, 100) },
            CallPlan { keys: vec!["c"], ..plan_call(1, Mode::Exclusive, 0, 5000) },
            CallPlan { keys: vec!["a", "b", "c"], stalls, ..plan_call(0, Mode::Shared, 10, 1) },
        ];
        assert_eq!(scenario.run().remaining_entry_count, 0);
    }
}

#[test]
fn call_that_stops_polling_before_its_body_frees_its_keys_within_three_seconds() {
    for stall_start_micros in (50..2000).step_by(50) {
        let mut scenario = Scenario::new(2);
        let stalls = vec![Duration::from_micros(stall_start_micros)..ms(60_000)];
        scenario.calls = vec![
            CallPlan {
                keys: vec!["j", "k"],
                min_hold: ms(40_000),
                stalls,
                ..plan_call(0, Mode::Exclusive, 0, 0)
            },
            plan_call(1, Mode::Exclusive, 5, 0),
        ];
        let report = scenario.run();
        assert!(get_start_time(&report, 0) < ms(2) || get_start_time(&report, 1) < ms(3000));
    }
}

#[test]
fn unpolled_waiters_in_many_processes_delay_the_next_by_under_three_seconds() {
    let mut scenario = Scenario::new(8);
    let plan_unpolled = |index: usize| CallPlan {
        stalls: vec![ms(11)..ms(60_000)],
        ..plan_call(index % 7, Mode::Exclusive, 10, 1)
    };
    scenario.calls =
        vec![plan_call(0, Mode::Exclusive, 0, 100), plan_call(7, Mode::Exclusive, 50, 1)];
    scenario.calls.extend((0..28).map(plan_unpolled));
    assert!(get_start_time(&scenario.run(), 1) < ms(3100));
}

#[test]
fn waiters_frozen_for_a_second_delay_the_next_by_under_three_seconds() {
    let mut scenario = Scenario::new(8);
    scenario.calls =
        (0..8).map(|index| plan_call(index, Mode::Exclusive, 10 * index as u64, 1100)).collect();
    (1..7).for_each(|index| scenario.freezes[index].push(ms(90)..ms(60_000)));
    assert!(get_start_time(&scenario.run(), 7) < ms(4100));
}

#[test]
fn long_local_queue_yields_to_another_client_after_its_time_slice() {
    let mut scenario = Scenario::new(2);
    let plan_local = |index: u64| CallPlan {
        arrives_at: Duration::from_micros(40 * index),
        ..plan_call(0, Mode::Exclusive, 0, 1)
    };
    scenario.calls =
        (0..300).map(plan_local).chain([plan_call(1, Mode::Exclusive, 20, 1)]).collect();
    let report = scenario.run();
    assert!(get_start_time(&report, 300) < ms(60));
    assert!(
        (1..300).all(|index| get_start_time(&report, index - 1) < get_start_time(&report, index))
    );
    assert!(report.script_call_count < 120, "{} script calls", report.script_call_count);
}

#[test]
fn reader_queues_behind_a_remote_writer() {
    let mut scenario = Scenario::new(2);
    scenario.calls = vec![
        plan_call(0, Mode::Shared, 0, 100),
        plan_call(1, Mode::Exclusive, 1, 10),
        plan_call(0, Mode::Shared, 2, 10),
    ];
    let report = scenario.run();
    assert!(get_start_time(&report, 1) < get_start_time(&report, 2));
}

#[test]
fn record_size_depends_on_the_client_count_and_not_on_the_permit_count() {
    let mut scenario = Scenario::new(2);
    let plan_permit = |index: usize| CallPlan {
        max_wait: ms(0),
        ..plan_call(index % 2, Mode::Permits(200), 20 * index as u64, 10_000)
    };
    scenario.calls = (0..200).map(plan_permit).collect();
    let report = scenario.run();
    assert!(
        report
            .outcomes
            .iter()
            .all(|outcome| outcome.started_at.is_some() && outcome.error.is_none())
    );
    assert!(report.peak_entry_count <= 10, "{} entries", report.peak_entry_count);
}

#[test]
fn thousand_local_waiters_recheck_twice_a_second() {
    let mut scenario = Scenario::new(2);
    scenario.calls =
        vec![CallPlan { max_wait: ms(5000), ..plan_call(1, Mode::Exclusive, 5, 0) }; 1000];
    scenario.calls.push(plan_call(0, Mode::Exclusive, 0, 9000));
    let script_call_count = scenario.run().script_call_count;
    assert!(script_call_count <= 15, "{script_call_count} script calls");
}
