//! Command-line arguments.

use std::num::NonZero;
use std::time::Duration;

use clap::Parser;

use crate::implementation::Implementation;

/// Benchmarks this library against other distributed locks, on temporary servers.
#[derive(Clone, Debug, Parser)]
#[command(
    bin_name = "scripts/bench",
    after_help = "REDIS_VERSION=8 selects a Redis from conda-forge instead of the one on PATH.\n\n\
        Example: scripts/bench redis/contended-4x16 --only lock-core,set-nx --rounds 1"
)]
pub(crate) struct Options {
    /// Run only the rows whose name contains one of these [default: all but extra/]
    #[arg(value_name = "FILTER")]
    pub(crate) filters: Vec<String>,

    /// List the row names and exit
    #[arg(long)]
    pub(crate) list: bool,

    /// Build the peers' drivers and lockctl, and exit
    #[arg(long, exclusive = true)]
    pub(crate) prepare: bool,

    /// Run only these implementations (comma-separated)
    #[arg(long, value_delimiter = ',', ignore_case = true, value_name = "NAMES")]
    pub(crate) only: Vec<Implementation>,

    /// Duration of each timed run
    #[arg(long = "seconds", value_name = "SECONDS")]
    #[arg(default_value = "0.5", value_parser = parse_seconds)]
    pub(crate) duration: Duration,

    /// Number of runs per median
    #[arg(long, default_value = "5")]
    pub(crate) rounds: NonZero<usize>,

    /// Round-trip time to the servers; 0 is loopback without the latency proxy
    #[arg(long = "rtt-ms", value_name = "MILLISECONDS", conflicts_with = "publish")]
    #[arg(default_value = "0.25", value_parser = parse_rtt)]
    pub(crate) rtt: Duration,

    /// Give each client of a Java peer its own JVM, which is warmed up separately
    #[arg(long)]
    pub(crate) jvm_per_client: bool,

    /// Tokio worker threads for each Rust process [default: one per core]
    #[arg(long)]
    pub(crate) workers: Option<NonZero<usize>>,

    /// Merge each row into benches/results.json, docs/performance.md and its chart
    #[arg(long)]
    pub(crate) publish: bool,

    /// Publish the results of the last run without measuring
    #[arg(long, exclusive = true)]
    pub(crate) publish_last: bool,

    /// Run as the driver process for the Rust implementations
    #[arg(long, hide = true)]
    pub(crate) driver: bool,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse() {
        Ok(seconds @ 0.1..=3600.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a number of seconds from 0.1 to 3600"),
    }
}

fn parse_rtt(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(milliseconds @ 0.0..=20.0) => Ok(Duration::from_secs_f64(milliseconds / 1e3)),
        _ => Err("expected a number of milliseconds from 0 to 20"),
    }
}
