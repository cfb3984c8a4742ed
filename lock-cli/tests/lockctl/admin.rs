//! `list`, `status` and `release`.

use std::io;

use lock_core::Locks;
use serde_json::{Value, json};

use crate::fixture::{
    BUSY, CommandOutput, Fixture, INVALID, LOCKCTL, LOST, parse_table, wait_for_exit_code,
};

fn list_keys(fixture: &Fixture, prefix: &str) -> Vec<Value> {
    let listed = fixture.run_lockctl(&["list", prefix, "--json"]).assert_exit_code(0).parse_json();
    listed.as_array().unwrap().iter().map(|lock| lock["key"].clone()).collect()
}

#[test]
fn table_shows_holder_age_time_left_and_waiters() {
    let fixture = Fixture::new();
    let holder = fixture.spawn_holder("job --expire-s 630");
    let _waiter = fixture.spawn_waiter("true");
    let fence = fixture.get_status("job")["holders"][0]["fence"].to_string();
    let host = fixture.run_shell("uname -n").stdout;
    for args in [&["list"][..], &["status", "job"]] {
        let output = fixture.run_lockctl(args).assert_exit_code(0);
        let [header, row] = &parse_table(&output)[..] else { panic!("{output:?}") };
        assert_eq!(
            header.join(","),
            "KEY,MODE,HOST,PID,FENCE,AGE,TIME LEFT,WAITERS,STATE,IDENTITY"
        );
        assert_eq!(row[..5], ["job", "exclusive", host.trim(), &holder.pid().to_string(), &fence]);
        assert!(humantime::parse_duration(row[5]).unwrap().as_secs() < 60, "{row:?}");
        assert!(row[6].starts_with("10m"), "{row:?}");
        assert_eq!(row[7..], ["1", "running", "-"]);
    }
}

#[test]
fn table_has_one_row_per_semaphore_holder() {
    let fixture = Fixture::new();
    let holders =
        [fixture.spawn_holder("job --permits 3"), fixture.spawn_holder("job --permits 3")];
    let output = fixture.run_lockctl(&["list"]);
    let rows = parse_table(&output);
    assert_eq!(rows.len(), 3);
    for holder in holders {
        let pid = holder.pid().to_string();
        assert!(rows.iter().any(|row| row[1] == "permits(3)" && row[3] == pid), "{rows:?}");
    }
}

#[test]
fn json_has_every_documented_field() {
    let fixture = Fixture::new();
    let holder = fixture.spawn_holder("job --permits 3");
    let mut lock = fixture.get_status("job");
    for pointer in ["/age_ms", "/time_left_ms", "/holders/0/age_ms", "/holders/0/time_left_ms"] {
        assert!(lock.pointer_mut(pointer).unwrap().take().as_u64().unwrap() <= 30_000);
    }
    assert!(lock["holders"][0]["fence"].take().is_u64());
    assert!(lock["holders"][0]["host"].take().is_string());
    let expected = json!({
        "key": "job", "mode": "permits", "permits": 3, "waiters": 0,
        "age_ms": null, "time_left_ms": null,
        "holders": [{
            "host": null, "pid": holder.pid(), "fence": null, "count": 1,
            "age_ms": null, "time_left_ms": null, "finished": false, "identity": null,
        }],
    });
    assert_eq!(lock, expected);
}

#[test]
fn status_of_a_free_lock_exits_with_1_and_prints_json_null() {
    let fixture = Fixture::new();
    assert_eq!(fixture.run_lockctl(&["status", "job"]).assert_exit_code(1).stdout, "job is free\n");
    assert_eq!(
        fixture.run_lockctl(&["status", "job", "--json"]).assert_exit_code(1).stdout,
        "null\n"
    );
    assert_eq!(fixture.run_lockctl(&["list", "--json"]).assert_exit_code(0).stdout, "[]\n");
}

#[test]
fn list_is_sorted_and_matches_the_prefix_literally() {
    let fixture = Fixture::new();
    let _holder = fixture.spawn_holder("b ab a*x");
    assert_eq!(list_keys(&fixture, ""), ["a*x", "ab", "b"]);
    assert_eq!(list_keys(&fixture, "a*"), ["a*x"]);
}

#[test]
fn control_characters_in_keys_are_escaped() {
    let fixture = Fixture::new();
    let key = "a\x1b[2J\n\t\x7f\u{9b}z";
    let _holder = fixture.spawn_holder(key);
    assert_eq!(list_keys(&fixture, ""), [key]);
    let table = fixture.run_lockctl(&["list"]);
    assert_eq!(parse_table(&table)[1][0], r"a\u{1b}[2J\n\t\u{7f}\u{9b}z");
    for output in [
        table,
        fixture.run_lockctl(&["status", key, "--json"]).assert_exit_code(0),
        fixture.run_locked(key, "true").assert_exit_code(BUSY),
        fixture.run_lockctl(&["release", "--all", key]).assert_exit_code(1),
        fixture.run_lockctl(&["status", "\x1b[2J"]).assert_exit_code(1),
        fixture.run_lockctl(&["release", "\x1b[2J"]).assert_exit_code(1),
    ] {
        let printed = format!("{}{}", output.stdout, output.stderr);
        assert!(printed.contains("[2J"), "{output:?}");
        assert!(!printed.contains(|c: char| c.is_control() && c != '\n'), "{output:?}");
    }
}

#[test]
fn min_hold_of_a_finished_command_is_not_shown_as_running() {
    let fixture = Fixture::new();
    let mut holder = fixture.spawn_holder("job --min-hold 10m");
    assert_eq!(fixture.get_status("job")["holders"][0]["finished"], false);
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut holder), 0);
    assert_eq!(fixture.get_status("job")["holders"][0]["finished"], true);
    let status = fixture.run_lockctl(&["status", "job"]).assert_exit_code(0);
    assert_eq!(parse_table(&status)[1][8], "finished");
}

#[test]
fn holder_identity_is_shown_escaped() {
    let fixture = Fixture::new();
    let locks = Locks::builder(fixture.server.url()).connect_blocking().unwrap();
    let identity = "pod-7\u{202e}";
    let _guard = locks.lock("job").identity(identity).acquire_blocking().unwrap();
    assert_eq!(fixture.get_status("job")["holders"][0]["identity"], identity);
    assert_eq!(parse_table(&fixture.run_lockctl(&["list"]))[1][9], r"pod-7\u{202e}");
}

fn create_closed_pipe() -> io::PipeWriter {
    io::pipe().unwrap().1
}

#[test]
fn closed_pipe_does_not_panic_or_change_the_exit_code() {
    let fixture = Fixture::new();
    let _holder = fixture.spawn_holder("job");
    for (args, code) in [
        ("list", 0),
        ("list --json", 0),
        ("list --watch", 0),
        ("completions bash", 0),
        ("status free", 1),
        ("--help", 0),
    ] {
        let mut command = fixture.build_command(LOCKCTL);
        let output =
            CommandOutput::capture(command.args(args.split(' ')).stdout(create_closed_pipe()));
        assert_eq!(output.assert_exit_code(code).stderr, "");
    }
    let mut busy = fixture.build_command(LOCKCTL);
    CommandOutput::capture(busy.args(["run", "job", "--", "true"]).stderr(create_closed_pipe()))
        .assert_exit_code(BUSY);
}

#[test]
fn command_terminated_by_sigpipe_releases_the_lock() {
    let fixture = Fixture::new();
    let mut command = fixture.build_command(LOCKCTL);
    CommandOutput::capture(command.args(["run", "job", "--", "yes"]).stdout(create_closed_pipe()))
        .assert_exit_code(141);
    assert!(!fixture.is_locked("job"));
}

#[cfg(target_os = "linux")]
#[test]
fn stdout_write_error_is_reported() {
    let output = Fixture::new().run_shell(r#""$LOCKCTL" list > /dev/full"#);
    output.assert_exit_code(crate::fixture::SYSTEM).assert_stderr_contains("os error 28");
}

#[test]
fn release_frees_the_lock_and_terminates_its_holder() {
    let fixture = Fixture::new();
    let mut holder = fixture.spawn_holder("job --expire-s 600");
    assert_eq!(
        fixture.run_lockctl(&["release", "job"]).assert_exit_code(0).stdout,
        "released 1 lock\n"
    );
    assert!(!fixture.is_locked("job"));
    assert_eq!(wait_for_exit_code(&mut holder), LOST);
    let second_release = fixture
        .run_lockctl(&["release", "job", "--json"])
        .assert_exit_code(1)
        .assert_stderr_contains("not held");
    assert_eq!(second_release.parse_json(), json!({ "released": 0 }));
}

#[test]
fn foreign_value_is_shown_and_never_released() {
    let fixture = Fixture::new();
    fixture.server.query::<()>(&["SET", "lock:job", "foreign_value"]);
    let status = fixture.run_lockctl(&["status", "job"]).assert_exit_code(0);
    assert_eq!(
        parse_table(&status)[1],
        ["job", "foreign", "-", "-", "-", "-", "no expiry", "0", "-", "-"]
    );
    fixture
        .run_lockctl(&["release", "job"])
        .assert_exit_code(1)
        .assert_stderr_contains("another program");
    fixture.run_lockctl(&["release", "--all", "--yes"]).assert_exit_code(0);
    assert_eq!(fixture.server.query::<String>(&["GET", "lock:job"]), "foreign_value");
}

#[test]
fn release_all_requires_confirmation() {
    let fixture = Fixture::new();
    let _holder = fixture.spawn_holder("a b");
    for answer in ["true", "echo", "echo n", "echo yellow", r"printf '\377\n'"] {
        let output = fixture.run_shell(&format!(r#"{answer} | "$LOCKCTL" release --all"#));
        output
            .assert_exit_code(1)
            .assert_stderr_contains("2 locks")
            .assert_stderr_contains("--yes");
    }
    fixture.run_lockctl(&["release"]).assert_exit_code(INVALID);
    fixture
        .run_shell(r#""$LOCKCTL" release --all "$UNSET" --yes"#)
        .assert_exit_code(INVALID)
        .assert_stderr_contains("empty");
    assert_eq!(list_keys(&fixture, ""), ["a", "b"]);
}

#[test]
fn release_all_frees_only_keys_with_the_prefix() {
    let fixture = Fixture::new();
    let _holders = ["a:1 a:2", "b:1", "c:1"].map(|keys| fixture.spawn_holder(keys));
    let forced =
        fixture.run_lockctl(&["release", "--all", "a:", "--yes", "--json"]).assert_exit_code(0);
    assert_eq!((forced.parse_json(), &*forced.stderr), (json!({ "released": 2 }), ""));
    fixture.run_shell(r#"echo ' Yes ' | "$LOCKCTL" release --all b:"#).assert_exit_code(0);
    assert_eq!(
        fixture.run_lockctl(&["release", "--all", "d:"]).assert_exit_code(0).stdout,
        "released 0 locks\n"
    );
    assert_eq!(list_keys(&fixture, ""), ["c:1"]);
}
