//! A locked function that returns `()` reports skipped and failed runs, and resolves its client.

use fixtures::create_command;
use lock_test_support::Server;

use crate::support::has_lock;

/// Runs `src/bin/job.rs`, and returns its stdout and stderr.
fn run_job(environment: &[(&str, &str)], arguments: &[&str]) -> (String, String) {
    let output = create_command("lock-test-job", environment).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (text(output.stdout), text(output.stderr))
}

/// Returns the level of the first line in `log` that contains `message`.
fn find_level<'a>(log: &'a str, message: &str) -> Option<&'a str> {
    let line = log.lines().find(|line| line.contains(message))?;
    line.split_whitespace().next()
}

#[test]
fn skipped_job_logs_debug_or_warning_after_waiting() {
    let server = Server::start();
    let url = server.url();
    let environment = [("REDIS_URL", url.as_str())];
    assert_eq!(run_job(&environment, &[]), ("ran\n".into(), String::new()));
    assert_eq!(run_job(&environment, &[]), (String::new(), String::new()));
    let (log, _) = run_job(&environment, &["log"]);
    assert_eq!(find_level(&log, "job skipped"), Some("DEBUG"), "{log}");
    let (log, _) = run_job(&environment, &["log", "wait"]);
    assert_eq!(find_level(&log, "job skipped"), Some("WARN"), "{log}");
}

#[test]
fn job_that_has_already_run_logs_debug_despite_max_wait() {
    let server = Server::start();
    let environment = [("REDIS_URL", &*server.url())];
    assert_eq!(run_job(&environment, &["tick"]).0, "ran\n");
    let (log, _) = run_job(&environment, &["tick", "log"]);
    assert_eq!(find_level(&log, "job skipped"), Some("DEBUG"), "{log}");
}

#[test]
fn failed_job_logs_error_or_writes_to_stderr() {
    let server = Server::start_with(&["--requirepass", "right"]);
    let url = format!("redis://:hunter2@127.0.0.1:{}", server.port());
    let environment = [("REDIS_LOCK_URL", url.as_str())];
    let (log, stderr) = run_job(&environment, &["log"]);
    assert_eq!(find_level(&log, "job failed"), Some("ERROR"), "{log}");
    assert_eq!(stderr, "");
    let (stdout, stderr) = run_job(&environment, &[]);
    assert_eq!(stdout, "");
    assert!(stderr.contains(r#""job""#) && stderr.contains("unavailable"), "{stderr}");
    assert!(!log.contains("hunter2") && !stderr.contains("hunter2"));
}

#[test]
fn missing_client_error_names_key_and_configuration() {
    let (stdout, stderr) = run_job(&[], &[]);
    assert_eq!(stdout, "");
    for substring in [r#""job""#, "set_global", "REDIS_LOCK_URL"] {
        assert!(stderr.contains(substring), "{stderr}");
    }
}

#[test]
fn global_client_overrides_redis_lock_url_which_overrides_redis_url() {
    let (lock_server, general_server) = (Server::start(), Server::start());
    let urls = (lock_server.url(), general_server.url());
    let environment = [("REDIS_LOCK_URL", &*urls.0), ("REDIS_URL", &*urls.1)];
    assert_eq!(run_job(&environment, &["global"]).0, "ran\n");
    assert!(!has_lock(&lock_server, "job"));
    assert_eq!(run_job(&environment, &[]).0, "ran\n");
    assert!(has_lock(&lock_server, "job") && !has_lock(&general_server, "job"));
}
