//! The examples on the other backends, with only `LOCK_URL` changed.

use lock_test_support::{PostgresServer, Server, ZooKeeper};

use crate::process::{ExampleProcess, build_example_command, lock_cpu_intensive_tests};

/// The demo's tests cover `stock`, `orders` and `scheduled`.
fn assert_examples_run(lock_url: &str) {
    let data_server = Server::start();
    let spawn_example = |name| {
        let mut command = build_example_command(name);
        ExampleProcess::spawn(command.env("LOCK_URL", lock_url).env("REDIS_URL", data_server.url()))
    };

    let output = spawn_example("fencing").wait_for_success();
    assert!(output.contains(": rejected\n") && output.ends_with("\"new\"\n"), "{output}");

    for mut bank in ["bank"; 2].map(spawn_example) {
        bank.wait_for_long_run();
        let output = bank.wait_for_success();
        assert!(output.ends_with("total 3000\n") && !output.starts_with("made 0"), "{output}");
    }

    let mut leader = spawn_example("leader");
    leader.wait_for_line("elected");
    let follower = spawn_example("leader");
    follower.wait_for_line("following");
    leader.wait_for_line("doing");
    assert!(follower.find_lines_with_prefix("elected").is_empty());
    leader.process.kill();
    follower.wait_for_line("elected");

    assert_eq!(data_server.query::<Vec<String>>(&["KEYS", "lock:*"]), [""; 0]);
}

#[test]
fn examples_run_on_postgres() {
    let _serial_guard = lock_cpu_intensive_tests();
    let server = PostgresServer::start();
    assert_examples_run(&server.url());
}

#[test]
fn examples_run_on_zookeeper() {
    let _serial_guard = lock_cpu_intensive_tests();
    let server = ZooKeeper::start();
    assert_examples_run(&server.url());
}
