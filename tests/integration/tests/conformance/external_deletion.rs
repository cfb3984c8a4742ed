//! A holder learns that its key was removed long before its next renewal.

use fixtures::*;

/// The documented age from which a holder is notified.
const MIN_WATCHED_AGE: Duration = ms(250);

#[apply(on_redis_backends)]
async fn deleted_key_is_lost_without_a_renewal(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    sleep(MIN_WATCHED_AGE).await;
    fixture.delete_lock("k");
    await_with_timeout(guard.lost()).await;
}

#[apply(on_redis_backends)]
async fn key_that_was_deleted_and_taken_before_the_watch_is_lost(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    fixture.delete_lock("k");
    let successor = fixture.other_client.lock("k").await.unwrap();
    await_with_timeout(guard.lost()).await;
    successor.release().await.unwrap();
}

#[apply(on_redis_queue_backends)]
async fn watch_continues_after_other_changes_to_the_record(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    sleep(MIN_WATCHED_AGE).await;
    assert_fails(fixture.other_client.lock("k").max_wait(OBSERVATION_PERIOD).await, Busy);
    sleep(OBSERVATION_PERIOD).await;
    assert!(!guard.is_lost());
    fixture.delete_lock("k");
    await_with_timeout(guard.lost()).await;
}
