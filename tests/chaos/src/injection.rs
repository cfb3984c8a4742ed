//! Fault injection and recovery.

use std::thread::{self, sleep};
use std::time::Duration;

use fastrand::Rng;

use crate::environment::{Repair, TestEnvironment};
use crate::fault::{Fault, choose_outage};
use crate::topology::Topology;
use crate::worker_pool::{WORKER_COUNT, WorkerPool};
use crate::workload::LEASE;

/// Longer than a waiter's queue position lasts, and shorter than half of `LONG_LEASE`.
const HANDOFF_STALL: Duration = Duration::from_millis(2_500);

/// On a loaded machine, a client often stops its sender task before the runtime is blocked.
const MAX_BLOCK_ATTEMPTS: usize = 5;

/// The state to restore after a fault.
pub(crate) struct InjectedFault<'a> {
    pub(crate) repair: Option<Repair<'a>>,
    /// For `TwoAtOnce`, the fault of the servers or the network.
    pub(crate) fault: Fault,
}

/// Injects `fault`, and returns once the deployment can grant locks again.
pub(crate) fn inject_fault<'a>(
    mut fault: Fault,
    environment: &'a dyn TestEnvironment,
    pool: &mut WorkerPool<'_>,
    mut rng: Rng,
) -> InjectedFault<'a> {
    let topology = environment.topology();
    let repair = match fault {
        _ if fault.targets_worker() => {
            inject_worker_fault(fault, topology, pool, rng);
            None
        }
        Fault::TwoAtOnce => {
            let mut candidates = Fault::COMBINABLE.to_vec();
            candidates.retain(|candidate| candidate.applies_to(topology));
            fault = rng.choice(candidates).expect("no fault applies");
            let worker_fault = if rng.bool() { Fault::KillWorker } else { Fault::StopWorker };
            let server_rng = rng.fork();
            thread::scope(|scope| {
                let injection = scope.spawn(|| environment.inject_fault(fault, server_rng));
                sleep(Duration::from_millis(rng.u64(..100)));
                inject_worker_fault(worker_fault, topology, pool, rng);
                injection.join().expect("the injection panicked")
            })
        }
        _ => environment.inject_fault(fault, rng),
    };
    InjectedFault { repair, fault }
}

fn inject_worker_fault(fault: Fault, topology: Topology, pool: &mut WorkerPool<'_>, mut rng: Rng) {
    let index = rng.usize(..WORKER_COUNT);
    let pause = choose_outage(&mut rng) + topology.get_expiry_delay() - LEASE / 2;
    match fault {
        Fault::KillWorker => return pool.replace(index),
        Fault::BlockRuntime => {
            let attempt_count = if topology == Topology::Single { MAX_BLOCK_ATTEMPTS } else { 1 };
            for _ in 0..attempt_count {
                if pool.block_runtime(pause) {
                    break;
                }
            }
            return;
        }
        Fault::StopWorker => {
            pool.get_process(index).send_signal("STOP");
            sleep(pause);
        }
        _ => {
            pool.stall_after_handoff(index);
            sleep(HANDOFF_STALL);
        }
    }
    pool.get_process(index).send_signal("CONT");
}
