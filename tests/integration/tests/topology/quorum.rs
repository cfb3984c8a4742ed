//! Redlock over three independent servers.

use std::thread;

use lock_core::Builder;

use crate::support::*;

fn count_copies(deployment: &Deployment, key: &str) -> usize {
    deployment.nodes().iter().filter(|node| has_lock(node, key)).count()
}

#[test]
fn one_killed_or_unresponsive_member_is_tolerated() {
    for signal in ["KILL", "STOP"] {
        let deployment = Deployment::quorum();
        let early = connect_to_deployment(&deployment);
        deployment.nodes()[0].send_signal(signal);
        let late = connect_to_deployment(&deployment);

        let guard = acquire_with_medium_lease(&early, "k");
        assert_rejected(late.try_lock("k"), Busy);
        wait_for_renewal(&deployment.nodes()[1], "lock:k");
        let request = late.lock("k").max_wait(TEST_TIMEOUT);
        release_to_waiter(guard, thread::spawn(|| request.acquire_blocking()))
            .release_blocking()
            .unwrap();
    }
}

#[test]
fn lock_without_majority_is_unavailable_and_cleaned_up() {
    let deployment = Deployment::quorum();
    let locks = connect_to_deployment(&deployment);
    deployment.nodes()[1..].iter().for_each(Server::kill);
    assert_rejected(locks.try_lock("k"), Unavailable);
    wait_until("the minority is cleaned up", || !has_lock(&deployment.nodes()[0], "k"));

    deployment.nodes()[1].restart();
    acquire_after_recovery(&locks, "k").release_blocking().unwrap();
}

#[test]
fn foreign_lock_blocks_only_on_majority() {
    let deployment = Deployment::quorum();
    let (locks, nodes) = (connect_to_deployment(&deployment), deployment.nodes());
    let set_foreign_lock =
        |node: &Server| node.query::<()>(&["SET", "lock:k", "foreign-token", "EX", "60"]);

    set_foreign_lock(&nodes[0]);
    acquire(&locks, "k").release_blocking().unwrap();
    set_foreign_lock(&nodes[1]);
    assert_rejected(locks.try_lock("k"), Busy);
    wait_until("the minority is released", || !has_lock(&nodes[2], "k"));
    assert_eq!(nodes[0].query::<String>(&["GET", "lock:k"]), "foreign-token");
}

#[test]
fn slow_member_completes_majority() {
    let deployment = Deployment::quorum();
    let [occupied, free, slow] = deployment.nodes() else { unreachable!() };
    let proxy = Proxy::start(slow.port());
    let locks = Builder::quorum([occupied.url(), free.url(), proxy.url()]);
    let locks = locks.response_timeout(TEST_TIMEOUT / 2).connect_blocking().unwrap();
    occupied.query::<()>(&["SET", "lock:k", "foreign-token", "EX", "60"]);
    proxy.delay_replies(Duration::from_millis(300));
    acquire(&locks, "k").release_blocking().unwrap();
}

#[test]
fn held_lock_survives_minority_loss_but_not_majority_loss() {
    let deployment = Deployment::quorum();
    let nodes = deployment.nodes();
    let guard = acquire_with_medium_lease(&connect_to_deployment(&deployment), "k");
    wait_until("every server has the lock", || count_copies(&deployment, "k") == 3);

    nodes[0].query::<()>(&["DEL", "lock:k"]);
    for _ in 0..4 {
        wait_for_renewal(&nodes[2], "lock:k");
    }
    assert!(!guard.is_lost());
    assert_eq!(count_copies(&deployment, "k"), 2);

    nodes[1].query::<()>(&["DEL", "lock:k"]);
    wait_until("the holder observes the loss", || guard.is_lost());
}

#[test]
fn fences_increase_after_member_with_highest_counter_fails() {
    let deployment = Deployment::quorum();
    let [ahead, both, behind] = deployment.nodes() else { unreachable!() };
    let far_ahead: u64 = 1 << 52;
    ahead.query::<()>(&["SET", "lock:", &format!("redis-lock-fence/1 {far_ahead}")]);
    behind.kill();
    let first = acquire(&connect_to_deployment(&deployment), "k");
    let fence = first.fence();
    assert!(fence > far_ahead);
    first.release_blocking().unwrap();

    ahead.kill();
    behind.restart();
    let second = acquire(&connect_to_deployment(&deployment), "k");
    assert!(has_lock(both, "k"));
    assert!(second.fence() > fence);
}

#[test]
fn shared_locks_and_permits_are_invalid() {
    let deployment = Deployment::quorum();
    let locks = connect_to_deployment(&deployment);
    for request in [locks.try_lock("k").shared(), locks.try_lock("k").permits(2)] {
        let message = assert_rejected(request, Invalid);
        assert_contains(&message, "quorum");
    }
}

#[test]
fn duplicate_members_are_invalid() {
    let deployment = Deployment::quorum();
    let urls = deployment.urls();
    assert_connect_fails(Builder::quorum([&urls[0], &urls[0], &urls[1]]), Invalid);
    let [lower, upper] = ["localhost", "LocalHost"].map(|host| urls[0].replace("127.0.0.1", host));
    assert_connect_fails(Builder::quorum([&lower, &upper, &urls[1]]), Invalid);
}

#[test]
fn members_must_share_prefix() {
    let deployment = Deployment::quorum();
    let mut urls = deployment.urls();
    urls[2] += "?prefix=shop:";
    let message = assert_connect_fails(Builder::quorum(&urls), Invalid);
    assert_contains(&message, "prefix");
    Builder::quorum(&urls).prefix("shop:").connect_blocking().unwrap();
}

#[test]
fn release_is_retried_on_member_after_disconnect() {
    let deployment = Deployment::quorum();
    let [first, second, flaky] = deployment.nodes() else { unreachable!() };
    let proxy = Proxy::start(flaky.port());
    let locks = Builder::quorum([first.url(), second.url(), proxy.url()]);
    let locks = locks.response_timeout(TEST_TIMEOUT).connect_blocking().unwrap();
    let guard = locks.lock("k").expire(10 * TEST_TIMEOUT).acquire_blocking().unwrap();
    wait_until("every server has the lock", || count_copies(&deployment, "k") == 3);

    let release = proxy.intercept_request("lock:k");
    guard.release_blocking().unwrap();
    wait_until("the release is intercepted", || release.is_triggered());
    proxy.close_connections();
    wait_until("no server has the lock", || count_copies(&deployment, "k") == 0);
}

#[test]
fn stopped_member_does_not_mask_authentication_failure() {
    let deployment = Deployment::quorum();
    let [stopped, running @ ..] = deployment.nodes() else { unreachable!() };
    stopped.kill();
    let proxies: Vec<_> = running.iter().map(|server| Proxy::start(server.port())).collect();
    proxies.iter().for_each(|proxy| proxy.delay_replies(Duration::from_millis(50)));
    let build_wrong_password_url = |proxy: &Proxy| proxy.url().replace("://", "://app:wrong@");
    let urls: Vec<_> =
        [stopped.url()].into_iter().chain(proxies.iter().map(build_wrong_password_url)).collect();

    let lazy = Builder::quorum(&urls).connect_lazy().unwrap();
    let call_message = assert_rejected_immediately(lazy.lock("k"), Unavailable);
    for message in [call_message, assert_connect_fails(Builder::quorum(&urls), Unavailable)] {
        assert_contains(&message, "WRONGPASS");
    }
}

#[test]
fn waiter_that_reaches_only_a_minority_does_not_block_other_clients() {
    let deployment = Deployment::quorum();
    let [reachable, partitioned, stopped] = deployment.nodes() else { unreachable!() };
    let proxy = Proxy::start(partitioned.port());
    let builder = Builder::quorum([reachable.url(), proxy.url(), stopped.url()]);
    let minority_client = builder.connect_blocking().unwrap();
    stopped.kill();
    proxy.refuse_connections();
    assert_waiter_does_not_block(&minority_client, &connect_to_deployment(&deployment));
}

#[test]
fn undecided_renewal_does_not_lose_other_locks_in_its_batch() {
    const LEASE: Duration = secs(2);
    let deployment = Deployment::quorum();
    let locks = connect_to_deployment(&deployment);
    // Acquired concurrently, so that their renewals are due together.
    let keys = ["undecided", "intact"];
    let requests = keys.map(|key| locks.lock(key).expire(LEASE).into_future());
    let guards = block_on(try_join_all(requests)).unwrap();
    let [undecided, intact] = &guards[..] else { unreachable!() };
    wait_until("every server has both locks", || {
        keys.iter().all(|key| count_copies(&deployment, key) == 3)
    });

    // Leaves "undecided" with one vote for, one against and one missing.
    deployment.nodes()[1].query::<()>(&["DEL", "lock:undecided"]);
    deployment.nodes()[2].send_signal("STOP");
    wait_until("the lock without a majority is lost", || undecided.is_lost());
    thread::sleep(2 * LEASE);
    assert!(!intact.is_lost(), "a lock stored on a responsive majority was lost");
}

#[test]
fn undecided_renewal_does_not_delay_loss_of_other_locks_in_its_batch() {
    let deployment = Deployment::quorum();
    let [flushed, running, stopped] = deployment.nodes() else { unreachable!() };
    // No timeout ends the wait for the stopped member during the test.
    let builder = Builder::quorum(deployment.urls()).response_timeout(3 * TEST_TIMEOUT);
    let locks = builder.connect_blocking().unwrap();
    let keys = ["undecided", "lost"];
    let guards = keys.map(|key| locks.lock(key).expire(LONG_LEASE).acquire_blocking());
    let [undecided, lost] = guards.map(Result::unwrap);
    wait_until("every server has both locks", || {
        keys.iter().all(|key| count_copies(&deployment, key) == 3)
    });
    running.query::<()>(&["DEL", "lock:lost"]);
    thread::sleep(OBSERVATION_PERIOD);

    // A flush makes the client renew all its leases in one batch.
    stopped.send_signal("STOP");
    flushed.query::<()>(&["FLUSHALL"]);
    wait_until("the lock that a majority lacks is lost", || lost.is_lost());
    assert!(!undecided.is_lost());
    stopped.send_signal("CONT");
}
