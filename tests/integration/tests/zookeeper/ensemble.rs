//! Faults in an ensemble of three servers.

use std::sync::LazyLock;

use fixtures::*;

use crate::fixture::*;

fn create_proxied_fixture() -> Fixture {
    static ENSEMBLE: LazyLock<ZooKeeper> = LazyLock::new(|| {
        let options =
            ZooKeeperOptions { server_count: 3, has_leader_proxies: true, ..Default::default() };
        ZooKeeper::start_with(&options)
    });
    let test_guard = exclude_other_tests();
    ENSEMBLE.servers().iter().for_each(|server| server.wait_until_serving());
    Fixture::with_guard(test_guard, &ENSEMBLE)
}

#[tokio::test]
async fn holder_and_waiter_survive_the_loss_of_the_leader() {
    const LEASE: Duration = secs(12);
    let _test_guard = exclude_other_tests();
    let zookeeper = ZooKeeper::start_ensemble();
    let (locks, other_locks) = (connect(&zookeeper.url()).await, connect(&zookeeper.url()).await);
    let guard = locks.lock("k").expire(LEASE).await.unwrap();
    let waiter = poll_and_spawn(other_locks.lock("k"));
    wait_for_waiters(&locks, "k", 1).await;

    zookeeper.servers()[zookeeper.find_leader_index()].kill();
    let start = Instant::now();
    zookeeper.find_leader_index();
    let election_time = start.elapsed();
    sleep((LEASE + 2 * SESSION_MARGIN).saturating_sub(election_time)).await;
    assert!(!guard.is_lost(), "the election took {election_time:?}");
    assert!(!waiter.is_finished());
    let fence = guard.fence();
    guard.release().await.unwrap();
    let successor = await_guard(waiter).await;
    assert!(successor.fence() > fence);
    // The upper half of a zxid is the epoch of its leader.
    assert!(locks.lock("other").await.unwrap().fence() >> 40 > fence >> 40);
}

/// The follower keeps answering reads for `syncLimit`, which is longer than the session's timeout.
#[tokio::test]
async fn holder_on_a_follower_without_its_leader_stops_before_its_session_expires() {
    let fixture = create_proxied_fixture();
    let (servers, leader_index) =
        (fixture.zookeeper.servers(), fixture.zookeeper.find_leader_index());
    let follower_index = (leader_index + 1) % servers.len();
    let locks = fixture.connect_to_port(servers[follower_index].port()).await;
    let other_locks = fixture.connect_to_port(servers[leader_index].port()).await;
    let tracker = ConcurrencyTracker::default();
    let holder = tokio::spawn(locks.lock("k").expire(SHORT_LEASE).run(tracker.run_for(LONG_LEASE)));
    tracker.wait_for_entry().await;

    let proxies = fixture.zookeeper.get_leader_proxies(follower_index);
    proxies.iter().for_each(Proxy::stall);
    let _resume = OnDrop(|| proxies.iter().for_each(Proxy::resume));
    await_with_timeout(other_locks.lock("k").run(tracker.run_briefly())).await.unwrap();
    assert_eq!(tracker.peak_concurrency(), 1);
    assert_fails(holder.await.unwrap(), Lost);
}

#[tokio::test]
async fn release_is_visible_through_a_lagging_follower() {
    let fixture = create_proxied_fixture();
    let (servers, leader_index) =
        (fixture.zookeeper.servers(), fixture.zookeeper.find_leader_index());
    let follower_index = (leader_index + 1) % servers.len();
    let locks = fixture.connect_to_port(servers[leader_index].port()).await;
    let lagging_locks = fixture.connect_to_port(servers[follower_index].port()).await;
    let proxies = fixture.zookeeper.get_leader_proxies(follower_index);
    proxies.iter().for_each(|proxy| proxy.delay_replies(ms(100)));
    let _reset = OnDrop(|| proxies.iter().for_each(|proxy| proxy.delay_replies(Duration::ZERO)));
    for _ in 0..3 {
        let guard = locks.lock("k").await.unwrap();
        assert!(lagging_locks.inspect("k").await.unwrap().is_some());
        assert_busy(lagging_locks.lock("k")).await;
        guard.release().await.unwrap();
        lagging_locks.try_lock("k").run(async {}).await.unwrap();
    }
}

#[tokio::test]
async fn leader_without_a_quorum_grants_nothing_and_is_unhealthy() {
    let fixture = create_proxied_fixture();
    let (servers, leader_index) =
        (fixture.zookeeper.servers(), fixture.zookeeper.find_leader_index());
    let locks =
        Locks::builder(servers[leader_index].url() + &fixture.chroot).connect_lazy().unwrap();
    locks.lock("k").run(async {}).await.unwrap();
    let proxies = || (0..servers.len()).flat_map(|it| fixture.zookeeper.get_leader_proxies(it));
    proxies().for_each(Proxy::stall);
    let _resume = OnDrop(|| proxies().for_each(Proxy::resume));
    let (health, call) = tokio::join!(locks.check_health(), locks.try_lock("k").run(fail_if_run()));
    assert_fails(health, Unavailable);
    assert_fails(call, Unavailable);
}
