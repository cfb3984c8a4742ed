//! A grant or renewal takes effect only after the replicas acknowledge it.

use std::thread;

use crate::support::*;

/// A replica whose replication stream passes through a proxy.
struct Replica {
    server: Server,
    proxy: Proxy,
}

impl Replica {
    fn attach(primary: &Server) -> Self {
        let (server, proxy) = (Server::start(), Proxy::start(primary.port()));
        primary.query::<()>(&["CONFIG", "SET", "repl-diskless-sync", "no"]);
        let attached = primary.query::<String>(&["INFO", "replication"]);
        server.replicate_from(proxy.port());
        primary.wait_for_replicas(attached.matches("state=online").count() + 1);
        Self { server, proxy }
    }
}

fn start_primary_and_replica() -> (Server, Replica) {
    let primary = Server::start();
    let replica = Replica::attach(&primary);
    (primary, replica)
}

#[test]
fn lock_is_replicated_before_grant() {
    let (primary, replica) = start_primary_and_replica();
    let locks = connect_with_long_timeout(&primary.url());
    replica.proxy.delay_replies(Duration::from_millis(200));
    let _guard = acquire(&locks, "k");
    assert!(has_lock(&replica.server, "k"));
}

#[test]
fn unreplicated_lock_is_rejected_and_removed() {
    let (primary, replica) = start_primary_and_replica();
    let locks = connect(&format!("{}?replica_acks=1", primary.url()));
    replica.proxy.stall();
    let message = assert_rejected(locks.try_lock("k"), Unavailable);
    assert_contains(&message, "replica");
    wait_until("the key is removed", || !has_lock(&primary, "k"));
}

#[test]
fn promoting_partitioned_replica_preserves_exclusion() {
    for partition in [Proxy::black_hole, Proxy::refuse_connections] {
        let (primary, replica) = start_primary_and_replica();
        let stale_client = connect(&primary.url());
        partition(&replica.proxy);
        assert_rejected(stale_client.try_lock("k"), Unavailable);

        replica.server.promote();
        let _holder = acquire(&connect(&replica.server.url()), "k");
        thread::sleep(Duration::from_millis(300));
        assert_rejected(stale_client.try_lock("k"), Unavailable);
    }
}

#[test]
fn old_primary_holder_is_lost_before_new_primary_grants() {
    let (primary, replica) = start_primary_and_replica();
    let old_guard = acquire_with_medium_lease(&connect(&primary.url()), "k");
    replica.server.promote();

    let successor = connect(&replica.server.url());
    let new_guard = successor.lock("k").max_wait(TEST_TIMEOUT).acquire_blocking().unwrap();
    assert!(old_guard.is_lost());
    assert!(new_guard.fence() > old_guard.fence());
}

#[test]
fn every_online_replica_must_acknowledge() {
    let (primary, _healthy) = start_primary_and_replica();
    let lagging = Replica::attach(&primary);
    let (all, one) =
        (connect(&primary.url()), connect(&format!("{}?replica_acks=1", primary.url())));
    lagging.proxy.stall();
    assert_rejected(all.try_lock("a"), Unavailable);
    acquire(&one, "b").release_blocking().unwrap();
}

#[test]
fn replica_attached_later_must_acknowledge() {
    let primary = Server::start();
    let locks = connect_with_long_timeout(&primary.url());
    acquire(&locks, "before").release_blocking().unwrap();
    let replica = Replica::attach(&primary);
    replica.proxy.stall();
    thread::sleep(Duration::from_millis(200));
    assert_rejected(locks.try_lock("k"), Unavailable);
}

#[test]
fn former_primary_grants_nothing_after_its_excluded_replica_is_promoted() {
    let (primary, replica) = start_primary_and_replica();
    let locks = connect(&primary.url());
    acquire(&locks, "before").release_blocking().unwrap();
    replica.proxy.stall();
    assert_rejected(locks.try_lock("k"), Unavailable);
    wait_until("locks are granted again", || locks.try_lock("k").run_blocking(|| ()).is_ok());

    // Faster than the client's next periodic report.
    replica.server.promote();
    primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"]);
    assert_rejected(locks.try_lock("k"), Unavailable);
}

#[test]
fn standalone_endpoint_resumes_without_replica_unless_acks_are_explicit() {
    let (primary, replica) = start_primary_and_replica();
    let automatic = connect(&primary.url());
    let explicit = Locks::builder(primary.url()).replica_acks(1).connect_blocking().unwrap();
    let failure_time = Instant::now();
    drop(replica);
    assert_rejected(explicit.try_lock("explicit"), Unavailable);

    wait_until("locks are granted again", || automatic.try_lock("k").acquire_blocking().is_ok());
    assert!(failure_time.elapsed() >= REPLICA_LOSS_TIMEOUT);
    assert_rejected(explicit.try_lock("explicit"), Unavailable);
}

#[test]
fn grants_resume_when_replica_reconnects() {
    let (primary, replica) = start_primary_and_replica();
    let locks = connect(&primary.url());
    replica.proxy.refuse_connections();
    assert_rejected(locks.try_lock("refused"), Unavailable);
    replica.proxy.restore();
    primary.wait_for_replicas(1);
    let _guard = acquire_after_recovery(&locks, "k");
    assert!(has_lock(&replica.server, "k"));
}

#[test]
fn grant_after_script_flush_waits_for_replica() {
    let (primary, replica) = start_primary_and_replica();
    let locks = connect_with_long_timeout(&primary.url());
    acquire(&locks, "before").release_blocking().unwrap();
    primary.query::<()>(&["SCRIPT", "FLUSH"]);
    replica.proxy.delay_replies(Duration::from_millis(200));
    let _guard = acquire(&locks, "k");
    assert!(has_lock(&replica.server, "k"));
}

/// Since Redis 7.2, `WAIT` returns immediately on a connection that has not written.
#[test]
fn retried_acquire_waits_for_replica() {
    let (primary, replica) = start_primary_and_replica();
    let proxy = Proxy::start(primary.port());
    let locks = connect(&proxy.url());
    replica.proxy.stall();
    proxy.drop_replies_after("lock:resent");
    thread::scope(|scope| {
        scope.spawn(|| assert_rejected(locks.lock("resent").max_wait(MEDIUM_LEASE), Unavailable));
        wait_until("the first attempt has run", || has_lock(&primary, "resent"));
        proxy.close_connections();
    });
}

#[test]
fn unreplicated_handoff_does_not_start_body() {
    let (primary, replica) = start_primary_and_replica();
    let holder = acquire(&connect(&primary.url()), "k");
    let waiter = spawn_waiter(&connect(&primary.url()), "k", MEDIUM_LEASE);
    replica.proxy.stall();
    holder.release_blocking().unwrap();
    assert_eq!(waiter.join().unwrap().unwrap_err().kind(), Unavailable);
}

#[test]
fn slow_replica_causes_no_timeouts_or_renewal_starvation() {
    let (primary, replica) = start_primary_and_replica();
    // Shorter than 40 sequential `WAIT` calls.
    let locks = connect(&format!("{}?response_timeout_ms=5000", primary.url()));
    let holder = acquire_with_medium_lease(&locks, "held");
    replica.proxy.delay_replies(Duration::from_millis(150));
    let start = Instant::now();
    thread::scope(|scope| {
        for task in 0..40 {
            let locks = &locks;
            scope.spawn(move || {
                thread::sleep(Duration::from_millis(5 * task));
                while start.elapsed() < MEDIUM_LEASE {
                    acquire(locks, &task.to_string()).release_blocking().unwrap();
                }
            });
        }
    });
    holder.release_blocking().unwrap();
}

#[test]
fn client_disconnects_from_demoted_primary() {
    let deployment = Deployment::replicated();
    let [old_primary, new_primary] = deployment.nodes() else { unreachable!() };
    let endpoint = Proxy::start(old_primary.port());
    let (holder, idle) = (connect(&endpoint.url()), connect(&endpoint.url()));
    let guard = holder.lock("held").expire(2 * MEDIUM_LEASE).acquire_blocking().unwrap();

    if old_primary.has_version(6, 2) {
        old_primary.query::<()>(&["FAILOVER"]);
    } else {
        new_primary.promote();
        old_primary.replicate_from(new_primary.port());
    }
    wait_until("the roles are swapped", || new_primary.is_primary());
    new_primary.wait_for_replicas(1);
    endpoint.set_upstream_port(new_primary.port());

    wait_for_renewal(new_primary, "lock:held");
    let _other = acquire_after_recovery(&idle, "k");
    assert!(has_lock(new_primary, "k"));
    assert_rejected(idle.try_lock("held"), Busy);
    guard.release_blocking().unwrap();
    assert!(!has_lock(new_primary, "held"));
}

#[test]
fn replica_is_unavailable_even_for_held_lock() {
    let (primary, replica) = start_primary_and_replica();
    let _holder = acquire(&connect(&primary.url()), "k");
    let locks = Locks::builder(replica.server.url()).connect_lazy().unwrap();
    let message = assert_rejected(locks.try_lock("k"), Unavailable);
    assert_contains(&message, "replica");
}

#[test]
fn denied_wait_is_named_in_error_when_replicas_exist() {
    let (primary, _replica) = start_primary_and_replica();
    let url = set_acl_user(&primary, "~* &* +@all -wait");
    let locks = Locks::builder(&url).connect_lazy().unwrap();
    let message = assert_rejected(locks.try_lock("k"), Unavailable);
    assert!(message.to_uppercase().contains("WAIT"), "{message}");
    wait_until("the key is removed", || !has_lock(&primary, "k"));
    acquire(&connect(&format!("{url}?replica_acks=0")), "k").release_blocking().unwrap();
}

#[test]
fn denied_info_does_not_disable_explicit_acks() {
    let (primary, replica) = start_primary_and_replica();
    let url = set_acl_user(&primary, "~* &* +@all -info");
    let locks = connect(&format!("{url}?replica_acks=1"));
    acquire(&locks, "before").release_blocking().unwrap();
    replica.proxy.stall();
    assert_rejected(locks.try_lock("k"), Unavailable);
}

#[test]
fn earlier_replica_loss_does_not_mask_later_promotion() {
    let (primary, failed_replica) = start_primary_and_replica();
    let promoted = Replica::attach(&primary);
    let idle = connect(&primary.url());
    drop(failed_replica);
    thread::sleep(REPLICA_LOSS_TIMEOUT + Duration::from_secs(2));

    promoted.server.promote();
    let _holder = acquire(&connect(&promoted.server.url()), "k");
    assert_rejected(idle.try_lock("k"), Unavailable);
}

#[test]
fn explicit_acks_client_reconnects_after_primary_loses_replica() {
    let ((old_primary, failed_replica), (new_primary, _replica)) =
        (start_primary_and_replica(), start_primary_and_replica());
    let endpoint = Proxy::start(old_primary.port());
    let locks = connect(&format!("{}?replica_acks=1", endpoint.url()));
    drop(failed_replica);
    endpoint.set_upstream_port(new_primary.port());
    let _guard = acquire_after_recovery(&locks, "k");
    assert!(has_lock(&new_primary, "k"));
}

#[test]
fn replicas_are_recounted_without_info_after_endpoint_moves() {
    let (old_primary, (new_primary, replica)) = (Server::start(), start_primary_and_replica());
    for server in [&old_primary, &new_primary] {
        set_acl_user(server, "~* &* +@all -info");
    }
    let endpoint = Proxy::start(old_primary.port());
    let locks = connect(&endpoint.url().replace("://", "://app:secret@"));
    endpoint.set_upstream_port(new_primary.port());
    old_primary.replicate_from(lock_test_support::reserve_unused_port());

    let _guard = acquire_after_recovery(&locks, "k");
    replica.proxy.stall();
    assert_rejected(locks.try_lock("unreplicated"), Unavailable);
}

#[test]
fn waiter_without_replica_acks_does_not_block_other_clients() {
    let server = Server::start();
    let builder = Locks::builder(server.url()).replica_acks(1);
    assert_waiter_does_not_block(&builder.connect_lazy().unwrap(), &connect(&server.url()));
}
