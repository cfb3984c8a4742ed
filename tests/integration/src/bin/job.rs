//! Runs one locked job in a separate process, so that a test controls its environment and log.
//!
//! Arguments: `log` installs a `tracing` subscriber, `wait` waits for the lock, `global` sets a
//! global client, and `tick` runs a job that has a tick.

use lock_core::{LockError, Locks, redis_lock};

#[redis_lock(key = "job", max_wait_ms = if should_wait { 20 } else { 0 }, min_hold_s = 60)]
fn run_job(should_wait: bool) {
    println!("ran");
}

#[redis_lock(key = "job", tick = 1, max_wait = "10s")]
fn run_ticked_job() {
    println!("ran");
}

fn main() -> Result<(), LockError> {
    let has_flag = |flag| std::env::args().any(|argument| argument == flag);
    if has_flag("log") {
        tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).without_time().init();
    }
    if has_flag("global") {
        Locks::in_memory().set_global()?;
    }
    match has_flag("tick") {
        true => run_ticked_job(),
        false => run_job(has_flag("wait")),
    }
    Ok(())
}
