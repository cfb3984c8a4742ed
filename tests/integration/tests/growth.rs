//! Many clients, and many retained readers, on one key: the record stays small, and nobody starves.
//!
//! It is a separate process, because these clients would delay other tests on the background thread.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use fixtures::*;

/// More than the queue admits at first.
const CLIENT_COUNT: usize = 220;

async fn connect_client(server: &Server) -> Locks {
    Locks::builder(server.url()).response_timeout(TEST_TIMEOUT).connect().await.unwrap()
}

/// One at a time, so that the other tests' requests do not queue behind all self-tests.
async fn connect_clients(server: &Server) -> Vec<Locks> {
    let mut clients = Vec::new();
    for _ in 0..CLIENT_COUNT {
        clients.push(connect_client(server).await);
    }
    clients
}

fn get_record_size(server: &Server) -> usize {
    server.query(&["STRLEN", "lock:k"])
}

/// Writes a record of `k` with `count` entries in `state` and `mode`, after one holder in that mode.
fn write_record(server: &Server, count: usize, state: &str, mode: &str) {
    let (seconds, _): (u64, u64) = server.query(&["TIME"]);
    let deadline = (seconds + 600) * 1_000;
    let format_entry = |index: usize| {
        let state = if index == 0 { "H" } else { state };
        format!("{index:032x}:1 {state} {deadline} 1800000000000000 1023 {mode} 1 0 0 4242 web-1\n")
    };
    let entries: String = (0..=count).map(format_entry).collect();
    server.query::<()>(&["SET", "lock:k", &format!("redis-lock/1\n{entries}"), "EX", "600"]);
}

#[apply(with_proxy)]
async fn clients_outside_a_full_queue_acquire_although_others_keep_requeueing(
    fixture: ProxyFixture,
) {
    let clients = connect_clients(&fixture.server).await;
    let (tracker, served_count) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let body = async || {
        assert_eq!(tracker.fetch_add(1, SeqCst), 0);
        tokio::task::yield_now().await;
        tracker.fetch_sub(1, SeqCst);
    };
    // A second call on each client releases and queues again in one request.
    let run_client = async |locks: &Locks| {
        let mut guard = locks.lock("k").await.unwrap();
        served_count.fetch_add(1, SeqCst);
        while served_count.load(SeqCst) < CLIENT_COUNT {
            body().await;
            let next = poll_once(locks.lock("k"));
            drop(guard);
            guard = next.await.unwrap();
        }
    };
    let blocker = fixture.other_client.lock("k").await.unwrap();
    let mut calls = Box::pin(join_all(clients.iter().map(run_client)));
    let is_full = async || get_record_size(&fixture.server) > 16 * 1024;
    poll_until(&mut calls, wait_until_async("the queue is full", is_full)).await;
    drop(blocker);
    calls.await;
}

#[apply(with_proxy)]
async fn full_queue_admits_only_a_client_that_keeps_trying(fixture: ProxyFixture) {
    write_record(&fixture.server, 230, "W", "X");
    let size = get_record_size(&fixture.server);
    assert!((19 * 1024..24 * 1024).contains(&size), "{size}");
    let before = fixture.count_script_calls();
    let _waiter = poll_and_spawn(fixture.client.lock("k"));
    wait_until_async("it is queued", async || get_record_size(&fixture.server) > size).await;
    assert!(fixture.count_script_calls() - before >= 4);

    write_record(&fixture.server, 400, "W", "X");
    let size = get_record_size(&fixture.server);
    let error = assert_fails(fixture.other_client.lock("k").max_wait(secs(1)).await, Busy);
    assert_contains(error, "web-1");
    assert_eq!(get_record_size(&fixture.server), size);
}

#[apply(with_proxy)]
async fn many_reading_clients_exclude_a_writer_until_the_last_releases(fixture: ProxyFixture) {
    let clients = connect_clients(&fixture.server).await;
    let acquire = |locks: &Locks| locks.try_lock("k").shared().into_future();
    let mut guards = try_join_all(clients.iter().map(acquire)).await.unwrap();
    let info = fixture.client.inspect("k").await.unwrap().unwrap();
    assert_eq!(info.holders.len(), CLIENT_COUNT);
    assert!(info.holders.is_sorted_by_key(|holder| holder.fence));

    let writer = poll_and_spawn(fixture.other_client.lock("k"));
    wait_for_waiters(&fixture.client, "k", 1).await;
    let last = guards.swap_remove(CLIENT_COUNT / 2);
    try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
    sleep(OBSERVATION_PERIOD).await;
    assert!(!writer.is_finished());
    last.release().await.unwrap();
    await_guard(writer).await.release().await.unwrap();
    assert!(!fixture.has_lock());
}

#[apply(with_proxy)]
async fn reader_beyond_the_record_limit_is_refused_by_name(fixture: ProxyFixture) {
    write_record(&fixture.server, 3_000, "H", "S");
    let error = assert_fails(fixture.client.lock("k").shared().await, Invalid);
    assert_contains(error, "limit of 256 KiB");
}

#[apply(with_proxy)]
async fn readers_with_min_hold_keep_the_record_small(fixture: ProxyFixture) {
    let locks = connect_client(&fixture.server).await;
    let request = |min_hold| locks.try_lock("k").shared().min_hold(min_hold);
    let at_once = (0..2_000).map(|_| tokio::spawn(request(secs(60)).run(async {})));
    for result in join_all(at_once).await {
        result.unwrap().unwrap();
    }
    let mut overlapping = Vec::new();
    for index in 0..100 {
        request(secs(60)).run(async {}).await.unwrap();
        overlapping.push(request(secs(if index == 50 { 900 } else { 60 })).await.unwrap());
    }
    wait_until_async("the entries are merged", async || get_record_size(&fixture.server) < 1_000)
        .await;
    // The reservation outlives a crash, and the retention outlives the release.
    assert!(fixture.server.get_ttl_ms("lock:k") > 800_000);
    try_join_all(overlapping.into_iter().map(Guard::release)).await.unwrap();
    wait_until_async("one entry is left", async || get_record_size(&fixture.server) < 200).await;
    assert!(fixture.server.get_ttl_ms("lock:k") > 800_000);
    assert_busy(fixture.other_client.lock("k")).await;
}

#[apply(with_proxy)]
async fn reconnection_backs_off_during_an_outage(fixture: ProxyFixture) {
    let _guard = fixture.other_client.lock("k").await.unwrap();
    let _waiter = poll_and_spawn(fixture.client.lock("k"));
    fixture.proxy.set_upstream_port(lock_test_support::reserve_unused_port());
    fixture.proxy.close_connections();
    sleep(secs(5)).await;
    let (start, before) = (Instant::now(), fixture.proxy.accepted_connection_count());
    sleep(secs(2)).await;
    let count = fixture.proxy.accepted_connection_count() - before;
    // The waiter and the subscriber retry at most 4 times a second, and each of 4 probes twice.
    let rate = count as f64 / start.elapsed().as_secs_f64();
    assert!((1.0..18.0).contains(&rate), "{rate}");
}
