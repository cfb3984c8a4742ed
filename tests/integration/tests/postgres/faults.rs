//! Late, lost and concurrent requests, and outages.

use fixtures::*;

use super::support::*;

/// Leaves a loaded machine seconds to open a connection, and ends before the `response_timeout` of
/// [`connect`].
const RECONNECTION_LEASE: Duration = secs(6);

async fn start_with_proxy() -> (PostgresServer, Proxy, Locks) {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let locks = connect_with_default_timeout(&build_url("postgres", proxy.port())).await;
    (server, proxy, locks)
}

#[tokio::test]
async fn acquire_that_arrives_after_its_deadline_has_no_effect() {
    let (server, proxy, locks) = start_with_proxy().await;
    let request = proxy.intercept_request("{acquire,");
    assert_fails(locks.try_lock("k").expire(LONG_LEASE).await, Unavailable);
    // By then the client has released the entry for the last time.
    sleep(RESPONSE_TIMEOUT).await;
    deliver_and_observe(&request).await;
    assert!(!has_record(&server));
}

/// Makes the server sleep while it stores a new lock.
fn delay_new_locks(server: &PostgresServer, delay: Duration) {
    server.query(&format!(
        "CREATE FUNCTION delay_write() RETURNS trigger LANGUAGE plpgsql AS \
         'BEGIN PERFORM pg_sleep({}); RETURN NEW; END'; \
         CREATE TRIGGER delay_write BEFORE INSERT ON distributed_lock.locks FOR EACH ROW \
         WHEN (NEW.record IS NOT NULL) EXECUTE FUNCTION delay_write()",
        delay.as_secs()
    ));
}

#[tokio::test]
async fn acquire_that_the_server_completes_after_its_deadline_is_rolled_back() {
    let (server, proxy, locks) = start_with_proxy().await;
    delay_new_locks(&server, RESPONSE_TIMEOUT + secs(1));
    let call = poll_and_spawn(locks.try_lock("k").expire(LONG_LEASE));
    let count_sleeping = || count_sessions(&server, "wait_event = 'PgSleep'");
    wait_until_async("the acquire is delayed", async || count_sleeping() == 1).await;
    // Neither a cancellation nor a release reaches the server.
    proxy.black_hole();
    assert_fails(call.await.unwrap(), Unavailable);
    wait_until("the acquire has ended", || count_sessions(&server, "state = 'active'") == 0);
    assert!(!has_record(&server));
}

#[tokio::test]
async fn timed_out_statements_leave_no_server_process() {
    let (server, _proxy, locks) = start_with_proxy().await;
    delay_new_locks(&server, LONG_LEASE);
    assert_fails(locks.try_lock("k").await, Unavailable);
    wait_until("it is cancelled", || count_sessions(&server, "wait_event = 'PgSleep'") == 0);
}

#[tokio::test]
async fn renewal_replaces_half_open_idle_connections() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let locks = connect(&build_url("postgres", proxy.port())).await;
    proxy.delay_replies(ms(50));
    try_join_all((0..4).map(|it| locks.lock_all(it * 300..(it + 1) * 300).run(async {})))
        .await
        .unwrap();
    proxy.delay_replies(Duration::ZERO);
    assert!(count_sessions(&server, "true") > 1);
    let guard = locks.lock("k").expire(RECONNECTION_LEASE).await.unwrap();
    proxy.black_hole();
    proxy.restore();
    sleep(RECONNECTION_LEASE + OBSERVATION_PERIOD).await;
    assert!(!guard.is_lost());
}

#[tokio::test]
async fn lost_reply_to_an_acquire_leaves_no_entry() {
    let (server, proxy, locks) = start_with_proxy().await;
    let fault = proxy.drop_replies_after("{acquire,");
    let call = poll_and_spawn(locks.try_lock("k").expire(LONG_LEASE));
    wait_until_async("k is stored", async || fault.is_triggered() && has_record(&server)).await;
    assert_fails(call.await.unwrap(), Unavailable);
    wait_until_async("k is removed", async || !has_record(&server)).await;
}

#[tokio::test]
async fn lost_reply_to_a_renewal_does_not_lose_the_lock() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let locks = connect(&build_url("postgres", proxy.port())).await;
    let guard = locks.lock("k").expire(RECONNECTION_LEASE).await.unwrap();
    let fault = proxy.drop_replies_after("{write,");
    sleep(RECONNECTION_LEASE + OBSERVATION_PERIOD).await;
    assert!(fault.is_triggered() && has_record(&server));
    guard.release().await.unwrap();
}

#[tokio::test]
async fn write_that_was_computed_from_a_stale_row_is_not_applied() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let locks = connect(&build_url("postgres", proxy.port())).await;
    let other = connect(&server.url()).await;
    // A job reads its row first, and finds the lock free.
    let write = proxy.intercept_request("{write,");
    let job = poll_and_spawn(locks.try_lock("k").tick(1).run(fail_if_run()));
    wait_until_triggered(&write).await;
    // The suspended client holds no row lock.
    let guard = other.try_lock("k").await.unwrap();
    write.deliver();
    assert_fails(job.await.unwrap(), Busy);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn overlapping_batches_of_several_clients_do_not_deadlock() {
    let server = PostgresServer::start_with(&["deadlock_timeout=50ms"]);
    let url = server.url();
    let clients = join_all((0..4).map(|_| connect(&url))).await;
    join_all(clients.iter().zip(0..).map(async |(locks, seed)| {
        let (mut random, mut keys) = (fastrand::Rng::with_seed(seed), Vec::from_iter(0..50));
        for _ in 0..10 {
            random.shuffle(&mut keys);
            let calls = keys.iter().map(|key| locks.lock(key).shared().run(async {}));
            try_join_all(calls).await.unwrap();
        }
    }))
    .await;
    assert!(!server.read_log().contains("deadlock"), "{}", server.read_log());
}

#[tokio::test]
async fn frozen_server_fails_calls_and_ends_a_lease_and_the_client_recovers() {
    let (server, _proxy, locks) = start_with_proxy().await;
    let guard = locks.lock("held").expire(SHORT_LEASE).await.unwrap();
    server.freeze();
    assert_fails(await_with_timeout(locks.try_lock("k")).await, Unavailable);
    await_with_timeout(guard.lost()).await;
    server.resume();
    assert!(acquire_fence(&locks).await > guard.fence());
}

#[tokio::test]
async fn forced_release_during_a_disconnection_is_noticed_after_it() {
    let (server, proxy, locks) = start_with_proxy().await;
    let other = connect(&server.url()).await;
    let guard = locks.lock("k").expire(LONG_LEASE).await.unwrap();
    sleep(OBSERVATION_PERIOD).await;
    proxy.refuse_connections();
    assert!(other.force_release("k").await.unwrap());
    proxy.restore();
    await_with_timeout(guard.lost()).await;
}

#[tokio::test]
async fn health_check_fails_while_the_server_is_read_only_or_down() {
    let server = PostgresServer::start();
    let locks = connect(&server.url()).await;
    locks.check_health().await.unwrap();
    assert_eq!(count_rows(&server, "record IS NOT NULL"), 0);
    let session = server.connect();
    let set_read_only = |value| {
        session.query(&format!("ALTER SYSTEM SET default_transaction_read_only = {value}"));
        session.query("SELECT pg_reload_conf()");
    };
    set_read_only("on");
    wait_until_async("it is unhealthy", async || locks.check_health().await.is_err()).await;
    assert_contains(assert_fails(locks.check_health().await, Unavailable), "not allow writes");
    set_read_only("off");
    wait_until_async("it is healthy", async || locks.check_health().await.is_ok()).await;
    server.kill();
    assert_fails(locks.check_health().await, Unavailable);
}
