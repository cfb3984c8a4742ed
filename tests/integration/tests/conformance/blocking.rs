//! The blocking API, on threads without a runtime.

use std::thread;

use lock_core::current;

use fixtures::*;

fn run_without_runtime(closure: impl FnOnce() + Send) {
    thread::scope(|scope| scope.spawn(closure).join().unwrap());
}

#[apply(on_all_backends)]
async fn blocking_bodies_are_mutually_exclusive(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let body = || {
        let _active = tracker.enter();
        thread::sleep(ms(1));
    };
    thread::scope(|scope| {
        for locks in
            [&fixture.client, &fixture.client, &fixture.other_client, &fixture.other_client]
        {
            scope.spawn(|| (0..8).for_each(|_| locks.lock("k").run_blocking(body).unwrap()));
        }
    });
    assert_eq!((tracker.entry_count(), tracker.peak_concurrency()), (32, 1));
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn blocking_guard_excludes_waiter_until_released(fixture: BackendFixture) {
    run_without_runtime(|| {
        let guard = fixture.client.try_lock("k").acquire_blocking().unwrap();
        let waiter = fixture.other_client.lock("k").max_wait(ms(50));
        assert_fails(waiter.run_blocking(|| panic!("ran unlocked")), Busy);
        guard.release_blocking().unwrap();

        let guard = fixture.other_client.try_lock("k").acquire_blocking().unwrap();
        assert!(guard.run_blocking(|| lock_core::holds("k")).unwrap());
    });
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn blocking_body_is_reentrant(fixture: BackendFixture) {
    run_without_runtime(|| {
        let fence = || current().unwrap().fence();
        let outer = || (fence(), fixture.client.try_lock("k").run_blocking(fence));
        let (outer, inner) = fixture.client.lock("k").run_blocking(outer).unwrap();
        assert_eq!(inner.unwrap(), outer);
        assert!(current().is_none());
    });
}

#[apply(on_all_backends)]
async fn blocking_panic_releases_lock_and_clears_current_lease(fixture: BackendFixture) {
    let request = fixture.client.lock("k");
    let call = || request.run_blocking(|| -> u8 { std::panic::resume_unwind(Box::new(())) });
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err());
    assert!(current().is_none());
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn blocking_body_completes_then_reports_loss(fixture: BackendFixture) {
    let body = || {
        assert!(pollster::block_on(fixture.other_client.force_release("k")).unwrap());
        wait_until("the lease is lost", || current().unwrap().is_lost());
        7
    };
    run_without_runtime(|| {
        let error = assert_fails(fixture.client.lock("k").run_blocking(body), Lost);
        assert!(error.body_completed());
        let request = fixture.client.lock("k").on_lost(OnLost::Finish);
        assert_eq!(request.run_blocking(body).unwrap(), 7);
    });
}

#[apply(on_queue_backends)]
async fn blocking_api_supports_shared_locks_and_permits(fixture: BackendFixture) {
    run_without_runtime(|| {
        let reader = |locks: &Locks| locks.try_lock("shared").shared().acquire_blocking();
        let _readers = [reader(&fixture.client).unwrap(), reader(&fixture.other_client).unwrap()];
        let permit = |locks: &Locks| locks.try_lock("permits").permits(1).acquire_blocking();
        let _permit = permit(&fixture.client).unwrap();
        assert_fails(permit(&fixture.other_client), Busy);
    });
}
