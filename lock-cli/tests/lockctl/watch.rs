//! `list --watch`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;

use lock_test_support::{Process, Proxy, wait_until};
use serde_json::Value;

use crate::fixture::{Fixture, INVALID, LOCKCTL, UNAVAILABLE};

#[test]
fn json_stream_follows_changes_and_survives_an_outage() {
    let fixture = Fixture::new();
    let proxy = Proxy::start(fixture.server.port());
    let create_file = |name| File::create(fixture.directory.path().join(name)).unwrap();
    let mut command = fixture.build_command(LOCKCTL);
    command.args(["list", "--watch", "--interval", "100ms", "--json", "--url", &proxy.url()]);
    let _watcher = Process::spawn(command.stdout(create_file("out")).stderr(create_file("errors")));
    let wait_for_lock_count = |expected| {
        wait_until(&format!("the last listing has {expected} locks"), || {
            let output = fixture.read_file("out");
            let last_line = output.split_inclusive('\n').rfind(|line| line.ends_with('\n'));
            last_line.is_some_and(|line| {
                serde_json::from_str::<Vec<Value>>(line).unwrap().len() == expected
            })
        });
    };
    wait_for_lock_count(0);
    fixture.run_locked("a --min-hold 10m", "true").assert_exit_code(0);
    wait_for_lock_count(1);

    proxy.refuse_connections();
    wait_until("the outage is reported", || fixture.read_file("errors").contains("retrying"));
    fixture.run_locked("b --min-hold 10m", "true").assert_exit_code(0);
    proxy.restore();
    wait_for_lock_count(2);
}

#[test]
fn table_is_appended_to_a_pipe_and_redrawn_on_a_terminal() {
    let fixture = Fixture::new();
    let piped = fixture.run_shell(r#""$LOCKCTL" list --watch --interval 100ms | head -n 3"#);
    let [first, "", second] = piped.stdout.lines().collect::<Vec<_>>()[..] else {
        panic!("{piped:?}")
    };
    assert!(first.starts_with("KEY") && first == second, "{piped:?}");

    let (terminal, device) = pty_process::blocking::open().unwrap();
    let mut command = fixture.build_command(LOCKCTL);
    command.args(["list", "--watch", "--interval", "100ms"]);
    let _watcher = Process::spawn(command.stdout(device.as_fd().try_clone_to_owned().unwrap()));
    // Closes this process's descriptors, so that reads fail if the watcher exits.
    drop((command, device));
    let mut lines = BufReader::new(terminal).lines();
    for _ in 0..2 {
        let line = lines.next().unwrap().unwrap();
        assert!(line.starts_with("\x1b[H\x1b[JKEY"), "{line:?}");
    }
}

#[test]
fn invalid_interval_and_initial_outage_are_fatal() {
    let fixture = Fixture::new();
    let output = fixture.run_lockctl(&["list", "--watch", "--interval", "0"]);
    output.assert_exit_code(INVALID).assert_stderr_contains("100ms");
    let output = fixture.run_lockctl(&["list", "--interval", "1s"]);
    output.assert_exit_code(INVALID).assert_stderr_contains("--watch");
    fixture.server.kill();
    fixture.run_lockctl(&["list", "--watch"]).assert_exit_code(UNAVAILABLE);
}
