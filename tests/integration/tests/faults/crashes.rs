//! Holders and waiters in processes that are killed or suspended.

use fixtures::*;

/// [`SHORT_LEASE`], as a worker's option.
const SHORT_LEASE_OPTION: &str = "expire=1500";

fn spawn_holder(fixture: &ProxyFixture, options: &[&str]) -> Worker {
    let worker = fixture.spawn_worker(&[&[SHORT_LEASE_OPTION], options].concat());
    worker.expect_line("entered");
    worker
}

#[apply(with_proxy)]
async fn first_waiter_replaces_killed_holder_within_lease(fixture: ProxyFixture) {
    let mut holder = spawn_holder(&fixture, &[]);
    let error = assert_fails(fixture.client.try_lock("k").await, Busy);
    assert_contains(error, &holder.process.pid().to_string());

    let first = poll_and_spawn(fixture.client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    let second = poll_and_spawn(fixture.other_client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 2).await;
    sleep(SHORT_LEASE + OBSERVATION_PERIOD).await;
    assert!(!first.is_finished());

    let start = Instant::now();
    holder.process.kill();
    let first = await_guard(first).await;
    assert_within_bound(start.elapsed(), SHORT_LEASE);
    assert!(!second.is_finished());
    first.release().await.unwrap();
    let _guard = await_guard(second).await;
}

#[apply(with_proxy)]
async fn key_expires_after_holder_and_waiters_are_killed(fixture: ProxyFixture) {
    let workers = (spawn_holder(&fixture, &[]), fixture.spawn_worker(&[]));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    drop(workers);
    fixture.wait_until_removed().await;
}

#[apply(with_proxy)]
async fn holder_suspended_past_lease_is_not_polled_again(fixture: ProxyFixture) {
    let body_time = secs(3);
    let suspended = spawn_holder(&fixture, &[&format!("body_time={}", body_time.as_millis())]);
    suspended.process.send_signal("STOP");
    // The body's timer has expired by the time the process resumes.
    let (successor, ()) =
        tokio::join!(await_with_timeout(fixture.other_client.lock("k")), sleep(body_time));
    suspended.process.send_signal("CONT");
    suspended.expect_line("Lost");
    assert_busy(fixture.client.lock("k")).await;
    successor.unwrap().release().await.unwrap();
}

#[apply(with_proxy)]
async fn killed_and_suspended_waiters_delay_others_by_bounded_total(fixture: ProxyFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let stalled_workers = [(); 8].map(|()| fixture.spawn_worker(&[]));
    wait_for_waiters(&fixture.other_client, "k", stalled_workers.len()).await;
    let live = poll_and_spawn(fixture.client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", stalled_workers.len() + 1).await;
    for (worker, signal) in stalled_workers.iter().zip(["KILL", "STOP"].iter().cycle()) {
        worker.process.send_signal(signal);
    }
    // A waiter suspended less than a second before its handoff counts as a suspended holder.
    sleep(secs(1) + OBSERVATION_PERIOD).await;
    let start = Instant::now();
    guard.release().await.unwrap();
    let _guard = await_guard(live).await;
    assert_within_bound(start.elapsed(), MAX_STALL_DELAY);
}

#[apply(with_proxy)]
async fn min_hold_outlasts_killed_process(fixture: ProxyFixture) {
    drop(spawn_holder(&fixture, &["min_hold=600000"]));
    sleep(SHORT_LEASE + OBSERVATION_PERIOD).await;
    assert_busy(fixture.other_client.lock("k")).await;
}

#[apply(with_proxy)]
async fn min_hold_after_handoff_outlasts_killed_process(fixture: ProxyFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let worker = fixture.spawn_worker(&[SHORT_LEASE_OPTION, "min_hold=600000"]);
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    guard.release().await.unwrap();
    worker.expect_line("entered");
    drop(worker);
    assert_fails(fixture.other_client.lock("k").max_wait(2 * SHORT_LEASE).await, Busy);
}

#[apply(with_proxy)]
async fn killed_waiter_leaves_no_min_hold(fixture: ProxyFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    // The server may handle the release before the disconnection, and grant the waiter its lease.
    let worker = fixture.spawn_worker(&[SHORT_LEASE_OPTION, "min_hold=600000"]);
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    drop(worker);
    guard.release().await.unwrap();
    fixture.wait_until_removed().await;
}

#[apply(with_proxy)]
async fn killed_reader_expires_while_another_renews(fixture: ProxyFixture) {
    let live = fixture.client.lock("k").shared().expire(SHORT_LEASE).await.unwrap();
    drop(spawn_holder(&fixture, &["shared"]));
    wait_until_async("one reader is left", async || {
        fixture.other_client.inspect("k").await.unwrap().unwrap().holders.len() == 1
    })
    .await;
    live.release().await.unwrap();
    let _guard = fixture.other_client.try_lock("k").await.unwrap();
}

#[apply(with_proxy)]
async fn killed_holders_permit_expires(fixture: ProxyFixture) {
    let permit = || fixture.client.lock("k").permits(2).expire(LONG_LEASE);
    let _live = permit().await.unwrap();
    let worker = spawn_holder(&fixture, &["permits=2"]);
    assert_busy(permit()).await;
    let start = Instant::now();
    drop(worker);
    let _returned = await_with_timeout(permit()).await.unwrap();
    assert_within_bound(start.elapsed(), SHORT_LEASE);
    assert_busy(fixture.other_client.lock("k").permits(2)).await;
}
