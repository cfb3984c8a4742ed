//! Every replica calls the job from its own timer, and one call runs it in each period.
//!
//! Run multiple instances: `LOCK_URL=redis://your-server cargo run --bin scheduled`

use std::process;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use lock_core::{Builder, Locks, redis_lock, skip_if_busy};

#[redis_lock(key = "report", once_per = "4s", client = locks, fallback = skip_if_busy)]
async fn write_report(locks: &Locks) -> anyhow::Result<()> {
    // Inside the job, the last run is this one. Its times are on the server's clock.
    let run = locks.fetch_last_run("report").await?.context("the run record was reset")?;
    let period = run.started_at.duration_since(UNIX_EPOCH)?.as_secs() / 4;
    println!("period {period}: replica {} writes the report", process::id());
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let locks = Builder::from_env()?.connect().await?;
    println!("replica {} has scheduled the report for every 4 s", process::id());

    // The replicas' timers need not be aligned. One that is shorter than the period starts the job
    // soon after each boundary.
    let mut timer = tokio::time::interval(Duration::from_secs(1));
    loop {
        timer.tick().await;
        if let Err(error) = write_report(&locks).await {
            eprintln!("the report failed: {error:#}");
        }
    }
}
