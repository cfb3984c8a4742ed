//! Attribute options take effect on every backend. The `attribute` target covers function
//! signatures.

use lock_core::{current, holds};

use fixtures::*;

#[redis_lock(key = "stock:{sku}", client = fixture.client, max_wait_ms = 2_000, expire_s = 600)]
async fn deduct_stock(fixture: &BackendFixture, sku: &str) -> Result<Duration, LockError> {
    let key = format!("stock:{sku}");
    fixture.assert_held(&key).await;
    Ok(fixture.other_client.inspect(key).await?.unwrap().time_left.unwrap())
}

#[apply(on_all_backends)]
async fn function_runs_only_under_its_rendered_key(fixture: BackendFixture) {
    assert!(deduct_stock(&fixture, "apple").await.unwrap() > LONG_LEASE / 2);
    let _guard = fixture.other_client.try_lock("stock:apple").await.unwrap();
    let start = Instant::now();
    assert_fails(deduct_stock(&fixture, "apple").await, Busy);
    assert_elapsed(start, secs(2));
    deduct_stock(&fixture, "pear").await.unwrap();
}

#[redis_lock(key = "report", min_hold_s = 600)]
async fn generate_report(tracker: &ConcurrencyTracker) {
    tracker.run_briefly().await;
}

#[apply(on_all_backends)]
async fn job_runs_on_one_client_and_is_skipped_on_others(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    for locks in [&fixture.client, &fixture.other_client, &fixture.client] {
        locks.scope(generate_report(&tracker)).await;
    }
    assert_eq!(tracker.entry_count(), 1);
    fixture.assert_held("report").await;
}

#[redis_lock(key = "k", client = locks, max_hold_s = 1, fallback = Some)]
async fn hang_indefinitely(locks: &Locks) -> Option<LockError> {
    pending().await
}

#[apply(on_all_backends)]
async fn fallback_receives_loss_after_max_hold(fixture: BackendFixture) {
    assert_eq!(await_with_timeout(hang_indefinitely(&fixture.client)).await.unwrap().kind(), Lost);
    fixture.wait_until_empty().await;
}

#[redis_lock(key = "k", client = fixture.client, on_lost = "finish")]
async fn finish_after_loss(fixture: &BackendFixture) -> Result<u8, LockError> {
    fixture.force_release("k").await;
    current().unwrap().lost().await;
    Ok(7)
}

#[apply(on_all_backends)]
async fn on_lost_finish_returns_value_after_loss(fixture: BackendFixture) {
    assert_eq!(await_with_timeout(finish_after_loss(&fixture)).await.unwrap(), 7);
}

#[redis_lock(keys = items, client = locks)]
async fn check_out(locks: &Locks, items: &[&str]) -> Result<bool, LockError> {
    swap_items(items[0], items[1])
}

#[redis_lock(key = ["{from}", "{to}"])]
fn swap_items(from: &str, to: &str) -> Result<bool, LockError> {
    Ok(holds(from) && holds(to))
}

#[apply(on_all_backends)]
async fn nested_sync_function_inherits_client_and_keys(fixture: BackendFixture) {
    assert!(check_out(&fixture.client, &["b", "a", "c"]).await.unwrap());
    let _guard = fixture.other_client.try_lock("c").await.unwrap();
    assert_fails(check_out(&fixture.client, &["b", "a", "c"]).await, Busy);
}

#[redis_lock(key = "shared", client = locks, shared)]
async fn read_shared(locks: &Locks) -> Result<(), LockError> {
    Ok(())
}

#[redis_lock(key = "permits", client = locks, permits = 2)]
async fn call_partner(locks: &Locks) -> Result<(), LockError> {
    Ok(())
}

#[apply(on_queue_backends)]
async fn shared_and_permits_options_take_effect(fixture: BackendFixture) {
    let _reader = fixture.other_client.lock("shared").shared().await.unwrap();
    read_shared(&fixture.client).await.unwrap();

    let _first = fixture.other_client.lock("permits").permits(2).await.unwrap();
    call_partner(&fixture.client).await.unwrap();
    let _second = fixture.other_client.lock("permits").permits(2).await.unwrap();
    assert_fails(call_partner(&fixture.client).await, Busy);
}
