//! The reference semantics of a job's run record. A differential test holds the Redis script to it.

#[cfg(any(feature = "postgres", feature = "zookeeper"))]
mod encoding;

use std::time::Duration;

use crate::model::{
    ClientIdentity, JobSchedule, Operation, OperationKind, Response, RunEnd, RunOperation,
    RunOutcome, StoredRun,
};

/// A call waits for the next period if that starts within a tenth of a period, and within this time.
const MAX_BOUNDARY_WAIT_MS: u64 = 30_000;

const MIN_PERIOD_RECORD_TTL: Duration = Duration::from_hours(7 * 24);
const TICK_RECORD_TTL: Duration = Duration::from_hours(400 * 24);

#[derive(Debug, Default)]
pub(crate) struct RunRecord {
    last_run: Option<StoredRun>,
    /// Restored if the body of `last_run` never starts.
    previous_run: Option<StoredRun>,
}

impl RunRecord {
    /// `execute` applies an operation to the lock record of the same key.
    pub(crate) fn apply_operation(
        &mut self,
        operation: &Operation,
        run_operation: RunOperation,
        client: &ClientIdentity,
        now_ms: u64,
        mut execute: impl FnMut(OperationKind) -> Response,
    ) -> Response {
        if self.is_expired(now_ms) {
            *self = RunRecord::default();
        }
        let own_entry = (client.id, operation.entry_id);
        let is_own = self.last_run.as_ref().is_some_and(|run| run.entry == own_entry);
        let is_own_and_running =
            is_own && self.last_run.as_ref().is_some_and(|run| run.outcome == RunOutcome::Running);
        let mut last_run = self.last_run.clone();
        if let Some(run) = last_run.as_mut().filter(|run| run.outcome == RunOutcome::Running)
            && !matches!(execute(OperationKind::Inspect), Response::Found(record) if record.entries.contains(&run.entry))
        {
            run.outcome = RunOutcome::Abandoned;
        }
        match run_operation {
            // A repeated request.
            RunOperation::Claim { .. } if is_own_and_running => execute(operation.kind),
            RunOperation::Claim { schedule, retry_failed } => {
                if last_run
                    .as_ref()
                    .is_some_and(|run| is_own || has_consumed(run, schedule, retry_failed, now_ms))
                {
                    execute(OperationKind::RELEASE_NOW);
                    return Response::AlreadyRun {
                        next_period_in: find_imminent_boundary(schedule, now_ms),
                    };
                }
                let response = execute(operation.kind);
                if let Response::Granted(_) = response {
                    self.previous_run = self.last_run.replace(StoredRun {
                        entry: own_entry,
                        outcome: RunOutcome::Running,
                        schedule,
                        started_ms: now_ms,
                        ended_ms: None,
                        exit_code: None,
                        last_success_ms: last_run.and_then(|run| run.last_success_ms),
                        process: client.process.clone(),
                    });
                }
                response
            }
            RunOperation::Finish(end) => {
                if is_own_and_running {
                    self.finish_run(end, now_ms);
                }
                execute(operation.kind)
            }
            RunOperation::Fetch => last_run.map_or(Response::NotFound, |run| {
                Response::Run(Box::new(run.describe(&operation.key, now_ms)))
            }),
            RunOperation::Reset => {
                std::mem::take(self).last_run.map_or(Response::NotFound, |_| Response::Done)
            }
        }
    }

    /// Also true if the record is empty.
    pub(crate) fn is_expired(&self, now_ms: u64) -> bool {
        self.get_expiry_ms().is_none_or(|expiry_ms| expiry_ms <= now_ms)
    }

    pub(crate) fn get_expiry_ms(&self) -> Option<u64> {
        self.last_run.as_ref().map(|run| {
            let ttl = match run.schedule {
                JobSchedule::Period(period) => (10 * period).max(MIN_PERIOD_RECORD_TTL),
                JobSchedule::Tick(_) => TICK_RECORD_TTL,
            };
            run.started_ms + ttl.as_millis() as u64
        })
    }

    fn finish_run(&mut self, RunEnd { outcome, exit_code }: RunEnd, now_ms: u64) {
        let previous_run = self.previous_run.take();
        let (Some(outcome), Some(run)) = (outcome, &mut self.last_run) else {
            return self.last_run = previous_run;
        };
        (run.outcome, run.ended_ms, run.exit_code) = (outcome, Some(now_ms), exit_code);
        if outcome == RunOutcome::Succeeded {
            run.last_success_ms = Some(now_ms);
        }
    }
}

fn has_consumed(run: &StoredRun, schedule: JobSchedule, retry_failed: bool, now_ms: u64) -> bool {
    let can_retry =
        retry_failed && matches!(run.outcome, RunOutcome::Failed | RunOutcome::Abandoned);
    match (schedule, run.schedule) {
        (JobSchedule::Tick(tick), JobSchedule::Tick(last_tick)) => {
            tick < last_tick || (tick == last_tick && !can_retry)
        }
        (JobSchedule::Tick(_), JobSchedule::Period(_)) => false,
        // By the time of the run, so that the period can change. The next period counts too, in case
        // the clock has gone back over the boundary; a run that is further ahead would block the job.
        (JobSchedule::Period(period), _) => {
            let period_ms = period.as_millis() as u64;
            let start_ms = now_ms - now_ms % period_ms;
            (start_ms..start_ms + 2 * period_ms).contains(&run.started_ms) && !can_retry
        }
    }
}

fn find_imminent_boundary(schedule: JobSchedule, now_ms: u64) -> Option<Duration> {
    let JobSchedule::Period(period) = schedule else { return None };
    let period_ms = period.as_millis() as u64;
    let remaining_ms = period_ms - now_ms % period_ms;
    (10 * remaining_ms <= period_ms && remaining_ms <= MAX_BOUNDARY_WAIT_MS)
        .then(|| Duration::from_millis(remaining_ms))
}
