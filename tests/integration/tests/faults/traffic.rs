//! Bounds on a client's requests, connections and memory.

use fixtures::*;

#[apply(with_proxy)]
async fn uncontended_cycle_is_two_calls_and_busy_try_lock_is_one(fixture: ProxyFixture) {
    let before = fixture.count_script_calls();
    fixture.client.try_lock("k").run(async {}).await.unwrap();
    assert_eq!(fixture.count_script_calls() - before, 2);

    let _guard = fixture.other_client.lock("k").await.unwrap();
    let before = fixture.count_script_calls();
    assert_fails(fixture.client.try_lock("k").await, Busy);
    sleep(OBSERVATION_PERIOD).await;
    assert_eq!(fixture.count_script_calls() - before, 1);
}

/// Returns the script calls per second, measured over two seconds.
async fn measure_call_rate(fixture: &ProxyFixture) -> f64 {
    let (start, before) = (Instant::now(), fixture.count_script_calls());
    sleep(secs(2)).await;
    (fixture.count_script_calls() - before) as f64 / start.elapsed().as_secs_f64()
}

#[apply(with_proxy)]
async fn thousand_waiters_send_at_most_five_calls_per_second(fixture: ProxyFixture) {
    let _guard = fixture.other_client.lock("k").await.unwrap();
    let _waiters: Vec<_> = (0..1_000).map(|_| poll_and_spawn(fixture.client.lock("k"))).collect();
    sleep(OBSERVATION_PERIOD).await;
    let rate = measure_call_rate(&fixture).await;
    assert!(rate <= 5.0, "{rate}");
}

#[apply(with_proxy)]
async fn foreign_value_is_polled_with_backoff(fixture: ProxyFixture) {
    fixture.execute(&["SET", "lock:k", "foreign-token"]);
    let _waiter = poll_and_spawn(fixture.client.lock("k"));
    let rate = measure_call_rate(&fixture).await;
    assert!((3.0..30.0).contains(&rate), "{rate}");
}

#[apply(with_proxy)]
async fn local_handoff_needs_no_server_call(fixture: ProxyFixture) {
    let before = fixture.count_script_calls();
    let calls = (0..200).map(|_| tokio::spawn(fixture.client.lock("k").run(async {})));
    for result in join_all(calls).await {
        result.unwrap().unwrap();
    }
    assert!(fixture.count_script_calls() - before < 200);
}

#[apply(with_proxy)]
async fn cancellation_or_different_options_end_time_slice(fixture: ProxyFixture) {
    for (cancelled, next_lease) in [(true, secs(30)), (false, LONG_LEASE)] {
        let guard = fixture.client.lock("k").await.unwrap();
        let next = poll_and_spawn(fixture.client.lock("k").expire(next_lease));
        fixture.proxy.stall();
        let release = (!cancelled).then(|| poll_and_spawn(guard.release()));
        sleep(OBSERVATION_PERIOD).await;
        assert!(!next.is_finished());
        fixture.proxy.resume();
        await_guard(next).await.release().await.unwrap();
        drop(release);
    }
}

#[apply(with_proxy)]
async fn free_keys_are_acquired_and_released_in_one_round_trip_each(fixture: ProxyFixture) {
    let count_keys = || fixture.server.query::<Vec<String>>(&["KEYS", "lock:?*"]).len();
    let acquire = fixture.start_with_stalled_reply(fixture.client.lock_all(0..200)).await;
    wait_until("all keys are stored before any reply", || count_keys() == 200);
    fixture.proxy.resume();
    let guards = [acquire.await.unwrap(), fixture.client.lock("k").await.unwrap()];

    let (locks, connections) = (fixture.client.clone(), fixture.proxy.accepted_connection_count());
    let release = async move { locks.release_many(guards).await };
    let release = fixture.start_with_stalled_reply(release).await;
    wait_until("all keys are removed before any reply", || count_keys() == 0);
    assert_eq!(fixture.proxy.accepted_connection_count(), connections);
    fixture.proxy.resume();
    assert_eq!(release.await.unwrap(), 2);
}

#[apply(with_proxy)]
async fn in_flight_bytes_are_bounded_when_server_stalls(fixture: ProxyFixture) {
    let locks = Locks::builder(fixture.proxy.url()).response_timeout(secs(60));
    let locks = locks.connect().await.unwrap();
    locks.lock("warm-up").run(async {}).await.unwrap();
    let count_keys = || fixture.server.query::<usize>(&["DBSIZE"]);
    fixture.proxy.stall_replies();
    let calls: Vec<_> =
        (0..2_000).map(|n| poll_and_spawn(locks.lock(format!("{n:04096}")))).collect();
    wait_until_async("the first batches are stored", async || count_keys() > 500).await;
    sleep(5 * OBSERVATION_PERIOD).await;
    assert!(count_keys() < 1_000, "{}", count_keys());
    fixture.proxy.resume();
    let _guards = join_all(calls.into_iter().map(await_guard)).await;
}

#[apply(with_proxy)]
async fn dropped_client_closes_connections(fixture: ProxyFixture) {
    let connections = || fixture.server.query::<String>(&["CLIENT", "LIST"]).lines().count();
    let before = connections();
    for _ in 0..10 {
        let locks = Locks::connect(fixture.server.url()).await.unwrap();
        drop(locks.lock("k").await.unwrap());
    }
    wait_until("the connections are closed", || connections() <= before);
}

/// Asserts that the worker's heap does not grow between rounds of `task`.
fn assert_heap_is_stable(server: &Server, task: &str) {
    for url in [&*server.url(), "memory://"] {
        let worker = Worker::start(&[task], &[("REDIS_LOCK_URL", url)]);
        let heap_sizes = [(); 3].map(|()| worker.read_line().parse::<usize>().unwrap());
        worker.expect_line("ok");
        // Leaking the keys of the last two rounds would add 1 MB.
        assert!(heap_sizes[2] < heap_sizes[0] + 50_000, "{url}: {heap_sizes:?}");
    }
}

#[test]
fn released_keys_and_cancelled_waiters_leak_no_memory() {
    assert_heap_is_stable(&Server::start(), "cancel-waiters");
}

#[test]
fn returned_cancelled_and_panicked_bodies_leak_no_memory() {
    assert_heap_is_stable(&Server::start(), "abort-bodies");
}

#[apply(with_proxy)]
async fn calls_are_pipelined_under_high_latency(fixture: ProxyFixture) {
    // Shorter than 60 sequential round trips.
    let locks =
        Locks::builder(fixture.proxy.url()).response_timeout(secs(5)).connect().await.unwrap();
    fixture.proxy.delay_replies(ms(200));
    let call = async |n: u64| {
        sleep(ms(5 * n)).await;
        locks.try_lock(n).await
    };
    let guards = try_join_all((0..60).map(call)).await.unwrap();
    assert_eq!(fixture.server.query::<Vec<String>>(&["KEYS", "lock:?*"]).len(), guards.len());
}
