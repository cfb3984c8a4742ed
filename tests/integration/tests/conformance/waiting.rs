//! Waiters acquire in FIFO order, time out at `max_wait`, and cannot block others indefinitely.

use std::sync::Mutex;

use fixtures::*;

#[apply(on_all_backends)]
async fn waiter_acquires_after_release(fixture: BackendFixture) {
    for max_wait in [TEST_TIMEOUT, Duration::MAX, ms(u64::MAX)] {
        let guard = fixture.other_client.lock("k").await.unwrap();
        let waiter = poll_and_spawn(fixture.client.lock("k").max_wait(max_wait));
        sleep(ms(50)).await;
        assert!(!waiter.is_finished());
        guard.release().await.unwrap();
        await_guard(waiter).await.release().await.unwrap();
    }
}

#[apply(on_all_backends)]
async fn waiter_is_busy_and_dequeued_after_max_wait(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    for locks in [&fixture.client, &fixture.other_client] {
        let start = Instant::now();
        let call = locks.lock("k").max_wait(secs(2)).run(fail_if_run());
        assert_fails(call.await, Busy);
        assert_elapsed(start, secs(2));
    }
    // This attempt is ordered after the removal of the timed-out waiter.
    assert_busy(fixture.client.lock("k")).await;
    guard.release().await.unwrap();
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn max_wait_is_per_waiter(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let spawn_bounded_waiter =
        || poll_and_spawn(fixture.client.lock("k").max_wait(OBSERVATION_PERIOD));
    let (ahead, unbounded, behind) =
        (spawn_bounded_waiter(), poll_and_spawn(fixture.client.lock("k")), spawn_bounded_waiter());
    assert_fails(await_with_timeout(ahead).await.unwrap(), Busy);
    assert_fails(await_with_timeout(behind).await.unwrap(), Busy);
    guard.release().await.unwrap();
    let _guard = await_guard(unbounded).await;
}

#[apply(on_all_backends)]
async fn waiters_of_one_client_acquire_in_fifo_order(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let acquisition_order = Arc::new(Mutex::new(Vec::new()));
    let waiters: Vec<_> = (0..30)
        .map(|index| {
            let acquisition_order = acquisition_order.clone();
            // Waiters with different options cannot share a time slice, but must keep their order.
            let request = fixture.client.lock("k").expire(secs(30 + index / 7));
            poll_and_spawn(
                request.run(async move { acquisition_order.lock().unwrap().push(index) }),
            )
        })
        .collect();
    guard.release().await.unwrap();
    for waiter in waiters {
        waiter.await.unwrap().unwrap();
    }
    assert_eq!(*acquisition_order.lock().unwrap(), Vec::from_iter(0..30));
}

#[apply(on_server_queue_backends)]
async fn clients_acquire_in_fifo_order(fixture: BackendFixture) {
    let mut guard = fixture.other_client.lock("k").await.unwrap();
    let mut waiters = Vec::new();
    for count in 1..=3 {
        waiters.push(poll_and_spawn(fixture.create_client().lock("k")));
        wait_for_waiters(&fixture.other_client, "k", count).await;
    }
    for waiter in waiters {
        guard.release().await.unwrap();
        guard = await_guard(waiter).await;
    }
}

#[apply(on_server_queue_backends)]
async fn saturated_client_does_not_starve_others(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let _contending_tasks: Vec<_> = (0..4)
        .map(|_| {
            let (locks, tracker) = (fixture.other_client.clone(), tracker.clone());
            tokio::spawn(async move {
                loop {
                    locks.lock("k").run(tracker.run_briefly()).await.unwrap();
                }
            })
        })
        .collect();
    tracker.wait_for_entry().await;
    for _ in 0..3 {
        await_with_timeout(fixture.client.lock("k").run(tracker.run_briefly())).await.unwrap();
    }
    assert_eq!(tracker.peak_concurrency(), 1);
}

#[apply(on_server_queue_backends)]
async fn try_lock_cannot_overtake_waiter(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    guard.release().await.unwrap();
    assert_busy(fixture.other_client.lock("k")).await;
    let _guard = await_guard(waiter).await;
}

#[apply(on_all_backends)]
async fn cancelled_waiter_leaves_queue(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let cancelled = poll_once(fixture.client.lock("k").run(fail_if_run()));
    let next = poll_and_spawn(fixture.client.lock("k"));
    drop(cancelled);
    guard.release().await.unwrap();
    await_guard(next).await.release().await.unwrap();
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn grant_to_cancelled_waiter_passes_to_next(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").await.unwrap();
    let cancelled = poll_once(fixture.client.lock("k").run(fail_if_run()));
    let next = poll_and_spawn(fixture.other_client.lock("k"));
    guard.release().await.unwrap();
    drop(cancelled);
    let _guard = await_guard(next).await;
}

#[apply(on_all_backends)]
async fn unpolled_waiters_delay_others_by_bounded_total(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let unpolled: Vec<_> = (0..10).map(|_| poll_once(fixture.client.lock("k"))).collect();
    let same_client = poll_and_spawn(fixture.client.lock("k").run(async {}));
    let other_client = poll_and_spawn(fixture.create_client().lock("k").run(async {}));
    let start = Instant::now();
    guard.release().await.unwrap();
    await_with_timeout(same_client).await.unwrap().unwrap();
    await_with_timeout(other_client).await.unwrap().unwrap();
    assert_within_bound(start.elapsed(), MAX_STALL_DELAY);
    drop(unpolled);
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn unpolled_waiter_requeues_after_grant_expires(fixture: BackendFixture) {
    let first = fixture.client.lock("k").await.unwrap();
    let unpolled_waiter = poll_once(fixture.client.lock("k"));
    first.release().await.unwrap();
    let second = await_with_timeout(fixture.other_client.lock("k")).await.unwrap();

    let unpolled_waiter = tokio::spawn(unpolled_waiter);
    sleep(OBSERVATION_PERIOD).await;
    assert!(!unpolled_waiter.is_finished());
    let fence = second.fence();
    second.release().await.unwrap();
    assert!(await_guard(unpolled_waiter).await.fence() > fence);
}

#[apply(on_server_backends)]
async fn waiter_detects_deleted_lock_within_recheck_interval(fixture: BackendFixture) {
    assert_mean_within_bound(RECHECK_INTERVAL, async || {
        let deleted = fixture.other_client.lock("k").expire(LONG_LEASE).await.unwrap();
        let waiter = poll_and_spawn(fixture.client.lock("k"));
        // Lets the first attempt fail, and leaves most of the interval until the next one.
        sleep(ms(50)).await;
        fixture.delete_lock("k");
        let start = Instant::now();
        let guard = await_guard(waiter).await;
        let elapsed = start.elapsed();
        assert_fails(deleted.release().await, Lost);
        guard.release().await.unwrap();
        elapsed
    })
    .await;
}

#[apply(on_redis_queue_backends)]
async fn lock_with_waiters_is_one_key_with_ttl(fixture: BackendFixture) {
    let _guard = fixture.other_client.lock("k").await.unwrap();
    let _waiter = poll_and_spawn(fixture.client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    assert_eq!(Vec::from_iter(fixture.list_stored_keys()), ["k"]);
    assert!(fixture.query_key::<i64>("PTTL", "k", &[])[0] > 0);
}

#[apply(on_queue_backends)]
async fn handoff_grants_full_lease(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock("k").expire(LONG_LEASE));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    guard.release().await.unwrap();
    let _guard = await_guard(waiter).await;
    wait_until_async("the lease is confirmed", async || {
        let info = fixture.other_client.inspect("k").await.unwrap().unwrap();
        info.time_left.unwrap() > LONG_LEASE / 2
    })
    .await;
}
