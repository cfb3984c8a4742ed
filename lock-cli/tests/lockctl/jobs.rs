//! `run --once-per` and `--tick`, `jobs` and `reset`.

use lock_test_support::wait_until;
use serde_json::{Value, json};

use crate::fixture::{BUSY, Fixture, INVALID, LOST, parse_table, wait_for_exit_code};

fn get_last_run(fixture: &Fixture) -> Value {
    fixture.run_lockctl(&["jobs", "--json"]).assert_exit_code(0).parse_json()[0].clone()
}

#[test]
fn command_runs_once_per_period_until_it_is_reset() {
    let fixture = Fixture::new();
    let options = "job --once-per 366d";
    assert_eq!(fixture.run_locked(options, "echo ran").assert_exit_code(0).stdout, "ran\n");
    assert!(!fixture.is_locked("job"));
    assert_eq!(fixture.run_locked(options, "echo ran").assert_exit_code(BUSY).stdout, "");
    let skipped = fixture.run_locked(&format!("{options} --skip-if-busy"), "echo ran");
    assert_eq!((skipped.code, &*skipped.stdout, &*skipped.stderr), (0, "", ""));

    assert_eq!(fixture.run_lockctl(&["reset", "job"]).assert_exit_code(0).stdout, "reset job\n");
    let repeated = fixture.run_lockctl(&["reset", "job", "--json"]).assert_exit_code(1);
    let repeated = repeated.assert_stderr_contains("no run record");
    assert_eq!(repeated.parse_json(), json!({ "reset": false }));
    assert_eq!(fixture.run_locked(options, "echo ran").assert_exit_code(0).stdout, "ran\n");
}

#[test]
fn command_runs_only_for_a_greater_tick() {
    let fixture = Fixture::new();
    for (tick, code) in [(0, 0), (0, BUSY), (7, 0), (6, BUSY), (8, 0)] {
        fixture.run_locked(&format!("job --tick {tick}"), "true").assert_exit_code(code);
    }
    assert_eq!(get_last_run(&fixture)["tick"], 8);
}

#[test]
fn failed_run_is_repeated_only_with_retry_failed() {
    let fixture = Fixture::new();
    fixture.run_locked("a --tick 1", "exit 3").assert_exit_code(3);
    fixture.run_locked("a --tick 1", "true").assert_exit_code(BUSY);
    for (script, code) in [("exit 3", 3), ("kill -KILL $$", 137), ("true", 0), ("true", BUSY)] {
        fixture.run_locked("b --tick 1 --retry-failed", script).assert_exit_code(code);
    }
}

#[test]
fn command_that_cannot_start_does_not_consume_its_tick() {
    let fixture = Fixture::new();
    fixture.run_lockctl(&["run", "job", "--tick", "1", "--", "./missing"]).assert_exit_code(127);
    assert_eq!(get_last_run(&fixture), Value::Null);
    // The same code from a command that started does consume it.
    fixture.run_locked("job --tick 1", "exit 127").assert_exit_code(127);
    fixture.run_locked("job --tick 1", "true").assert_exit_code(BUSY);
}

#[test]
fn revoked_run_is_abandoned() {
    let fixture = Fixture::new();
    let mut holder = fixture.spawn_holder("job --tick 1");
    let run = get_last_run(&fixture);
    assert_eq!((&run["outcome"], &run["pid"]), (&json!("running"), &json!(holder.pid())));
    fixture.run_lockctl(&["release", "job"]).assert_exit_code(0);
    assert_eq!(wait_for_exit_code(&mut holder), LOST);
    assert_eq!(get_last_run(&fixture)["outcome"], "abandoned");
}

#[test]
fn job_with_the_shortest_period_runs_and_becomes_overdue() {
    let fixture = Fixture::new();
    // The default lease is 1 s here, which a loaded machine may lose.
    wait_until("a run succeeds", || fixture.run_locked("job --once-per 1s", "true").code == 0);
    wait_until("the job is overdue", || get_last_run(&fixture)["overdue"] == true);
    assert_eq!(parse_table(&fixture.run_lockctl(&["jobs"]))[1][9], "yes");
}

#[test]
fn json_has_every_documented_field() {
    let fixture = Fixture::new();
    fixture.run_locked("job --once-per 366d", "true").assert_exit_code(0);
    let mut run = get_last_run(&fixture);
    let times = ["period_start", "started_at", "ended_at", "last_success_at"]
        .map(|name| humantime::parse_rfc3339(run[name].take().as_str().unwrap()).unwrap());
    assert!(times[..3].is_sorted() && times[1] <= times[3], "{times:?}");
    assert!(run["host"].take().is_string() && run["pid"].take().is_u64());
    let expected = json!({
        "key": "job", "period_ms": 366 * 86_400_000_u64, "period_start": null, "tick": null,
        "started_at": null, "ended_at": null, "host": null, "pid": null,
        "outcome": "succeeded", "exit_code": 0, "last_success_at": null, "overdue": false,
    });
    assert_eq!(run, expected);
}

#[test]
fn table_is_filtered_by_prefix_and_escapes_keys() {
    let fixture = Fixture::new();
    fixture.run_locked("a\x1b[2J --tick 5", "exit 3").assert_exit_code(3);
    fixture.run_locked("b --once-per 1d", "true").assert_exit_code(0);
    let output = fixture.run_lockctl(&["jobs", "a"]).assert_exit_code(0);
    let [header, row] = &parse_table(&output)[..] else { panic!("{output:?}") };
    assert_eq!(
        header.join(","),
        "KEY,SCHEDULE,LAST RUN,DURATION,HOST,PID,OUTCOME,EXIT CODE,LAST SUCCESS,OVERDUE"
    );
    assert_eq!(row[..2], [r"a\u{1b}[2J", "tick 5"]);
    assert_eq!(row[6..], ["failed", "3", "-", "no"]);
    assert_eq!(parse_table(&fixture.run_lockctl(&["jobs"]))[2][..2], ["b", "every 1day"]);
    assert_eq!(fixture.run_lockctl(&["reset", "a\x1b[2J"]).stdout, "reset a\\u{1b}[2J\n");
}

#[test]
fn invalid_schedule_is_reported_and_records_nothing() {
    let fixture = Fixture::new();
    for (options, expected_message) in [
        ("job --once-per 500ms", "500"),
        ("job --once-per 367d", "366"),
        ("job --once-per daily", "daily"),
        ("job --tick -1", "non-negative"),
        ("job --once-per 1h --tick 1", "--tick"),
        ("job --retry-failed", "--once-per"),
        ("job --once-per 1h --shared", "exclusive"),
        ("job --tick 1 --permits 2", "exclusive"),
        ("a b --once-per 1h", "key"),
    ] {
        let output = fixture.run_locked(options, "echo ran").assert_exit_code(INVALID);
        assert_eq!(output.assert_stderr_contains(expected_message).stdout, "");
    }
    assert_eq!(get_last_run(&fixture), Value::Null);
}
