//! A busy client sends from its callers' runtime, and must not depend on that runtime.
//!
//! It is a separate process, because a client does that only while its responses are prompt.

use std::thread;

use fixtures::*;

/// Returns the ids of the connections whose last command was a script call.
fn list_script_connections(server: &Server) -> Vec<String> {
    let connections: String = server.query(&["CLIENT", "LIST"]);
    let lines = connections.lines().filter(|line| line.contains("cmd=evalsha"));
    lines.map(|line| line.split(' ').next().unwrap().into()).collect()
}

/// Runs cycles until they arrive on a connection that the client has opened for this runtime.
async fn send_from_current_runtime(locks: &Locks, server: &Server) {
    locks.lock("warm-up").run(async {}).await.unwrap();
    let before: usize = server.query(&["CLIENT", "ID"]);
    wait_until_async("a new connection carries the calls", async || {
        for _ in 0..40 {
            locks.lock("warm-up").run(async {}).await.unwrap();
        }
        let is_new = |id: &String| id["id=".len()..].parse::<usize>().unwrap() > before;
        list_script_connections(server).iter().any(is_new)
    })
    .await;
}

/// Blocks the runtime, and asserts that `locks` acquires `k` from another thread meanwhile.
fn assert_acquired_while_blocked(locks: &Locks) {
    let request = locks.lock("k").max_wait(2 * MAX_STALL_DELAY);
    thread::spawn(|| request.run_blocking(|| ())).join().unwrap().unwrap();
}

#[apply(with_proxy)]
async fn release_that_a_blocked_runtime_has_not_sent_frees_the_lock(fixture: ProxyFixture) {
    send_from_current_runtime(&fixture.client, &fixture.server).await;
    let request = fixture.client.lock("k").expire(LONG_LEASE).release_in_background();
    request.run(async {}).await.unwrap();
    assert_acquired_while_blocked(&fixture.other_client);
}

#[apply(with_proxy)]
async fn grant_that_a_blocked_runtime_has_not_read_is_released(fixture: ProxyFixture) {
    send_from_current_runtime(&fixture.client, &fixture.server).await;
    let request = fixture.client.lock("k").expire(LONG_LEASE);
    let call = fixture.start_with_stalled_reply(request).await;
    fixture.proxy.resume();
    assert!(fixture.has_lock());
    assert_acquired_while_blocked(&fixture.other_client);
    assert_acquired_while_blocked(&fixture.client);
    await_with_timeout(call).await.unwrap().release().await.unwrap();
    assert!(!fixture.has_lock());
}

#[apply(with_proxy)]
async fn call_outlasts_a_second_connection_that_stops_responding(fixture: ProxyFixture) {
    // No response timeout ends the wait during the test.
    let builder = Locks::builder(fixture.proxy.url()).response_timeout(3 * TEST_TIMEOUT);
    let locks = builder.connect().await.unwrap();
    send_from_current_runtime(&locks, &fixture.server).await;
    let fault = fixture.proxy.drop_replies_after("lock:unanswered");
    await_with_timeout(locks.try_lock("unanswered").run(async {})).await.unwrap();
    assert!(fault.is_triggered() && !has_lock(&fixture.server, "unanswered"));
}

#[apply(with_proxy)]
async fn lease_is_renewed_while_the_runtime_is_blocked(fixture: ProxyFixture) {
    send_from_current_runtime(&fixture.client, &fixture.server).await;
    let guard = fixture.client.lock("k").expire(SHORT_LEASE).await.unwrap();
    let _unsent = poll_once(fixture.client.lock("other"));
    thread::sleep(2 * SHORT_LEASE);
    assert!(fixture.has_lock());
    guard.release().await.unwrap();
}

#[test]
fn release_completes_after_its_runtime_has_ended() {
    let server = Server::start();
    let locks = Locks::builder(server.url()).connect_blocking().unwrap();
    for _ in 0..2 {
        block_on(async {
            send_from_current_runtime(&locks, &server).await;
            let request = locks.lock("k").expire(LONG_LEASE).release_in_background();
            request.run(async {}).await.unwrap();
        });
        wait_until("k is removed", || !has_lock(&server, "k"));
    }
}

#[test]
fn paused_clock_causes_no_timeout() {
    let server = Server::start();
    let locks = Locks::builder(server.url()).connect_blocking().unwrap();
    create_runtime().block_on(async {
        tokio::time::pause();
        for _ in 0..300 {
            locks.try_lock("k").run(async {}).await.unwrap();
        }
    });
    assert!(!has_lock(&server, "k"));
}

#[test]
fn runtime_without_drivers_uses_the_background_thread() {
    let server = Server::start();
    Worker::start(&["no-drivers"], &[("REDIS_LOCK_URL", &server.url())]).expect_line("ok");
    assert!(!has_lock(&server, "k"));
}

#[apply(with_proxy)]
async fn second_connection_to_another_server_is_not_used(fixture: ProxyFixture) {
    let other_server = Server::start();
    fixture.proxy.set_upstream_port(other_server.port());
    let before = fixture.proxy.accepted_connection_count();
    let run_cycles = async || {
        for _ in 0..100 {
            let body = async { assert!(fixture.has_lock()) };
            fixture.client.lock("k").run(body).await.unwrap();
        }
        fixture.proxy.accepted_connection_count() > before
    };
    wait_until_async("the client has opened a second connection", run_cycles).await;
    run_cycles().await;
    assert_eq!(other_server.count_calls("evalsha") + other_server.count_calls("eval"), 0);
}

#[apply(with_proxy)]
async fn dropped_client_closes_the_connection_of_the_runtime(fixture: ProxyFixture) {
    let count_connections = || fixture.server.query::<String>(&["CLIENT", "LIST"]).lines().count();
    let before = count_connections();
    let locks = Locks::connect(fixture.server.url()).await.unwrap();
    send_from_current_runtime(&locks, &fixture.server).await;
    drop(locks);
    wait_until_async("the connections are closed", async || count_connections() <= before).await;
}

#[apply(with_proxy)]
async fn background_release_returns_before_its_reply(fixture: ProxyFixture) {
    #[redis_lock(key = "k", client = locks, release = "background")]
    async fn stall_release(locks: Locks, proxy: &Proxy) -> Result<(), LockError> {
        proxy.stall();
        Ok(())
    }

    // A confirmed release would return only after this timeout.
    let builder = Locks::builder(fixture.proxy.url()).response_timeout(secs(60));
    let locks = builder.connect().await.unwrap();
    await_with_timeout(stall_release(locks.clone(), &fixture.proxy)).await.unwrap();
    assert!(fixture.has_lock());
    fixture.proxy.resume();
    locks.try_lock("k").run(async {}).await.unwrap();
    assert!(!fixture.has_lock());
}
