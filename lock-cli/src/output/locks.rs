//! Formats locks and their holders.

use std::io;

use lock_core::{Holder, LockInfo, Mode};
use serde::Serialize;

use super::{format_duration, format_json, format_optional, format_table};
use crate::args::OutputFormat;
use crate::escape::escape_name;

const HEADER: [&str; 10] =
    ["KEY", "MODE", "HOST", "PID", "FENCE", "AGE", "TIME LEFT", "WAITERS", "STATE", "IDENTITY"];

/// Returns a JSON array, or a table with one row per holder.
pub(crate) fn format_locks(locks: &[LockInfo], format: OutputFormat) -> io::Result<String> {
    if format.json {
        return format_json(&locks.iter().map(LockJson::from).collect::<Vec<_>>());
    }
    let rows = locks.iter().flat_map(|lock| {
        let foreign_row = lock.holders.is_empty().then(|| format_row(lock, None));
        lock.holders.iter().map(|holder| format_row(lock, Some(holder))).chain(foreign_row)
    });
    format_table(HEADER, rows)
}

fn format_row(lock: &LockInfo, holder: Option<&Holder>) -> [String; HEADER.len()] {
    let format_cell = |format: fn(&Holder) -> String| format_optional(holder.map(format));
    let time_left = holder.map(|holder| holder.time_left).or(lock.time_left);
    [
        escape_name(&lock.key),
        match lock.mode {
            Mode::Permits(permits) => format!("permits({permits})"),
            _ => get_mode_name(lock).to_owned(),
        },
        format_cell(|holder| escape_name(&holder.host)),
        format_cell(|holder| holder.pid.to_string()),
        format_cell(|holder| holder.fence.to_string()),
        format_cell(|holder| format_duration(holder.age)),
        time_left.map_or_else(|| "no expiry".to_owned(), format_duration),
        lock.waiters.to_string(),
        format_cell(|holder| if holder.is_released { "finished" } else { "running" }.to_owned()),
        format_optional(holder.and_then(|holder| holder.identity.as_deref()).map(escape_name)),
    ]
}

fn get_mode_name(lock: &LockInfo) -> &'static str {
    match lock.mode {
        Mode::Exclusive => "exclusive",
        Mode::Shared => "shared",
        Mode::Permits(_) => "permits",
        _ => "foreign",
    }
}

#[derive(Serialize)]
pub(crate) struct LockJson<'a> {
    key: &'a str,
    mode: &'static str,
    permits: Option<u32>,
    age_ms: u128,
    time_left_ms: Option<u128>,
    waiters: usize,
    holders: Vec<HolderJson<'a>>,
}

#[derive(Serialize)]
struct HolderJson<'a> {
    host: &'a str,
    pid: u32,
    fence: u64,
    count: u32,
    age_ms: u128,
    time_left_ms: u128,
    finished: bool,
    identity: Option<&'a str>,
}

impl<'a> From<&'a LockInfo> for LockJson<'a> {
    fn from(lock: &'a LockInfo) -> Self {
        Self {
            key: &lock.key,
            mode: get_mode_name(lock),
            permits: match lock.mode {
                Mode::Permits(permits) => Some(permits),
                _ => None,
            },
            age_ms: lock.age.as_millis(),
            time_left_ms: lock.time_left.map(|duration| duration.as_millis()),
            waiters: lock.waiters,
            holders: lock.holders.iter().map(HolderJson::from).collect(),
        }
    }
}

impl<'a> From<&'a Holder> for HolderJson<'a> {
    fn from(holder: &'a Holder) -> Self {
        Self {
            host: &holder.host,
            pid: holder.pid,
            fence: holder.fence,
            count: holder.count,
            age_ms: holder.age.as_millis(),
            time_left_ms: holder.time_left.as_millis(),
            finished: holder.is_released,
            identity: holder.identity.as_deref(),
        }
    }
}
