//! Duplicated and delayed requests, and lost replies.

use fixtures::*;

async fn assert_retry_is_idempotent(fixture: &ProxyFixture, request: Request) {
    fixture.drop_next_reply();
    let acquire = poll_and_spawn(request.expire(LONG_LEASE));
    fixture.wait_until_stored().await;
    fixture.proxy.close_connections();
    let guard = await_guard(acquire).await;

    let holders = fixture.other_client.inspect("k").await.unwrap().unwrap().holders;
    assert_eq!(Vec::from_iter(holders.iter().map(|holder| holder.count)), [1]);
    guard.release().await.unwrap();
    assert!(!fixture.has_lock());
}

#[apply(with_proxy)]
async fn try_lock_retry_after_lost_reply_is_idempotent(fixture: ProxyFixture) {
    assert_retry_is_idempotent(&fixture, fixture.client.try_lock("k")).await;
}

#[apply(with_proxy)]
async fn shared_retry_after_lost_reply_is_idempotent(fixture: ProxyFixture) {
    assert_retry_is_idempotent(&fixture, fixture.client.lock("k").shared()).await;
}

#[apply(with_proxy)]
async fn permit_retry_after_lost_reply_is_idempotent(fixture: ProxyFixture) {
    assert_retry_is_idempotent(&fixture, fixture.client.lock("k").permits(2)).await;
}

#[apply(with_proxy)]
async fn try_lock_without_reply_is_unavailable_and_cleaned_up(fixture: ProxyFixture) {
    fixture.drop_next_reply();
    let attempt = poll_and_spawn(fixture.client.try_lock("k").expire(LONG_LEASE));
    fixture.wait_until_stored().await;
    assert_fails(await_with_timeout(attempt).await.unwrap(), Unavailable);
    fixture.wait_until_removed().await;
}

#[apply(with_proxy)]
async fn retried_release_reports_no_loss_and_preserves_next_holder(fixture: ProxyFixture) {
    let guard = fixture.client.lock("k").await.unwrap();
    fixture.drop_next_reply();
    let release = poll_and_spawn(guard.release());
    let successor = await_with_timeout(fixture.other_client.lock("k")).await.unwrap();

    let retry = fixture.count_requests();
    fixture.proxy.close_connections();
    await_with_timeout(release).await.unwrap().unwrap();
    wait_until_triggered(&retry).await;
    sleep(OBSERVATION_PERIOD).await;
    successor.release().await.unwrap();
}

#[apply(with_proxy)]
async fn delayed_release_preserves_next_local_holder(fixture: ProxyFixture) {
    let guard = fixture.client.lock("k").await.unwrap();
    let next = poll_and_spawn(fixture.client.lock("k"));
    let delayed = fixture.intercept_next_request();
    drop(guard);
    wait_until_triggered(&delayed).await;
    fixture.proxy.close_connections();
    let next = await_guard(next).await;

    deliver_and_observe(&delayed).await;
    let info = fixture.other_client.inspect("k").await.unwrap().unwrap();
    assert_eq!(info.holders[0].fence, next.fence());
    next.release().await.unwrap();
}

#[apply(with_proxy)]
async fn release_after_lease_expiry_preserves_body_result(fixture: ProxyFixture) {
    let guard = fixture.client.lock("k").expire(SHORT_LEASE).await.unwrap();
    fixture.proxy.stall();
    let call = poll_and_spawn(guard.run(async { 7 }));
    fixture.wait_until_removed().await;
    fixture.proxy.resume();
    assert_eq!(await_with_timeout(call).await.unwrap().unwrap(), 7);
}

#[apply(with_proxy)]
async fn renewal_after_release_does_not_recreate_lock(fixture: ProxyFixture) {
    let guard = fixture.client.lock("k").expire(2 * SHORT_LEASE).await.unwrap();
    let delayed = fixture.intercept_next_request();
    wait_until_triggered(&delayed).await;
    fixture.proxy.close_connections();
    guard.release().await.unwrap();
    fixture.wait_until_removed().await;
    deliver_and_observe(&delayed).await;
    assert!(!fixture.has_lock());
}

#[apply(with_proxy)]
async fn renewal_racing_own_release_is_not_loss(fixture: ProxyFixture) {
    let guard = fixture.client.lock("k").expire(2 * SHORT_LEASE).await.unwrap();
    let delayed = fixture.intercept_next_request();
    wait_until("a second connection renews", || delayed.match_count() > 1);
    sleep(ms(50)).await;

    // The renewal's not-found reply arrives before the reply to the release.
    fixture.proxy.delay_replies(3 * OBSERVATION_PERIOD);
    let release = poll_and_spawn(guard.release());
    fixture.wait_until_removed().await;
    sleep(ms(50)).await;
    fixture.proxy.delay_replies(Duration::ZERO);
    delayed.deliver();
    await_with_timeout(release).await.unwrap().unwrap();
}

#[apply(with_proxy)]
async fn renewal_after_release_does_not_extend_min_hold(fixture: ProxyFixture) {
    let start = Instant::now();
    let request = fixture.client.lock("k").expire(LONG_LEASE).min_hold(2 * SHORT_LEASE);
    let guard = request.await.unwrap();
    let delayed = fixture.intercept_next_request();
    fixture.proxy.close_connections();
    wait_until_triggered(&delayed).await;
    fixture.proxy.close_connections();
    guard.release().await.unwrap();
    deliver_and_observe(&delayed).await;
    fixture.wait_until_removed().await;
    assert_elapsed(start, 2 * SHORT_LEASE);
}

#[apply(with_proxy)]
async fn call_cancelled_before_reply_leaves_no_lock(fixture: ProxyFixture) {
    let request = fixture.client.lock("k").min_hold(LONG_LEASE);
    let call = fixture.start_with_stalled_reply(request.run(fail_if_run())).await;
    assert!(fixture.has_lock());
    drop(call);
    fixture.proxy.resume();
    fixture.wait_until_removed().await;
}

/// Cancels an intercepted acquire, and waits until its cleanup has run on another connection.
async fn reorder_acquire_after_cleanup(fixture: &ProxyFixture) -> lock_test_support::FaultHandle {
    let delayed = fixture.intercept_next_request();
    let call = poll_once(fixture.client.lock("k").expire(LONG_LEASE).run(fail_if_run()));
    wait_until_triggered(&delayed).await;
    let before = fixture.count_script_calls();
    drop(call);
    fixture.proxy.close_connections();
    wait_until("the cleanup has run", || fixture.count_script_calls() > before);
    delayed
}

#[apply(with_proxy)]
async fn acquire_arriving_after_first_cleanup_is_removed(fixture: ProxyFixture) {
    let delayed = reorder_acquire_after_cleanup(&fixture).await;
    deliver_and_observe(&delayed).await;
    fixture.wait_until_removed().await;
}

#[apply(with_proxy)]
async fn acquire_arriving_after_final_cleanup_is_rejected(fixture: ProxyFixture) {
    let delayed = reorder_acquire_after_cleanup(&fixture).await;
    sleep(RESPONSE_TIMEOUT + secs(1)).await;
    let before = fixture.count_script_calls();
    delayed.deliver();
    wait_until("the acquire has run", || fixture.count_script_calls() > before);
    assert!(!fixture.has_lock());
}

#[apply(with_proxy)]
async fn try_lock_does_not_reuse_earlier_busy_reply(fixture: ProxyFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let early = fixture.start_with_stalled_reply(fixture.client.try_lock("k")).await;
    guard.release().await.unwrap();
    let delayed = poll_and_spawn(fixture.client.try_lock("k"));
    fixture.proxy.resume();
    assert_fails(await_with_timeout(early).await, Busy);
    let _guard = await_guard(delayed).await;
}

#[apply(with_proxy)]
async fn delayed_force_release_preserves_later_holder(fixture: ProxyFixture) {
    let target = fixture.other_client.lock("k").await.unwrap();
    let admin_client = fixture.client.clone();
    let force = async move { admin_client.force_release("k").await };
    let force = fixture.start_with_stalled_reply(force).await;
    target.release().await.unwrap();
    let successor = fixture.other_client.lock("k").await.unwrap();
    fixture.proxy.resume();
    await_with_timeout(force).await.unwrap();
    assert!(fixture.has_lock());
    successor.release().await.unwrap();
}
