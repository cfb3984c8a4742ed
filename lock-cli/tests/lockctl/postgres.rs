//! `lockctl` on PostgreSQL.

use std::process::Command;

use lock_test_support::PostgresServer;

use crate::fixture::{BUSY, CommandOutput, INVALID, LOCKCTL, UNAVAILABLE};

#[test]
fn every_command_works_for_a_role_that_the_printed_schema_names() {
    let server = PostgresServer::start();
    server.query("CREATE ROLE app LOGIN");
    let port = server.port();
    let url = format!("postgres://app:secret@127.0.0.1:{port}/postgres?response_timeout_ms=10000");
    let run_lockctl = |args: &[&str]| {
        let output = CommandOutput::capture(Command::new(LOCKCTL).env("LOCK_URL", &url).args(args));
        assert!(!output.stderr.contains("secret"), "{output:?}");
        output
    };
    let run_job = || run_lockctl(&["run", "job", "--tick", "1", "--", "true"]);
    run_job().assert_exit_code(UNAVAILABLE).assert_stderr_contains("lockctl schema");
    server.query(&run_lockctl(&["schema", "--grant", "app"]).assert_exit_code(0).stdout);

    run_lockctl(&["health"]).assert_exit_code(0);
    run_job().assert_exit_code(0);
    run_job().assert_exit_code(BUSY);
    assert_eq!(run_lockctl(&["jobs", "--json"]).parse_json()[0]["key"], "job");
    run_lockctl(&["reset", "job"]).assert_exit_code(0);
    run_job().assert_exit_code(0);

    run_lockctl(&["run", "k", "--min-hold", "10m", "--", "true"]).assert_exit_code(0);
    assert_eq!(run_lockctl(&["list", "--json"]).parse_json()[0]["key"], "k");
    run_lockctl(&["release", "k"]).assert_exit_code(0);
    run_lockctl(&["status", "k"]).assert_exit_code(1);
    run_lockctl(&["status", &url]).assert_exit_code(INVALID).assert_stderr_contains("--url");
}
