//! No client starves in the competition for a row, and no key delays another.

use fixtures::*;

use super::support::*;

/// Runs `test` with a client that is 120 ms away, while 3 nearby clients repeat `call` on `k`.
async fn run_under_contention(call: impl AsyncFn(&Locks), test: impl AsyncFnOnce(&Locks)) {
    let server = PostgresServer::start();
    let (proxy, url) = (Proxy::start(server.port()), server.url());
    let distant = connect(&build_url("postgres", proxy.port())).await;
    let nearby = join_all((0..3).map(|_| connect(&url))).await;
    proxy.delay_requests(ms(120));
    let repeat_call = async |locks| {
        loop {
            call(locks).await;
        }
    };
    tokio::select! {
        biased;
        () = test(&distant) => {}
        _ = join_all(nearby.iter().map(repeat_call)) => {}
    }
}

async fn read_briefly(locks: &Locks) {
    locks.lock("k").shared().max_wait(LONG_LEASE).run(async {}).await.unwrap();
}

#[tokio::test]
async fn distant_reader_acquires_renews_and_releases_among_nearby_readers() {
    run_under_contention(read_briefly, async |distant| {
        sleep(OBSERVATION_PERIOD).await;
        let request = distant.lock("k").shared().expire(MEDIUM_LEASE).max_wait(TEST_TIMEOUT);
        request.run(sleep(MEDIUM_LEASE + OBSERVATION_PERIOD)).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn distant_writer_acquires_among_nearby_readers() {
    let overlap_reads = async |locks: &Locks| {
        locks.lock("k").shared().max_wait(LONG_LEASE).run(sleep(ms(10))).await.unwrap();
    };
    run_under_contention(overlap_reads, async |distant| {
        sleep(OBSERVATION_PERIOD).await;
        for _ in 0..3 {
            acquire_fence(distant).await;
        }
    })
    .await;
}

#[tokio::test]
async fn distant_holder_renews_while_nearby_waiters_enter_and_leave_the_queue() {
    let wait_briefly = async |locks: &Locks| drop(locks.lock("k").max_wait(ms(20)).await);
    run_under_contention(wait_briefly, async |distant| {
        let request = distant.lock("k").expire(MEDIUM_LEASE).max_wait(TEST_TIMEOUT);
        request.run(sleep(MEDIUM_LEASE + OBSERVATION_PERIOD)).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn uncommitted_deletion_of_one_row_costs_no_other_lease() {
    let server = PostgresServer::start();
    let locks = connect(&server.url()).await;
    // Each renewal first waits for the lock timeout, and may then open a connection.
    let lease = 2 * MEDIUM_LEASE;
    let requests = ["j", "k", "l"].map(|key| locks.lock(key).expire(lease).into_future());
    let guards = try_join_all(requests).await.unwrap();
    let session = server.connect();
    session.query("BEGIN; DELETE FROM distributed_lock.locks WHERE name = 'lock:k'");
    await_with_timeout(guards[1].lost()).await;
    sleep(lease).await;
    assert_eq!(Vec::from_iter(guards.iter().map(Guard::is_lost)), [false, true, false]);
    locks.try_lock("m").run(async {}).await.unwrap();
}

#[tokio::test]
async fn blocked_renewal_does_not_delay_loss_of_other_locks_in_its_batch() {
    let server = PostgresServer::start();
    // No timeout ends the wait for the blocked row during the test.
    let builder = Locks::builder(server.url()).response_timeout(3 * TEST_TIMEOUT);
    let locks = builder.connect().await.unwrap();
    let blocked = locks.lock("blocked").expire(LONG_LEASE).await.unwrap();
    let lost = locks.lock("lost").expire(LONG_LEASE).await.unwrap();
    sleep(OBSERVATION_PERIOD).await;
    let session = server.connect();
    session.query("BEGIN; DELETE FROM distributed_lock.locks WHERE name = 'lock:blocked'");
    server.query("DELETE FROM distributed_lock.locks WHERE name = 'lock:lost'");

    // A new listener makes the client renew all its leases in one batch.
    server.query(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'lock-core'",
    );
    await_with_timeout(lost.lost()).await;
    assert!(!blocked.is_lost());
}

#[tokio::test]
async fn write_that_becomes_unnecessary_ends_its_reservation() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let locks = connect(&build_url("postgres", proxy.port())).await;
    let other = connect(&server.url()).await;
    let guard = locks.lock("k").expire(2 * MEDIUM_LEASE).await.unwrap();
    let renewal = proxy.intercept_request("{write,");
    wait_until_triggered(&renewal).await;
    let unreserve = proxy.count_requests("{unreserve,");
    assert!(other.force_release("k").await.unwrap());
    renewal.deliver();
    await_with_timeout(guard.lost()).await;
    wait_until_triggered(&unreserve).await;
    wait_until("no row is reserved", || count_rows(&server, "reserved_until_ms > 0") == 0);
}
