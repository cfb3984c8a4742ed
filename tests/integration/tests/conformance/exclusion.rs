//! Mutual exclusion: a body runs only while its lock is held, and never overlaps another.

use std::sync::Mutex;

use fixtures::*;

#[apply(on_all_backends)]
async fn held_lock_is_busy_for_every_client(fixture: BackendFixture) {
    let guard = fixture.client.try_lock("order:7").await.unwrap();
    assert_eq!(guard.key(), "order:7");
    assert!(fixture.has_lock("order:7"));
    for locks in [&fixture.client, &fixture.other_client] {
        let error = assert_fails(locks.try_lock("order:7").run(fail_if_run()).await, Busy);
        assert_eq!(error.key(), "order:7");
        assert!(!error.body_completed());
        assert_contains(error, "order:7");
    }
    assert!(!guard.is_lost());
}

#[apply(on_server_backends)]
async fn busy_error_includes_holder_pid(fixture: BackendFixture) {
    let _guard = fixture.client.try_lock("k").await.unwrap();
    let error = assert_fails(fixture.other_client.try_lock("k").await, Busy);
    assert_contains(error, &std::process::id().to_string());
}

#[apply(on_all_backends)]
async fn similar_keys_are_independent(fixture: BackendFixture) {
    let _guard = fixture.client.try_lock("key").await.unwrap();
    for other in ["Key", "key ", "key:", "ke"] {
        fixture.assert_free(other).await;
    }
}

#[apply(on_server_backends)]
async fn prefixes_isolate_equal_keys(fixture: BackendFixture) {
    let _guard = fixture.client.try_lock("k").await.unwrap();
    let other = fixture.create_client_with_prefix(&format!("{}shop:", fixture.prefix));
    let _other_guard = other.try_lock("k").await.unwrap();
    assert!(fixture.list_stored_keys().iter().any(|name| name == "shop:k"));
}

#[apply(on_all_backends)]
async fn request_has_no_effect_until_polled(fixture: BackendFixture) {
    let _request = fixture.client.lock("k");
    let _call = fixture.client.lock("k").run(fail_if_run());
    fixture.client.try_lock("k").run(async {}).await.unwrap();
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn exactly_one_concurrent_try_lock_succeeds(fixture: BackendFixture) {
    let attempts = join_all((0..20).map(|_| fixture.client.try_lock("k").into_future())).await;
    let (acquired, rejected): (Vec<_>, Vec<_>) = attempts.into_iter().partition(Result::is_ok);
    assert_eq!(acquired.len(), 1);
    for result in rejected {
        assert_fails(result, Busy);
    }
}

#[apply(on_all_backends)]
async fn contending_bodies_never_overlap_and_fences_increase(fixture: BackendFixture) {
    let (tracker, fences) = (ConcurrencyTracker::default(), Arc::new(Mutex::new(Vec::new())));
    let clients = [fixture.client.clone(), fixture.other_client.clone(), fixture.create_client()];
    let tasks = clients.iter().cycle().take(12).map(|locks| {
        let (locks, tracker, fences) = (locks.clone(), tracker.clone(), fences.clone());
        tokio::spawn(async move {
            for _ in 0..8 {
                let body = async {
                    let fence = lock_core::current().unwrap().fence();
                    fences.lock().unwrap().push(fence);
                    tracker.run_briefly().await;
                };
                locks.lock("k").run(body).await.unwrap();
            }
        })
    });
    for task in join_all(tasks).await {
        task.unwrap();
    }
    assert_eq!((tracker.entry_count(), tracker.peak_concurrency()), (96, 1));
    assert!(fences.lock().unwrap().is_sorted_by(|a, b| a < b));
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn calls_joined_in_one_task_are_mutually_exclusive(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let calls = (0..3).map(|_| fixture.client.lock("k").run(tracker.run_for(ms(20))));
    try_join_all(calls).await.unwrap();
    assert_eq!((tracker.entry_count(), tracker.peak_concurrency()), (3, 1));
}

#[apply(on_all_backends)]
async fn concurrent_calls_on_distinct_keys_succeed_and_leave_no_keys(fixture: BackendFixture) {
    let requests = (0..300).map(|n| fixture.client.try_lock(n).into_future());
    let guards = try_join_all(requests).await.unwrap();
    assert_eq!(fixture.list_stored_keys().len(), 300);
    try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
    fixture.wait_until_empty().await;
}
