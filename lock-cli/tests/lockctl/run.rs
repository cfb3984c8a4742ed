//! The `run` subcommand: options, the command's environment, and exit codes.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::fixture::{BUSY, Fixture, INVALID, LOCKCTL, LOST, wait_for_exit_code};

#[test]
fn lock_is_held_while_the_command_runs_and_then_released() {
    let fixture = Fixture::new();
    let mut holder = fixture.spawn_holder("job");
    assert!(fixture.is_locked("job"));
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut holder), 0);
    assert!(!fixture.is_locked("job"));
    assert_eq!(fixture.read_file("stderr"), "");
}

#[test]
fn command_exit_code_is_propagated() {
    let fixture = Fixture::new();
    for (script, code) in [("exit 3", 3), ("exit 255", 255), ("kill -KILL $$", 137)] {
        assert_eq!(fixture.run_locked("job", script).assert_exit_code(code).stderr, "");
        assert!(!fixture.is_locked("job"));
    }
}

#[test]
fn spawn_failure_returns_shell_exit_codes() {
    let fixture = Fixture::new();
    fixture
        .run_lockctl(&["run", "job", "--", "./absent"])
        .assert_exit_code(127)
        .assert_stderr_contains("./absent");
    fixture
        .run_lockctl(&["run", "job", "--", "./hold"])
        .assert_exit_code(126)
        .assert_stderr_contains("./hold");
    assert!(!fixture.is_locked("job"));
}

#[test]
fn arguments_and_standard_streams_are_passed_unchanged() {
    let fixture = Fixture::new();
    let output = fixture.run_shell(
        r#"echo in | "$LOCKCTL" run job -- sh -c 'cat; printf "[%s]" "$@" >&2' sh --url "a b" -- ''"#,
    );
    assert_eq!((&*output.stdout, &*output.stderr), ("in\n", "[--url][a b][--][]"));
}

#[cfg(target_os = "linux")]
#[test]
fn command_inherits_no_extra_descriptors_or_signal_state() {
    let fixture = Fixture::new();
    for probe in ["ls /proc/self/fd", "grep -E '^Sig(Blk|Ign)' /proc/self/status"] {
        let direct = fixture.run_shell(probe).assert_exit_code(0);
        let locked =
            fixture.run_shell(&format!(r#""$LOCKCTL" run job -- {probe}"#)).assert_exit_code(0);
        assert_eq!(locked.stdout, direct.stdout);
    }
}

#[test]
fn environment_contains_the_key_and_an_increasing_fencing_token() {
    let fixture = Fixture::new();
    let script = r#"echo $LOCK_KEY $LOCK_FENCE; "$LOCKCTL" status job --json"#;
    let mut previous_fence = 0;
    for _ in 0..3 {
        let stdout = fixture.run_locked("job", script).assert_exit_code(0).stdout;
        let (variables, status) = stdout.split_once('\n').unwrap();
        let status: serde_json::Value = serde_json::from_str(status).unwrap();
        let fence = status["holders"][0]["fence"].as_u64().unwrap();
        assert_eq!(variables, format!("job {fence}"));
        assert!(fence > previous_fence);
        previous_fence = fence;
    }
}

#[test]
fn busy_lock_reports_its_holder_and_skips_the_command() {
    let fixture = Fixture::new();
    let holder = fixture.spawn_holder("job");
    for options in ["job", "job --max-wait-ms 100"] {
        fixture
            .run_locked(options, "echo > ran")
            .assert_exit_code(BUSY)
            .assert_stderr_contains(&holder.pid().to_string());
    }
    assert_eq!(fixture.read_file("ran"), "");
}

#[test]
fn skip_if_busy_prints_nothing_and_exits_with_0() {
    let fixture = Fixture::new();
    fixture.run_locked("job --skip-if-busy", "exit 75").assert_exit_code(75);
    let _holder = fixture.spawn_holder("job");
    let skipped = fixture.run_locked("job --skip-if-busy", "echo ran").assert_exit_code(0);
    assert_eq!((&*skipped.stdout, &*skipped.stderr), ("", ""));
}

#[test]
fn waiter_runs_after_the_holder() {
    let fixture = Fixture::new();
    let _holder = fixture.spawn_holder("job");
    let mut waiter = fixture.spawn_waiter("[ ! -e hold ]");
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut waiter), 0);
}

#[test]
fn lease_is_renewed_while_the_command_runs() {
    let fixture = Fixture::new();
    let mut holder = fixture.spawn_holder("job --expire-s 2");
    sleep(Duration::from_secs(5));
    assert!((1..=2000).contains(&fixture.server.query::<i64>(&["PTTL", "lock:job"])));
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut holder), 0);
}

#[test]
fn min_hold_retains_the_lock_after_a_failed_command() {
    let fixture = Fixture::new();
    fixture.run_locked("job --min-hold-s 600", "exit 3").assert_exit_code(3);
    assert!(fixture.server.query::<i64>(&["TTL", "lock:job"]) > 500);
    fixture.run_locked("job --min-hold-s 600", "true").assert_exit_code(BUSY);
}

#[test]
fn max_hold_terminates_a_hung_command() {
    let fixture = Fixture::new();
    fixture
        .run_locked("job --max-hold-s 1", "sleep 60")
        .assert_exit_code(LOST)
        .assert_stderr_contains("max_hold");
    fixture.run_locked("job --max-wait-ms 10000", "true").assert_exit_code(0);
}

#[test]
fn shared_lock_allows_readers_and_excludes_writers() {
    let fixture = Fixture::new();
    let _reader = fixture.spawn_holder("job --shared");
    fixture.run_locked("job --shared", "true").assert_exit_code(0);
    fixture.run_locked("job", "true").assert_exit_code(BUSY);
}

#[test]
fn permits_limit_concurrent_commands() {
    let fixture = Fixture::new();
    let _holders =
        [fixture.spawn_holder("job --permits 2"), fixture.spawn_holder("job --permits 2")];
    fixture.run_locked("job --permits 2", "true").assert_exit_code(BUSY);
}

#[test]
fn multiple_keys_are_acquired_all_or_nothing_with_a_fencing_token_each() {
    let fixture = Fixture::new();
    let script = format!("echo $LOCK_FENCES > fences; {}", crate::fixture::BLOCK_SCRIPT);
    let _holder = fixture.spawn_locked("c b", &script);
    let fences = fixture.wait_for_file("fences");
    let fence = |key| fixture.get_status(key)["holders"][0]["fence"].clone();
    assert_eq!(fences, format!("{} {}", fence("c"), fence("b")));
    fixture.run_locked("a b", "true").assert_exit_code(BUSY);
    assert!(!fixture.is_locked("a"));
}

#[test]
fn invalid_options_are_reported_by_name_and_skip_the_command() {
    let fixture = Fixture::new();
    for (options, expected_message) in [
        ("job --expire-s 5m", "integer number of seconds"),
        ("job --max-wait-ms soon", "forever"),
        ("job --expire-ms 1", "100"),
        ("job --permits 0", "permits"),
        ("job --shared --permits 2", "--shared"),
        ("job --expire-s 1 --expire-ms 500", "--expire-s"),
        ("job --on-lost ignore", "finish"),
        ("job --expire 5", "with a unit"),
        ("job --max-wait soon", "forever"),
        ("job --expire 1s --expire-ms 500", "--expire-ms"),
        ("job --max-wait 1s --max-wait-ms 500", "--max-wait-ms"),
        ("job --min-hold 1s --min-hold-s 1", "--min-hold-s"),
        ("job --max-hold 1s --max-hold-s 1", "--max-hold-s"),
        ("", "key"),
    ] {
        fixture
            .run_locked(options, "echo > ran")
            .assert_exit_code(INVALID)
            .assert_stderr_contains(expected_message);
    }
    fixture
        .run_lockctl(&["run", "job", "true"])
        .assert_exit_code(INVALID)
        .assert_stderr_contains("-- <COMMAND>");
    assert_eq!(fixture.read_file("ran"), "");
}

#[test]
fn duration_strings_set_their_options() {
    let fixture = Fixture::new();
    let args = ["run", "a", "--expire", " 1h 30m ", "--", LOCKCTL, "status", "a", "--json"];
    let lease_ms = fixture.run_lockctl(&args).parse_json()["time_left_ms"].as_u64().unwrap();
    assert!((5_300_000..=5_400_000).contains(&lease_ms), "{lease_ms}");

    fixture.run_locked("b --min-hold 1d", "true").assert_exit_code(0);
    assert!(fixture.server.get_ttl_ms("lock:b") > 86_000_000);
    fixture.run_locked("c --max-hold 1500ms", "sleep 60").assert_exit_code(LOST);

    let start = Instant::now();
    fixture.run_locked("b --max-wait 500ms", "true").assert_exit_code(BUSY);
    assert!(start.elapsed() >= Duration::from_millis(500));
}

#[test]
fn option_values_ignore_case_and_surrounding_whitespace() {
    let options = ["--max-wait-ms", " Forever ", "--expire-s", " 5", "--on-lost", " FINISH"];
    let counts = ["--permits", " 3", "--grace-ms", "5 "];
    let args = [&["run", "job"], &options[..], &counts, &["--", "true"]].concat();
    Fixture::new().run_lockctl(&args).assert_exit_code(0);
}

#[test]
fn usage_error_redacts_passwords_and_escapes_control_characters() {
    let fixture = Fixture::new();
    for argument in ["redis://:hunter2@127.0.0.1:1", "\u{9b}2J\rhunter"] {
        let stderr = fixture
            .run_lockctl(&["status", "job", argument])
            .assert_exit_code(INVALID)
            .stderr
            .clone();
        assert!(stderr.starts_with("error:") && !stderr.contains("hunter2"), "{stderr}");
        assert!(!stderr.replace('\n', "").contains(char::is_control), "{stderr:?}");
    }
}
