//! An unresponsive, stopped or rejecting server yields `Unavailable` in bounded time, never `Busy`.

use lock_test_support::reserve_unused_port;

use fixtures::*;

#[apply(with_proxy)]
async fn unresponsive_server_is_unavailable_after_response_timeout_then_recovers(
    fixture: ProxyFixture,
) {
    fixture.proxy.black_hole();
    let start = Instant::now();
    let call = |max_wait| fixture.client.lock("k").max_wait(max_wait).run(fail_if_run());
    for result in join_all([Duration::ZERO, ms(500)].map(call)).await {
        assert_eq!(assert_fails(result, Unavailable).key(), "k");
    }
    assert_within_bound(start.elapsed(), RESPONSE_TIMEOUT);

    fixture.proxy.restore();
    let next = fixture.client.lock("k").max_wait(TEST_TIMEOUT);
    next.run(async {}).await.unwrap();
}

#[apply(with_proxy)]
async fn admin_calls_time_out_on_unresponsive_server(fixture: ProxyFixture) {
    let _guard = fixture.client.lock("k").await.unwrap();
    fixture.proxy.black_hole();
    let locks = &fixture.client;
    let calls = [
        locks.inspect("k").map(Result::err).boxed(),
        locks.list("").map(Result::err).boxed(),
        locks.force_release("k").map(Result::err).boxed(),
        locks.force_release_all("").map(Result::err).boxed(),
    ];
    let (errors, ()) =
        await_with_timeout(async { tokio::join!(join_all(calls), locks.shutdown()) }).await;
    for error in errors {
        assert_eq!(error.unwrap().kind(), Unavailable);
    }
}

#[apply(with_proxy)]
async fn stopped_server_is_unavailable_until_restart(fixture: ProxyFixture) {
    fixture.server.kill();
    assert_fails(fixture.other_client.try_lock("k").run(fail_if_run()).await, Unavailable);
    fixture.server.restart();
    for locks in [&fixture.client, &fixture.other_client] {
        locks.try_lock("k").run(async {}).await.unwrap();
    }
}

#[apply(with_proxy)]
async fn idle_connection_close_does_not_fail_next_call(fixture: ProxyFixture) {
    for _ in 0..5 {
        fixture.proxy.close_connections();
        fixture.client.try_lock("k").run(async {}).await.unwrap();
    }
}

#[apply(with_proxy)]
async fn wait_that_ends_during_outage_is_unavailable(fixture: ProxyFixture) {
    let _guard = fixture.other_client.lock("k").await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock("k").max_wait(secs(4)));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    fixture.proxy.black_hole();
    assert_fails(await_with_timeout(waiter).await.unwrap(), Unavailable);
}

#[apply(with_proxy)]
async fn restart_notifies_holder_and_admits_waiter(fixture: ProxyFixture) {
    let holder = fixture.other_client.lock("k").expire(LONG_LEASE).await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    fixture.server.kill();
    sleep(RESPONSE_TIMEOUT + OBSERVATION_PERIOD).await;
    fixture.server.restart();
    assert!(await_guard(waiter).await.fence() > holder.fence());
    await_with_timeout(holder.lost()).await;
}

#[apply(with_proxy)]
async fn completed_body_returns_value_when_server_is_unreachable(fixture: ProxyFixture) {
    let black_holed = async {
        fixture.proxy.black_hole();
        7
    };
    assert_eq!(await_with_timeout(fixture.client.lock("a").run(black_holed)).await.unwrap(), 7);
    let killed = async {
        fixture.server.kill();
        7
    };
    assert_eq!(await_with_timeout(fixture.other_client.lock("b").run(killed)).await.unwrap(), 7);
}

#[apply(with_proxy)]
async fn failed_release_is_retried_after_recovery(fixture: ProxyFixture) {
    let guard = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    fixture.proxy.refuse_connections();
    guard.release().await.unwrap();
    assert!(fixture.has_lock());
    fixture.proxy.restore();
    fixture.wait_until_removed().await;
}

#[apply(with_proxy)]
async fn wrong_password_fails_unbounded_wait(fixture: ProxyFixture) {
    fixture.server.apply_acl(&["ACL", "SETUSER", "app", "on", ">right", "~*", "&*", "+@all"]);
    let url = fixture.server.url().replace("//", "//app:hunter2@");
    let locks = Locks::builder(&url).connect_lazy().unwrap();
    let errors = [
        assert_fails(Locks::connect(&url).await, Unavailable),
        assert_fails(await_with_timeout(locks.lock("k").run(fail_if_run())).await, Unavailable),
    ];
    let formatted = format!("{errors:?} {} {} {locks:?}", errors[0], errors[1]);
    assert!(!formatted.contains("hunter2"), "{formatted}");
}

#[apply(with_proxy)]
async fn demoted_server_is_unavailable_for_stored_key(fixture: ProxyFixture) {
    let _guard = fixture.other_client.lock("k").await.unwrap();
    fixture.execute(&["REPLICAOF", "127.0.0.1", &reserve_unused_port().to_string()]);
    assert_fails(fixture.client.try_lock("k").await, Unavailable);
}

#[apply(with_proxy)]
async fn script_is_reloaded_after_flush_for_each_operation(fixture: ProxyFixture) {
    let flush = || fixture.execute(&["SCRIPT", "FLUSH"]);
    flush();
    let guard = fixture.client.try_lock("k").expire(SHORT_LEASE).await.unwrap();
    flush();
    sleep(SHORT_LEASE + OBSERVATION_PERIOD).await;
    flush();
    guard.release().await.unwrap();
    assert!(!fixture.has_lock());
}

#[apply(with_proxy)]
async fn multi_key_call_returns_at_max_wait_despite_stalled_cleanup(fixture: ProxyFixture) {
    let max_wait = secs(4);
    let locks = Locks::builder(fixture.proxy.url()).response_timeout(max_wait);
    let locks = locks.connect().await.unwrap();
    let _blocker = fixture.other_client.lock("z").await.unwrap();
    let start = Instant::now();
    let call = poll_and_spawn(locks.lock_all(["k", "z"]).max_wait(max_wait));
    wait_for_waiters(&fixture.other_client, "z", 1).await;
    let release = fixture.intercept_next_request();
    assert_fails(call.await.unwrap(), Busy);
    assert_elapsed(start, max_wait);
    wait_until_triggered(&release).await;
}

#[apply(with_proxy)]
async fn deletion_is_detected_once_a_dropped_notification_connection_is_replaced(
    fixture: ProxyFixture,
) {
    fixture.proxy.black_hole();
    fixture.proxy.restore();
    let start = Instant::now();
    // A request that gets no response makes the next one replace the main connection first.
    let _unanswered = poll_and_spawn(fixture.client.try_lock("other"));
    sleep(RESPONSE_TIMEOUT / 2 + ms(100)).await;
    let guard = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    fixture.delete_lock();
    await_with_timeout(guard.lost()).await;
    assert_within_bound(start.elapsed(), ms(3_500));
}

#[apply(with_proxy)]
async fn admin_call_outlasts_a_connection_that_closes_under_it(fixture: ProxyFixture) {
    let _guard = fixture.other_client.lock("k").expire(LONG_LEASE).await.unwrap();
    let builder = Locks::builder(fixture.proxy.url()).response_timeout(TEST_TIMEOUT);
    let locks = builder.connect().await.unwrap();
    let fault = fixture.intercept_next_request();
    let inspection = poll_and_spawn(async move { locks.inspect("k").await });
    wait_until_triggered(&fault).await;
    fixture.proxy.close_connections();
    assert!(await_with_timeout(inspection).await.unwrap().unwrap().is_some());
}
