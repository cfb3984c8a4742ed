//! `release_many`, `force_release`, `force_release_all` and `shutdown`.

use fixtures::*;

#[apply(on_all_backends)]
async fn release_many_releases_all_and_counts_held_guards(fixture: BackendFixture) {
    let guards = join_all((0..10).map(|n| fixture.client.lock(n).into_future())).await;
    fixture.force_release("3").await;
    let released = fixture.client.release_many(guards.into_iter().flatten()).await;
    assert_eq!(released.unwrap(), 9);
    assert!((0..10).all(|n| !fixture.has_lock(&n.to_string())));
    assert_eq!(fixture.client.release_many([]).await.unwrap(), 0);
}

#[apply(on_queue_backends)]
async fn force_release_notifies_holder_and_grants_to_waiter(fixture: BackendFixture) {
    let holder = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    let waiter = poll_and_spawn(fixture.other_client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    fixture.force_release("k").await;
    await_with_timeout(holder.lost()).await;
    await_guard(waiter).await.release().await.unwrap();
}

#[apply(on_all_backends)]
async fn force_release_returns_whether_lock_was_held(fixture: BackendFixture) {
    assert!(!fixture.other_client.force_release("k").await.unwrap());
    let job = fixture.client.lock("k").min_hold(LONG_LEASE);
    job.run(async {}).await.unwrap();
    assert!(fixture.other_client.force_release("k").await.unwrap());
    fixture.assert_free("k").await;
}

#[apply(on_queue_backends)]
async fn force_release_revokes_every_reader(fixture: BackendFixture) {
    let clients = [&fixture.client, &fixture.client, &fixture.other_client];
    let readers = clients.map(|locks| locks.lock("k").shared().expire(LONG_LEASE).into_future());
    let readers = join_all(readers).await;
    fixture.force_release("k").await;
    for reader in readers {
        await_with_timeout(reader.unwrap().lost()).await;
    }
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn force_release_all_affects_only_matching_prefix(fixture: BackendFixture) {
    let orders = (0..150).map(|n| format!("order:{n}"));
    let orders = fixture.client.lock_all(orders).await.unwrap();
    let user = fixture.client.lock("user:1").await.unwrap();
    assert_eq!(fixture.other_client.force_release_all("order:").await.unwrap(), 150);
    await_with_timeout(orders.lost()).await;
    user.release().await.unwrap();
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn empty_key_is_invalid_for_admin_calls(fixture: BackendFixture) {
    assert_fails(fixture.client.inspect("").await, Invalid);
    assert_fails(fixture.client.force_release("").await, Invalid);
}

#[apply(with_proxy)]
async fn force_release_all_preserves_fence_counter_and_foreign_keys(fixture: ProxyFixture) {
    let locks = Locks::builder(fixture.server.url()).prefix("");
    let locks = locks.connect().await.unwrap();
    let _guard = locks.lock("k").await.unwrap();
    fixture.execute(&["SET", "session", "data"]);
    assert_eq!(locks.force_release_all("").await.unwrap(), 1);
    let mut remaining_keys: Vec<String> = fixture.server.query(&["KEYS", "*"]);
    remaining_keys.sort();
    assert_eq!(remaining_keys, ["", "lock:", "session"]);
}

#[apply(on_all_backends)]
async fn shutdown_fails_holders_waiters_and_new_calls(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let holder = tokio::spawn(fixture.client.lock("k").run(tracker.run_for(LONG_LEASE)));
    tracker.wait_for_entry().await;
    let waiter = poll_and_spawn(fixture.client.lock("k").run(fail_if_run()));

    await_with_timeout(fixture.client.shutdown()).await;
    assert_fails(await_with_timeout(holder).await.unwrap(), Lost);
    assert_fails(await_with_timeout(waiter).await.unwrap(), Unavailable);
    assert_fails(await_with_timeout(fixture.client.lock("other")).await, Unavailable);
    await_with_timeout(fixture.client.shutdown()).await;
}

#[apply(on_server_backends)]
async fn shutdown_releases_own_locks_except_min_hold(fixture: BackendFixture) {
    let other_guard = fixture.other_client.lock("other").await.unwrap();
    let _waiter = poll_and_spawn(fixture.client.lock("other"));
    let plain = fixture.client.lock("plain").await.unwrap();
    let _job = fixture.client.lock("job").min_hold(LONG_LEASE).await.unwrap();

    fixture.client.shutdown().await;
    assert!(plain.is_lost());
    fixture.assert_free("plain").await;
    fixture.assert_held("job").await;
    let info = fixture.other_client.inspect("other").await.unwrap().unwrap();
    assert_eq!(info.waiters, 0);
    other_guard.release().await.unwrap();
}

#[apply(on_server_backends)]
async fn shutdown_cancels_body_before_another_client_acquires(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let _holder = tokio::spawn(fixture.client.lock("k").run(tracker.run_for(LONG_LEASE)));
    tracker.wait_for_entry().await;
    let successor = poll_and_spawn(fixture.other_client.lock("k").run(tracker.run_briefly()));
    fixture.client.shutdown().await;
    await_with_timeout(successor).await.unwrap().unwrap();
    assert_eq!(tracker.peak_concurrency(), 1);
}
