//! Leader election. A leader that loses its lease stops immediately and campaigns again.
//!
//! Run multiple instances, then kill the leader, or press Ctrl-C to make it resign:
//! `LOCK_URL=redis://your-server cargo run --bin leader`

use std::process;
use std::time::Duration;

use lock_core::{Builder, Leadership};
use tokio::time::sleep;

async fn lead() {
    loop {
        sleep(Duration::from_secs(1)).await;
        println!("doing the leader's work");
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // Connect eagerly: a candidate retries through outages, so it would hide a wrong address.
    let locks = Builder::from_env()?.connect().await?;

    let handle = locks
        .leader_election("leader")
        .identity(format!("replica-{}", process::id()))
        .expire(Duration::from_secs(5)) // Bounds the time without a leader after a crash.
        .spawn(lead);

    let mut changes = handle.subscribe();
    tokio::spawn(async move {
        while let Some(role) = changes.recv().await {
            match role {
                Leadership::Leader { fence } => println!("elected, with fencing token {fence}"),
                Leadership::Follower => println!("following"),
            }
        }
    });

    tokio::select! {
        result = handle.join() => result?,
        result = tokio::signal::ctrl_c() => result?,
    }
    handle.resign().await;
    Ok(())
}
