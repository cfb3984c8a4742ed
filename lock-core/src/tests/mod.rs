//! Tests that need no server. Set `LOCK_SEEDS` to run more random cases.

mod differential;
mod engine;
mod lua_server;
mod record;
mod replica_set;
mod run_record;
mod runtime;
mod simulation;

use std::time::Duration;

use uuid::Uuid;

use crate::model::{ClientIdentity, ProcessIdentity};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Virtual server clocks start here, so that timestamps have as many digits as real ones.
const EPOCH_MICROS: u64 = 1_800_000_000_000_000;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn list_seeds() -> std::ops::Range<u64> {
    0..std::env::var("LOCK_SEEDS").map_or(60, |count| count.parse().unwrap())
}

fn build_identity(client_index: usize) -> ClientIdentity {
    let process = ProcessIdentity {
        host: format!("host {client_index}"),
        pid: std::process::id(),
        identity: None,
    };
    ClientIdentity { id: Uuid::from_u128(client_index as u128), process }
}
