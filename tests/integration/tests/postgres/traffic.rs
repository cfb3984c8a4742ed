//! The statements, notifications and connections that locks cost.

use fixtures::*;

use super::support::*;

const STATEMENT: &str = "execute_requests";

async fn start_with_proxy() -> (PostgresServer, Proxy, Locks) {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let locks = connect(&build_url("postgres", proxy.port())).await;
    (server, proxy, locks)
}

#[tokio::test]
async fn uncontended_acquire_and_release_are_one_statement_each() {
    let (_server, proxy, locks) = start_with_proxy().await;
    let (statements, confirmations) =
        (proxy.count_requests(STATEMENT), proxy.count_requests("count_standbys"));
    for key in ["new", "new", "other"] {
        locks.try_lock(key).run(async {}).await.unwrap();
    }
    assert_eq!((statements.match_count(), confirmations.match_count()), (6, 0));
}

#[tokio::test]
async fn concurrent_calls_share_statements() {
    let (_server, proxy, locks) = start_with_proxy().await;
    proxy.delay_replies(ms(100));
    let statements = proxy.count_requests(STATEMENT);
    let calls = (0..256).map(|key| tokio::spawn(locks.try_lock(key).run(async {})));
    join_all(calls).await.into_iter().for_each(|call| call.unwrap().unwrap());
    assert!(statements.match_count() <= 32, "{}", statements.match_count());
}

#[tokio::test]
async fn release_notifies_a_waiter() {
    let (server, proxy, locks) = start_with_proxy().await;
    let other = connect(&server.url()).await;
    let guard = other.lock("k").await.unwrap();
    let waiter = poll_and_spawn(locks.lock("k").max_wait(TEST_TIMEOUT));
    wait_for_waiters(&other, "k", 1).await;
    let notification = proxy.intercept_reply("handoff.");
    guard.release().await.unwrap();
    wait_until_triggered(&notification).await;
    notification.deliver();
    let _guard = await_guard(waiter).await;
}

#[tokio::test]
async fn client_keeps_one_connection_and_is_silent_while_idle() {
    let (server, proxy, locks) = start_with_proxy().await;
    let locks = &locks;
    try_join_all((0..4).map(|it| locks.lock_all(it * 300..(it + 1) * 300).run(async {})))
        .await
        .unwrap();
    assert!(count_sessions(&server, "true") > 1);
    // The documented time after which an unused client is silent, and one more interval.
    sleep(secs(12)).await;
    let statements = proxy.count_requests("SELECT");
    sleep(secs(3)).await;
    assert_eq!((statements.match_count(), count_sessions(&server, "true")), (0, 1));
}

#[tokio::test]
async fn many_clients_take_turns_through_pgbouncer_and_leave_no_session_state() {
    let server = PostgresServer::start_with(&["log_statement=all"]);
    let pooler = PgBouncer::start(server.port());
    let url = pooler.url();
    drop(connect(&url).await);
    let clients = join_all((0..40).map(|_| connect(&url))).await;
    let tracker = ConcurrencyTracker::default();
    let calls = (clients.iter())
        .map(|locks| locks.lock("k").max_wait(3 * TEST_TIMEOUT).run(tracker.run_for(ms(1))));
    try_join_all(calls).await.unwrap();
    assert_eq!((tracker.entry_count(), tracker.peak_concurrency()), (40, 1));
    assert!(!server.read_log().contains("LISTEN"));
}

#[tokio::test]
async fn client_beyond_a_full_queue_is_admitted_after_its_rejections() {
    let server = PostgresServer::start();
    let (holder, locks) = (connect(&server.url()).await, connect(&server.url()).await);
    let guard = holder.lock("k").expire(LONG_LEASE).await.unwrap();
    // Waiters of other processes, with a deadline in the year 2255.
    server.query(
        r#"UPDATE distributed_lock.locks SET sole_holder = NULL, record = convert_to(
            rtrim(convert_from(record, 'UTF8'), ']') || ']' || (
                SELECT string_agg(format(
                    ',["%s",1,"W","exclusive",1,1,1,1000,9000000000000,0,0,false,"host",1,null]',
                    gen_random_uuid()), '')
                FROM generate_series(1, 32)) || ']', 'UTF8')
        WHERE name = 'lock:k'"#,
    );
    let started_at = Instant::now();
    let _waiter = poll_and_spawn(locks.lock("k").max_wait(TEST_TIMEOUT));
    wait_for_waiters(&holder, "k", 33).await;
    // Four rejections, each followed by a backoff of at least 100 ms.
    assert!(started_at.elapsed() >= ms(400));
    assert!(!guard.is_lost());
}
