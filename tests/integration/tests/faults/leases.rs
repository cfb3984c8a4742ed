//! A lease survives a short outage, and is reported lost before it expires in a long one.

use fixtures::*;

/// Long enough to leave a wide margin around each phase of an outage.
const OUTAGE_LEASE: Duration = secs(6);

/// The outage starts just before the first renewal, which is the worst case.
async fn assert_lease_survives_outage(
    fixture: &ProxyFixture,
    begin_outage: fn(&Proxy),
    end_outage: fn(&Proxy),
) {
    let body = async {
        sleep(OUTAGE_LEASE * 3 / 10).await;
        begin_outage(&fixture.proxy);
        sleep(OUTAGE_LEASE * 4 / 10).await;
        end_outage(&fixture.proxy);
        sleep(OUTAGE_LEASE * 4 / 10).await;
        assert_busy(fixture.other_client.lock("k")).await;
    };
    let request = fixture.client.lock("k").expire(OUTAGE_LEASE);
    request.run(body).await.unwrap();
}

#[apply(with_proxy)]
async fn lease_survives_stall_shorter_than_half_lease(fixture: ProxyFixture) {
    assert_lease_survives_outage(&fixture, Proxy::stall, Proxy::resume).await;
}

#[apply(with_proxy)]
async fn lease_survives_refused_connections_shorter_than_half_lease(fixture: ProxyFixture) {
    assert_lease_survives_outage(&fixture, Proxy::refuse_connections, Proxy::restore).await;
}

#[apply(with_proxy)]
async fn lease_survives_black_holed_connections(fixture: ProxyFixture) {
    assert_lease_survives_outage(&fixture, Proxy::black_hole, Proxy::restore).await;
}

#[apply(with_proxy)]
async fn holder_is_cancelled_by_local_timer_without_replies(fixture: ProxyFixture) {
    let tracker = ConcurrencyTracker::default();
    let request = fixture.client.lock("k").expire(SHORT_LEASE);
    let holder = tokio::spawn(request.run(tracker.run_for(LONG_LEASE)));
    tracker.wait_for_entry().await;
    let start = Instant::now();
    fixture.proxy.black_hole();
    assert!(!assert_fails(await_with_timeout(holder).await.unwrap(), Lost).body_completed());
    assert_within_bound(start.elapsed(), SHORT_LEASE);
    assert_eq!(tracker.active_count(), 0);
}

/// Blocks further requests, and asserts that the loss is reported by the time the key expires.
async fn assert_lost_by_expiry(fixture: &ProxyFixture, guard: &Guard) {
    fixture.proxy.delay_requests(LONG_LEASE);
    fixture.wait_until_removed().await;
    assert!(guard.is_lost());
}

#[apply(with_proxy)]
async fn lease_is_measured_from_request_send_time(fixture: ProxyFixture) {
    let request = fixture.client.lock("k").expire(2 * SHORT_LEASE);
    let acquire = fixture.start_with_stalled_reply(request).await;
    fixture.proxy.delay_requests(LONG_LEASE);
    sleep(SHORT_LEASE / 3).await;
    fixture.proxy.resume();
    assert_lost_by_expiry(&fixture, &await_with_timeout(acquire).await.unwrap()).await;
}

#[apply(with_proxy)]
async fn renewal_is_measured_from_request_send_time(fixture: ProxyFixture) {
    let guard = fixture.client.lock("k").expire(2 * SHORT_LEASE).await.unwrap();
    fixture.proxy.delay_replies(OBSERVATION_PERIOD);
    wait_until_triggered(&fixture.count_requests()).await;
    assert_lost_by_expiry(&fixture, &guard).await;
}

#[apply(with_proxy)]
async fn grant_received_after_lease_expiry_does_not_start_body(fixture: ProxyFixture) {
    let call = fixture.client.try_lock("k").expire(ms(300)).run(fail_if_run());
    let call = fixture.start_with_stalled_reply(call).await;
    let _successor = await_with_timeout(fixture.other_client.lock("k")).await.unwrap();
    fixture.proxy.resume();
    assert!(await_with_timeout(call).await.is_err());
}

#[apply(with_proxy)]
async fn late_replies_do_not_restore_lost_lease(fixture: ProxyFixture) {
    let guard = fixture.client.lock("k").expire(SHORT_LEASE).await.unwrap();
    fixture.proxy.stall_replies();
    await_with_timeout(guard.lost()).await;
    fixture.proxy.resume();
    fixture.wait_until_removed().await;
    sleep(OBSERVATION_PERIOD).await;
    assert!(guard.is_lost());
    assert_fails(guard.release().await, Lost);
}

#[apply(with_proxy)]
async fn lease_is_renewed_after_one_third(fixture: ProxyFixture) {
    let start = Instant::now();
    let _guard = fixture.client.lock("k").expire(OUTAGE_LEASE).await.unwrap();
    wait_until_triggered(&fixture.proxy.count_requests("EVAL")).await;
    let elapsed = start.elapsed();
    assert!(elapsed >= OUTAGE_LEASE / 4, "renewed after {elapsed:?}");
    assert_within_bound(elapsed, OUTAGE_LEASE / 3);
}

#[apply(with_proxy)]
async fn reconnection_triggers_immediate_renewal(fixture: ProxyFixture) {
    let guard = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    fixture.delete_lock();
    fixture.proxy.close_connections();
    await_with_timeout(guard.lost()).await;
}

#[apply(with_proxy)]
async fn renewals_stop_after_returns_cancellations_and_panics(fixture: ProxyFixture) {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..100 {
        let calls = (0..50).map(|_| {
            let exit_kind = random.u8(..3);
            let body = async move {
                match exit_kind {
                    0 => {}
                    1 => pending().await,
                    _ => std::panic::resume_unwind(Box::new(())),
                }
            };
            let call = fixture.client.lock(random.u8(..30)).expire(SHORT_LEASE).run(body);
            tokio::spawn(timeout(ms(random.u64(..10)), call))
        });
        join_all(calls).await;
    }
    wait_until("only the counter is left", || {
        fixture.server.query::<Vec<String>>(&["KEYS", "*"]) == ["lock:"]
    });
    wait_until("no request is sent for a full lease", || {
        let before = fixture.count_script_calls();
        std::thread::sleep(SHORT_LEASE);
        fixture.count_script_calls() == before
    });
}

/// Acquires `count` shared guards sequentially, so that each is a separate grant.
async fn acquire_readers(locks: &Locks, count: usize, lease: Duration) -> Vec<Guard> {
    let mut readers = Vec::new();
    for _ in 0..count {
        readers.push(locks.lock("k").shared().expire(lease).await.unwrap());
    }
    readers
}

#[apply(with_proxy)]
async fn readers_keep_leases_when_another_arrives_on_black_holed_connection(fixture: ProxyFixture) {
    let lease = secs(2);
    let readers = acquire_readers(&fixture.client, 4, lease).await;
    // Only the existing connections stay black-holed, so renewals on a new one succeed.
    fixture.proxy.black_hole();
    fixture.proxy.restore();
    let new_reader = poll_and_spawn(fixture.client.lock("k").shared().expire(lease));
    sleep(2 * lease).await;
    assert_eq!(Vec::from_iter(readers.iter().map(Guard::is_lost)), [false; 4]);
    await_guard(new_reader).await.release().await.unwrap();
}

#[apply(with_proxy)]
async fn new_readers_do_not_shorten_existing_lease(fixture: ProxyFixture) {
    let lease = secs(30);
    let mut readers = acquire_readers(&fixture.client, 3, lease).await;
    // Gives the next reader a later deadline than the first three.
    sleep(secs(2)).await;
    let reader = fixture.client.lock("k").shared().expire(lease).await.unwrap();
    let start = Instant::now();
    let initial_time_left = reader.time_left();

    for _ in 0..4 {
        readers.extend(acquire_readers(&fixture.client, 1, lease).await);
        let time_left = reader.time_left();
        assert!(
            time_left + start.elapsed() + ms(10) >= initial_time_left,
            "time_left fell from {initial_time_left:?} to {time_left:?} in {:?}",
            start.elapsed()
        );
    }
}

#[apply(with_proxy)]
async fn holder_is_stopped_within_100_ms_of_a_deletion_or_flush(fixture: ProxyFixture) {
    let mut total = Duration::ZERO;
    for command in [&["DEL", "lock:k"][..], &["FLUSHALL"], &["PEXPIRE", "lock:k", "0"]].repeat(5) {
        let guard = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
        sleep(ms(250)).await;
        fixture.execute(command);
        let start = Instant::now();
        await_with_timeout(guard.lost()).await;
        total += start.elapsed();
    }
    assert_within_bound(total, 15 * ms(100));
}
