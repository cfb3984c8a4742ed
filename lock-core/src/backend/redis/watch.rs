//! Executes `Watch` operations with client-side tracking.

use std::time::Duration;

use redis::cmd;

use super::connection::{Subscriber, decode_reply};
use super::keys::KeyNames;
use crate::model::{BackendError, Operation, Response};

/// Every holder of a record that keeps changing reads all of it, so the interval grows with the square
/// of its size. Below about 150 entries, the engine's own minimum interval is longer.
fn compute_read_interval(byte_count: usize) -> Duration {
    Duration::from_nanos((byte_count as u64).pow(2) / 6)
}

pub(super) async fn watch_records(
    subscriber: &Subscriber,
    names: &KeyNames,
    batch: &[Operation],
) -> Result<Vec<Response>, BackendError> {
    let mut command = cmd("MGET");
    batch
        .iter()
        .for_each(|operation| _ = command.arg(format!("{}{}", names.prefix, operation.key)));
    let mut values: Vec<Option<Vec<u8>>> =
        decode_reply(subscriber.read_and_track(&command).await?)?;
    values.resize(batch.len(), None);
    let check_entry = |(operation, value): (&Operation, Option<Vec<u8>>)| {
        let record = String::from_utf8(value.unwrap_or_default()).unwrap_or_default();
        let line_start = format!("\n{}:{} ", names.client_id.simple(), operation.entry_id);
        match record.split_once(&line_start) {
            Some((_, fields)) if fields.starts_with(['H', 'P']) => {
                Response::Watching { min_interval: compute_read_interval(record.len()) }
            }
            _ => Response::NotFound,
        }
    };
    Ok(batch.iter().zip(values).map(check_entry).collect())
}
