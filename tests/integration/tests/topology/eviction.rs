//! Servers with a memory limit.

use crate::support::*;

fn start_memory_limited_server(policy: &str) -> Server {
    Server::start_with(&["--maxmemory", "8mb", "--maxmemory-policy", policy])
}

#[test]
fn evicting_server_is_invalid_and_error_names_override() {
    for policy in ["volatile-lru", "allkeys-random"] {
        let server = start_memory_limited_server(policy);
        let message = assert_connect_fails(Locks::builder(server.url()), Invalid);
        for substring in [policy, "noeviction", "allow_eviction"] {
            assert_contains(&message, substring);
        }
        let lazy = Locks::builder(server.url()).connect_lazy().unwrap();
        assert_rejected(lazy.try_lock("k"), Invalid);
        let allowed = connect(&format!("{}?allow_eviction=true", server.url()));
        acquire(&allowed, "k").release_blocking().unwrap();
    }
}

#[test]
fn eviction_policy_without_maxmemory_is_accepted() {
    let server = Server::start_with(&["--maxmemory-policy", "allkeys-lru"]);
    let _guard = acquire(&connect(&server.url()), "k");
    assert!(has_lock(&server, "k"));
}

#[test]
fn evicting_cluster_shard_is_invalid() {
    let deployment = Deployment::cluster();
    let owner = deployment.find_slot_owner("lock:k");
    owner.query::<()>(&["CONFIG", "SET", "maxmemory", "100mb"]);
    owner.query::<()>(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru"]);
    let locks = Locks::builder(&deployment.urls()[0]).connect_lazy().unwrap();
    assert_rejected(locks.try_lock("k"), Invalid);
}

#[test]
fn evicted_lock_is_lost_and_not_recreated() {
    let server = start_memory_limited_server("volatile-ttl");
    let locks = Locks::builder(server.url()).allow_eviction().connect_blocking().unwrap();
    // It is not renewed during the test, and expires before the filler, so it is evicted first.
    let guard = locks.try_lock("k").expire(LONG_LEASE).acquire_blocking().unwrap();

    let (filler, mut count) = ("x".repeat(200_000), 0);
    wait_until("the lock is evicted", || {
        count += 1;
        server.query::<()>(&["SET", &count.to_string(), &filler, "EX", "3600"]);
        !has_lock(&server, "k")
    });
    wait_until("the holder observes the loss", || guard.is_lost());
    assert!(!has_lock(&server, "k"));
    assert_eq!(guard.release_blocking().unwrap_err().kind(), Lost);
}

#[test]
fn full_server_rejects_acquire_but_allows_renewal_and_release() {
    let server = start_memory_limited_server("noeviction");
    let locks = connect(&server.url());
    let guard = acquire_with_medium_lease(&locks, "held");
    server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);

    let message = assert_rejected(locks.try_lock("k"), Unavailable);
    assert_contains(&message, "memory");
    wait_for_renewal(&server, "lock:held");
    guard.release_blocking().unwrap();
    assert!(!has_lock(&server, "held"));
}

#[test]
fn eviction_policy_is_read_with_config_get_when_info_is_denied() {
    let server = start_memory_limited_server("volatile-lru");
    let builder = Locks::builder(set_acl_user(&server, "~* &* +@all -info"));
    assert_contains(assert_connect_fails(builder, Invalid), "volatile-lru");
}

#[test]
fn unknown_eviction_policy_is_invalid_and_error_names_override() {
    let server = Server::start();
    let builder = Locks::builder(set_acl_user(&server, "~* &* +@all -info -config"));
    assert_contains(assert_connect_fails(builder.clone(), Invalid), "allow_eviction");
    let _guard = acquire(&builder.allow_eviction().connect_blocking().unwrap(), "k");
}

#[test]
fn policy_change_after_connecting_is_unavailable_and_waiting_calls_outlast_it() {
    let server = start_memory_limited_server("noeviction");
    let locks = connect(&server.url());
    server.query::<()>(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]);
    std::thread::sleep(OBSERVATION_PERIOD);
    assert_contains(assert_rejected(locks.try_lock("k"), Unavailable), "allkeys-lru");
    let waiter = std::thread::spawn(move || locks.lock("k").run_blocking(|| ()));
    std::thread::sleep(secs(1));
    assert!(!waiter.is_finished());
    server.query::<()>(&["CONFIG", "SET", "maxmemory-policy", "noeviction"]);
    waiter.join().unwrap().unwrap();
}
