//! `min_hold` and `max_hold`.

use fixtures::*;

#[apply(on_all_backends)]
async fn min_hold_retains_lock_after_call_returns(fixture: BackendFixture) {
    let job = fixture.client.try_lock("k").min_hold(LONG_LEASE).run(async { 7 });
    assert_eq!(await_with_timeout(job).await.unwrap(), 7);
    fixture.assert_held("k").await;
    assert_busy(fixture.client.lock("k")).await;
}

#[apply(on_all_backends)]
async fn min_hold_survives_panic_cancellation_and_guard_drop(fixture: BackendFixture) {
    let request = |key| fixture.client.try_lock(key).min_hold(LONG_LEASE);
    let tracker = ConcurrencyTracker::default();

    let cancelled = tokio::spawn(request("cancelled").run(tracker.run_for(LONG_LEASE)));
    tracker.wait_for_entry().await;
    cancelled.abort();
    let panics = tracker.run_briefly().map(|()| std::panic::resume_unwind(Box::new(())));
    let panicked: Result<Result<(), _>, _> = tokio::spawn(request("panicked").run(panics)).await;
    assert!(panicked.is_err());
    drop(request("dropped").await.unwrap());

    sleep(OBSERVATION_PERIOD).await;
    for key in ["cancelled", "panicked", "dropped"] {
        fixture.assert_held(key).await;
    }
}

#[apply(on_all_backends)]
async fn waiters_acquire_when_min_hold_expires(fixture: BackendFixture) {
    let min_hold = secs(2);
    let start = Instant::now();
    let guard = fixture.client.lock("k").min_hold(min_hold).await.unwrap();
    let waiters = [&fixture.client, &fixture.other_client].map(|locks| {
        poll_and_spawn(locks.lock("k").run(async move { assert_elapsed(start, min_hold) }))
    });
    guard.release().await.unwrap();
    for waiter in waiters {
        await_with_timeout(waiter).await.unwrap().unwrap();
    }
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn queued_calls_each_get_full_min_hold(fixture: BackendFixture) {
    let start = Instant::now();
    let calls = (0..3).map(|_| fixture.client.lock("k").min_hold(OBSERVATION_PERIOD).run(async {}));
    try_join_all(calls).await.unwrap();
    let _guard = fixture.other_client.lock("k").await.unwrap();
    assert!(start.elapsed() >= 3 * OBSERVATION_PERIOD);
}

#[apply(on_all_backends)]
async fn min_hold_starts_at_acquisition(fixture: BackendFixture) {
    let min_hold = secs(2);
    let guard = fixture.other_client.lock("k").await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock("k").min_hold(min_hold));
    sleep(min_hold).await;
    let start = Instant::now();
    guard.release().await.unwrap();
    await_guard(waiter).await.release().await.unwrap();
    let _guard = fixture.other_client.lock("k").await.unwrap();
    assert_elapsed(start, min_hold);
}

#[apply(on_all_backends)]
async fn min_hold_shorter_than_body_does_not_delay_release(fixture: BackendFixture) {
    let request = fixture.client.try_lock("k").min_hold(ms(20));
    request.run(async { sleep(OBSERVATION_PERIOD).await }).await.unwrap();
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn renewal_never_shortens_min_hold(fixture: BackendFixture) {
    let request = fixture.client.lock("k").expire(MEDIUM_LEASE).min_hold(LONG_LEASE);
    let _guard = request.await.unwrap();
    sleep(MEDIUM_LEASE / 2).await;
    let info = fixture.other_client.inspect("k").await.unwrap().unwrap();
    assert!(info.time_left.unwrap() > LONG_LEASE / 2);
}

#[apply(on_all_backends)]
async fn min_hold_is_not_applied_if_body_never_starts(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let waiter = poll_once(fixture.client.lock("k").min_hold(LONG_LEASE).run(fail_if_run()));
    guard.release().await.unwrap();
    sleep(OBSERVATION_PERIOD).await;
    drop(waiter);
    let _guard = await_with_timeout(fixture.other_client.lock("k")).await.unwrap();
}

#[apply(on_all_backends)]
async fn job_with_min_hold_runs_once_per_period(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let job =
        |locks: &Locks| locks.try_lock("job").min_hold(MEDIUM_LEASE).run(tracker.run_briefly());
    let replicas = [fixture.client.clone(), fixture.other_client.clone(), fixture.create_client()];
    for (period, first_index) in [(1, 0), (2, 1)] {
        fixture.wait_until_empty().await;
        job(&replicas[first_index]).await.unwrap();
        for result in join_all(replicas.iter().map(job)).await {
            assert_fails(result, Busy);
        }
        assert_eq!(tracker.entry_count(), period);
    }
}

#[apply(on_all_backends)]
async fn max_hold_cancels_body_before_next_holder_starts(fixture: BackendFixture) {
    let (tracker, start) = (ConcurrencyTracker::default(), Instant::now());
    let request = fixture.client.lock("k").max_hold(secs(2));
    let hung = tokio::spawn(request.run(tracker.run_for(LONG_LEASE)));
    tracker.wait_for_entry().await;
    await_with_timeout(fixture.other_client.lock("k").run(tracker.run_briefly())).await.unwrap();
    assert_elapsed(start, secs(2));
    assert_eq!(tracker.peak_concurrency(), 1);
    let error = assert_fails(hung.await.unwrap(), Lost);
    assert!(!error.body_completed());
    assert_contains(error, "max_hold");
}

#[apply(on_all_backends)]
async fn max_hold_releases_idle_guard(fixture: BackendFixture) {
    let idle_guard = fixture.client.lock("k").max_hold(OBSERVATION_PERIOD).await.unwrap();
    let _successor = await_with_timeout(fixture.other_client.lock("k")).await.unwrap();
    assert!(idle_guard.is_lost());
    assert_fails(idle_guard.release().await, Lost);
    fixture.assert_held("k").await;
}

#[apply(on_all_backends)]
async fn max_hold_excludes_wait_time(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let waiter = poll_and_spawn(fixture.client.lock("k").max_hold(secs(1)).run(async { 7 }));
    sleep(secs(1)).await;
    guard.release().await.unwrap();
    assert_eq!(await_with_timeout(waiter).await.unwrap().unwrap(), 7);
}

#[apply(on_all_backends)]
async fn on_lost_finish_retains_lock_for_one_lease_after_max_hold(fixture: BackendFixture) {
    let request = fixture.client.lock("k").expire(LONG_LEASE).on_lost(OnLost::Finish);
    let guard = request.max_hold(ms(100)).await.unwrap();
    await_with_timeout(guard.lost()).await;
    sleep(secs(1)).await;
    fixture.assert_held("k").await;
}
