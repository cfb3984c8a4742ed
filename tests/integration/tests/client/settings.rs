//! Accepted and rejected URLs and builder settings.

use lock_core::Builder;
use lock_test_support::reserve_unused_port;

use fixtures::*;

const PASSWORD: &str = "hunter2";

/// Returns the Redis keys that holding `k` creates.
fn list_created_keys(server: &Server, builder: Builder) -> Vec<String> {
    server.query::<()>(&["FLUSHALL"]);
    let locks = builder.connect_blocking().unwrap();
    let guard = locks.try_lock("k").acquire_blocking().unwrap();
    let keys = server.query(&["KEYS", "*k"]);
    guard.release_blocking().unwrap();
    keys
}

#[test]
fn url_variants_are_accepted() {
    let server = Server::start();
    let address = format!("127.0.0.1:{}", server.port());
    for url in [
        format!("redis://{address}/"),
        format!("redis://{address}/0"),
        format!("  redis://{address}\n"),
        format!("\"redis://{address}\""),
        format!(" 'redis://{address}/0' "),
        format!("redis://{address}?family=0&client_name=web&socket_timeout=5&protocol=3"),
        format!("REDIS://{address}"),
        format!("valkey://{address}"),
        format!("redis://{address}?allow_eviction=TRUE&response_timeout_ms=5000"),
        format!("unix://{}", server.socket_path().display()),
        format!("unix://{} ?db= 0&", server.socket_path().display()),
    ] {
        assert_eq!(list_created_keys(&server, Locks::builder(&url)), ["lock:k"], "{url}");
    }
}

#[test]
fn builder_prefix_overrides_url_prefix() {
    let server = Server::start();
    let builder = || Locks::builder(format!("{}?prefix=my%20shop:", server.url()));
    assert_eq!(list_created_keys(&server, builder()), ["my shop:k"]);
    assert_eq!(list_created_keys(&server, builder().prefix("app:")), ["app:k"]);
}

#[test]
fn databases_are_isolated() {
    let server = Server::start();
    let _guards = [0, 3].map(|database| {
        let locks = Locks::builder(format!("{}/{database}", server.url()));
        locks.connect_blocking().unwrap().try_lock("k").acquire_blocking().unwrap()
    });
    assert_contains(server.query::<String>(&["INFO", "keyspace"]), "db3:keys=2");
}

#[test]
fn nonexistent_database_is_invalid() {
    let server = Server::start();
    let locks = Locks::builder(format!("{}/99", server.url()));
    assert_contains(assert_fails(locks.connect_blocking(), Invalid), "database");
}

#[test]
fn percent_encoded_password_is_decoded() {
    let server = Server::start_with(&["--requirepass", "p@ss/w,rd?#"]);
    let url = server.url().replace("//", "//:p%40ss%2Fw%2Crd%3F%23@");
    assert_eq!(list_created_keys(&server, Locks::builder(url)), ["lock:k"]);
}

#[test]
fn in_memory_backends_are_isolated() {
    let from_url = || Locks::builder("memory://").connect_blocking().unwrap();
    let stores = [Locks::in_memory(), Locks::in_memory(), from_url(), from_url()];
    let guards = stores.map(|locks| locks.try_lock("k").acquire_blocking());
    assert!(guards.iter().all(Result::is_ok));
}

#[test]
fn invalid_url_error_names_cause_and_omits_password() {
    let address = format!("user:{PASSWORD}@127.0.0.1:{}", reserve_unused_port());
    for (url, expected_text) in [
        (String::new(), "redis://"),
        (address.clone(), "redis://"),
        ("cache:6379".into(), "redis://host:6379"),
        (format!("cache:6380,password={PASSWORD},ssl=True"), "rediss://:secret@host:6380"),
        (format!("redis://user:{PASSWORD}#x@127.0.0.1"), "%25"),
        (format!("redis://{address}?ssl_cert_reqs=none"), "ssl_cert_reqs"),
        (format!("http://{address}"), "redis://"),
        (format!("redis://user:{PASSWORD}@"), "host"),
        (format!("redis://{address}99"), "port"),
        (format!("redis://{address}/first"), "database"),
        (format!("redis://{address}?prefx=shop:"), "prefix"),
        (format!("redis://{address}?allow_eviction=maybe"), "allow_eviction"),
        (format!("redis://{address}?replica_acks=-1"), "replica_acks"),
        (format!("redis://{address}?response_timeout_ms=soon"), "response_timeout"),
        (format!("redis://{address}?response_timeout_ms=0"), "timeout"),
        (format!("redis://{address}?pasword={PASSWORD}"), "pasword"),
        (format!("redis://{address}?sentinel_password=x&{PASSWORD}"), "percent-encode"),
        (format!("unix:///tmp/socket?pass=x&{PASSWORD}=y"), "percent-encode"),
        (format!("redis://127.0.0.1?prefix=a:,redis://{address}?prefix=a:"), "several URLs"),
        (format!("redis://127.0.0.1?prefix=a: redis://{address}"), "several URLs"),
        (format!("redis://{address}?prefix"), "name=value"),
        (format!("redis://{address}?password:{PASSWORD}"), "name=value"),
        (format!("redis://{address}?prefix=a:?pass={PASSWORD}"), "name=value"),
        (format!("redis+cluster://127.0.0.1,password={PASSWORD}"), "name=value"),
        (format!("unix:///tmp/socket&pass={PASSWORD}"), "name=value"),
        (format!("redis://{address}?prefix=a&PREFIX=b"), "twice"),
        ("unix:///tmp/socket?db=1&db=2".into(), "twice"),
        (format!("redis+sentinel://{address}"), "name"),
        (format!("redis+cluster://{address}/3"), "database"),
        (format!("rediss://{address}?ca_cert=/no/such/file"), "ca_cert"),
    ] {
        let builder = Locks::builder(&url);
        let debug_output = format!("{builder:?}");
        let error = assert_fails(builder.connect_lazy(), Invalid);
        assert_contains(&error, expected_text);
        assert!(!format!("{debug_output} {error} {error:?}").contains(PASSWORD), "{url}");
    }
}

#[test]
fn unescaped_password_is_omitted_from_error() {
    let port = reserve_unused_port();
    for separator in ['/', '?', '#', ' ', ','] {
        let url = format!("redis://user:{PASSWORD}{separator}{PASSWORD}@127.0.0.1:{port}");
        let error = Locks::builder(url).connect_blocking().unwrap_err();
        assert!(!format!("{error} {error:?}").contains(PASSWORD), "{error}");
    }
}

#[test]
fn quorum_requires_distinct_servers() {
    let url = format!("redis://127.0.0.1:{}", reserve_unused_port());
    for urls in [vec![], vec![&url, &url, &url]] {
        assert_fails(Builder::quorum(urls).connect_lazy(), Invalid);
    }
}

#[test]
fn connection_error_names_address_and_omits_password() {
    let address = format!("127.0.0.1:{}", reserve_unused_port());
    let builder = || Locks::builder(format!("redis://user:{PASSWORD}@{address}"));
    let lazy = builder().connect_lazy().unwrap();
    for error in [
        assert_fails(builder().connect_blocking(), Unavailable),
        assert_fails(lazy.try_lock("k").acquire_blocking(), Unavailable),
    ] {
        assert_contains(&error, &address);
        assert!(!format!("{lazy:?} {error} {error:?}").contains(PASSWORD));
    }
}

#[apply(with_proxy)]
async fn response_timeout_is_configurable(fixture: ProxyFixture) {
    fixture.proxy.black_hole();
    let (start, timeout) = (Instant::now(), RESPONSE_TIMEOUT + secs(1));
    let by_url = Locks::builder(format!("{}?response_timeout_ms=3000", fixture.proxy.url()));
    let by_builder = Locks::builder(fixture.proxy.url()).response_timeout(timeout);
    join_all([by_url, by_builder].map(async |builder| {
        assert_fails(builder.connect().await, Unavailable);
        assert_elapsed(start, timeout - OBSERVATION_PERIOD);
    }))
    .await;
}
