//! The faults of Redis.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use lock_test_support::{Server, wait_until};

use super::RedisEnvironment;
use super::slow_load::SlowLoad;
use crate::environment::Repair;
use crate::environment::network::{inject_black_hole, inject_delay};
use crate::fault::{Fault, choose_outage};
use crate::topology::Topology;
use crate::workload::{LONG_LEASE, MIN_HOLD_KEY, Workload};

/// As documented: a heartbeat interval, a response timeout and a backoff.
const MAX_RESUBSCRIPTION_DELAY: Duration = Duration::from_millis(3500);

pub(super) fn inject_fault(
    fault: Fault,
    environment: &RedisEnvironment,
    mut rng: Rng,
) -> Option<Repair<'_>> {
    let deployment = &environment.deployment;
    // Progress requires this key, so the pause of its shard is what the run measures.
    let required_key = format!("lock:{MIN_HOLD_KEY}");
    let primary = match fault.get_max_pause(environment.topology) {
        Some(_) => deployment.find_slot_owner(&required_key),
        None => rng.choice(deployment.find_primaries()).expect("there is no primary"),
    };
    let replicas = deployment.find_replicas(primary);
    let outage = choose_outage(&mut rng);
    if matches!(fault, Fault::DeleteKeys | Fault::FlushAll) {
        sleep(
            environment.resubscribed_at.lock().unwrap().saturating_duration_since(Instant::now()),
        );
    }
    match fault {
        Fault::CutConnections => {
            for kind in ["normal", "pubsub"] {
                primary.query::<()>(&["CLIENT", "KILL", "TYPE", kind]);
            }
        }
        Fault::Delay if environment.proxies.is_empty() => {
            primary.query::<()>(&["CLIENT", "PAUSE", &outage.as_millis().to_string(), "WRITE"]);
            sleep(outage);
        }
        Fault::Delay => inject_delay(&Vec::from_iter(&environment.proxies), &mut rng),
        Fault::BlackHole => {
            inject_black_hole(&Vec::from_iter(&environment.proxies), &mut rng);
            *environment.resubscribed_at.lock().unwrap() =
                Instant::now() + MAX_RESUBSCRIPTION_DELAY;
        }
        Fault::ScriptFlush => primary.query(&["SCRIPT", "FLUSH"]),
        Fault::DeleteKeys => environment.delete_lock_keys(),
        Fault::FlushAll => {
            for primary in deployment.find_primaries() {
                primary.query::<()>(&["FLUSHALL"]);
            }
        }
        Fault::RestartEmpty => primary.restart(),
        Fault::KillPrimary if replicas.is_empty() => {
            // Every lease expires meanwhile, as the released version requires.
            primary.kill();
            sleep(LONG_LEASE);
            primary.restart();
        }
        Fault::KillPrimary => {
            primary.kill();
            wait_for_new_primary(environment, primary, &replicas);
            return Some(Box::new(|| primary.restart()));
        }
        Fault::StopPrimary => {
            primary.send_signal("STOP");
            wait_for_new_primary(environment, primary, &replicas);
            return Some(Box::new(|| primary.send_signal("CONT")));
        }
        Fault::KillReplica => {
            let replica = rng.choice(replicas).expect("there is no replica");
            replica.kill();
            return Some(Box::new(|| replica.restart()));
        }
        Fault::StopReplica => {
            let replica = rng.choice(replicas).expect("there is no replica");
            replica.send_signal("STOP");
            return Some(Box::new(|| replica.send_signal("CONT")));
        }
        Fault::LoadReplica => {
            let replica = *rng.choice(&replicas).expect("there is no replica");
            let load = SlowLoad::start(primary, replica, replicas.len(), &required_key);
            return Some(Box::new(|| load.finish()));
        }
        Fault::Failover => {
            match environment.topology {
                Topology::Sentinel => deployment.start_sentinel_failover(),
                Topology::Cluster => replicas[0].run_cluster_failover(),
                _ => {}
            }
            wait_for_new_primary(environment, primary, &replicas);
        }
        Fault::MigrateSlot => {
            let workload = rng.choice(Workload::ALL).expect("there is no workload");
            let key = format!("lock:{}", workload.choose_keys(&mut rng)[0]);
            let migration = deployment.start_migration(&key);
            sleep(outage / 2);
            if let Some(key) = rng.choice(migration.list_remaining_keys()) {
                migration.move_key(&key);
            }
            sleep(outage / 2);
            migration.finish();
        }
        _ => unreachable!("{fault:?} is not a fault of Redis"),
    }
    None
}

/// At a standalone endpoint, this performs the promotion itself, as a hosted service would.
fn wait_for_new_primary(environment: &RedisEnvironment, old: &Server, replicas: &[&Server]) {
    if environment.topology == Topology::Replicated {
        environment.move_endpoint(replicas[0]);
        replicas[0].promote();
    }
    wait_until("a new primary is announced", || match environment.topology {
        Topology::Sentinel => environment.deployment.find_announced_primary(old).is_some(),
        _ => replicas.iter().any(|replica| replica.is_primary()),
    });
}
