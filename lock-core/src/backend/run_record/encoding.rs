//! A [`RunRecord`] as JSON: the last run and the previous run. It is part of PostgreSQL's schema
//! version 1, and of the format of ZooKeeper's nodes.

use std::time::Duration;

use uuid::Uuid;

use super::RunRecord;
use crate::model::{EntryId, JobSchedule, ProcessIdentity, RunOutcome, StoredRun};

/// Client, entry id, outcome, kind of schedule, period or tick, start, end, exit code, last
/// success, host and pid.
type EncodedRun =
    (Uuid, EntryId, String, String, u64, u64, Option<u64>, Option<i32>, Option<u64>, String, u32);

const OUTCOMES: [(RunOutcome, &str); 4] = [
    (RunOutcome::Running, "running"),
    (RunOutcome::Succeeded, "succeeded"),
    (RunOutcome::Failed, "failed"),
    (RunOutcome::Abandoned, "abandoned"),
];

impl RunRecord {
    /// Returns `None` if the record is empty.
    pub(crate) fn encode(&self) -> Option<Vec<u8>> {
        let runs =
            (encode_run(self.last_run.as_ref()?), self.previous_run.as_ref().map(encode_run));
        Some(serde_json::to_vec(&runs).expect("tuples are valid JSON"))
    }

    pub(crate) fn decode(json: &[u8]) -> Option<RunRecord> {
        let (last, previous): (EncodedRun, Option<EncodedRun>) =
            serde_json::from_slice(json).ok()?;
        let previous_run = match previous {
            Some(previous) => Some(decode_run(previous)?),
            None => None,
        };
        Some(RunRecord { last_run: Some(decode_run(last)?), previous_run })
    }
}

fn encode_run(run: &StoredRun) -> EncodedRun {
    let (_, outcome) = OUTCOMES.iter().find(|(it, _)| *it == run.outcome).expect("it has them all");
    let (schedule, value) = match run.schedule {
        JobSchedule::Period(period) => ("period", period.as_millis() as u64),
        JobSchedule::Tick(tick) => ("tick", tick),
    };
    (
        run.entry.0,
        run.entry.1,
        (*outcome).into(),
        schedule.into(),
        value,
        run.started_ms,
        run.ended_ms,
        run.exit_code,
        run.last_success_ms,
        run.process.host.clone(),
        run.process.pid,
    )
}

fn decode_run(encoded: EncodedRun) -> Option<StoredRun> {
    let (
        client_id,
        entry_id,
        outcome,
        schedule,
        value,
        started_ms,
        ended_ms,
        exit_code,
        last_success_ms,
        host,
        pid,
    ) = encoded;
    Some(StoredRun {
        entry: (client_id, entry_id),
        outcome: OUTCOMES.iter().find(|(_, name)| *name == outcome)?.0,
        schedule: match &*schedule {
            "period" if value > 0 => JobSchedule::Period(Duration::from_millis(value)),
            "tick" => JobSchedule::Tick(value),
            _ => return None,
        },
        started_ms,
        ended_ms,
        exit_code,
        last_success_ms,
        process: ProcessIdentity { host, pid, identity: None },
    })
}
