//! `simulate_outage` on the in-memory backend behaves like a real outage.

use fixtures::*;

#[apply(on_memory_backend)]
async fn calls_are_unavailable_until_simulated_outage_ends(fixture: BackendFixture) {
    fixture.client.simulate_outage(true).unwrap();
    assert_fails(fixture.client.try_lock("k").run(fail_if_run()).await, Unavailable);
    assert_fails(fixture.client.lock("k").max_wait(OBSERVATION_PERIOD).await, Unavailable);
    assert_fails(fixture.client.inspect("k").await, Unavailable);
    fixture.client.simulate_outage(false).unwrap();
    let _guard = await_with_timeout(fixture.client.lock("k")).await.unwrap();
}

#[apply(on_memory_backend)]
async fn completed_body_returns_value_despite_outage(fixture: BackendFixture) {
    let body = async { fixture.client.simulate_outage(true).map(|()| 7) };
    assert_eq!(fixture.client.lock("k").run(body).await.unwrap().unwrap(), 7);
}

#[apply(on_memory_backend)]
async fn outage_longer_than_lease_loses_lock(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").expire(SHORT_LEASE).await.unwrap();
    fixture.client.simulate_outage(true).unwrap();
    await_with_timeout(guard.lost()).await;
    assert_fails(guard.release().await, Lost);
}

#[apply(on_server_backends)]
async fn simulate_outage_is_invalid_on_a_server(fixture: BackendFixture) {
    assert_fails(fixture.client.simulate_outage(true), Invalid);
    let _guard = fixture.client.try_lock("k").await.unwrap();
}
