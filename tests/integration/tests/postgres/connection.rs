//! URLs and credentials.

use std::error::Error;
use std::sync::Mutex;

use fixtures::*;
use lock_core::{Builder, Credentials};
use lock_test_support::reserve_unused_port;

use super::support::*;

fn start_with_password(password: &str) -> PostgresServer {
    let server = PostgresServer::start();
    server.query(&format!(
        "CREATE ROLE password_users; \
         CREATE ROLE app LOGIN SUPERUSER PASSWORD '{password}' IN ROLE password_users"
    ));
    server
}

#[track_caller]
fn assert_no_secret(error: &LockError) {
    let text = format!("{error} {error:?} {:?}", error.source()).to_lowercase();
    assert!(!text.contains("secret"), "{text}");
}

#[tokio::test]
async fn libpq_forms_of_a_url_reach_the_same_lock() {
    let server = start_with_password("p@ss w+rd/");
    let (port, unused_port) = (server.port(), reserve_unused_port());
    let directory = server.dir().display().to_string();
    let _guard = connect(&server.url()).await.lock("k").await.unwrap();
    for url in [
        format!(" \"PostgreSQL://app:p%40ss%20w+rd%2F@127.0.0.1:{port}/postgres\"\n"),
        format!("postgres://app:p@ss%20w+rd/@127.0.0.1:{port}/postgres?SSLMODE=Disable"),
        format!(
            "postgres://?host=127.0.0.1&port={port}&user=app&password=p@ss%20w+rd/&dbname=postgres\
             &pgbouncer=true&gssencmode=prefer"
        ),
        format!("postgres://postgres@name.invalid:{port}?hostaddr=127.0.0.1"),
        format!("postgres://postgres@127.0.0.1?port={port}"),
        format!("postgres://postgres@127.0.0.1:{unused_port},127.0.0.1:{port}/postgres"),
        format!("postgres://postgres@/postgres?host=127.0.0.1,127.0.0.1&port={unused_port},{port}"),
        format!("postgres://postgres@/postgres?host={directory}&port={port}&sslmode=require"),
        format!("postgres://postgres@{}:{port}/postgres", directory.replace('/', "%2F")),
        format!(
            "{}?connect_timeout=5&application_name=shop&target_session_attrs=read-write\
             &keepalives_count=3&gssencmode=disable&pgbouncer=true&prefix=lock:",
            server.url()
        ),
    ] {
        let locks = try_connect(&url).await.unwrap_or_else(|error| panic!("{url}: {error}"));
        assert_busy(locks.lock("k")).await;
    }
}

#[tokio::test]
async fn host_that_hangs_is_skipped() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    proxy.black_hole();
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", proxy.port(), server.port());
    connect_with_default_timeout(&format!("postgres://postgres@{hosts}/postgres")).await;
    assert!(proxy.accepted_connection_count() > 0);
}

#[tokio::test]
async fn invalid_settings_name_their_cause_and_no_password() {
    let host = format!("127.0.0.1:{}", reserve_unused_port());
    let url = format!("postgres://app:secret@{host}/db");
    for (url, cause) in [
        (format!("{url}?allow_eviction=true"), "PostgreSQL does not support `allow_eviction`"),
        (format!("{url}?sentinel_password=secret"), "PostgreSQL does not support `sentinel_pass"),
        (format!("{url}?sslmode=always"), "`sslmode` must be"),
        (format!("{url}?sslrootcert=/missing"), "readable file"),
        (format!("{url}?target_session_attrs=standby"), "need the primary"),
        (format!("{url}?sslcrl=list.pem"), "sslcrl"),
        (format!("{url}?connect_timeout=soon"), "connect_timeout"),
        (format!("{url}?prefix={}", "p".repeat(1025)), "1,024 bytes"),
        (format!("{url}?port=1,2"), "different numbers"),
        ("postgres:///db".into(), "no host"),
        ("postgres://app:secret/db".into(), "port"),
        (format!("postgres://app:a?secret@{host}/db"), "percent-encode"),
        (format!("postgres://app:a#secret@{host}/db"), "percent-encode"),
        (format!("postgres://{host}/db?password=a&secret=b"), "percent-encode"),
    ] {
        let error = assert_fails(Locks::builder(&url).connect_lazy(), Invalid);
        assert_contains(&error, cause);
        assert_no_secret(&error);
    }
    let evicting = Locks::builder(&url).allow_eviction().connect_lazy();
    assert_contains(assert_fails(evicting, Invalid), "allow_eviction");
    let quorum = Builder::quorum([&url, &url, &url]).connect_lazy();
    assert_contains(assert_fails(quorum, Invalid), "postgres:// cannot be a member of a quorum");
}

#[tokio::test]
async fn connection_errors_name_their_cause_and_no_password() {
    let server = start_with_password("secret");
    let (port, unused_port) = (server.port(), reserve_unused_port());
    for (url, kind, cause) in [
        (build_url("app:wrong-secret", port), Unavailable, "password authentication failed"),
        (build_url("app", port), Unavailable, "password missing"),
        (build_url("app:secret", port) + "2", Invalid, "\"postgres2\" does not exist"),
        (build_url("app:secret", port) + "?sslmode=require", Unavailable, "not support TLS"),
        (build_url("app:secret", unused_port), Unavailable, "refused"),
    ] {
        let error = assert_fails(try_connect(&url).await, kind);
        assert_contains(&error, cause);
        assert_no_secret(&error);
    }
    // A wrong password ends even a call that may wait.
    let locks = Locks::builder(build_url("app:wrong", port)).connect_lazy().unwrap();
    assert_fails(await_with_timeout(locks.lock("k").max_wait(LONG_LEASE)).await, Unavailable);
}

#[tokio::test]
async fn credentials_provider_is_called_for_each_connection() {
    let server = start_with_password("first");
    let password = Arc::new(Mutex::new("first"));
    let provided = Arc::clone(&password);
    let builder = Locks::builder(build_url("other:wrong", server.port()));
    let builder = builder.response_timeout(TEST_TIMEOUT / 2).credentials_provider(move || {
        let credentials = Credentials::new("app", *provided.lock().unwrap());
        async { Ok::<_, std::io::Error>(credentials) }
    });
    let locks = builder.connect().await.unwrap();
    let guard = locks.lock("k").await.unwrap();
    server.query("ALTER ROLE app PASSWORD 'second'");
    *password.lock().unwrap() = "second";
    server.query(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE usename = 'app'",
    );
    guard.release().await.unwrap();
    assert!(!has_record(&server));
}
