//! Slots, shards and failover in a cluster.

use std::thread;

use crate::support::*;

fn start_replicated_cluster() -> Deployment {
    Deployment::cluster_with(DeploymentOptions { replica_count: 1, ..DeploymentOptions::default() })
}

#[test]
fn keys_with_hash_tags_remain_distinct_locks() {
    let deployment = Deployment::cluster();
    let (first, second) = (connect_to_deployment(&deployment), connect_to_deployment(&deployment));
    let guards =
        ["a", "{a}", "a{b}c", "{}", "a{", "}a"].map(|name| acquire_with_medium_lease(&first, name));
    for guard in guards {
        let name = guard.key().to_owned();
        let owner = deployment.find_slot_owner(&format!("lock:{name}"));
        wait_for_renewal(owner, &format!("lock:{name}"));
        hand_off(guard, &second).release_blocking().unwrap();
        assert!(!has_lock(owner, &name));
    }
}

#[test]
fn one_call_acquires_lists_and_releases_keys_on_all_shards() {
    let deployment = Deployment::cluster();
    let locks = connect_with_long_timeout(&deployment.urls()[0]);
    let guard = locks.try_lock_all(0..200).acquire_blocking().unwrap();
    for primary in deployment.find_primaries() {
        assert!(!primary.query::<Vec<String>>(&["KEYS", "lock:[0-9]*"]).is_empty());
    }
    assert_eq!(block_on(locks.list("")).unwrap().len(), 200);
    assert_eq!(
        block_on(connect_with_long_timeout(&deployment.urls()[0]).force_release_all("")).unwrap(),
        200
    );
    wait_until("the holder observes the loss", || guard.is_lost());
}

#[test]
fn slow_shard_does_not_release_keys_on_other_shards() {
    let deployment = Deployment::cluster();
    let locks = connect_with_long_timeout(&deployment.urls()[0]);
    let primaries = deployment.find_primaries();
    // After `CLIENT PAUSE`, Valkey 9.1 sometimes never reads the rest of a long pipeline.
    block_on(locks.check_health()).unwrap();
    primaries.iter().for_each(|primary| primary.query(&["CONFIG", "RESETSTAT"]));
    primaries[0].send_signal("STOP");
    let request = locks.try_lock_all(0..200);
    let call = thread::spawn(|| request.acquire_blocking());
    thread::sleep(Duration::from_secs(2));
    primaries[0].send_signal("CONT");
    let _guard = call.join().unwrap().unwrap();
    assert_eq!(primaries[1].count_calls("del") + primaries[2].count_calls("del"), 0);
}

#[test]
fn lock_is_renewed_at_each_slot_migration_step() {
    let deployment = Deployment::cluster();
    let (holder, competing_client) =
        (connect_to_deployment(&deployment), connect_to_deployment(&deployment));
    let guard = acquire_with_medium_lease(&holder, "k");
    let assert_held_on = |server: &Server| {
        wait_for_renewal(server, "lock:k");
        assert!(competing_client.try_lock("k").acquire_blocking().is_err());
    };

    let migration = deployment.start_migration("lock:k");
    let target = migration.target;
    assert_held_on(migration.source);
    migration.move_key(b"lock:k");
    assert_held_on(target);
    migration.finish();
    assert_held_on(target);
    hand_off(guard, &competing_client).release_blocking().unwrap();
}

#[test]
fn locks_split_by_slot_migration_are_renewed_and_released() {
    let deployment = Deployment::cluster();
    let locks = connect_to_deployment(&deployment);
    let request = locks.try_lock_all(["{t}stays", "{t}moves"]).expire(MEDIUM_LEASE);
    let guard = request.acquire_blocking().unwrap();
    let fence = guard.fence();

    let migration = deployment.start_migration("lock:{t}");
    migration.move_key(b"lock:{t}moves");
    wait_for_renewal(migration.source, "lock:{t}stays");
    wait_for_renewal(migration.target, "lock:{t}moves");
    guard.release_blocking().unwrap();
    assert!(!has_lock(migration.source, "{t}stays"));
    assert!(!has_lock(migration.target, "{t}moves"));

    migration.finish();
    assert!(acquire_after_recovery(&locks, "{t}stays").fence() > fence);
}

#[test]
fn handoff_uses_sharded_pubsub_when_supported() {
    let deployment = Deployment::cluster();
    let (holder, waiter) = (connect_to_deployment(&deployment), connect_to_deployment(&deployment));
    let owner = deployment.find_slot_owner("lock:k");
    let guard = acquire(&holder, "k");
    let waiter = spawn_waiter(&waiter, "k", TEST_TIMEOUT);
    // The waiter's own client counts it before the server has received its request.
    block_on(wait_for_waiters(&holder, "k", 1));
    let channels = || owner.try_query::<Vec<String>>(&["PUBSUB", "SHARDCHANNELS"]);
    wait_until("the waiter is subscribed", || channels() != Ok(Vec::new()));
    // One message tests the subscription, and one carries the grant.
    let expected = if channels().is_ok() { (2, 0) } else { (0, 1) };

    owner.query::<()>(&["CONFIG", "RESETSTAT"]);
    release_to_waiter(guard, waiter).release_blocking().unwrap();
    assert_eq!((owner.count_calls("spublish"), owner.count_calls("publish")), expected);
}

#[test]
fn wrong_url_scheme_error_names_correct_scheme() {
    let node = Server::start_with(&["--cluster-enabled", "yes"]);
    let message = assert_connect_fails(Locks::builder(node.url()), Invalid);
    assert_contains(&message, "redis+cluster://");

    let standalone = Server::start();
    let url = standalone.url().replace("redis", "redis+cluster");
    let message = assert_connect_fails(Locks::builder(url), Invalid);
    assert_contains(&message, "redis://");
}

/// Like a proxy endpoint that hides its shards, this node rejects cross-slot calls and never
/// redirects.
#[test]
fn slotted_endpoint_without_redirects_accepts_standalone_url() {
    let node = Server::start_with(&["--cluster-enabled", "yes"]);
    let mut add_slots = redis::cmd("CLUSTER");
    add_slots.arg("ADDSLOTS").arg(Vec::from_iter(0..16_384));
    add_slots.exec(&mut node.connect().unwrap()).unwrap();
    wait_until("the node serves its slots", || node.try_query::<()>(&["GET", "k"]).is_ok());
    exercise_all_features(&set_acl_user(&node, "~* &* +@all -info"));
}

fn assert_locks_survive_failover(deployment: &Deployment, fault: impl Fn(&Server, &Server)) {
    let (holder, competing_client) =
        (connect_to_deployment(deployment), connect_to_deployment(deployment));
    let guard = acquire(&holder, "{t}held");
    let old_primary = deployment.find_slot_owner("lock:{t}");
    let new_primary = deployment.find_replicas(old_primary)[0];

    fault(old_primary, new_primary);
    wait_until("the replica is promoted", || new_primary.is_primary());
    let _other = acquire_after_recovery(&competing_client, "{t}free");
    assert!(has_lock(new_primary, "{t}free"));
    assert_rejected(competing_client.try_lock("{t}held"), Busy);
    hand_off(guard, &competing_client).release_blocking().unwrap();
}

#[test]
fn locks_survive_killed_primary() {
    assert_locks_survive_failover(
        &Deployment::cluster_with(create_fast_failover_options()),
        |old_primary, _| old_primary.kill(),
    );
}

#[test]
fn locks_survive_unresponsive_primary() {
    assert_locks_survive_failover(
        &Deployment::cluster_with(create_fast_failover_options()),
        |old_primary, _| old_primary.send_signal("STOP"),
    );
}

#[test]
fn locks_survive_manual_failover() {
    assert_locks_survive_failover(&start_replicated_cluster(), |old_primary, new_primary| {
        new_primary.run_cluster_failover();
        // Blocks until the pause ends: Redis 6.2.6 acknowledges nothing for ten seconds after a
        // failover.
        old_primary.query::<()>(&["PUBLISH", "probe", ""]);
    });
}

#[test]
fn grants_without_replica_require_confirmation_by_other_primaries() {
    let deployment = start_replicated_cluster();
    let locks = connect_to_deployment(&deployment);
    acquire(&locks, "{t}before").release_blocking().unwrap();
    let owner = deployment.find_slot_owner("lock:{t}");
    let mut others = deployment.find_primaries();
    others.retain(|other| other.port() != owner.port());

    deployment.find_replicas(owner)[0].kill();
    others.iter().for_each(|other| other.send_signal("STOP"));
    for _ in 0..2 {
        assert_rejected(locks.try_lock("{t}refused"), Unavailable);
        thread::sleep(Duration::from_millis(300));
    }

    others.iter().for_each(|other| other.send_signal("CONT"));
    acquire_after_recovery(&locks, "{t}after").release_blocking().unwrap();
}

#[test]
fn replica_loss_on_one_shard_does_not_waive_acks_on_another() {
    let deployment = Deployment::cluster_with(DeploymentOptions {
        replica_count: 1,
        ..DeploymentOptions::default()
    });
    let owner = deployment.find_slot_owner("lock:k");
    let urls: Vec<_> = (deployment.nodes().iter())
        .map(|node| set_acl_user(node, "~* &* +@all -@pubsub +publish +subscribe"))
        .collect();
    let url = format!("{}?response_timeout_ms=4000", urls[0].replace("redis:", "redis+cluster:"));
    let (holder, waiter) = (connect(&url), connect(&url));

    let is_on_other_shard =
        |key: &String| deployment.find_slot_owner(&format!("lock:{key}")).port() != owner.port();
    let other_key = (0..).map(|n: u32| n.to_string()).find(is_on_other_shard).unwrap();
    deployment.find_replicas(deployment.find_slot_owner(&format!("lock:{other_key}")))[0].kill();
    acquire_after_recovery(&waiter, &other_key).release_blocking().unwrap();

    let guard = acquire(&holder, "k");
    // Before its first acknowledgement, a replica counts as loading, and nothing waits for it.
    wait_until("the replica has acknowledged", || {
        !owner.query::<String>(&["INFO", "replication"]).contains("offset=0,")
    });
    let waiting = spawn_waiter(&waiter, "k", TEST_TIMEOUT);
    deployment.find_replicas(owner)[0].send_signal("STOP");
    let start = Instant::now();
    let _guard = release_to_waiter(guard, waiting);
    assert!(start.elapsed() >= secs(1), "the waiter started before its WAIT timed out");
}
