//! The URL, credentials and the range of leases.

use std::error::Error;

use fixtures::*;
use lock_core::Credentials;
use lock_test_support::reserve_unused_port;

use crate::fixture::*;

#[track_caller]
fn assert_has_no_password(error: &LockError) {
    let sources = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    let text = String::from_iter(sources.map(|error| format!("{error} {error:?}")));
    assert!(!text.contains(":sec") && !text.contains("ret1"), "{text}");
}

#[tokio::test]
async fn job_with_a_period_below_the_shortest_lease_runs_and_renews() {
    let _test_guard = exclude_other_tests();
    let zookeeper =
        ZooKeeper::start_with(&ZooKeeperOptions { tick_time: secs(2), ..Default::default() });
    let locks = connect(&zookeeper.url()).await;
    let build_job = || locks.try_lock("job").once_per(secs(3));
    assert_fails(await_with_timeout(build_job().expire(secs(2)).run(async {})).await, Invalid);
    await_with_timeout(build_job().run(tokio::time::sleep(secs(4)))).await.unwrap();
    let run = locks.fetch_last_run("job").await.unwrap().unwrap();
    assert_eq!(run.outcome, lock_core::RunOutcome::Succeeded);
}

#[tokio::test]
async fn lease_outside_the_session_range_is_invalid_and_names_it() {
    let _test_guard = exclude_other_tests();
    // ZooKeeper's default range.
    let zookeeper = ZooKeeper::start_with(&ZooKeeperOptions {
        tick_time: secs(2),
        config_lines: vec!["maxSessionTimeout=-1".into()],
        ..Default::default()
    });
    assert_eq!(zookeeper.list_children("/"), ["zookeeper"]);
    // The first three probes for the minimum get no response, which must not change the range.
    let proxy = Proxy::start(zookeeper.servers()[0].port());
    proxy.black_hole();
    let url = format!("zookeeper://127.0.0.1:{}", proxy.port());
    let (locks, ()) = tokio::join!(connect(&url), async {
        wait_until_async("the third probe connects", async || {
            proxy.accepted_connection_count() >= 3
        })
        .await;
        proxy.restore();
    });
    for lease in [ms(100), ms(3_999), ms(36_001), LONG_LEASE] {
        let call = await_with_timeout(locks.lock("k").expire(lease).run(fail_if_run()));
        let error = assert_fails(call.await, Invalid);
        assert_contains(&error, "from 4s to 36s");
        assert_contains(&error, "maxSessionTimeout is 40s");
    }
    assert_eq!(zookeeper.list_children("/"), ["zookeeper"]);
    for request in
        [locks.lock("k"), locks.lock("k").expire(secs(4)), locks.lock("k").expire(secs(36))]
    {
        request.run(async {}).await.unwrap();
    }
}

#[test]
fn redis_settings_are_invalid_and_name_both() {
    let url = format!("zookeeper://127.0.0.1:{}", reserve_unused_port());
    let provide = || async { Ok::<_, std::io::Error>(Credentials::from_password("secret1")) };
    for (builder, name) in [
        (Locks::builder(&url).allow_eviction(), "allow_eviction"),
        (Locks::builder(&url).replica_acks(1), "replica_acks"),
        (Locks::builder(&url).ca_cert("pem"), "ca_cert"),
        (Locks::builder(&url).credentials_provider(provide), "credentials_provider"),
        (Locks::builder(format!("{url}?Replica_Acks=1")), "replica_acks"),
        (Locks::builder(format!("{url}?sentinel_password=secret1")), "sentinel_password"),
        (Locks::builder(format!("{url}#insecure")), "#insecure"),
    ] {
        let error = assert_fails(builder.connect_lazy(), Invalid);
        assert_contains(&error, name);
        assert_contains(&error, "ZooKeeper");
        assert!(!error.to_string().contains("secret1"), "{error}");
    }
}

#[tokio::test]
async fn no_error_contains_the_password() {
    let address = format!("127.0.0.1:{}", reserve_unused_port());
    for credentials in ["app:sec/ret1", "app:sec?ret1", "app:sec#ret1", "app:sec,ret1/", "secret1"]
    {
        let builder = Locks::builder(format!("zookeeper://{credentials}@{address}"));
        assert_has_no_password(&assert_fails(builder.connect_lazy(), Invalid));
    }
    for location in ["app:secret1", "app:secret1@", "app:secret1@127.0.0.1:port"] {
        let builder = Locks::builder(format!("zookeeper://{location}"));
        assert_has_no_password(&assert_fails(builder.connect_lazy(), Invalid));
    }
    let builder = Locks::builder(format!("zookeeper://app:secret1@{address}"));
    let error = assert_fails(builder.connect().await, Unavailable);
    assert_contains(&error, &address);
    assert_has_no_password(&error);
}

#[tokio::test]
async fn credentials_protect_the_nodes() {
    // Creates the parent of the chroots with an open ACL.
    Fixture::new().connect().await;
    let fixture = Fixture::new();
    let build_url = |credentials| fixture.build_url().replace("://", &format!("://{credentials}"));
    let locks = connect(&build_url("app:p%40ss@")).await;
    let guard = locks.lock("k").await.unwrap();
    assert_busy(connect(&build_url("app:p@ss@")).await.lock("k")).await;
    for credentials in ["app:secret1@", ""] {
        let builder = Locks::builder(build_url(credentials)).response_timeout(TEST_TIMEOUT);
        let other_locks = builder.connect_lazy().unwrap();
        let call = await_with_timeout(other_locks.lock("k").run(fail_if_run())).await;
        let error = assert_fails(call, Unavailable);
        assert_contains(&error, "ACL");
        assert_has_no_password(&error);
        assert_fails(other_locks.force_release("k").await, Unavailable);
        assert_fails(other_locks.check_health().await, Unavailable);
    }
    guard.release().await.unwrap();
}

#[tokio::test]
async fn url_may_have_spaces_capitals_and_unreachable_servers() {
    let fixture = Fixture::new();
    let (address, chroot) = (fixture.zookeeper.connection_string(), &fixture.chroot);
    let url = format!(" ZooKeeper://127.0.0.1:{}, {address}{chroot}/ ", reserve_unused_port());
    let _guard = connect(&url).await.lock("k").await.unwrap();
    assert_eq!(fixture.list_entries("lock:k").len(), 1);
}

#[test]
fn new_client_is_invalid_in_a_forked_child() {
    let url = Fixture::new().build_url() + "&response_timeout_ms=10000";
    let worker = Worker::start(&["fork", "new_client"], &[("LOCK_URL", &url)]);
    worker.expect_line("child: Invalid");
    worker.expect_line("ok");
}
