//! Multi-key acquisition is all-or-nothing and independent of key order.

use fixtures::*;

#[apply(on_all_backends)]
async fn keys_are_deduplicated_and_first_key_identifies_guard(fixture: BackendFixture) {
    let guard = fixture.client.try_lock_all(["b", "a", "b"]).await.unwrap();
    assert_eq!(guard.key(), "b");
    assert_eq!(guard.fence_of("b"), Some(guard.fence()));
    let fence_of_a = guard.fence_of("a").unwrap();
    for key in ["a", "b"] {
        fixture.assert_held(key).await;
    }
    guard.release().await.unwrap();
    fixture.assert_free("b").await;
    assert!(fixture.other_client.try_lock("a").await.unwrap().fence() > fence_of_a);
}

#[apply(on_all_backends)]
async fn one_busy_key_fails_call_and_releases_others(fixture: BackendFixture) {
    let _held = fixture.other_client.lock("b").await.unwrap();
    for max_wait in [Duration::ZERO, ms(50)] {
        let request = fixture.client.lock_all(["a", "b", "c"]).max_wait(max_wait);
        let call = request.min_hold(LONG_LEASE).run(fail_if_run());
        assert_eq!(assert_fails(call.await, Busy).key(), "b");
        let others = fixture.other_client.try_lock_all(["a", "c"]);
        others.run(async {}).await.unwrap();
        wait_until("only the busy key is left", || fixture.list_stored_keys().iter().eq(["b"]));
    }
}

#[apply(on_all_backends)]
async fn waiting_call_does_not_hold_keys_after_contended_key(fixture: BackendFixture) {
    let held = fixture.other_client.lock("b").await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock_all(["c", "b", "a"]));
    wait_until_async("the first key is held", async || fixture.has_lock("a")).await;
    await_with_timeout(fixture.other_client.lock("c").run(async {})).await.unwrap();
    held.release().await.unwrap();
    let _guard = await_guard(waiter).await;
    assert_eq!(Vec::from_iter(fixture.list_stored_keys()), ["a", "b", "c"]);
}

#[apply(on_all_backends)]
async fn cancelled_wait_releases_acquired_keys(fixture: BackendFixture) {
    let _held = fixture.other_client.lock("b").await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock_all(["a", "b"]));
    wait_until_async("the first key is held", async || fixture.has_lock("a")).await;
    waiter.abort();
    let _guard = await_with_timeout(fixture.other_client.lock("a")).await.unwrap();
}

#[apply(on_all_backends)]
async fn key_lost_while_waiting_is_reacquired_before_body_starts(fixture: BackendFixture) {
    let held = fixture.other_client.lock("b").await.unwrap();
    let mut waiter = poll_once(fixture.client.lock_all(["a", "b"]).expire(SHORT_LEASE));
    poll_until(&mut waiter, async {
        wait_until_async("the first key is held", async || fixture.has_lock("a")).await;
        sleep(OBSERVATION_PERIOD).await;
    })
    .await;

    // The waiter is not polled here, so it cannot reacquire "a" before the competing client.
    fixture.force_release("a").await;
    let competing_guard = await_with_timeout(fixture.other_client.lock("a")).await.unwrap();
    let waiter = tokio::spawn(waiter);
    // Without a notification, the loss is detected by the next renewal.
    sleep(SHORT_LEASE).await;
    held.release().await.unwrap();
    sleep(RECHECK_INTERVAL + OBSERVATION_PERIOD).await;
    assert!(!waiter.is_finished(), "the call completed while another client held a key");

    competing_guard.release().await.unwrap();
    await_guard(waiter).await.release().await.unwrap();
}

#[apply(on_all_backends)]
async fn opposite_key_orders_neither_deadlock_nor_overlap(fixture: BackendFixture) {
    let trackers = [(); 3].map(|()| ConcurrencyTracker::default());
    let run_transfers = async |locks: &Locks, keys: [usize; 2]| {
        for _ in 0..4 {
            let body = join_all(keys.map(|key| trackers[key].run_briefly()));
            locks.lock_all(keys).run(body).await.unwrap();
        }
    };
    let pairs = [[0, 1], [1, 0], [1, 2], [2, 1], [2, 0], [0, 2]];
    let run_all_pairs = |locks| join_all(pairs.map(|keys| run_transfers(locks, keys)));
    tokio::join!(run_all_pairs(&fixture.client), run_all_pairs(&fixture.other_client));
    for tracker in &trackers {
        assert_eq!((tracker.entry_count(), tracker.peak_concurrency()), (32, 1));
    }
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn losing_one_key_cancels_body_and_releases_others(fixture: BackendFixture) {
    let body = async {
        fixture.force_release("b").await;
        pending::<()>().await;
    };
    assert_fails(await_with_timeout(fixture.client.lock_all(["a", "b"]).run(body)).await, Lost);
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn every_key_is_renewed(fixture: BackendFixture) {
    let guard = fixture.client.lock_all(0..5).expire(MEDIUM_LEASE).await.unwrap();
    sleep(MEDIUM_LEASE + OBSERVATION_PERIOD).await;
    assert_eq!(fixture.list_stored_keys().len(), 5);
    guard.release().await.unwrap();
}

#[apply(on_all_backends)]
async fn one_call_acquires_1000_keys(fixture: BackendFixture) {
    let duplicated_keys = (0..1_000).chain(0..1_000);
    let guard = fixture.client.lock_all(duplicated_keys).await.unwrap();
    assert_eq!(fixture.list_stored_keys().len(), 1_000);
    assert!((0..1_000).all(|key| guard.fence_of(key).is_some()));
    guard.release().await.unwrap();
    fixture.wait_until_empty().await;
}

#[apply(on_queue_backends)]
async fn multi_key_lock_can_be_shared(fixture: BackendFixture) {
    let _first = fixture.client.try_lock_all(["a", "b"]).shared().await.unwrap();
    let _second = fixture.other_client.try_lock_all(["b", "c"]).shared().await.unwrap();
    for key in ["a", "b", "c"] {
        fixture.assert_held(key).await;
    }
}

#[apply(on_all_backends)]
async fn unpolled_multi_key_waiter_releases_acquired_keys(fixture: BackendFixture) {
    let held = fixture.other_client.lock("b").await.unwrap();
    let mut unpolled_waiter = poll_once(fixture.client.lock_all(["a", "b"]));
    let is_waiting = async {
        tokio::join!(wait_for_waiters(&fixture.client, "b", 1), sleep(OBSERVATION_PERIOD))
    };
    poll_until(&mut unpolled_waiter, is_waiting).await;
    fixture.assert_held("a").await;
    let start = Instant::now();
    await_with_timeout(fixture.other_client.lock("a").run(async {})).await.unwrap();
    assert_within_bound(start.elapsed(), MAX_STALL_DELAY);

    held.release().await.unwrap();
    let _guard = await_with_timeout(unpolled_waiter).await.unwrap();
    assert_eq!(Vec::from_iter(fixture.list_stored_keys()), ["a", "b"]);
}
