//! Semaphores: at most `permits` concurrent holders.

use fixtures::*;

#[apply(on_queue_backends)]
async fn permits_are_exhausted_and_returned_individually(fixture: BackendFixture) {
    let permit = |locks: &Locks| locks.try_lock("k").permits(3);
    let mut guards = Vec::new();
    for locks in [&fixture.client, &fixture.client, &fixture.other_client] {
        guards.push(permit(locks).await.unwrap());
    }
    assert_busy(permit(&fixture.client)).await;
    assert_busy(permit(&fixture.other_client)).await;

    guards.remove(0).release().await.unwrap();
    guards.push(permit(&fixture.other_client).await.unwrap());
    assert_busy(permit(&fixture.client)).await;
    drop(guards);
    fixture.wait_until_empty().await;
}

#[apply(on_queue_backends)]
async fn concurrent_try_locks_succeed_up_to_permit_count(fixture: BackendFixture) {
    let clients = [&fixture.client, &fixture.other_client];
    let attempts = (0..20).map(|n| clients[n % 2].try_lock("k").permits(5).into_future());
    let results = join_all(attempts).await;
    assert_eq!(results.iter().flatten().count(), 5);
}

#[apply(on_queue_backends)]
async fn releasing_one_permit_admits_one_waiter(fixture: BackendFixture) {
    let permit = |locks: &Locks| locks.lock("k").permits(2);
    let first = permit(&fixture.other_client).await.unwrap();
    let second = permit(&fixture.other_client).await.unwrap();
    let (next, last) =
        (poll_and_spawn(permit(&fixture.client)), poll_and_spawn(permit(&fixture.client)));

    first.release().await.unwrap();
    let _next = await_guard(next).await;
    sleep(OBSERVATION_PERIOD).await;
    assert!(!last.is_finished());
    second.release().await.unwrap();
    let _guard = await_guard(last).await;
}

#[apply(on_queue_backends)]
async fn concurrency_never_exceeds_permit_count(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let clients = [&fixture.client, &fixture.other_client, &fixture.create_client()];
    let calls = (0..60).map(|n| clients[n % 3].lock("k").permits(3).run(tracker.run_for(ms(5))));
    for result in join_all(calls.map(tokio::spawn)).await {
        result.unwrap().unwrap();
    }
    assert_eq!(tracker.entry_count(), 60);
    assert!(tracker.peak_concurrency() <= 3, "{} ran concurrently", tracker.peak_concurrency());
    fixture.wait_until_empty().await;
}

#[apply(on_queue_backends)]
async fn mismatched_permit_count_is_invalid_while_held(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").permits(3).await.unwrap();
    for locks in [&fixture.client, &fixture.other_client] {
        let error = assert_fails(await_with_timeout(locks.lock("k").permits(4)).await, Invalid);
        assert_contains(error, "3");
    }
    guard.release().await.unwrap();
    let _guard = fixture.other_client.try_lock("k").permits(4).await.unwrap();
}

#[apply(on_queue_backends)]
async fn permits_and_exclusive_lock_never_overlap(fixture: BackendFixture) {
    let permit = fixture.client.lock("k").permits(3).await.unwrap();
    assert!(fixture.other_client.try_lock("k").run(fail_if_run()).await.is_err());
    permit.release().await.unwrap();

    let _exclusive = fixture.client.lock("k").await.unwrap();
    let permit = fixture.other_client.try_lock("k").permits(3);
    assert!(permit.run(fail_if_run()).await.is_err());
}

#[apply(on_queue_backends)]
async fn permits_are_renewed(fixture: BackendFixture) {
    let permit = |locks: &Locks| locks.try_lock("k").permits(2).expire(MEDIUM_LEASE);
    let guards = [permit(&fixture.client).await, permit(&fixture.other_client).await];
    sleep(MEDIUM_LEASE + OBSERVATION_PERIOD).await;
    assert_busy(permit(&fixture.client)).await;
    for guard in guards {
        guard.unwrap().release().await.unwrap();
    }
}

#[apply(on_queue_backends)]
async fn min_hold_retains_one_permit(fixture: BackendFixture) {
    let permit = || fixture.client.try_lock("k").permits(2);
    permit().min_hold(LONG_LEASE).run(async {}).await.unwrap();
    let _second = permit().await.unwrap();
    assert_busy(permit()).await;
}

#[apply(on_queue_backends)]
async fn reentrant_min_hold_retains_only_its_own_permit(fixture: BackendFixture) {
    let permit = || fixture.client.lock("k").permits(2);
    // Queued behind a writer, so that both share one entry in the record.
    let writer = fixture.client.lock("k").await.unwrap();
    let (retaining, other) = (poll_and_spawn(permit()), poll_and_spawn(permit()));
    writer.release().await.unwrap();
    let (retaining, other) = (await_guard(retaining).await, await_guard(other).await);
    let body = async {
        for _ in 0..3 {
            permit().min_hold(LONG_LEASE).run(async {}).await.unwrap();
        }
    };
    retaining.run(body).await.unwrap();
    other.release().await.unwrap();

    let _second = fixture.other_client.try_lock("k").permits(2).await.unwrap();
    assert_busy(permit()).await;
}
