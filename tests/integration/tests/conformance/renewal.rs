//! A lease is renewed while the lock is held, independently of the application's runtime.

use fixtures::*;

#[apply(on_all_backends)]
async fn body_longer_than_lease_retains_lock(fixture: BackendFixture) {
    let body = async {
        let start = Instant::now();
        while start.elapsed() < MEDIUM_LEASE * 3 / 2 {
            fixture.assert_held("k").await;
            sleep(OBSERVATION_PERIOD).await;
        }
    };
    fixture.client.lock("k").expire(MEDIUM_LEASE).run(body).await.unwrap();
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn renewal_continues_while_runtime_is_blocked(fixture: BackendFixture) {
    let body = async {
        std::thread::sleep(MEDIUM_LEASE * 3 / 2);
        fixture.assert_held("k").await;
    };
    fixture.client.lock("k").expire(MEDIUM_LEASE).run(body).await.unwrap();
}

#[apply(on_redis_backends)]
async fn ttl_equals_lease_and_defaults_to_30_seconds(fixture: BackendFixture) {
    let _default = fixture.client.lock("default").await.unwrap();
    let _long = fixture.client.lock("long").expire(LONG_LEASE).await.unwrap();
    for (key, lease) in [("default", secs(30)), ("long", LONG_LEASE)] {
        let longest = fixture.query_key::<i64>("PTTL", key, &[]).into_iter().max();
        let time_left = ms(longest.unwrap().try_into().unwrap());
        assert!(lease / 2 < time_left && time_left <= lease + ms(1), "{time_left:?}");
    }
}

#[apply(on_server_backends)]
async fn renewal_never_recreates_deleted_lock(fixture: BackendFixture) {
    let guard = fixture.client.lock("k").expire(SHORT_LEASE).await.unwrap();
    fixture.delete_lock("k");
    await_with_timeout(fixture.other_client.lock("k").run(async {})).await.unwrap();
    await_with_timeout(guard.lost()).await;
    assert!(!fixture.has_lock("k"));
    assert_fails(guard.release().await, Lost);
}

#[apply(on_server_backends)]
async fn stale_renewal_does_not_modify_next_holders_lease(fixture: BackendFixture) {
    let stale = fixture.client.lock("k").expire(SHORT_LEASE).await.unwrap();
    fixture.delete_lock("k");
    let successor = fixture.other_client.lock("k").expire(LONG_LEASE).await.unwrap();
    await_with_timeout(stale.lost()).await;
    let info = fixture.client.inspect("k").await.unwrap().unwrap();
    assert!(info.time_left.unwrap() > LONG_LEASE / 2);
    successor.release().await.unwrap();
}

#[apply(on_all_backends)]
async fn client_and_guard_outlive_creating_runtime(fixture: BackendFixture) {
    let first_runtime = std::thread::spawn({
        let fixture = fixture.clone();
        move || {
            create_runtime().block_on(async {
                let locks = fixture.create_client();
                (locks.lock("k").expire(MEDIUM_LEASE).await.unwrap(), locks)
            })
        }
    });
    let (guard, locks) = first_runtime.join().unwrap();
    sleep(MEDIUM_LEASE + OBSERVATION_PERIOD).await;
    fixture.assert_held("k").await;
    guard.release().await.unwrap();
    let _guard = locks.try_lock("k").await.unwrap();
}

#[apply(on_server_backends)]
async fn guard_outlives_last_client_handle(fixture: BackendFixture) {
    let request = fixture.create_client().lock("k").expire(MEDIUM_LEASE);
    let guard = request.await.unwrap();
    sleep(MEDIUM_LEASE + OBSERVATION_PERIOD).await;
    fixture.assert_held("k").await;
    guard.release().await.unwrap();
    fixture.assert_free("k").await;
}

#[apply(on_server_backends)]
async fn dropping_client_and_guard_releases_lock(fixture: BackendFixture) {
    let request = fixture.create_client().lock("k");
    drop(request.await.unwrap());
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn waiting_and_timeouts_work_without_tokio(fixture: BackendFixture) {
    let other_executor = std::thread::spawn(move || {
        pollster::block_on(async {
            let guard = fixture.other_client.lock("k").await.unwrap();
            assert_fails(fixture.client.lock("k").max_wait(ms(50)).await, Busy);
            let waiter = poll_once(fixture.client.lock("k").run(async { 7 }));
            guard.release().await.unwrap();
            waiter.await.unwrap()
        })
    });
    assert_eq!(other_executor.join().unwrap(), 7);
}
