//! Server selection and connection errors.

use lock_test_support::{Deployment, Proxy, Server, wait_until};

use crate::fixture::{BUSY, Fixture, INVALID, UNAVAILABLE, wait_for_exit_code};

#[test]
fn url_precedence_is_flag_then_redis_lock_url_then_redis_url() {
    let (fixture, other) = (Fixture::new(), Server::start());
    let _holder = fixture.spawn_holder("job");
    let other = other.url();
    for (script, code) in [
        (format!(r#""$LOCKCTL" --url {other} status job"#), 1),
        (format!(r#""$LOCKCTL" status job --url {other}"#), 1),
        (format!(r#"REDIS_URL={other} "$LOCKCTL" status job"#), 0),
        (format!(r#"LOCK_URL={other} "$LOCKCTL" status job"#), 1),
        (format!(r#"unset REDIS_LOCK_URL; REDIS_URL={other} "$LOCKCTL" status job"#), 1),
    ] {
        fixture.run_shell(&script).assert_exit_code(code);
    }
}

#[test]
fn missing_url_error_lists_the_flag_and_variable() {
    let output =
        Fixture::new().run_shell(r#"unset REDIS_LOCK_URL; "$LOCKCTL" run job -- echo ran"#);
    assert_eq!(
        output
            .assert_exit_code(INVALID)
            .assert_stderr_contains("REDIS_LOCK_URL")
            .assert_stderr_contains("--url")
            .stdout,
        ""
    );
}

#[test]
fn in_memory_backend_is_rejected() {
    let output = Fixture::new().run_locked("job --url memory://", "echo ran");
    assert_eq!(output.assert_exit_code(INVALID).assert_stderr_contains("memory://").stdout, "");
}

#[test]
fn outage_is_not_reported_as_busy() {
    let fixture = Fixture::new();
    fixture.server.kill();
    let output = fixture.run_locked("job --skip-if-busy", "echo ran").assert_exit_code(UNAVAILABLE);
    assert_eq!(output.assert_stderr_contains(&fixture.server.port().to_string()).stdout, "");
    fixture.run_lockctl(&["status", "job"]).assert_exit_code(UNAVAILABLE);
}

#[test]
fn max_wait_covers_an_outage_at_startup() {
    let fixture = Fixture::new();
    let proxy = Proxy::start(fixture.server.port());
    proxy.refuse_connections();
    let options = format!("job --max-wait-ms forever --url {}", proxy.url());
    let mut waiter = fixture.spawn_locked(&options, "echo > ran");
    wait_until("lockctl has retried the connection", || proxy.accepted_connection_count() > 5);
    proxy.restore();
    assert_eq!((wait_for_exit_code(&mut waiter), &*fixture.read_file("ran")), (0, "\n"));
}

#[test]
fn failed_release_is_retried_before_exit() {
    let fixture = Fixture::new();
    let url = format!("{}?response_timeout_ms=20000", fixture.server.url());
    let mut holder = fixture.spawn_holder(&format!("job --expire-s 3600 --url {url}"));
    let set_permission = |rule| fixture.server.query::<()>(&["ACL", "SETUSER", "default", rule]);
    set_permission("-@scripting");
    fixture.unblock_commands();
    let get_error_stats = || fixture.server.query::<String>(&["INFO", "errorstats"]);
    wait_until("the release is rejected", || get_error_stats().contains("NOPERM"));
    set_permission("+@all");
    assert_eq!(wait_for_exit_code(&mut holder), 0);
    assert!(!fixture.is_locked("job"));
}

#[test]
fn passwords_are_never_printed() {
    let fixture = Fixture::with_server(Server::start_with(&["--requirepass", "right"]));
    let url = format!("redis://:hunter2@127.0.0.1:{}", fixture.server.port());
    for (script, code) in [
        (format!(r#""$LOCKCTL" list --url {url}"#), UNAVAILABLE),
        (format!(r#""$LOCKCTL" list --url {url}?misspelt=1"#), INVALID),
        (format!(r#"REDIS_LOCK_URL={url} "$LOCKCTL" --help"#), 0),
        (format!(r#""$LOCKCTL" status {url}"#), INVALID),
        (format!(r#""$LOCKCTL" list {url}"#), INVALID),
        (format!(r#""$LOCKCTL" release --all {url}"#), INVALID),
    ] {
        let output = fixture.run_shell(&script).assert_exit_code(code);
        assert!(!format!("{output:?}").contains("hunter2"), "{output:?}");
    }
}

#[test]
fn multiple_urls_form_a_quorum_that_tolerates_one_failure() {
    let (fixture, quorum) = (Fixture::new(), Deployment::quorum());
    quorum.nodes()[0].kill();
    let options = format!("job --url {}", quorum.urls().join(" --url "));
    let mut holder = fixture.spawn_holder(&options);
    for server in &quorum.nodes()[1..] {
        assert!(server.query::<bool>(&["EXISTS", "lock:job"]));
    }
    let urls = quorum.urls().join(" ");
    fixture
        .run_shell(&format!(r#"REDIS_LOCK_URL="{urls}" "$LOCKCTL" run job -- true"#))
        .assert_exit_code(BUSY);
    fixture.unblock_commands();
    assert_eq!(wait_for_exit_code(&mut holder), 0);
    quorum.nodes()[1].kill();
    fixture.run_locked(&options, "true").assert_exit_code(UNAVAILABLE);
}

#[test]
fn urls_before_and_after_the_subcommand_are_merged() {
    let (fixture, down) = (Fixture::new(), Server::start());
    down.kill();
    let (up, down) = (fixture.server.url(), down.url());
    for (before, after) in [(&up, &down), (&down, &up)] {
        let args = ["--url", before, "run", "job", "--url", after, "--", "true"];
        fixture.run_lockctl(&args).assert_exit_code(UNAVAILABLE);
    }
}

#[test]
fn url_without_its_flag_is_rejected_as_a_key() {
    let (fixture, quorum) = (Fixture::new(), Deployment::quorum());
    let options = format!("job --url {}", quorum.urls().join(" "));
    assert_eq!(
        fixture
            .run_locked(&options, "echo ran")
            .assert_exit_code(INVALID)
            .assert_stderr_contains("--url")
            .stdout,
        ""
    );
    fixture.run_locked("https://example.com/page", "true").assert_exit_code(0);
}

#[test]
fn tls_sentinel_and_cluster_urls_are_supported() {
    let fixture = Fixture::new();
    for deployment in [Deployment::tls(), Deployment::sentinel(), Deployment::cluster()] {
        let url = &deployment.urls()[0];
        let script = format!(r#""$LOCKCTL" list --json --url '{url}'"#);
        let listed = fixture.run_locked(&format!("job --url {url}"), &script).assert_exit_code(0);
        assert_eq!(listed.parse_json()[0]["key"], "job");
    }
}
