//! The examples that are not web services.

use lock_test_support::{Server, wait_until};

use crate::process::{
    ExampleProcess, assert_one_run_per_period, build_example_command, lock_cpu_intensive_tests,
};

#[test]
fn quickstart_serializes_tasks_on_the_in_memory_backend() {
    let output = ExampleProcess::spawn(&mut build_example_command("quickstart")).wait_for_success();
    let lines: Vec<&str> = output.lines().collect();
    assert!(lines[0].contains("in-memory"));
    assert_eq!(lines.len(), 7);
    for pair in lines[1..].chunks(2) {
        assert_eq!(pair[0].replace("starts on order 7", "is done"), pair[1]);
    }
}

#[test]
fn other_examples_require_redis_url() {
    for name in ["actix", "bank", "fencing", "leader", "orders", "scheduled", "stock"] {
        let mut example = ExampleProcess::spawn(&mut build_example_command(name));
        assert_eq!(example.wait_for_exit().code(), Some(1), "{name}");
        assert!(example.read_output().contains("REDIS_URL"), "{name}");
    }
}

#[test]
fn three_replicas_run_the_scheduled_job_once_per_period() {
    let server = Server::start();
    let replicas = [(); 3].map(|()| ExampleProcess::spawn_with_server(&server, "scheduled", &[]));
    let collect_runs =
        || replicas.iter().flat_map(|r| r.find_lines_with_prefix("period ")).collect::<Vec<_>>();
    for count in 1..=3 {
        wait_until("the job runs again", || collect_runs().len() >= count);
    }
    assert_one_run_per_period(&collect_runs());
}

#[test]
fn transfers_from_three_processes_conserve_the_total() {
    let _serial_guard = lock_cpu_intensive_tests();
    let server = Server::start();
    for bank in [(); 3].map(|()| ExampleProcess::spawn_with_server(&server, "bank", &[])) {
        let output = bank.wait_for_success();
        assert!(output.trim_end().ends_with("total 3000") && !output.starts_with("made 0"));
    }
    let accounts = ["MGET", "example:rent", "example:savings", "example:travel"];
    assert_eq!(server.query::<Vec<u64>>(&accounts).iter().sum::<u64>(), 3000);
}

#[test]
fn leader_that_loses_its_lease_is_reelected_after_its_successor_crashes() {
    let server = Server::start();
    let first = ExampleProcess::spawn_with_server(&server, "leader", &[]);
    first.wait_for_line("elected");
    let mut second = ExampleProcess::spawn_with_server(&server, "leader", &[]);
    second.wait_for_line("following");
    first.wait_for_line("doing");
    assert!(second.find_lines_with_prefix("elected").is_empty());

    let count_follower_lines = || first.find_lines_with_prefix("following").len();
    let initial_count = count_follower_lines();
    first.process.send_signal("STOP");
    second.wait_for_line("elected");
    first.process.send_signal("CONT");
    wait_until("the first replica steps down", || count_follower_lines() > initial_count);
    assert_eq!(first.find_lines_with_prefix("elected").len(), 1);

    second.process.kill();
    wait_until("the first replica is re-elected", || {
        first.find_lines_with_prefix("elected").len() == 2
    });
}

#[test]
fn sqlite_rejects_a_write_with_a_stale_fencing_token() {
    let server = Server::start();
    let output = ExampleProcess::spawn_with_server(&server, "fencing", &[]).wait_for_success();
    let last_words: Vec<&str> = output.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    assert_eq!(last_words, ["accepted", "rejected", "\"new\""]);
}
