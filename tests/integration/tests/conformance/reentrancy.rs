//! Re-entrancy: only code inside a locked body can reacquire that body's lock.

use lock_core::{current, holds};

use fixtures::*;

#[apply(on_all_backends)]
async fn nested_call_shares_outer_fence_and_does_not_release(fixture: BackendFixture) {
    let outer = async {
        let clone = fixture.client.clone();
        let innermost = clone.try_lock("k").run(get_current_fence());
        let inner = fixture.client.lock("k").run(innermost);
        assert_eq!(await_with_timeout(inner).await.unwrap().unwrap(), get_current_fence().await);
        fixture.assert_held("k").await;
    };
    fixture.client.lock("k").run(outer).await.unwrap();
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn reentry_crosses_other_locks_and_bypasses_waiters(fixture: BackendFixture) {
    let outer = async {
        let waiter = tokio::spawn(fixture.client.lock("a").into_future());
        sleep(ms(20)).await;
        let inner = fixture.client.try_lock("a").run(get_current_fence());
        let fence = fixture.client.lock("b").run(inner).await.unwrap().unwrap();
        assert_eq!(fence, get_current_fence().await);
        assert!(!waiter.is_finished());
        Some(waiter)
    };
    let _guard = await_guard(fixture.client.lock("a").run(outer).await.unwrap().unwrap()).await;
}

#[apply(on_all_backends)]
async fn body_sees_innermost_lease_and_all_held_keys(fixture: BackendFixture) {
    assert!(current().is_none() && !holds("a"));
    let inner = async {
        assert_eq!(current().unwrap().key(), "b");
        assert!(holds("a") && holds("b") && !holds("c"));
    };
    let outer = async {
        fixture.client.lock("b").run(inner).await.unwrap();
        assert_eq!(current().unwrap().key(), "a");
        assert!(!holds("b"));
    };
    fixture.client.lock("a").run(outer).await.unwrap();
    assert!(current().is_none() && !holds("a"));
}

#[apply(on_all_backends)]
async fn reentrant_siblings_are_mutually_exclusive(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let outer = async {
        let siblings = (0..3).map(|_| fixture.client.lock("k").run(tracker.run_for(ms(20))));
        try_join_all(siblings).await.unwrap();
    };
    fixture.client.lock("k").run(outer).await.unwrap();
    assert_eq!((tracker.entry_count(), tracker.peak_concurrency()), (3, 1));
}

#[apply(on_all_backends)]
async fn reentrant_sibling_is_busy_after_max_wait(fixture: BackendFixture) {
    let outer = async {
        let sibling = fixture.client.lock("k").await.unwrap();
        assert_fails(fixture.client.try_lock("k").await, Busy);
        assert_fails(fixture.client.lock("k").max_wait(ms(50)).await, Busy);
        drop(sibling);
        let _guard = fixture.client.try_lock("k").await.unwrap();
    };
    fixture.client.lock("k").run(outer).await.unwrap();
}

#[apply(on_all_backends)]
async fn spawned_task_does_not_inherit_lock(fixture: BackendFixture) {
    let outer = async {
        let task = tokio::spawn(async { (current().is_some(), holds("k")) });
        assert_eq!(task.await.unwrap(), (false, false));
        assert_busy(fixture.client.lock("k")).await;
    };
    fixture.client.lock("k").run(outer).await.unwrap();
}

#[apply(on_all_backends)]
async fn future_joined_with_body_does_not_inherit_lock(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let concurrent = async {
        tracker.wait_for_entry().await;
        assert!(current().is_none());
        assert_fails(fixture.client.try_lock("k").await, Busy);
    };
    tokio::select! {
        result = fixture.client.lock("k").run(tracker.run_for(LONG_LEASE)) => panic!("{result:?}"),
        () = concurrent => {}
    }
}

#[apply(on_server_backends)]
async fn other_client_cannot_reenter(fixture: BackendFixture) {
    let inner = fixture.other_client.try_lock("k").run(fail_if_run());
    assert_fails(fixture.client.lock("k").run(inner).await.unwrap(), Busy);
}

#[apply(on_all_backends)]
async fn inner_guard_retains_lock_after_outer_call(fixture: BackendFixture) {
    let inner = fixture.client.lock("k").into_future();
    let outer = fixture.client.lock("k").expire(MEDIUM_LEASE).run(inner);
    let guard = outer.await.unwrap().unwrap();
    sleep(MEDIUM_LEASE + OBSERVATION_PERIOD).await;
    fixture.assert_held("k").await;
    guard.release().await.unwrap();
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn inner_min_hold_outlasts_outer_call(fixture: BackendFixture) {
    let inner = fixture.client.lock("k").min_hold(LONG_LEASE).run(async {});
    fixture.client.lock("k").run(inner).await.unwrap().unwrap();
    fixture.assert_held("k").await;
    let info = fixture.other_client.inspect("k").await.unwrap().unwrap();
    assert!(info.time_left.unwrap() > LONG_LEASE / 2);
}

#[apply(on_all_backends)]
async fn inner_max_hold_cancels_only_inner_body(fixture: BackendFixture) {
    let outer = async {
        let inner = fixture.client.lock("k").max_hold(OBSERVATION_PERIOD).run(pending::<()>());
        assert_fails(await_with_timeout(inner).await, Lost);
        assert!(holds("k"));
        fixture.assert_held("k").await;
    };
    fixture.client.lock("k").run(outer).await.unwrap();
}

#[apply(on_all_backends)]
async fn idle_inner_guard_expires_at_inner_or_outer_max_hold(fixture: BackendFixture) {
    let limited = |key| fixture.client.lock(key).max_hold(SHORT_LEASE);
    let own = fixture.client.lock("own").run(limited("own").into_future());
    let inherited = limited("inherited").run(fixture.client.lock("inherited").into_future());
    let idle_guards = [own.await.unwrap().unwrap(), inherited.await.unwrap().unwrap()];
    for guard in &idle_guards {
        let _successor = await_with_timeout(fixture.other_client.lock(guard.key())).await.unwrap();
        assert!(guard.is_lost());
    }
}

#[apply(on_all_backends)]
async fn reentry_fails_after_lease_is_lost(fixture: BackendFixture) {
    let outer = async {
        fixture.force_release("k").await;
        await_with_timeout(current().unwrap().lost()).await;
        let successor = tokio::spawn(fixture.other_client.lock("k").into_future());
        let _successor = await_guard(successor).await;
        assert!(!holds("k"));
        assert_fails(fixture.client.try_lock("k").run(fail_if_run()).await, Lost);
        assert_fails(fixture.client.try_lock("k").await, Lost);
        let _busy = fixture.other_client.lock("busy").await.unwrap();
        assert_fails(
            await_with_timeout(fixture.client.lock_all(["busy", "free", "k"])).await,
            Lost,
        );
    };
    let request = fixture.client.lock("k").on_lost(OnLost::Finish);
    request.run(outer).await.unwrap();
}

#[apply(on_all_backends)]
async fn reentrant_multi_key_call_fails_if_outer_lease_is_lost_while_waiting(
    fixture: BackendFixture,
) {
    let held = fixture.other_client.lock("last").await.unwrap();
    let outer = async {
        // The first poll re-enters "k".
        let inner = poll_once(fixture.client.lock_all(["k", "last"]));
        fixture.force_release("k").await;
        await_with_timeout(current().unwrap().lost()).await;
        held.release().await.unwrap();
        assert_fails(await_with_timeout(inner).await, Lost);
    };
    fixture.client.lock("k").on_lost(OnLost::Finish).run(outer).await.unwrap();
}

#[apply(on_queue_backends)]
async fn exclusive_inside_shared_is_invalid(fixture: BackendFixture) {
    let inner = fixture.client.lock("k").run(fail_if_run());
    let outer = fixture.client.lock("k").shared().run(inner);
    assert_fails(await_with_timeout(outer).await.unwrap(), Invalid);
}

#[apply(on_queue_backends)]
async fn shared_inside_exclusive_remains_exclusive(fixture: BackendFixture) {
    let inner = assert_busy(fixture.other_client.lock("k").shared());
    let inner = fixture.client.try_lock("k").shared().run(inner);
    fixture.client.lock("k").run(inner).await.unwrap().unwrap();
}

#[apply(on_queue_backends)]
async fn reentrant_reader_bypasses_waiting_writer(fixture: BackendFixture) {
    let outer = async {
        let writer = tokio::spawn(fixture.other_client.lock("k").into_future());
        wait_for_waiters(&fixture.other_client, "k", 1).await;
        let inner = fixture.client.try_lock("k").shared().run(async {});
        inner.await.map(|()| writer)
    };
    let writer = fixture.client.lock("k").shared().run(outer).await;
    let _guard = await_guard(writer.unwrap().unwrap()).await;
}

#[apply(on_queue_backends)]
async fn reentry_does_not_consume_second_permit(fixture: BackendFixture) {
    let inner = async {
        let other = tokio::spawn(fixture.other_client.try_lock("k").permits(2).into_future());
        await_guard(other).await
    };
    let inner = fixture.client.try_lock("k").permits(2).run(inner);
    let outer = fixture.client.lock("k").permits(2).run(inner);
    let _guard = outer.await.unwrap().unwrap();
}

#[apply(on_all_backends)]
async fn multi_key_call_reenters_held_keys_and_acquires_others(fixture: BackendFixture) {
    let outer = async {
        let both = fixture.client.try_lock_all(["a", "b"]).await.unwrap();
        assert_eq!(both.fence_of("b"), Some(get_current_fence().await));
        fixture.assert_held("a").await;
        both.release().await.unwrap();
        fixture.assert_free("a").await;
        fixture.assert_held("b").await;
    };
    fixture.client.lock("b").run(outer).await.unwrap();
}

#[apply(on_queue_backends)]
async fn exclusive_inside_shared_is_invalid_even_if_another_key_is_busy(fixture: BackendFixture) {
    let _held = fixture.other_client.lock("a").await.unwrap();
    let inner = fixture.client.lock_all(["a", "b"]).run(fail_if_run());
    let outer = fixture.client.lock("b").shared().run(inner);
    assert_fails(await_with_timeout(outer).await.unwrap(), Invalid);
}

#[apply(on_all_backends)]
async fn destructors_of_cancelled_body_can_reenter(fixture: BackendFixture) {
    let mut observed = None;
    let body = async {
        let fence = get_current_fence().await;
        let _rollback = OnDrop(|| {
            let inner = fixture.client.try_lock("k").run_blocking(|| current().unwrap().fence());
            observed = Some(inner.map(|inner| inner == fence));
        });
        pending::<()>().await;
    };
    let guard = fixture.client.lock("k").await.unwrap();
    assert!(guard.run(body).now_or_never().is_none());
    assert!(observed.unwrap().unwrap());
    fixture.wait_until_empty().await;
}
