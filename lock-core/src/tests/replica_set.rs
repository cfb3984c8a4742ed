//! Simulates a client that writes continuously while replicas fail, restart and are promoted.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::{list_seeds, ms};
use crate::backend::redis::replica_set::{
    MIN_SUSPICION_TIME, REPLICA_LOSS_TIMEOUT, ReplicaReport, ReplicaSet, ReplicationReport,
};
use crate::model::Timestamp;

const WAIT_TIMEOUT_MS: u64 = 500;
const RETRY_DELAY_MS: u64 = 100;
const RUN_LENGTH_MS: u64 = 150_000;

/// From the primary, a promotion is indistinguishable from the first two.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Disconnected,
    Stopped,
    Loading,
    /// It keeps acknowledging, but later than `WAIT` allows.
    Slow,
}

/// For each replica, its faults and their intervals in ms.
type Schedule = Vec<Vec<(Fault, Range<u64>)>>;

fn find_fault(faults: &[(Fault, Range<u64>)], now_ms: u64) -> Option<(Fault, u64)> {
    faults
        .iter()
        .find(|(_, interval)| interval.contains(&now_ms))
        .map(|(fault, interval)| (*fault, interval.start))
}

/// The primary's offset is its age in ms.
fn build_report(schedule: &Schedule, now_ms: u64) -> ReplicationReport {
    let describe = |(index, faults): (usize, &Vec<_>)| {
        let (offset, lag_ms) = match find_fault(faults, now_ms) {
            None => (now_ms, 0),
            Some((Fault::Disconnected, _)) => return None,
            Some((Fault::Stopped, start_ms)) => (start_ms - 1, now_ms - start_ms),
            Some((Fault::Loading, _)) => (0, 0),
            Some((Fault::Slow, _)) => (now_ms - 700, 0),
        };
        Some(ReplicaReport {
            address: index.to_string(),
            is_online: true,
            offset,
            lag: Duration::from_secs(lag_ms / 1000),
        })
    };
    ReplicationReport {
        primary_offset: now_ms,
        replicas: schedule.iter().enumerate().filter_map(describe).collect(),
    }
}

/// Returns the times in ms at which the writes that counted were sent. An authority always confirms.
fn simulate(schedule: &Schedule, has_authority: bool) -> Vec<u64> {
    let (mut replicas, mut now_ms, mut write_times) = (ReplicaSet::default(), 1000, Vec::new());
    let convert = |time_ms| Timestamp::MIN + ms(time_ms);
    replicas.record_listed_count(has_authority.then_some(schedule.len()));
    while now_ms < RUN_LENGTH_MS {
        let sent_ms = now_ms;
        let requested_count = replicas.count_awaited();
        replicas.record_report(&build_report(schedule, now_ms), convert(now_ms));
        let ack_count =
            schedule.iter().filter(|faults| find_fault(faults, sent_ms).is_none()).count();
        if ack_count < requested_count {
            now_ms += WAIT_TIMEOUT_MS;
            replicas.record_report(&build_report(schedule, now_ms), convert(now_ms));
        }
        let now = convert(now_ms);
        replicas.record_acks(requested_count, ack_count, now);
        replicas.expire_suspicion(now);
        if let Some(suspicion) = replicas.get_suspicion().filter(|_| has_authority) {
            replicas.confirm_primary(suspicion, now);
        }
        if replicas.count_required() <= ack_count && replicas.get_suspicion().is_none() {
            write_times.push(sent_ms);
        }
        now_ms += RETRY_DELAY_MS;
    }
    write_times
}

fn find_longest_pause(write_times: &[u64]) -> Duration {
    let ends = write_times.iter().skip(1).chain([&RUN_LENGTH_MS]);
    ms(write_times.iter().zip(ends).map(|(start, end)| end - start).max().unwrap())
}

fn assert_no_write_counts(write_times: &[u64], start_ms: u64, duration: Duration) {
    // A write that is sent one `WAIT` before the end counts at the end.
    let interval =
        start_ms..start_ms + duration.as_millis() as u64 - WAIT_TIMEOUT_MS - RETRY_DELAY_MS;
    assert_eq!(
        write_times.iter().find(|time_ms| interval.contains(time_ms)),
        None,
        "in {interval:?}"
    );
}

#[test]
fn lost_replica_pauses_a_standalone_endpoint_for_the_timeout() {
    for fault in [Fault::Disconnected, Fault::Stopped, Fault::Slow] {
        let write_times = simulate(&vec![vec![(fault, 5000..75_000)], Vec::new()], false);
        assert_no_write_counts(&write_times, 5000, REPLICA_LOSS_TIMEOUT);
        assert!(find_longest_pause(&write_times) < REPLICA_LOSS_TIMEOUT + ms(1500), "{fault:?}");
    }
}

#[test]
fn loading_replica_causes_no_pause() {
    let schedule =
        vec![vec![(Fault::Disconnected, 0..5000), (Fault::Loading, 5000..30_000)], Vec::new()];
    assert_eq!(find_longest_pause(&simulate(&schedule, false)), ms(RETRY_DELAY_MS));
}

/// A replica can be promoted between the end of its load and its first acknowledgement.
#[test]
fn replica_that_disconnects_before_its_first_ack_is_suspect() {
    let faults = vec![
        (Fault::Disconnected, 0..5000),
        (Fault::Loading, 5000..6000),
        (Fault::Disconnected, 6000..RUN_LENGTH_MS),
    ];
    assert_no_write_counts(&simulate(&vec![faults], false), 6000, REPLICA_LOSS_TIMEOUT);
}

#[test]
fn replica_that_returns_to_load_ends_its_suspicion() {
    let schedule = vec![vec![(Fault::Disconnected, 5000..6000), (Fault::Loading, 6000..30_000)]];
    assert!(find_longest_pause(&simulate(&schedule, false)) < ms(3000));
}

#[test]
fn rolling_restart_does_not_chain_its_pauses() {
    let restart =
        |index: u64| vec![(Fault::Disconnected, 5000 + 8000 * index..25_000 + 8000 * index)];
    let write_times = simulate(&(0..3).map(restart).collect(), false);
    assert!(find_longest_pause(&write_times) < REPLICA_LOSS_TIMEOUT + ms(2000));
}

#[test]
fn recovered_replica_is_protected_again() {
    let schedule =
        vec![vec![(Fault::Stopped, 5000..40_000), (Fault::Disconnected, 45_000..RUN_LENGTH_MS)]];
    assert_no_write_counts(&simulate(&schedule, false), 45_000, REPLICA_LOSS_TIMEOUT);
}

/// It can be promoted as soon as it recovers, before any write waits for it again.
#[test]
fn excluded_replica_that_disconnects_is_suspect() {
    for recovery_ms in [0, 1000] {
        let promoted_at_ms = 17_000 + recovery_ms;
        let faults = vec![
            (Fault::Stopped, 5000..17_000),
            (Fault::Disconnected, promoted_at_ms..RUN_LENGTH_MS),
        ];
        let write_times = simulate(&vec![faults], false);
        assert!(write_times.iter().any(|time_ms| (16_000..17_000).contains(time_ms)));
        assert_no_write_counts(&write_times, promoted_at_ms, REPLICA_LOSS_TIMEOUT);
    }
}

#[test]
fn returning_replica_does_not_mask_the_promotion_of_another() {
    let schedule = vec![
        vec![(Fault::Stopped, 5000..40_000)],
        vec![(Fault::Disconnected, 40_000..RUN_LENGTH_MS)],
    ];
    assert_no_write_counts(&simulate(&schedule, false), 40_000, REPLICA_LOSS_TIMEOUT);
}

#[test]
fn listed_replica_that_was_never_seen_is_a_suspect() {
    let mut replicas = ReplicaSet::default();
    replicas.record_listed_count(Some(1));
    assert!(!replicas.is_unreplicated());
    replicas.record_report(&ReplicationReport::default(), Timestamp::MIN + ms(1));
    assert_eq!(replicas.expire_suspicion(Timestamp::MAX), None);
    assert_eq!(replicas.get_suspicion().map(|suspicion| suspicion.healthy_count), Some(0));
}

#[test]
fn random_faults_neither_hide_a_promotion_nor_outlast_a_default_lease() {
    for seed in list_seeds().flat_map(|seed| [2 * seed, 2 * seed + 1]) {
        let mut rng = Rng::with_seed(seed);
        let mut generate_faults = |_| {
            let fault = [Fault::Disconnected, Fault::Stopped, Fault::Slow][rng.usize(..3)];
            let (start_ms, length_ms, load_ms) =
                (rng.u64(2000..40_000), rng.u64(100..70_000), rng.u64(..25_000));
            let load_ms = if fault == Fault::Disconnected { load_ms } else { 0 };
            vec![
                (fault, start_ms..start_ms + length_ms),
                (Fault::Loading, start_ms + length_ms..start_ms + length_ms + load_ms),
            ]
        };
        let mut schedule: Schedule = (0..3).map(&mut generate_faults).collect();
        assert!(find_longest_pause(&simulate(&schedule, true)) < ms(3000), "seed {seed}");
        // A default lease has 19.7 s left when its first renewal is due.
        assert!(find_longest_pause(&simulate(&schedule, false)) < ms(19_000), "seed {seed}");

        let (fault, promoted_at_ms) =
            ([Fault::Disconnected, Fault::Stopped][rng.usize(..2)], rng.u64(2000..50_000));
        schedule[0] = vec![(fault, promoted_at_ms..RUN_LENGTH_MS)];
        println!("seed {seed}: {schedule:?}");
        assert_no_write_counts(&simulate(&schedule, false), promoted_at_ms, MIN_SUSPICION_TIME);
    }
}
