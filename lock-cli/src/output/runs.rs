//! Formats the run records of jobs.

use std::io;
use std::time::SystemTime;

use lock_core::{RunInfo, RunOutcome, RunSchedule};
use serde::Serialize;

use super::{EMPTY_CELL, format_duration, format_json, format_optional, format_table};
use crate::args::OutputFormat;
use crate::escape::escape_name;

const HEADER: [&str; 10] = [
    "KEY",
    "SCHEDULE",
    "LAST RUN",
    "DURATION",
    "HOST",
    "PID",
    "OUTCOME",
    "EXIT CODE",
    "LAST SUCCESS",
    "OVERDUE",
];

/// Returns a JSON array, or a table with one row per job.
pub(crate) fn format_runs(runs: &[RunInfo], format: OutputFormat) -> io::Result<String> {
    if format.json {
        format_json(&runs.iter().map(RunJson::from).collect::<Vec<_>>())
    } else {
        format_table(HEADER, runs.iter().map(format_row))
    }
}

fn format_row(run: &RunInfo) -> [String; HEADER.len()] {
    let format_time = |time| humantime::format_rfc3339_seconds(time).to_string();
    let duration = run.ended_at.and_then(|end| end.duration_since(run.started_at).ok());
    [
        escape_name(&run.key),
        match run.schedule {
            RunSchedule::Period { length, .. } => {
                format!("every {}", humantime::format_duration(length))
            }
            RunSchedule::Tick(tick) => format!("tick {tick}"),
            _ => EMPTY_CELL.to_owned(),
        },
        format_time(run.started_at),
        format_optional(duration.map(format_duration)),
        escape_name(&run.host),
        run.pid.to_string(),
        get_outcome_name(run).to_owned(),
        format_optional(run.exit_code.map(|code| code.to_string())),
        format_optional(run.last_success_at.map(format_time)),
        if run.is_overdue { "yes" } else { "no" }.to_owned(),
    ]
}

fn get_outcome_name(run: &RunInfo) -> &'static str {
    match run.outcome {
        RunOutcome::Running => "running",
        RunOutcome::Succeeded => "succeeded",
        RunOutcome::Failed => "failed",
        RunOutcome::Abandoned => "abandoned",
        _ => "unknown",
    }
}

#[derive(Serialize)]
struct RunJson<'a> {
    key: &'a str,
    period_ms: Option<u128>,
    period_start: Option<String>,
    tick: Option<u64>,
    started_at: String,
    ended_at: Option<String>,
    host: &'a str,
    pid: u32,
    outcome: &'static str,
    exit_code: Option<i32>,
    last_success_at: Option<String>,
    overdue: bool,
}

impl<'a> From<&'a RunInfo> for RunJson<'a> {
    fn from(run: &'a RunInfo) -> Self {
        let format_time = |time: SystemTime| humantime::format_rfc3339_millis(time).to_string();
        let (period_ms, period_start, tick) = match run.schedule {
            RunSchedule::Period { length, start, .. } => {
                (Some(length.as_millis()), Some(format_time(start)), None)
            }
            RunSchedule::Tick(tick) => (None, None, Some(tick)),
            _ => (None, None, None),
        };
        Self {
            key: &run.key,
            period_ms,
            period_start,
            tick,
            started_at: format_time(run.started_at),
            ended_at: run.ended_at.map(format_time),
            host: &run.host,
            pid: run.pid,
            outcome: get_outcome_name(run),
            exit_code: run.exit_code,
            last_success_at: run.last_success_at.map(format_time),
            overdue: run.is_overdue,
        }
    }
}
