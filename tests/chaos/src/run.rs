//! Runs the fault schedule on each topology and reports the violations.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use fastrand::Rng;
use lock_test_support::TEST_TIMEOUT;

use crate::environment::{TestEnvironment, start_environment};
use crate::fault::{Fault, FaultLog, FaultWindow};
use crate::history::{History, Version, get_monotonic_time};
use crate::injection::{InjectedFault, inject_fault};
use crate::topology::{Backend, Topology};
use crate::worker_pool::{Recovery, WorkerPool};
use crate::workload::Workload;
use crate::{RunConfig, checker};

/// For each kind, which is a message's first word, so that a frequent kind hides no other.
const MAX_PRINTED_VIOLATIONS: usize = 10;

/// How long after a pause of grants every workload may take to succeed: its failed calls back off,
/// and entries from before the pause expire.
const RECOVERY_ALLOWANCE: Duration = Duration::from_secs(5);

/// Progress counters shared by all topologies.
#[derive(Default)]
struct Totals {
    faults: AtomicUsize,
    sections: AtomicUsize,
    stalled: AtomicBool,
}

/// The results for one topology.
#[derive(Default)]
struct Outcome {
    history: History,
    fault_log: FaultLog,
    /// Printed after a violation, to show which fault preceded it.
    timeline: Vec<(Fault, FaultWindow)>,
    recoveries: BTreeMap<Fault, Vec<Recovery>>,
    violations: Vec<String>,
}

pub(crate) fn run(config: &RunConfig) -> ExitCode {
    if let Some(topology) =
        config.on.iter().find(|on| list_applicable_faults(config, **on).is_empty())
    {
        eprintln!("no fault of --only applies to {topology:?}: remove it from --on");
        return ExitCode::from(2);
    }
    // Unwinding would wait for stopped servers and running workers. Their watchdogs end them.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(101);
    }));
    let (start, totals) = (Instant::now(), &Totals::default());
    let outcomes: Vec<_> = thread::scope(|scope| {
        let runs: Vec<_> = (config.on.iter())
            .map(|&topology| scope.spawn(move || run_topology(topology, config, totals)))
            .collect();
        (runs.into_iter().map(|run| run.join().expect("a topology thread panicked"))).collect()
    });

    let (mut sections, mut violations) = (0, 0);
    for (topology, outcome) in config.on.iter().zip(outcomes) {
        sections += outcome.history.success_count;
        violations += outcome.violations.len();
        outcome.print(*topology);
    }
    println!(
        "seed {}: {sections} sections, {} faults, {violations} violations in {} s",
        config.seed,
        totals.faults.load(Relaxed),
        start.elapsed().as_secs()
    );
    ExitCode::from(u8::from(violations > 0))
}

fn list_applicable_faults(config: &RunConfig, topology: Topology) -> Vec<Fault> {
    (Fault::value_variants().iter().copied())
        .filter(|fault| fault.applies_to(topology))
        .filter(|fault| config.only.is_empty() || config.only.contains(fault))
        .collect()
}

fn run_topology(topology: Topology, config: &RunConfig, totals: &Totals) -> Outcome {
    let environment = &*start_environment(topology, &list_applicable_faults(config, topology));
    let mut pool = WorkerPool::start(config, environment);
    let mut outcome = Outcome::default();
    outcome.fault_log.has_silent_deletions = topology.backend() == Backend::Postgres;
    if let Err(stall) = inject_faults(environment, &mut pool, config, totals, &mut outcome) {
        totals.stalled.store(true, Relaxed);
        outcome.violations.push(stall);
    }

    pool.stop_workloads();
    let stopped_at = Instant::now();
    let mut remaining_keys = environment.list_remaining_keys();
    while !remaining_keys.is_empty() && stopped_at.elapsed() < TEST_TIMEOUT {
        thread::sleep(Duration::from_millis(50));
        remaining_keys = environment.list_remaining_keys();
    }
    (outcome.violations).extend(remaining_keys.iter().map(|key| format!("leaked key: {key}")));

    outcome.history = std::mem::take(&mut pool.lock_history());
    let violations = checker::find_violations(&outcome.history.sections, &outcome.fault_log);
    outcome.violations.extend(violations);
    let violations = checker::find_repeated_runs(&outcome.history.job_runs, &outcome.fault_log);
    outcome.violations.extend(violations);
    // One worker at a time runs these, so the progress check after each fault omits them.
    for workload in Workload::list_supported(topology) {
        if matches!(workload, Workload::Job | Workload::Leader)
            && outcome.history.count_sections(workload) == 0
        {
            outcome.violations.push(format!("no progress: {workload:?} never ran"));
        }
    }
    outcome
}

/// Injects faults in shuffled rounds: one full round for each version, then until the configured
/// counts are reached.
fn inject_faults(
    environment: &dyn TestEnvironment,
    pool: &mut WorkerPool<'_>,
    config: &RunConfig,
    totals: &Totals,
    outcome: &mut Outcome,
) -> Result<(), String> {
    let (topology, started_at) = (environment.topology(), Instant::now());
    let mut rng = Rng::with_seed(config.seed ^ ((topology as u64) << 32));
    let mut versions = vec![Version::Current];
    if config.released_worker.is_some() && topology.backend() == Backend::Redis {
        versions.push(Version::Released);
    }
    let mut counted_sections = 0;
    for (round_index, &version) in versions.iter().cycle().enumerate() {
        let mut faults = list_applicable_faults(config, topology);
        faults.retain(|fault| {
            version == Version::Current || fault.is_tolerated_by_released_version()
        });
        rng.shuffle(&mut faults);
        for (index, fault) in faults.into_iter().enumerate() {
            let is_reached = totals.faults.load(Relaxed) >= config.faults
                && totals.sections.load(Relaxed) >= config.sections
                && started_at.elapsed().as_secs() >= config.seconds;
            if (is_reached && round_index >= versions.len()) || totals.stalled.load(Relaxed) {
                return Ok(());
            }
            if index == 0 {
                pool.switch_version(version);
                pool.wait_for_progress()?;
            }
            totals.faults.fetch_add(1, Relaxed);
            if config.verbose {
                eprintln!("{:.1?}: {fault:?} on {topology:?}", started_at.elapsed());
            }
            run_fault(fault, environment, pool, rng.fork(), outcome)?;

            thread::sleep(Duration::from_millis(rng.u64(200..1_000)));
            let sections = pool.lock_history().success_count;
            totals.sections.fetch_add(sections - counted_sections, Relaxed);
            counted_sections = sections;
        }
    }
    Ok(())
}

/// Injects one fault, waits for the workers to recover, and restores the deployment.
fn run_fault(
    fault: Fault,
    environment: &dyn TestEnvironment,
    pool: &mut WorkerPool<'_>,
    rng: Rng,
    outcome: &mut Outcome,
) -> Result<(), String> {
    let (topology, start) = (environment.topology(), get_monotonic_time());
    let build_window = || FaultWindow { start, end: get_monotonic_time() };
    let InjectedFault { repair, fault: injected_kind } =
        inject_fault(fault, environment, pool, rng);
    let outage = get_monotonic_time() - start;
    let loses_data = injected_kind.loses_data(topology);
    outcome.fault_log.data_losses.extend(loses_data.then(build_window));

    let progress = pool.wait_for_progress();
    if progress.is_err() {
        environment.print_diagnostics();
        pool.print_exit_statuses();
    }
    if matches!(fault, Fault::DeleteKeys | Fault::FlushAll) {
        // A machine that is too busy to grant a free lock cannot deliver a notification either.
        let grant_delay = progress.as_ref().map_or(Duration::ZERO, |it| it.first_success_time);
        outcome.fault_log.deletions.push(FaultWindow { start, end: start + outage + grant_delay });
    }
    let has_repair = repair.is_some();
    if let Some(repair) = repair {
        repair();
    }
    // After a stall, a failure to restore would hide the report.
    if progress.is_ok() {
        environment.restore_deployment();
    }
    let may_end_lease = injected_kind.may_end_long_lease(topology, outage);
    outcome.fault_log.lease_ending_faults.extend(may_end_lease.then(build_window));
    outcome.timeline.push((injected_kind, build_window()));

    let recovery = progress.map_err(|stall| format!("after {injected_kind:?}: {stall}"))?;
    if let Some(max_pause) = fault.get_max_pause(topology)
        && recovery.all_workloads_time > max_pause + RECOVERY_ALLOWANCE
    {
        let time = recovery.all_workloads_time;
        outcome.violations.push(format!("pause after {fault:?}: recovery took {time:?}"));
    }
    outcome.recoveries.entry(fault).or_default().push(recovery);
    // A new standby may be promoted only after a grant has counted it.
    if has_repair && topology == Topology::PostgresStandby {
        pool.wait_for_progress().map_err(|stall| format!("with a new standby: {stall}"))?;
    }
    Ok(())
}

impl Outcome {
    fn print(&self, topology: Topology) {
        let history = &self.history;
        println!(
            "{topology:?}: {} sections, {} of the released version; {} busy, {} unavailable, {} lost",
            history.success_count,
            history.released_success_count,
            history.busy_count,
            history.unavailable_count,
            history.lost_count
        );
        let term_count = history.count_sections(Workload::Leader);
        println!("  {} job runs, {term_count} leader terms", history.job_runs.len());
        if topology.backend() == Backend::Redis {
            println!("  {} blocked runtimes had a sender task", history.blocked_sender_count);
        }
        for (fault, recoveries) in &self.recoveries {
            println!(
                "  {:<18}{:>4} faults; first lock after {}; every kind after {}",
                format!("{fault:?}"),
                recoveries.len(),
                format_median_and_max(
                    recoveries.iter().map(|recovery| recovery.first_success_time)
                ),
                format_median_and_max(
                    recoveries.iter().map(|recovery| recovery.all_workloads_time)
                ),
            );
        }
        let mut counts_by_kind = BTreeMap::<_, usize>::new();
        for violation in &self.violations {
            let count = counts_by_kind.entry(violation.split(' ').next()).or_default();
            *count += 1;
            if *count <= MAX_PRINTED_VIOLATIONS {
                println!("  VIOLATION {violation}");
            }
        }
        if !self.violations.is_empty() {
            for (fault, window) in &self.timeline {
                println!("  {fault:?} from {:.3?} to {:.3?}", window.start, window.end);
            }
        }
    }
}

fn format_median_and_max(times: impl Iterator<Item = Duration>) -> String {
    let mut times: Vec<_> = times.collect();
    times.sort();
    let [median, worst] =
        [times.len() / 2, times.len() - 1].map(|index| times[index].as_secs_f64());
    format!("{median:.2} s (worst {worst:.2})")
}
