//! Every exit from a body releases its lock, and never another holder's.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use fixtures::*;

#[apply(on_all_backends)]
async fn lock_is_free_when_call_returns(fixture: BackendFixture) {
    for round in 0..10 {
        let value = fixture.client.try_lock("k").run(async { round }).await;
        assert_eq!(value.unwrap(), round);
        fixture.assert_free("k").await;
    }
}

#[apply(on_all_backends)]
async fn failing_body_releases_lock_and_returns_its_error(fixture: BackendFixture) {
    let body = async { "seven".parse::<u8>() };
    assert!(fixture.client.try_lock("k").run(body).await.unwrap().is_err());
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn panic_releases_lock_and_preserves_payload(fixture: BackendFixture) {
    let body = async { std::panic::resume_unwind(Box::new(7_u8)) };
    let call: tokio::task::JoinHandle<Result<(), _>> =
        tokio::spawn(fixture.client.lock("k").run(body));
    let payload = call.await.unwrap_err().into_panic();
    assert_eq!(payload.downcast_ref(), Some(&7_u8));
    fixture.wait_until_empty().await;
    let _guard = fixture.client.try_lock("k").await.unwrap();
}

#[apply(on_all_backends)]
async fn cancellation_at_any_await_point_releases_lock(fixture: BackendFixture) {
    for poll_count in 1.. {
        let body = async {
            tokio::task::yield_now().await;
            sleep(ms(1)).await;
        };
        let outcome = poll_at_most(poll_count, fixture.client.lock("k").run(body)).await;
        // Queued after the cancelled call, so that call's acquire is no longer in flight
        // afterwards.
        await_with_timeout(fixture.client.lock("k").run(async {})).await.unwrap();
        fixture.wait_until_empty().await;
        if let Some(result) = outcome {
            assert!(poll_count > 2, "the call completed after only {poll_count} polls");
            return result.unwrap();
        }
    }
}

/// Drops `future` if it is still pending after `poll_count` polls.
async fn poll_at_most<F: Future>(mut poll_count: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|context| {
        poll_count -= 1;
        match future.as_mut().poll(context) {
            Poll::Pending if poll_count == 0 => Poll::Ready(None),
            poll => poll.map(Some),
        }
    })
    .await
}

/// Returns a value whose destructor sleeps, then records an entry if the lock is still held.
fn create_slow_drop(
    fixture: &BackendFixture,
    locked_drops: &ConcurrencyTracker,
) -> impl Send + use<> {
    let (fixture, locked_drops) = (fixture.clone(), locked_drops.clone());
    OnDrop(move || {
        std::thread::sleep(ms(50));
        if fixture.has_lock("k") {
            locked_drops.enter();
        }
    })
}

#[apply(on_all_backends)]
async fn body_captures_are_dropped_before_release(fixture: BackendFixture) {
    let locked_drops = ConcurrencyTracker::default();

    // Unlike an async block, this future retains its captures after it completes.
    let owned = create_slow_drop(&fixture, &locked_drops);
    let finishes = poll_fn(move |_| {
        let _owned = &owned;
        Poll::Ready(())
    });
    fixture.client.lock("k").run(finishes).await.unwrap();
    assert_eq!(locked_drops.entry_count(), 1, "after a return");

    let owned = create_slow_drop(&fixture, &locked_drops);
    let panics = poll_fn(move |_| -> Poll<()> {
        let _owned = &owned;
        std::panic::resume_unwind(Box::new(()))
    });
    let call = tokio::spawn(fixture.client.lock("k").run(panics));
    assert!(call.await.unwrap_err().is_panic());
    assert_eq!(locked_drops.entry_count(), 2, "after a panic");

    let (owned, tracker) =
        (create_slow_drop(&fixture, &locked_drops), ConcurrencyTracker::default());
    let hangs = tracker.run_for(LONG_LEASE).map(move |()| drop(owned));
    let call = tokio::spawn(fixture.client.lock("k").run(hangs));
    tracker.wait_for_entry().await;
    call.abort();
    assert!(call.await.unwrap_err().is_cancelled());
    assert_eq!(locked_drops.entry_count(), 3, "after a cancellation");
}

#[apply(on_all_backends)]
async fn guard_release_completes_before_returning(fixture: BackendFixture) {
    let guard = fixture.client.try_lock("k").await.unwrap();
    guard.release().await.unwrap();
    assert!(!fixture.has_lock("k"));
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn same_client_reacquires_immediately_after_guard_drop(fixture: BackendFixture) {
    for _ in 0..20 {
        drop(fixture.client.try_lock("k").await.unwrap());
    }
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn guard_can_be_dropped_outside_runtime(fixture: BackendFixture) {
    let guard = fixture.client.try_lock("k").await.unwrap();
    std::thread::spawn(move || drop(guard)).join().unwrap();
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn guard_run_executes_body_then_releases(fixture: BackendFixture) {
    let guard = fixture.client.try_lock("k").await.unwrap();
    let fence = guard.fence();
    let body = async {
        fixture.assert_held("k").await;
        lock_core::current().unwrap().fence()
    };
    assert_eq!(guard.run(body).await.unwrap(), fence);
    fixture.assert_free("k").await;
}

#[apply(on_server_backends)]
async fn stale_release_does_not_affect_next_holder(fixture: BackendFixture) {
    let stale = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    fixture.delete_lock("k");
    let successor = fixture.other_client.lock("k").expire(LONG_LEASE).await.unwrap();
    assert_fails(stale.release().await, Lost);

    let holders = fixture.client.inspect("k").await.unwrap().unwrap().holders;
    assert_eq!(holders.len(), 1);
    assert!(holders[0].time_left > LONG_LEASE / 2);
    assert_busy(fixture.client.lock("k")).await;
    successor.release().await.unwrap();
}

#[apply(on_all_backends)]
async fn stale_release_does_not_affect_next_holder_on_same_client(fixture: BackendFixture) {
    let stale = fixture.client.lock("k").await.unwrap();
    fixture.force_release("k").await;
    let successor = await_with_timeout(fixture.client.lock("k")).await.unwrap();
    assert_fails(stale.release().await, Lost);
    fixture.assert_held("k").await;
    successor.release().await.unwrap();
}

#[apply(on_all_backends)]
async fn random_cancellations_panics_and_timeouts_leave_no_keys(fixture: BackendFixture) {
    let mut random = fastrand::Rng::with_seed(1);
    let trackers = [(); 4].map(|()| ConcurrencyTracker::default());
    let calls: Vec<_> = (0..200)
        .map(|_| {
            let locks = if random.bool() { &fixture.client } else { &fixture.other_client };
            let (key, panics) = (random.usize(..trackers.len()), random.u8(..5) == 0);
            let body = trackers[key].run_briefly().map(move |()| {
                if panics {
                    std::panic::resume_unwind(Box::new(()));
                }
            });
            let call = locks.lock(key).max_wait(ms(random.u64(..300))).run(body);
            tokio::spawn(timeout(ms(random.u64(..400)), call))
        })
        .collect();
    for outcome in join_all(calls).await {
        if let Ok(Ok(Err(error))) = outcome {
            assert_eq!(error.kind(), Busy, "{error}");
        }
    }
    for (key, tracker) in trackers.iter().enumerate() {
        await_with_timeout(fixture.client.lock(key).run(tracker.run_briefly())).await.unwrap();
        assert_eq!(tracker.peak_concurrency(), 1);
    }
    fixture.wait_until_empty().await;
}
