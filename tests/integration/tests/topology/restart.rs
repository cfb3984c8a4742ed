//! A server that restarts without its data.

use crate::support::*;

/// The documented maximum wait for the first lock on a new server.
const MAX_STARTUP_DELAY: Duration = ms(1_500);

/// The holder reconnects 300 ms late, so a server that granted immediately would admit two holders.
fn assert_restart_preserves_exclusion(acl_rules: &str, parameters: &str) {
    let user = format!("app on >secret {acl_rules}");
    let server =
        Server::start_with(&[&["--user"][..], &user.split(' ').collect::<Vec<_>>()].concat());
    let proxy = Proxy::start(server.port());
    let build_url = |url: String| format!("{}{parameters}", url.replace("://", "://app:secret@"));
    let holder =
        connect(&build_url(proxy.url())).lock("k").expire(LONG_LEASE).acquire_blocking().unwrap();

    proxy.refuse_connections();
    server.restart();
    let successor = Locks::builder(build_url(server.url())).connect_lazy().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(ms(300));
            proxy.restore();
        });
        let guard = acquire(&successor, "k");
        assert!(holder.is_lost() && guard.fence() > holder.fence());
    });
}

#[test]
fn holder_is_lost_before_restarted_server_grants() {
    // Redis 6.0 has no channel rules.
    let rules = if Server::start().has_version(6, 2) { "~* &* +@all" } else { "~* +@all" };
    assert_restart_preserves_exclusion(rules, "");
}

#[test]
fn restart_preserves_exclusion_without_info_subscription_or_tracking() {
    assert_restart_preserves_exclusion(
        "~* +@all -info -hello -client -subscribe",
        "?replica_acks=0",
    );
}

#[test]
fn first_lock_on_new_server_waits_and_succeeds_with_any_timeout() {
    for deployment in [Deployment::single, Deployment::quorum] {
        let deployment = deployment();
        let locks = create_builder(&deployment).response_timeout(secs(1)).connect_lazy().unwrap();
        let start = Instant::now();
        locks.try_lock("k").expire(secs(1)).run_blocking(|| ()).unwrap();
        assert_within_bound(start.elapsed(), MAX_STARTUP_DELAY);
    }
}

#[test]
fn holder_is_lost_before_restarted_quorum_grants() {
    let deployment = Deployment::quorum();
    let holder =
        connect_to_deployment(&deployment).lock("k").expire(LONG_LEASE).acquire_blocking().unwrap();
    deployment.nodes()[..2].iter().for_each(Server::restart);
    let _guard = connect_to_deployment(&deployment)
        .lock("k")
        .max_wait(TEST_TIMEOUT)
        .acquire_blocking()
        .unwrap();
    assert!(holder.is_lost());
}
