//! Short runs of the chaos program.

use std::process::{Command, Stdio};
use std::sync::Mutex;

/// Leaves CPU time for the servers in a debug build.
const LIGHT_LOAD: &str = "--pause-ms 500 --try-tasks 2";

/// Far fewer than a run completes on a loaded machine.
const MIN_SECTION_COUNT: usize = 200;

/// Returns the report, after checking the exit code.
#[track_caller]
fn run_chaos(arguments: &str, expected_code: i32) -> String {
    // Concurrent runs would delay requests on a small machine by more than a lease.
    static SERIAL_MUTEX: Mutex<()> = Mutex::new(());
    let _serial_guard = SERIAL_MUTEX.lock();
    let output = Command::new(env!("CARGO_BIN_EXE_lock-chaos"))
        .args(arguments.split(' '))
        .stderr(Stdio::inherit())
        .output()
        .expect("cannot start lock-chaos");
    let report = String::from_utf8_lossy(&output.stdout).into_owned();
    assert_eq!(output.status.code(), Some(expected_code), "{report}");
    report
}

/// Returns the number before each occurrence of `label`.
fn parse_counts(report: &str, label: &str) -> Vec<usize> {
    let parse_count = |(index, _)| report[..index].split_whitespace().last()?.parse().ok();
    let counts: Vec<_> = report.match_indices(label).filter_map(parse_count).collect();
    assert!(!counts.is_empty(), "no count of {label:?} in {report}");
    counts
}

/// Also asserts that each topology completed work, and that the faults reached its workers.
#[track_caller]
fn assert_guarantees_hold(arguments: &str, fault_count: usize) {
    let report = run_chaos(&format!("{arguments} {LIGHT_LOAD}"), 0);
    assert!(report.contains(&format!(" {fault_count} faults, 0 violations")), "{report}");
    for (label, min_count) in [("sections", MIN_SECTION_COUNT), ("leader terms", 1)] {
        assert!(parse_counts(&report, label).iter().all(|&count| count >= min_count), "{report}");
    }
    let mut failure_counts =
        parse_counts(&report, "lost").into_iter().zip(parse_counts(&report, "unavailable"));
    assert!(failure_counts.all(|counts| counts != (0, 0)), "{report}");
}

#[track_caller]
fn assert_overlap_is_reported(arguments: &str) {
    let report = run_chaos(arguments, 1);
    assert!(report.contains("VIOLATION overlap"), "{report}");
}

#[test]
fn guarantees_hold_under_each_fault_on_standalone_redis() {
    assert_guarantees_hold("--on single,replicated", 21);
}

#[test]
fn guarantees_hold_under_each_fault_on_sentinel_and_cluster() {
    assert_guarantees_hold("--on sentinel,cluster", 35);
}

/// Its waiters poll, so in a debug build it needs a core of its own.
#[test]
fn guarantees_hold_under_each_fault_on_a_quorum() {
    assert_guarantees_hold("--on quorum", 13);
}

#[test]
fn guarantees_hold_under_each_fault_on_postgres() {
    assert_guarantees_hold("--backend postgres", 22);
}

#[test]
fn guarantees_hold_under_server_faults_and_partitions_on_zookeeper() {
    let faults = "kill-leader,kill-follower,stop-leader,partition-worker";
    assert_guarantees_hold(&format!("--backend zookeeper --only {faults}"), 4);
}

#[test]
fn guarantees_hold_when_the_runtime_of_the_sender_task_is_blocked() {
    let report = run_chaos("--on single --only block-runtime --faults 4", 0);
    assert!(parse_counts(&report, "blocked runtimes had a sender task")[0] > 0, "{report}");
}

#[test]
fn checker_detects_lock_that_ignores_lost_lease() {
    // About half of the stops suspend a worker inside a contended body.
    assert_overlap_is_reported(
        "--broken --on single --only stop-worker --faults 16 --pause-ms 200",
    );
}

#[test]
fn checker_detects_postgres_promotion_without_standby_acknowledgements() {
    assert_overlap_is_reported(&format!(
        "--on postgres-standby --only failover --faults 3 --url-parameters replica_acks=0 {LIGHT_LOAD}"
    ));
}

#[test]
fn checker_detects_holder_that_ignores_a_deleted_zookeeper_node() {
    assert_overlap_is_reported(&format!(
        "--broken --on zookeeper --only delete-keys --faults 14 {LIGHT_LOAD}"
    ));
}
