//! Primary discovery and failover with Sentinel.

use std::thread;

use crate::support::*;

/// Acquires new locks throughout a failover led by the first sentinel, and checks their exclusion.
fn assert_exclusion_during_manual_failover(deployment: &Deployment, locks: &Locks) {
    let [old_primary, new_primary] = deployment.nodes() else { unreachable!() };
    deployment.start_sentinel_failover();

    let mut granted = Vec::new();
    wait_until("the new primary is announced", || {
        let key = format!("k{}", granted.len());
        granted.push(locks.try_lock(key).acquire_blocking().ok());
        deployment.find_announced_primary(old_primary).is_some()
    });
    granted.push(Some(acquire_after_recovery(locks, "last")));

    assert!(old_primary.is_primary(), "the old primary no longer accepts writes");
    let competing_client = connect(&new_primary.url());
    for guard in granted.iter().flatten() {
        assert_rejected(competing_client.try_lock(guard.key()), Busy);
    }
}

#[test]
fn manual_failover_preserves_exclusion_while_both_nodes_accept_writes() {
    let deployment = Deployment::sentinel();
    assert_exclusion_during_manual_failover(&deployment, &connect_to_deployment(&deployment));
}

#[test]
fn failover_by_unlisted_sentinel_preserves_exclusion() {
    let deployment = Deployment::sentinel();
    let leader = format!("127.0.0.1:{},", deployment.sentinels()[0].port());
    assert_exclusion_during_manual_failover(
        &deployment,
        &connect(&deployment.urls()[0].replace(&leader, "")),
    );
}

/// A promotion closes the sentinels' connections to the replica, and they reconnect at most once a
/// second. Meanwhile they flag it as disconnected.
#[test]
fn promoted_replica_that_sentinels_have_not_reconnected_to_is_a_candidate() {
    let deployment = Deployment::sentinel();
    let leader = format!("127.0.0.1:{},", deployment.sentinels()[0].port());
    let (locks, replica) =
        (connect(&deployment.urls()[0].replace(&leader, "")), &deployment.nodes()[1]);
    acquire(&locks, "before").release_blocking().unwrap();
    replica.promote();
    replica.query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
    thread::sleep(ms(150));
    replica.query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
    assert_rejected(locks.try_lock("k"), Unavailable);
}

#[test]
fn failover_known_only_to_stalled_sentinel_preserves_exclusion() {
    let deployment = Deployment::sentinel();
    let (locks, new_primary) = (connect_to_deployment(&deployment), &deployment.nodes()[1]);
    deployment.start_sentinel_failover();
    wait_until("the replica is promoted", || new_primary.is_primary());
    deployment.sentinels()[0].send_signal("STOP");

    let (promotion_time, competing_client) = (Instant::now(), connect(&new_primary.url()));
    for key in (0..).take_while(|_| promotion_time.elapsed() < Duration::from_millis(1_500)) {
        if let Ok(_guard) = locks.try_lock(key).acquire_blocking() {
            assert_rejected(competing_client.try_lock(key), Busy);
        }
    }
}

#[test]
fn holder_and_waiter_move_to_new_primary() {
    let deployment = Deployment::sentinel();
    let [old_primary, new_primary] = deployment.nodes() else { unreachable!() };
    let guard = connect_to_deployment(&deployment)
        .lock("k")
        .expire(3 * MEDIUM_LEASE)
        .acquire_blocking()
        .unwrap();
    let waiter = spawn_waiter(&connect_to_deployment(&deployment), "k", Duration::from_mins(1));

    deployment.start_sentinel_failover();
    wait_until("the new primary is announced", || {
        deployment.find_announced_primary(old_primary).is_some()
    });
    wait_for_renewal(new_primary, "lock:k");
    release_to_waiter(guard, waiter).release_blocking().unwrap();
    assert!(!has_lock(new_primary, "k"));
}

fn assert_locks_survive_failover(fault: impl Fn(&Server)) {
    let deployment = Deployment::sentinel_with(create_fast_failover_options());
    let [old_primary, new_primary] = deployment.nodes() else { unreachable!() };
    let (holder, competing_client) =
        (connect_to_deployment(&deployment), connect_to_deployment(&deployment));
    let guard = acquire(&holder, "held");

    fault(old_primary);
    wait_until("the new primary is announced", || {
        deployment.find_announced_primary(old_primary).is_some()
    });
    let _other = acquire_after_recovery(&competing_client, "k");
    assert!(has_lock(new_primary, "k"));
    assert_rejected(competing_client.try_lock("held"), Busy);
    hand_off(guard, &competing_client).release_blocking().unwrap();
}

#[test]
fn locks_survive_killed_primary() {
    assert_locks_survive_failover(Server::kill);
}

#[test]
fn locks_survive_unresponsive_primary() {
    assert_locks_survive_failover(|primary| primary.send_signal("STOP"));
}

#[test]
fn grants_without_replica_require_sentinel_majority() {
    let deployment = Deployment::sentinel();
    let locks = connect_to_deployment(&deployment);
    let majority = &deployment.sentinels()[..2];
    majority.iter().for_each(Server::kill);
    deployment.nodes()[1].kill();
    for _ in 0..3 {
        assert_rejected(locks.try_lock("refused"), Unavailable);
        thread::sleep(Duration::from_millis(300));
    }

    majority[1].restart();
    acquire_after_recovery(&locks, "k").release_blocking().unwrap();
    // For its first seconds, the restarted sentinel reports the killed replica as reachable.
    let new_client = connect_to_deployment(&deployment);
    acquire_after_recovery(&new_client, "new client").release_blocking().unwrap();
}

#[test]
fn client_that_missed_promotion_rejects_old_primary() {
    let deployment = Deployment::sentinel();
    let [old_primary, new_primary] = deployment.nodes() else { unreachable!() };
    set_acl_user(old_primary, "~* &* +@all");
    let proxies: Vec<_> =
        deployment.sentinels().iter().map(|sentinel| Proxy::start(sentinel.port())).collect();
    let hosts: Vec<_> = proxies.iter().map(|proxy| format!("127.0.0.1:{}", proxy.port())).collect();
    let locks = connect(&format!("redis+sentinel://app:secret@{}/main", hosts.join(",")));
    new_primary.kill();
    acquire_after_recovery(&locks, "alone").release_blocking().unwrap();

    proxies.iter().for_each(Proxy::refuse_connections);
    set_acl_user(old_primary, "off");
    old_primary.query::<()>(&["CLIENT", "KILL", "USER", "app"]);
    new_primary.restart();
    new_primary.replicate_from(old_primary.port());
    thread::sleep(Duration::from_secs(3));
    deployment.wait_until_healthy();
    deployment.start_sentinel_failover();
    wait_until("the replica is promoted", || new_primary.is_primary());
    old_primary.wait_for_replicas(0);

    set_acl_user(old_primary, "on");
    let mut message = String::new();
    wait_until("no earlier authentication attempt is in flight", || {
        message = assert_rejected(locks.try_lock("k"), Unavailable);
        !message.contains("WRONGPASS")
    });
    assert_contains(&message, "promoted");
}

#[test]
fn url_sets_sentinel_password_and_database() {
    let deployment = Deployment::sentinel_with(DeploymentOptions {
        password: Some("data-secret"),
        sentinel_password: Some("sentinel-secret"),
        ..DeploymentOptions::default()
    });
    let url = &deployment.urls()[0];
    exercise_all_features(url);

    let _guard = acquire(&connect(&url.replace("/main", "/main/3")), "k");
    assert!(!has_lock(&deployment.nodes()[0], "k"));
    assert!(deployment.nodes()[0].query::<String>(&["INFO", "keyspace"]).contains("db3:"));

    for password in ["data-secret", "sentinel-secret"] {
        let wrong = Locks::builder(url.replace(password, "wrong-secret"));
        let message = assert_connect_fails(wrong, Unavailable);
        assert!(!message.contains("-secret"), "{message}");
    }
    let message = assert_connect_fails(Locks::builder(url.replace("/main", "/mian")), Invalid);
    assert_contains(&message, "mian");
}
