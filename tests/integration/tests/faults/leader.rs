//! A candidate keeps campaigning through outages and rejections.

use fixtures::*;
use lock_core::LeaderHandle;

fn spawn_candidate(locks: &Locks, tracker: &Arc<tokio::sync::Mutex<()>>) -> LeaderHandle {
    let tracker = Arc::clone(tracker);
    locks.leader_election("k").expire(SHORT_LEASE).spawn(move || {
        let running = Arc::clone(&tracker).try_lock_owned();
        async move {
            // A panic would only restart the task, so an overlap is stored where the test sees it.
            let _running = running.inspect_err(|_| OVERLAP_COUNT.set(OVERLAP_COUNT.get() + 1));
            pending::<()>().await;
        }
    })
}

thread_local! {
    /// Each test runs its candidates on its own thread.
    static OVERLAP_COUNT: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
}

async fn wait_for_election(handle: &LeaderHandle) {
    wait_until_async("the candidate leads", async || handle.is_leader()).await;
}

#[apply(with_proxy)]
async fn partitioned_leader_stops_before_its_successor_starts_and_leads_again(
    fixture: ProxyFixture,
) {
    let tracker = Arc::default();
    let first = spawn_candidate(&fixture.client, &tracker);
    wait_for_election(&first).await;
    let second = spawn_candidate(&fixture.other_client, &tracker);

    fixture.proxy.black_hole();
    wait_for_election(&second).await;
    assert!(!first.is_leader());
    assert_fails(first.fetch_leader().await, Unavailable);

    fixture.proxy.restore();
    second.resign().await;
    wait_for_election(&first).await;
    assert_eq!(OVERLAP_COUNT.get(), 0);
}

#[apply(with_proxy)]
async fn candidate_is_elected_after_errors_that_end_a_wait(fixture: ProxyFixture) {
    fixture.execute(&["ACL", "SETUSER", "app", "on", ">wrong", "~*", "+@all"]);
    let url = format!("redis://app:right@127.0.0.1:{}", fixture.server.port());
    let locks = Locks::builder(url).connect_lazy().unwrap();
    let handle = spawn_candidate(&locks, &Arc::default());
    assert_fails(await_with_timeout(locks.lock("k")).await, Unavailable);
    sleep(OBSERVATION_PERIOD).await;
    assert!(!handle.is_leader());

    fixture.execute(&["ACL", "SETUSER", "app", ">right"]);
    wait_for_election(&handle).await;
}
