//! Replicas with their own timers call one `once_per` job.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;

use super::Scenario;
use super::executor::{Executor, SimulatedProcess};
use super::network::SimulatedServer;
use crate::tests::{EPOCH_MICROS, list_seeds, ms};

const PERIOD_MS: u64 = 20_000;
const PERIOD_COUNT: u64 = 25;

/// `list_call_times` gives a replica's calls, in ms. Returns the index of each run's period.
fn simulate_job(
    scenario: &Scenario,
    mut list_call_times: impl FnMut(&mut Rng) -> Vec<u64>,
) -> Vec<u64> {
    let (executor, mut rng) = (Executor::new(scenario.seed), Rng::with_seed(scenario.seed));
    let servers = [Arc::new(Mutex::new(SimulatedServer::new(Duration::ZERO)))];
    let period_indices = Arc::new(Mutex::new(Vec::new()));
    for client_index in 0..scenario.freezes.len() {
        let process = SimulatedProcess {
            executor: executor.clone(),
            clock_rate: [0.991, 1.0, 1.009][rng.usize(..3)],
            freezes: Vec::new(),
            background_task_count: Arc::default(),
        };
        let locks = scenario.start_client(client_index, Arc::new(process), &servers);
        for call_time_ms in list_call_times(&mut rng) {
            let (timer, period_indices) =
                (executor.sleep_until(ms(call_time_ms)), period_indices.clone());
            let request = locks.try_lock("job").once_per(ms(PERIOD_MS));
            executor.spawn(Vec::new(), async move {
                timer.await;
                // The block of 1,024 fencing tokens ends at the server's time, in microseconds.
                let get_claim_micros = async { crate::current().unwrap().fence() + 1023 };
                if let Ok(claim_micros) = request.run(get_claim_micros).await {
                    let period_index = (claim_micros - EPOCH_MICROS) / 1000 / PERIOD_MS;
                    period_indices.lock().unwrap().push(period_index);
                }
            });
        }
    }
    while executor.step(ms((PERIOD_COUNT + 3) * PERIOD_MS)) {}
    period_indices.lock().unwrap().clone()
}

fn list_shifted_call_times(rng: &mut Rng) -> Vec<u64> {
    let shift_ms = rng.u64(..PERIOD_MS - 100);
    (0..PERIOD_COUNT).map(|index| index * PERIOD_MS + shift_ms).collect()
}

fn assert_each_period_ran_once(period_indices: &[u64], first_index: u64, seed: u64) {
    let is_checked = |index: &&u64| (first_index..PERIOD_COUNT).contains(index);
    let checked_indices: Vec<_> = period_indices.iter().filter(is_checked).copied().collect();
    assert_eq!(checked_indices, Vec::from_iter(first_index..PERIOD_COUNT), "seed {seed}");
}

#[test]
fn shifted_timers_and_skewed_clocks_run_each_period_once() {
    for seed in list_seeds() {
        let scenario = Scenario { seed, ..Scenario::new(3) };
        assert_each_period_ran_once(&simulate_job(&scenario, list_shifted_call_times), 0, seed);
    }
}

#[test]
fn timer_that_jitters_around_the_boundary_misses_no_period() {
    for seed in list_seeds() {
        let list_call_times = |rng: &mut Rng| {
            let jittered =
                (1..PERIOD_COUNT).map(|index| index * PERIOD_MS + rng.u64(..2000) - 1000);
            [0].into_iter().chain(jittered).collect()
        };
        let period_indices = simulate_job(&Scenario { seed, ..Scenario::new(1) }, list_call_times);
        assert_each_period_ran_once(&period_indices, 0, seed);
    }
}

#[test]
fn lost_and_late_claims_never_run_a_period_twice() {
    for seed in list_seeds() {
        let scenario = Scenario { seed, faults_end: ms(20 * PERIOD_MS), ..Scenario::new(3) };
        // The replicas call together, so that their retries interleave.
        let list_call_times = |rng: &mut Rng| {
            (0..PERIOD_COUNT).map(|index| index * PERIOD_MS + rng.u64(..300)).collect()
        };
        let period_indices = simulate_job(&scenario, list_call_times);
        assert!(period_indices.is_sorted_by(|a, b| a < b), "seed {seed}: {period_indices:?}");
        assert!(period_indices.len() > 20, "seed {seed}: {period_indices:?}");
        assert_each_period_ran_once(&period_indices, 21, seed);
    }
}
