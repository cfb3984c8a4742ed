//! A release hands the lock to the next waiter, even if the notification is lost, late or stale.

use fixtures::*;

/// A substring of every message that the server pushes to a subscriber.
const PUSH_PATTERN: &str = "message";

/// Returns a guard of `other_client`, and a request of `client` queued behind it.
async fn hold_with_waiter(
    fixture: &ProxyFixture,
) -> (Guard, tokio::task::JoinHandle<Result<Guard, LockError>>) {
    let guard = fixture.other_client.lock("k").expire(LONG_LEASE).await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    (guard, waiter)
}

#[apply(with_proxy)]
async fn waiter_acquires_on_notification_without_round_trip(fixture: ProxyFixture) {
    let (guard, waiter) = hold_with_waiter(&fixture).await;
    // A waiter defers the notification while a recheck is in flight, so release right after one.
    wait_until_triggered(&fixture.count_requests()).await;
    fixture.proxy.delay_requests(LONG_LEASE);
    guard.release().await.unwrap();
    assert!(!await_guard(waiter).await.is_lost());
}

#[apply(with_proxy)]
async fn stall_after_handoff_preserves_lease(fixture: ProxyFixture) {
    let (guard, waiter) = hold_with_waiter(&fixture).await;
    guard.release().await.unwrap();
    let guard = await_guard(waiter).await;
    fixture.proxy.stall();
    assert!(guard.time_left() > secs(20));
    assert_fails(fixture.other_client.lock("k").max_wait(secs(3)).await, Busy);
    assert!(!guard.is_lost());
}

#[apply(with_proxy)]
async fn min_hold_is_confirmed_before_body_starts_after_handoff(fixture: ProxyFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock("k").expire(secs(5)).min_hold(secs(20)));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    let requests = fixture.intercept_next_request();
    guard.release().await.unwrap();
    sleep(OBSERVATION_PERIOD).await;
    assert!(!waiter.is_finished());

    requests.deliver();
    let _guard = await_guard(waiter).await;
    let info = fixture.other_client.inspect("k").await.unwrap().unwrap();
    assert!(info.time_left.unwrap() > secs(10));
}

#[apply(with_proxy)]
async fn release_before_subscription_is_detected(fixture: ProxyFixture) {
    assert_mean_within_bound(RECHECK_INTERVAL, async || {
        let guard = fixture.other_client.lock("k").expire(LONG_LEASE).await.unwrap();
        let subscription = fixture.proxy.intercept_request("SUBSCRIBE");
        let new_client = Locks::builder(fixture.proxy.url()).connect_lazy().unwrap();
        let waiter = poll_and_spawn(new_client.lock("k"));
        wait_until_triggered(&subscription).await;
        wait_for_waiters(&fixture.other_client, "k", 1).await;
        let start = Instant::now();
        guard.release().await.unwrap();
        subscription.deliver();
        let guard = await_guard(waiter).await;
        let elapsed = start.elapsed();
        guard.release().await.unwrap();
        elapsed
    })
    .await;
}

#[apply(with_proxy)]
async fn waiter_acquires_and_resubscribes_after_subscription_is_killed(fixture: ProxyFixture) {
    assert_mean_within_bound(RECHECK_INTERVAL, async || {
        let (guard, waiter) = hold_with_waiter(&fixture).await;
        assert!(fixture.server.query::<u8>(&["CLIENT", "KILL", "TYPE", "pubsub"]) > 0);
        let start = Instant::now();
        guard.release().await.unwrap();
        let guard = await_guard(waiter).await;
        let elapsed = start.elapsed();
        wait_until("a client resubscribes", || {
            !fixture.server.query::<Vec<String>>(&["PUBSUB", "CHANNELS"]).is_empty()
        });
        guard.release().await.unwrap();
        elapsed
    })
    .await;
}

#[apply(with_proxy)]
async fn lost_notification_is_recovered_and_ignored_when_delivered_late(fixture: ProxyFixture) {
    let (guard, waiter) = hold_with_waiter(&fixture).await;
    let stale = fixture.proxy.intercept_reply(PUSH_PATTERN);
    guard.release().await.unwrap();
    await_guard(waiter).await.release().await.unwrap();

    let (guard, waiter) = hold_with_waiter(&fixture).await;
    deliver_and_observe(&stale).await;
    assert!(!waiter.is_finished());
    guard.release().await.unwrap();
    let _guard = await_guard(waiter).await;
}

#[apply(with_proxy)]
async fn notification_for_earlier_queue_entry_is_ignored(fixture: ProxyFixture) {
    let (guard, waiter) = hold_with_waiter(&fixture).await;
    let (stale, requests) =
        (fixture.proxy.intercept_reply(PUSH_PATTERN), fixture.intercept_next_request());
    wait_until_triggered(&requests).await;
    guard.release().await.unwrap();
    fixture.delete_lock();
    let guard = fixture.other_client.lock("k").await.unwrap();
    requests.deliver();
    wait_for_waiters(&fixture.other_client, "k", 1).await;

    deliver_and_observe(&stale).await;
    assert!(!waiter.is_finished());
    guard.release().await.unwrap();
    let _guard = await_guard(waiter).await;
}

#[apply(with_proxy)]
async fn waiter_suspended_during_handoff_ignores_stale_notification(fixture: ProxyFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let waiter = fixture.spawn_worker(&["expire=3000"]);
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    waiter.process.send_signal("STOP");
    guard.release().await.unwrap();
    let guard = await_with_timeout(fixture.other_client.lock("k")).await.unwrap();

    waiter.process.send_signal("CONT");
    waiter.expect_no_output(secs(1));
    guard.release().await.unwrap();
    waiter.expect_line("entered");
}
