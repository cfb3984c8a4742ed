//! Runs lock workloads in worker processes under seeded fault injection, and checks the recorded
//! history. `docs/chaos.md` describes the method.

// The checker still names the reports that only jobs and leaders produce.
#![cfg_attr(not(feature = "coordination"), allow(dead_code))]

mod body;
mod checker;
#[cfg(feature = "coordination")]
mod coordination;
mod environment;
mod fault;
mod history;
mod injection;
mod run;
mod topology;
mod worker;
mod worker_pool;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

use fault::Fault;
use topology::{Backend, Topology};

/// Runs lock workloads under injected faults on temporary servers. Exits with 1 on a violation.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    config: RunConfig,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Worker { topology: Topology, urls: Vec<String> },
}

#[derive(Args)]
struct RunConfig {
    /// Seed for the faults, their targets and durations, and the workloads
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Minimum number of faults to inject; each kind is injected at least once
    #[arg(long, default_value_t = 0)]
    faults: usize,
    /// Minimum duration of the fault schedule
    #[arg(long, default_value_t = 0)]
    seconds: u64,
    /// Minimum number of successful critical sections
    #[arg(long, default_value_t = 0)]
    sections: usize,
    /// The kind of server
    #[arg(long, default_value = "redis", ignore_case = true)]
    backend: Backend,
    /// The topologies to run concurrently [default: all of the backend]
    #[arg(long, value_delimiter = ',')]
    on: Vec<Topology>,
    /// Inject only these kinds of fault
    #[arg(long, value_delimiter = ',')]
    only: Vec<Fault>,
    /// Mean delay between one task's critical sections
    #[arg(long, default_value_t = 25)]
    pause_ms: u64,
    /// Number of tasks per worker that call try_lock on mostly uncontended keys
    #[arg(long, default_value_t = 8)]
    try_tasks: usize,
    /// This program built against the released version, for one worker in every second round
    #[arg(long, value_name = "PATH")]
    released_worker: Option<PathBuf>,
    /// A query string for the workers' URLs, such as replica_acks=0
    #[arg(long, value_name = "QUERY")]
    url_parameters: Option<String>,
    /// Print each fault before it is injected
    #[arg(long)]
    verbose: bool,
    /// Ignore lost leases, to verify that the checker detects the overlap
    #[arg(long)]
    broken: bool,
}

fn main() -> ExitCode {
    let Cli { mut config, role } = Cli::parse();
    if config.on.is_empty() {
        config.on = config.backend.list_topologies();
    }
    match role {
        Some(Role::Worker { topology, urls }) => worker::run_worker(&config, topology, &urls),
        None => run::run(&config),
    }
}
