//! How the loss of a lease is reported to its holder.

use std::future::poll_fn;
use std::task::Poll;

use lock_core::current;

use fixtures::*;

#[apply(on_all_backends)]
async fn loss_cancels_body(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let call = tokio::spawn(fixture.client.lock("order:7").run(tracker.run_for(LONG_LEASE)));
    tracker.wait_for_entry().await;
    fixture.force_release("order:7").await;
    let error = assert_fails(await_with_timeout(call).await.unwrap(), Lost);
    assert_eq!((error.key(), error.body_completed()), ("order:7", false));
    assert_contains(error, "order:7");
    assert_eq!(tracker.active_count(), 0);
}

#[apply(on_all_backends)]
async fn body_is_not_polled_after_loss(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").await.unwrap();
    let (lease, polls) = (guard.lease(), ConcurrencyTracker::default());
    let call = poll_once(guard.run(poll_fn({
        let polls = polls.clone();
        move |_| {
            polls.enter();
            Poll::<()>::Pending
        }
    })));
    fixture.force_release("k").await;
    await_with_timeout(lease.lost()).await;
    assert_fails(call.await, Lost);
    assert_eq!(polls.entry_count(), 1);
}

#[apply(on_all_backends)]
async fn lost_guard_does_not_start_body(fixture: BackendFixture) {
    for on_lost in [OnLost::Cancel, OnLost::Finish] {
        let guard = fixture.client.lock("k").on_lost(on_lost).await.unwrap();
        fixture.force_release("k").await;
        await_with_timeout(guard.lost()).await;
        assert!(guard.is_lost());
        assert!(!assert_fails(guard.run(fail_if_run()).await, Lost).body_completed());
    }
}

#[apply(on_all_backends)]
async fn loss_during_final_poll_reports_body_completed(fixture: BackendFixture) {
    let body = async {
        let lease = current().unwrap();
        wait_until("max_hold expires", || lease.is_lost());
    };
    let call = fixture.client.lock("k").max_hold(ms(500)).run(body);
    assert!(assert_fails(call.await, Lost).body_completed());
}

#[apply(on_server_backends)]
async fn loss_detected_at_release_is_reported(fixture: BackendFixture) {
    let call = fixture.client.lock("k").run(async { fixture.delete_lock("k") });
    assert!(assert_fails(call.await, Lost).body_completed());
}

#[apply(on_redis_backends)]
async fn early_server_side_expiry_is_loss(fixture: BackendFixture) {
    let body = async {
        fixture.query_key::<()>("PEXPIRE", "k", &["0"]);
        pending::<()>().await;
    };
    assert_fails(
        await_with_timeout(fixture.client.lock("k").expire(SHORT_LEASE).run(body)).await,
        Lost,
    );
}

#[apply(on_all_backends)]
async fn on_lost_finish_observes_loss_and_returns_value(fixture: BackendFixture) {
    let body = async {
        let lease = current().unwrap();
        assert!(!lease.is_lost());
        fixture.force_release("k").await;
        await_with_timeout(lease.lost()).await;
        sleep(ms(20)).await;
        current().unwrap().is_lost()
    };
    let request = fixture.client.lock("k").on_lost(OnLost::Finish);
    assert!(request.run(body).await.unwrap());
}

#[apply(on_all_backends)]
async fn loss_wakes_every_lost_future(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").await.unwrap();
    let watchers = [guard.lease(), guard.lease(), guard.lease()]
        .map(|lease| poll_and_spawn(async move { lease.lost().await }));
    sleep(ms(20)).await;
    fixture.force_release("k").await;
    for watcher in watchers {
        await_with_timeout(watcher).await.unwrap();
    }
}

#[apply(on_all_backends)]
async fn local_waiter_acquires_while_lost_holder_is_unpolled(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").await.unwrap();
    let unpolled = poll_once(guard.run(pending::<()>()));
    let waiter = poll_and_spawn(fixture.client.lock("k"));
    fixture.force_release("k").await;
    let _guard = await_guard(waiter).await;
    assert_fails(unpolled.await, Lost);
    fixture.assert_held("k").await;
}
