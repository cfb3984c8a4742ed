//! Runs the real API, client, driver, engine, quorum and script on virtual time, from one seed.
//!
//! Every run checks exclusion and fencing at the start of each body, that every call ends, and that
//! no client keeps any state.

mod executor;
mod jobs;
mod network;
mod scenarios;

use std::collections::HashMap;
use std::future::pending;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;

use self::executor::{Executor, SimulatedProcess, Stalls};
use self::network::{Network, SimulatedBackend, SimulatedServer};
use super::{build_identity, ms};
use crate::backend::quorum::QuorumBackend;
use crate::backend::{Backend, BackendContext};
use crate::client::ClientHandle;
use crate::{ErrorKind, Lease, Locks, Mode, Request};

#[derive(Clone, Debug)]
struct CallPlan {
    client_index: usize,
    keys: Vec<&'static str>,
    mode: Mode,
    lease: Duration,
    arrives_at: Duration,
    max_wait: Duration,
    work: Duration,
    min_hold: Duration,
    max_hold: Duration,
    cancel_after: Option<Duration>,
    /// The body does its work in this many concurrent re-entrant calls.
    reentry_count: usize,
    /// The call's executor does not poll it during these intervals.
    stalls: Stalls,
}

#[derive(Clone, Debug, Default)]
struct CallOutcome {
    started_at: Option<Duration>,
    ended_at: Option<Duration>,
    /// `None` if the call succeeded or was cancelled.
    error: Option<ErrorKind>,
}

#[derive(Clone, Default)]
struct Scenario {
    seed: u64,
    /// With more than one, they form a quorum.
    server_count: usize,
    /// For each client.
    freezes: Vec<Stalls>,
    faults_end: Duration,
    calls: Vec<CallPlan>,
}

struct Report {
    outcomes: Vec<CallOutcome>,
    script_call_count: usize,
    peak_entry_count: usize,
    /// The size of the largest record shortly after the last call and the last fault.
    remaining_entry_count: usize,
}

struct Checker {
    scenario: Scenario,
    executor: Executor,
    outcomes: Vec<CallOutcome>,
    /// By call index, while its body exists.
    running_leases: HashMap<usize, Lease>,
    last_fences: HashMap<&'static str, u64>,
}

impl Checker {
    fn record_start(&mut self, index: usize, lease: Lease) {
        let (now, Scenario { seed, calls, .. }) = (self.executor.now(), &self.scenario);
        let plan = &calls[index];
        for key in &plan.keys {
            let is_holder = |&other: &usize| {
                let is_running =
                    self.running_leases.get(&other).is_some_and(|it| !it.time_left().is_zero());
                // Clock drift can shorten it by 1%.
                let min_hold = calls[other].min_hold.mul_f64(0.99);
                let is_retained =
                    self.outcomes[other].started_at.is_some_and(|at| now < at + min_hold);
                calls[other].keys.contains(key) && (is_running || is_retained)
            };
            let holders: Vec<_> =
                (0..calls.len()).filter(is_holder).map(|other| &calls[other]).collect();
            let is_compatible = holders.iter().all(|holder| holder.mode == plan.mode)
                && holders.len() < plan.mode.get_capacity() as usize;
            assert!(is_compatible, "seed {seed}: at {now:?}, {plan:?} started beside {holders:#?}");
            if plan.mode == Mode::Exclusive {
                let fence = lease.fence_of(key).unwrap();
                let previous = self.last_fences.insert(key, fence).unwrap_or(0);
                assert!(previous < fence, "seed {seed}: the fence fell from {previous} to {fence}");
            }
        }
        self.outcomes[index].started_at = Some(now);
        self.running_leases.insert(index, lease);
    }
}

fn build_request(locks: &Locks, plan: &CallPlan) -> Request {
    let request = locks.lock_all(&plan.keys).expire(plan.lease);
    match plan.mode {
        Mode::Shared => request.shared(),
        Mode::Permits(permits) => request.permits(permits),
        _ => request,
    }
}

async fn run_call(locks: Locks, index: usize, plan: CallPlan, checker: Arc<Mutex<Checker>>) {
    let executor = checker.lock().unwrap().executor.clone();
    executor.sleep_until(plan.arrives_at).await;
    let sibling_count = AtomicUsize::new(0);
    let do_work = async || {
        let is_alone = sibling_count.fetch_add(1, Relaxed) == 0;
        assert!(is_alone || plan.mode == Mode::Shared, "re-entrant calls overlap in {plan:?}");
        executor.sleep_until(executor.now() + plan.work).await;
        sibling_count.fetch_sub(1, Relaxed);
    };
    let body = async {
        checker.lock().unwrap().record_start(index, crate::current().unwrap());
        join_all((0..plan.reentry_count).map(|_| build_request(&locks, &plan).run(do_work())))
            .await;
        if plan.reentry_count == 0 {
            do_work().await;
        }
    };
    let request = build_request(&locks, &plan).max_wait(plan.max_wait);
    let cancellation = async {
        let Some(delay) = plan.cancel_after else { return pending().await };
        executor.sleep_until(plan.arrives_at + delay).await;
    };
    let error = tokio::select! {
        biased;
        () = cancellation => None,
        result = request.min_hold(plan.min_hold).max_hold(plan.max_hold).run(body) => result.err(),
    };
    let mut checker = checker.lock().unwrap();
    checker.running_leases.remove(&index);
    checker.outcomes[index].ended_at = Some(executor.now());
    checker.outcomes[index].error = error.map(|error| error.kind());
}

impl Scenario {
    fn new(client_count: usize) -> Scenario {
        Scenario { server_count: 1, freezes: vec![Vec::new(); client_count], ..Scenario::default() }
    }

    fn start_client(
        &self,
        index: usize,
        process: Arc<SimulatedProcess>,
        servers: &[Arc<Mutex<SimulatedServer>>],
    ) -> Locks {
        let network = Network { executor: process.executor.clone(), faults_end: self.faults_end };
        let (context, events) = BackendContext::new(build_identity(index), process.clone());
        let connect = |server: &Arc<Mutex<SimulatedServer>>| -> Arc<dyn Backend> {
            server.lock().unwrap().clients.insert(context.identity.id, context.clone());
            let (network, server, process) = (network.clone(), server.clone(), process.clone());
            Arc::new(SimulatedBackend {
                network,
                server,
                process,
                context: context.clone(),
                last_arrival: Arc::default(),
            })
        };
        let backend = match servers {
            [server] => connect(server),
            _ => Arc::new(QuorumBackend::new(servers.iter().map(connect).collect(), &context)),
        };
        Locks::new(ClientHandle::start(backend, context, events))
    }

    fn run(&self) -> Report {
        let (seed, executor) = (self.seed, Executor::new(self.seed));
        let create_server = |_| {
            Arc::new(Mutex::new(SimulatedServer::new(ms(executor.with_rng(|rng| rng.u64(..5000))))))
        };
        let servers: Vec<_> = (0..self.server_count).map(create_server).collect();
        let background_task_count = Arc::new(AtomicUsize::new(0));
        let start_client = |(index, freezes): (usize, &Stalls)| {
            let process = SimulatedProcess {
                executor: executor.clone(),
                clock_rate: [0.991, 1.0, 1.009][executor.with_rng(|rng| rng.usize(..3))],
                freezes: freezes.clone(),
                background_task_count: background_task_count.clone(),
            };
            self.start_client(index, Arc::new(process), &servers)
        };
        let clients: Vec<_> = self.freezes.iter().enumerate().map(start_client).collect();
        let checker = Arc::new(Mutex::new(Checker {
            scenario: self.clone(),
            executor: executor.clone(),
            outcomes: vec![CallOutcome::default(); self.calls.len()],
            running_leases: HashMap::new(),
            last_fences: HashMap::new(),
        }));
        for (index, plan) in self.calls.iter().enumerate() {
            let stalls = [&plan.stalls[..], &self.freezes[plan.client_index]].concat();
            executor.spawn(
                stalls,
                run_call(clients[plan.client_index].clone(), index, plan.clone(), checker.clone()),
            );
        }
        drop(clients);

        // Each call holds a reference to the checker.
        while Arc::strong_count(&checker) > 1 {
            assert!(executor.step(Duration::from_mins(10)), "seed {seed}: a call never ended");
        }
        let freeze_ends = self.freezes.iter().flatten().map(|freeze| freeze.end);
        let cleanup_end =
            freeze_ends.fold(executor.now().max(self.faults_end), Ord::max) + ms(5000);
        while executor.step(cleanup_end) {}
        assert_eq!(background_task_count.load(Relaxed), 0, "seed {seed}: an engine is not empty");

        let servers: Vec<_> = servers.iter().map(|server| server.lock().unwrap()).collect();
        let outcomes = checker.lock().unwrap().outcomes.clone();
        Report {
            outcomes,
            script_call_count: servers[0].call_count,
            peak_entry_count: servers[0].peak_entry_count,
            remaining_entry_count: servers
                .iter()
                .map(|it| it.get_max_entry_count(cleanup_end))
                .max()
                .unwrap(),
        }
    }
}
