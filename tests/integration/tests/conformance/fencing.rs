//! Each exclusive acquisition has a fencing token greater than all earlier ones.

use fixtures::*;

#[apply(on_all_backends)]
async fn fences_increase_across_clients_and_fit_in_f64(fixture: BackendFixture) {
    let mut last = 0;
    for locks in [&fixture.client, &fixture.other_client].into_iter().cycle().take(20) {
        let guard = locks.lock("k").await.unwrap();
        assert!(last < guard.fence() && guard.fence() < 1 << 53);
        last = guard.fence();
        guard.release().await.unwrap();
    }
}

#[apply(on_all_backends)]
async fn fences_increase_through_long_local_queue(fixture: BackendFixture) {
    let calls = (0..500).map(|_| tokio::spawn(fixture.client.lock("k").run(get_current_fence())));
    let results = join_all(calls).await.into_iter();
    let mut fences: Vec<_> = results.map(|call| call.unwrap().unwrap()).collect();
    fences.push(fixture.other_client.lock("k").await.unwrap().fence());
    assert!(fences.is_sorted_by(|a, b| a < b));
}

#[apply(on_all_backends)]
async fn fence_increases_after_force_release(fixture: BackendFixture) {
    let stale = fixture.client.lock("k").await.unwrap();
    fixture.force_release("k").await;
    assert!(fixture.other_client.lock("k").await.unwrap().fence() > stale.fence());
}

#[apply(on_all_backends)]
async fn guard_and_lease_report_same_key_and_fence(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").await.unwrap();
    let lease = guard.lease();
    assert_eq!((lease.key(), lease.fence()), ("k", guard.fence()));
    assert_eq!(guard.fence_of("k"), Some(guard.fence()));
    assert_eq!(lease.fence_of("k"), Some(guard.fence()));
    assert_eq!(guard.fence_of("other"), None);
    assert!(!lease.is_lost());
}
