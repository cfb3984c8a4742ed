//! A stopped, loading or restarting replica pauses grants only briefly, and costs no default lease.

use crate::support::*;

/// Longer than the default lease, and than its first renewal after a pause.
const MAINTENANCE_DURATION: Duration = secs(33);

/// Holds a default lease and attempts other locks for `duration`, while `maintain` is called with the
/// elapsed time. Returns the longest time without a grant.
fn measure_longest_pause(
    locks: &Locks,
    duration: Duration,
    mut maintain: impl FnMut(Duration),
) -> Duration {
    let guard = acquire(locks, "{t}held");
    let start = Instant::now();
    let (mut last_grant, mut longest_pause) = (start, Duration::ZERO);
    while start.elapsed() < duration {
        maintain(start.elapsed());
        let result = locks.try_lock("{t}k").run_blocking(|| ());
        longest_pause = longest_pause.max(last_grant.elapsed());
        if result.is_ok() {
            last_grant = Instant::now();
        }
        std::thread::sleep(ms(50));
    }
    guard.release_blocking().unwrap();
    longest_pause
}

fn assert_stopped_replica_is_tolerated(
    deployment: &Deployment,
    primary: &Server,
    max_pause: Duration,
) {
    let (locks, mut replica) =
        (connect_to_deployment(deployment), deployment.find_replicas(primary).pop());
    let pause = measure_longest_pause(&locks, MAINTENANCE_DURATION, |_| {
        _ = replica.take().map(|it| it.send_signal("STOP"))
    });
    assert_within_bound(pause, max_pause);
}

#[test]
fn stopped_replica_behind_standalone_endpoint_is_tolerated() {
    let deployment = Deployment::replicated();
    assert_stopped_replica_is_tolerated(&deployment, &deployment.nodes()[0], REPLICA_LOSS_TIMEOUT);
}

#[test]
fn stopped_replica_under_sentinel_is_tolerated() {
    let deployment = Deployment::sentinel();
    assert_stopped_replica_is_tolerated(&deployment, &deployment.nodes()[0], secs(3));
}

#[test]
fn stopped_replica_in_cluster_is_tolerated() {
    let deployment = Deployment::cluster_with(DeploymentOptions {
        replica_count: 1,
        ..DeploymentOptions::default()
    });
    assert_stopped_replica_is_tolerated(&deployment, deployment.find_slot_owner("{t}"), secs(3));
}

#[test]
fn loading_replica_does_not_pause_grants() {
    let primary = Server::start_with(&["--repl-diskless-sync", "no"]);
    primary.query::<()>(&[
        "EVAL",
        "for index = 1, 30000 do redis.call('SET', index, index) end",
        "0",
    ]);
    let replica = Server::start_with(&["--key-load-delay", "1000"]);
    let pause = measure_longest_pause(&connect(&primary.url()), secs(12), |elapsed| {
        if elapsed < ms(10) {
            replica.replicate_from(primary.port());
        }
    });
    assert_contains(primary.query::<String>(&["INFO", "replication"]), "state=online,offset=0");
    assert_within_bound(pause, MIN_TESTABLE_BOUND);
}

#[test]
fn replicas_lost_in_sequence_do_not_chain_their_pauses() {
    let primary = Server::start_with(&["--repl-diskless-sync", "no"]);
    let mut replicas: Vec<_> = (0..3).map(|_| Server::start()).collect();
    replicas.iter().for_each(|replica| replica.replicate_from(primary.port()));
    primary.wait_for_replicas(3);
    let pause = measure_longest_pause(&connect(&primary.url()), MAINTENANCE_DURATION, |elapsed| {
        replicas.truncate(2_usize.saturating_sub(elapsed.as_secs() as usize / 8));
    });
    assert_within_bound(pause, REPLICA_LOSS_TIMEOUT);
}
