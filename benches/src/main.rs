//! Benchmarks this library against other distributed locks. See `benches/README.md`.
//!
//! This process, the harness, starts the servers and schedules the runs. Each implementation runs
//! in separate driver processes, which read [`job`] requests from stdin.

mod critical_sections;
mod driver;
mod driver_pool;
mod endpoint;
mod harness;
mod implementation;
mod job;
mod latency_proxy;
mod measurement;
mod options;
mod process;
mod report;
mod rows;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::harness::Harness;
use crate::options::Options;
use crate::report::Results;

fn main() -> Result<()> {
    let options = Options::parse();
    if options.driver {
        return driver::serve(options.workers);
    }
    if options.list {
        let rows = rows::define_rows();
        rows.iter().for_each(|row| println!("{}", row.name));
        return Ok(());
    }
    fs::create_dir_all(get_output_directory())?;
    if options.prepare {
        driver_pool::build_peers()?;
        return rows::build_lockctl().map(drop);
    }
    let is_debug_build = cfg!(debug_assertions);
    ensure!(
        !(is_debug_build && options.publish),
        "cannot publish a debug build: run scripts/bench"
    );
    let results_path = get_output_directory().join("results.json");
    if options.publish_last {
        return report::publish(&Results::load(&results_path)?.measurements);
    }
    run_benchmarks(&options, &results_path)
}

fn run_benchmarks(options: &Options, results_path: &Path) -> Result<()> {
    let rows = rows::select_rows(&options.filters)?;
    let start = Instant::now();
    let mut harness = Harness::start(options)?;
    let mut results = Results::default();
    let mut failures = String::new();
    for row in rows {
        println!("\n[{:3} s] {}", start.elapsed().as_secs(), row.name);
        match row.measure(&mut harness) {
            Ok(measurements) => {
                print!("{}", report::render_summary(&measurements));
                if options.publish {
                    report::publish(&measurements)?;
                }
                results.merge(&measurements);
                results.save(results_path)?;
            }
            // Continue with the remaining rows.
            Err(error) => {
                println!("  failed: {error:#}");
                failures += &format!("\n{}: {error:#}", row.name);
            }
        }
    }
    let seconds = start.elapsed().as_secs();
    println!("\nTook {seconds} s. Samples are in {}", results_path.display());
    ensure!(failures.is_empty(), "failed rows:{failures}");
    Ok(())
}

fn get_repository_root() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().unwrap_or(package)
}

/// The directory for the peers' build output and the results of the last run.
fn get_output_directory() -> PathBuf {
    get_repository_root().join("target/bench")
}
