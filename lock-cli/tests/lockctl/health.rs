//! `health`, and the read-only commands on servers that cannot grant a lock.

use serde_json::json;

use crate::fixture::{Fixture, UNAVAILABLE};

#[track_caller]
fn assert_unhealthy(fixture: &Fixture, expected_cause: &str) {
    let output = fixture.run_lockctl(&["health"]).assert_exit_code(UNAVAILABLE);
    assert_eq!(output.assert_stderr_contains(expected_cause).stdout, "");
    let report =
        fixture.run_lockctl(&["health", "--json"]).assert_exit_code(UNAVAILABLE).parse_json();
    assert_eq!(report["healthy"], false);
    assert!(report["error"].as_str().unwrap().contains(expected_cause), "{report}");
}

/// Leaves a lock and a run record with the key `job`.
fn create_fixture_with_job() -> Fixture {
    let fixture = Fixture::new();
    fixture.run_locked("job --tick 1 --min-hold 10m", "true").assert_exit_code(0);
    fixture
}

#[track_caller]
fn assert_job_is_readable(fixture: &Fixture, url: &str) {
    for (command, pointer) in [("list", "/0/key"), ("status", "/key"), ("jobs", "/0/key")] {
        let output = fixture.run_lockctl(&[command, "job", "--json", "--url", url]);
        assert_eq!(output.assert_exit_code(0).parse_json().pointer(pointer).unwrap(), "job");
    }
}

#[test]
fn health_passes_until_the_server_is_down() {
    let fixture = Fixture::new();
    assert_eq!(fixture.run_lockctl(&["health"]).assert_exit_code(0).stdout, "healthy\n");
    let report = fixture.run_lockctl(&["health", "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(report, json!({ "healthy": true, "error": null }));
    fixture.server.kill();
    assert_unhealthy(&fixture, &fixture.server.port().to_string());
}

#[test]
fn evicting_server_is_unhealthy_but_can_be_administered() {
    let fixture = create_fixture_with_job();
    fixture.server.query::<()>(&["CONFIG", "SET", "maxmemory", "1gb"]);
    fixture.server.query::<()>(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]);
    assert_unhealthy(&fixture, "allkeys-lru");
    assert_job_is_readable(&fixture, &fixture.server.url());
    fixture.run_lockctl(&["release", "job"]).assert_exit_code(0);
    fixture.run_lockctl(&["reset", "job"]).assert_exit_code(0);
}

#[test]
fn full_server_is_unhealthy_but_readable() {
    let fixture = create_fixture_with_job();
    fixture.server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_unhealthy(&fixture, "memory");
    assert_job_is_readable(&fixture, &fixture.server.url());
}

#[test]
fn documented_read_only_user_can_read_but_not_release() {
    let fixture = create_fixture_with_job();
    let mut lines = include_str!("../../../docs/cli.md").lines();
    let rule = lines.find(|line| line.starts_with("ACL SETUSER viewer")).unwrap();
    fixture.server.query::<()>(&rule.split(' ').collect::<Vec<_>>());
    let url = format!("redis://viewer:PASSWORD@127.0.0.1:{}", fixture.server.port());
    assert_job_is_readable(&fixture, &url);
    for command in ["release", "reset"] {
        fixture.run_lockctl(&[command, "job", "--url", &url]).assert_exit_code(UNAVAILABLE);
    }
    assert_job_is_readable(&fixture, &url);
}
