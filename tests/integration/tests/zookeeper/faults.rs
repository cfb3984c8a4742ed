//! Lost replies, delayed requests, partitions and crashes.

use fixtures::*;
use lock_core::RunOutcome;

use crate::fixture::*;

/// Occurs in the request that creates an entry's node.
const CREATE_PATTERN: &str = "/k/_c_";

/// The guard keeps the session for `LONG_LEASE` open, so no node is deleted by its end.
async fn connect_through(fixture: &Fixture, proxy: &Proxy) -> (Locks, Guard) {
    let locks = fixture.connect_to_port(proxy.port()).await;
    let guard = locks.lock("other").expire(LONG_LEASE).await.unwrap();
    (locks, guard)
}

#[tokio::test]
async fn lost_reply_to_a_create_does_not_duplicate_the_node() {
    let fixture = Fixture::new();
    let proxy = fixture.start_proxy();
    let (locks, _session_guard) = connect_through(&fixture, &proxy).await;
    let _fault = proxy.drop_replies_after(CREATE_PATTERN);
    let call = poll_and_spawn(locks.lock("k").expire(LONG_LEASE));
    fixture.wait_for_entries("k", 1).await;
    let entries = fixture.list_entries("k");
    proxy.close_connections();

    let guard = await_guard(call).await;
    assert_eq!(fixture.list_entries("k"), entries);
    guard.release().await.unwrap();
    assert_eq!(fixture.list_entries("k"), [""; 0]);
}

#[tokio::test]
async fn lost_reply_to_a_cancelled_call_leaves_no_node() {
    let fixture = Fixture::new();
    let proxy = fixture.start_proxy();
    let (locks, _session_guard) = connect_through(&fixture, &proxy).await;
    let _fault = proxy.drop_replies_after(CREATE_PATTERN);
    let call = poll_and_spawn(locks.lock("k").expire(LONG_LEASE).run(fail_if_run()));
    fixture.wait_for_entries("k", 1).await;
    call.abort();
    assert!(call.await.unwrap_err().is_cancelled());
    proxy.close_connections();
    fixture.wait_for_entries("k", 0).await;
}

#[tokio::test]
async fn create_that_arrives_after_a_reconnection_leaves_no_node() {
    let fixture = Fixture::new();
    let proxy = fixture.start_proxy();
    let (locks, _session_guard) = connect_through(&fixture, &proxy).await;
    let fault = proxy.intercept_request(CREATE_PATTERN);
    let call = poll_and_spawn(locks.lock("k").expire(LONG_LEASE).run(async {}));
    wait_until_async("the create is intercepted", async || fault.is_triggered()).await;
    proxy.close_connections();
    await_with_timeout(call).await.unwrap().unwrap();
    fault.deliver();
    sleep(OBSERVATION_PERIOD).await;
    assert_eq!(fixture.list_entries("k"), [""; 0]);
}

#[tokio::test]
async fn lost_release_is_repeated() {
    let fixture = Fixture::new();
    let proxy = fixture.start_proxy();
    let (locks, _session_guard) = connect_through(&fixture, &proxy).await;
    let guard = locks.lock("k").expire(LONG_LEASE).await.unwrap();
    proxy.black_hole();
    drop(guard);
    sleep(OBSERVATION_PERIOD).await;
    assert_eq!(fixture.list_entries("k").len(), 1);
    proxy.restore();
    proxy.close_connections();
    fixture.wait_for_entries("k", 0).await;
}

#[tokio::test]
async fn lost_reply_to_a_claim_runs_the_job_once() {
    let fixture = Fixture::new();
    let proxy = fixture.start_proxy();
    let (locks, _session_guard) = connect_through(&fixture, &proxy).await;
    let request = |tick| locks.lock("k").expire(LONG_LEASE).tick(tick);
    request(1).run(async {}).await.unwrap();
    let _fault = proxy.drop_replies_after("\"running\"");
    let call = poll_and_spawn(request(2).run(async { 7 }));
    let run_path = format!("{}/~runs-/k", fixture.chroot);
    let is_claimed = async || fixture.zookeeper.read_node(&run_path).unwrap().contains("running");
    wait_until_async("the tick is claimed", is_claimed).await;
    proxy.close_connections();

    assert_eq!(await_with_timeout(call).await.unwrap().unwrap(), 7);
    assert!(assert_fails(request(2).run(fail_if_run()).await, Busy).is_already_run());
    assert_eq!(locks.fetch_last_run("k").await.unwrap().unwrap().outcome, RunOutcome::Succeeded);
}

#[tokio::test]
async fn holder_keeps_its_lock_across_a_reconnection() {
    let fixture = Fixture::new();
    let proxy = fixture.start_proxy();
    let locks = fixture.connect_to_port(proxy.port()).await;
    let guard = locks.lock("k").expire(MEDIUM_LEASE).await.unwrap();
    proxy.black_hole();
    proxy.restore();
    sleep(MEDIUM_LEASE + SESSION_MARGIN).await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn partitioned_holder_stops_before_its_session_expires() {
    let fixture = Fixture::new();
    let proxy = fixture.start_proxy();
    let (locks, other_locks) =
        (fixture.connect_to_port(proxy.port()).await, fixture.connect().await);
    let tracker = ConcurrencyTracker::default();
    let holder =
        tokio::spawn(locks.lock("k").expire(MEDIUM_LEASE).run(tracker.run_for(LONG_LEASE)));
    tracker.wait_for_entry().await;
    proxy.black_hole();
    await_with_timeout(other_locks.lock("k").run(tracker.run_briefly())).await.unwrap();
    assert_eq!(tracker.peak_concurrency(), 1);
    assert_fails(holder.await.unwrap(), Lost);

    // The client replaces its expired session.
    proxy.restore();
    await_with_timeout(locks.lock("k").expire(MEDIUM_LEASE).run(async {})).await.unwrap();
}

/// An ACL makes every write of the entry fail until the engine has given up, while its session lives.
#[tokio::test]
async fn entry_that_is_neither_renewed_nor_released_is_deleted() {
    let fixture = Fixture::new_exclusive();
    let locks = fixture.connect().await;
    let guard = locks.lock("k").expire(MEDIUM_LEASE).await.unwrap();
    let (lock_path, entries) = (format!("{}/k", fixture.chroot), fixture.list_entries("k"));
    let entry_path = format!("{lock_path}/{}", entries[0]);
    // Another lock keeps the session open.
    let other_guard = locks.lock("other").expire(MEDIUM_LEASE).await.unwrap();
    for path in [&lock_path, &entry_path] {
        fixture.zookeeper.set_writable(path, false);
    }
    await_with_timeout(guard.lost()).await;
    drop(guard);
    // The engine retries a release for the longer of the lease and 2 s, at most 1 s apart.
    sleep(MEDIUM_LEASE + secs(2)).await;
    assert_eq!(fixture.list_entries("k"), entries);

    fixture.zookeeper.set_writable(&lock_path, true);
    fixture.wait_for_entries("k", 0).await;
    other_guard.release().await.unwrap();
}

#[tokio::test]
async fn killed_holder_blocks_the_lock_for_its_session_timeout() {
    let fixture = Fixture::new();
    let locks = fixture.connect().await;
    let mut worker = fixture.start_worker(&["expire=3000"]);
    worker.expect_line("entered");
    worker.process.kill();
    let start = Instant::now();
    await_with_timeout(locks.lock("k").run(async {})).await.unwrap();
    assert!(start.elapsed() > MEDIUM_LEASE, "{:?}", start.elapsed());
    assert_within_bound(start.elapsed(), MEDIUM_LEASE + SESSION_MARGIN);
}

#[tokio::test]
async fn killed_waiter_with_a_long_lease_is_evicted() {
    let fixture = Fixture::new();
    let locks = fixture.connect().await;
    let guard = locks.lock("k").await.unwrap();
    let mut worker = fixture.start_worker(&["expire=600000"]);
    fixture.wait_until_queued("k").await;
    worker.process.kill();
    guard.release().await.unwrap();
    let start = Instant::now();
    await_with_timeout(locks.lock("k").run(async {})).await.unwrap();
    assert_within_bound(start.elapsed(), MAX_STALL_DELAY);
}

#[tokio::test]
async fn min_hold_outlives_the_session_of_a_killed_holder() {
    let fixture = Fixture::new();
    let locks = fixture.connect().await;
    let mut worker = fixture.start_worker(&["expire=1500", "min_hold=600000"]);
    worker.expect_line("entered");
    assert_eq!(fixture.list_entries("k").len(), 2);
    worker.process.kill();
    fixture.wait_for_entries("k", 1).await;
    assert_busy(locks.lock("k")).await;
    assert!(locks.force_release("k").await.unwrap());
    assert_eq!(fixture.list_entries("k"), [""; 0]);
}

#[tokio::test]
async fn restart_loses_no_lock_and_no_fencing_token() {
    let zookeeper = ZooKeeper::start();
    let (server, locks) = (&zookeeper.servers()[0], connect(&zookeeper.url()).await);
    let guard = locks.lock("k").expire(LONG_LEASE).await.unwrap();
    server.kill();
    assert_fails(locks.check_health().await, Unavailable);
    server.restart();
    server.wait_until_serving();

    let other_locks = connect(&zookeeper.url()).await;
    assert_busy(other_locks.lock("k")).await;
    locks.check_health().await.unwrap();
    let fence = guard.fence();
    guard.release().await.unwrap();
    assert!(await_with_timeout(other_locks.lock("k")).await.unwrap().fence() > fence);
}

/// The transaction that ends a session lists its ephemeral nodes, and has a size limit.
#[tokio::test]
async fn server_restarts_after_a_client_with_many_locks_has_died() {
    let _test_guard = exclude_other_tests();
    let zookeeper = ZooKeeper::start();
    let (server, proxy) = (&zookeeper.servers()[0], Proxy::start(zookeeper.servers()[0].port()));
    let locks = connect(&format!("zookeeper://127.0.0.1:{}/locks", proxy.port())).await;
    // 2.4 MB of paths.
    let keys = Vec::from_iter((100..300).map(|index| format!("{index}{}", "\0".repeat(4000))));
    let mut guards = Vec::new();
    for chunk in keys.chunks(20) {
        guards.push(locks.lock_all(chunk).expire(secs(8)).await.unwrap());
    }
    proxy.refuse_connections();
    let other_locks = connect(&(zookeeper.url() + "/locks")).await;
    for key in keys.iter().step_by(20) {
        await_with_timeout(other_locks.lock(key).run(async {})).await.unwrap();
    }

    let fence = other_locks.lock("k").run(get_current_fence()).await.unwrap();
    server.restart();
    server.wait_until_serving();
    let guard = connect(&(zookeeper.url() + "/locks")).await.lock("k").await.unwrap();
    assert!(guard.fence() > fence);
}
