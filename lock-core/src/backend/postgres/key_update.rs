//! The operations of one key on their way through reads and writes of its row. It does no I/O.
//!
//! Every record is computed for a reading of the server's clock that was taken after the operations
//! were sent and before the write commits. So no lease starts too early, and none ends too early.

use std::time::Duration;

use uuid::Uuid;

use super::events;
use super::statements::{RowRequest, RowResult, RowWrite};
use crate::backend::record::{FencingCounter, LockRecord, OperationContext};
use crate::backend::run_record::RunRecord;
use crate::model::{
    BackendError, BackendErrorKind, BackendEvent, ClientIdentity, EntryId, Operation,
    OperationKind, Response, RunOperation,
};

/// After this many conflicts, a waiter gives up its write until its next request.
const MAX_ENQUEUE_ATTEMPTS: u32 = 8;

/// A write's rank is the time of its first read, in microseconds. A holder's is lower by this.
const HOLDER_RANK_ADVANTAGE: u64 = 120_000_000;

/// Each waiter rewrites the whole row twice a second, so later ones poll. The bound rises by one
/// with every fourth rejection of a client.
const MAX_QUEUE_LENGTH: u32 = 32;

/// A waiter's deadline is not rewritten for less than this, so that polling only reads.
const MIN_WAITER_EXTENSION_MS: u64 = 400;

/// Without `LISTEN`, the first waiter polls at this interval, the second at twice that, and so on.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The delay before a waiter repeats a write that it has given up.
const CONFLICT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub(super) struct UpdateContext<'a> {
    pub(super) client: &'a ClientIdentity,
    pub(super) prefix: &'a str,
    pub(super) is_listening: bool,
}

pub(super) struct KeyUpdate {
    /// In order, and never empty.
    pub(super) operations: Vec<Operation>,
    /// `None` once the responses are final.
    pub(super) request: Option<RowRequest>,
    /// They hold if `request` is applied.
    pub(super) responses: Vec<Response>,
    /// For this client, with the same condition.
    pub(super) local_events: Vec<BackendEvent>,
    /// A statement with this key has timed out waiting for a row lock.
    pub(super) may_be_blocked: bool,
    write_count: u32,
    rank: Option<u64>,
}

impl KeyUpdate {
    pub(super) fn new(operations: Vec<Operation>, client: &ClientIdentity) -> KeyUpdate {
        let (request, responses) = plan_first_request(&operations, client);
        KeyUpdate {
            operations,
            request: Some(request),
            responses,
            local_events: Vec::new(),
            may_be_blocked: false,
            write_count: 0,
            rank: None,
        }
    }

    pub(super) fn get_key(&self) -> &str {
        &self.operations[0].key
    }

    /// Whether it is waiting for another client, so that an immediate retry would be wasted.
    pub(super) fn is_contended(&self) -> bool {
        self.may_be_blocked || self.write_count > 3
    }

    pub(super) fn needs_replication(&self) -> bool {
        let mut responses = self.operations.iter().zip(&self.responses);
        responses.any(|(operation, response)| needs_replication(operation, response))
    }

    pub(super) fn fail(&mut self, error: &BackendError) {
        let is_indeterminate =
            error.is_indeterminate && self.request.take().is_some_and(|it| it.is_write());
        let response = Response::Failed(BackendError { is_indeterminate, ..error.clone() });
        (self.request, self.responses) = (None, vec![response; self.operations.len()]);
        self.local_events.clear();
    }

    /// The primary has the write, but a standby may lack it.
    pub(super) fn fail_replication(&mut self, error: &BackendError) {
        for (operation, response) in self.operations.iter().zip(&mut self.responses) {
            if needs_replication(operation, response) {
                *response = Response::Failed(error.clone().into_indeterminate());
            }
        }
    }

    pub(super) fn handle_result(
        &mut self,
        row: RowResult,
        now_micros: u64,
        context: &UpdateContext,
    ) {
        let request = self.request.take();
        if row.is_applied {
            if let (Some(RowRequest::Acquire { .. }), [Response::Granted(grant)]) =
                (request, &mut self.responses[..])
            {
                grant.first_fencing_token = row.first_token.unwrap_or(row.version);
                grant.last_fencing_token = row.version;
            }
        } else if let Some((record, run_record)) = decode_row(&row) {
            self.plan_write(record, run_record, &row, now_micros, context);
            if let (None, Some(RowRequest::Write(RowWrite { should_reserve: true, rank, .. }))) =
                (&self.request, request)
            {
                self.request = Some(RowRequest::Unreserve { rank });
            }
        } else {
            let message = "the key's row in distributed_lock.locks was not written by this library";
            self.fail(&BackendError::new(BackendErrorKind::Invalid, message));
        }
    }

    fn plan_write(
        &mut self,
        stored_record: LockRecord,
        mut run_record: RunRecord,
        row: &RowResult,
        now_micros: u64,
        context: &UpdateContext,
    ) {
        let (client, now_ms) = (context.client, now_micros / 1000);
        let mut counter = FencingCounter::default();
        counter.advance(row.version);
        let fencing_tokens = counter.allocate_tokens(now_micros);
        let mut record = stored_record.clone();
        let mut operation_context = build_operation_context(client, now_ms, fencing_tokens);
        let mut apply =
            |operation: &Operation| record.apply_operation(operation, &mut operation_context);
        self.responses = Vec::from_iter(self.operations.iter().map(|operation| {
            let Some(run_operation) = operation.get_run_operation() else {
                return apply(operation);
            };
            run_record.apply_operation(operation, run_operation, client, now_ms, |kind| {
                apply(&Operation { kind, ..operation.clone() })
            })
        }));
        self.local_events.clear();
        if !context.is_listening {
            self.shorten_rechecks(|id| POLL_INTERVAL * record.get_queue_position((client.id, id)));
        }

        if let ([operation], [Response::Queued { fencing_token, holder, .. }]) =
            (&self.operations[..], &mut self.responses[..])
            && *fencing_token == fencing_tokens.0
            && record.get_queue_position((client.id, operation.entry_id))
                > MAX_QUEUE_LENGTH + u32::from(operation.metadata.rejection_count / 4)
        {
            return self.responses = vec![Response::QueueFull { holder: holder.take() }];
        }
        let run = run_record.encode();
        let is_unchanged = run == row.run
            && record.is_equivalent(&stored_record, MIN_WAITER_EXTENSION_MS)
            // A grant has used tokens, and the standbys must confirm the server that has responded.
            && !self.needs_replication();
        if is_unchanged || self.operations.iter().all(is_read_only) {
            return;
        }
        let is_queued = |response: &Response| matches!(response, Response::Queued { .. });
        self.write_count += 1;
        // A rejection is a sign of many clients, so only every fourth request then competes further.
        let rejection_count = self.operations.iter().map(|it| it.metadata.rejection_count).max();
        let max_write_count = match rejection_count.unwrap_or_default() {
            count if count == 0 || count % 4 == 3 => MAX_ENQUEUE_ATTEMPTS,
            _ => 1,
        };
        if self.write_count > max_write_count && self.responses.iter().all(is_queued) {
            return self.give_up_enqueueing(fencing_tokens.0);
        }

        let name = format!("{}{}", context.prefix, self.get_key());
        let mut notifications = Vec::new();
        for (recipient, event) in operation_context.events {
            match recipient == client.id {
                true => self.local_events.push(event),
                false => notifications.extend(events::encode_event(recipient, &event, &name)),
            }
        }
        let is_from_waiter = |response: &Response| {
            is_queued(response) || matches!(response, Response::Busy { .. } | Response::NotFound)
        };
        // A new entry has no advantage, or a stream of readers could keep a writer out of the queue.
        let is_holder = self.responses.iter().all(|response| match response {
            Response::Granted(grant) => grant.first_fencing_token != fencing_tokens.0,
            _ => matches!(response, Response::Done),
        });
        let advantage = if is_holder { HOLDER_RANK_ADVANTAGE } else { 0 };
        self.request = Some(RowRequest::Write(RowWrite {
            is_durable: run != row.run || !self.responses.iter().all(is_from_waiter),
            rank: *self.rank.get_or_insert(now_micros.saturating_sub(advantage)),
            should_reserve: is_holder || self.write_count > 1,
            expected_version: row.version,
            // From the clock, so that two servers never have different rows with one version.
            new_version: fencing_tokens.1,
            sole_holder: record.get_sole_holder().map(format_entry),
            record: record.encode(),
            expires_ms: record.get_expiry_ms().unwrap_or(now_ms),
            run,
            run_expires_ms: run_record.get_expiry_ms().unwrap_or_default(),
            notifications,
        }));
    }

    /// Describes the row as it was read: an entry with `new_fencing_token` is not in its queue.
    fn give_up_enqueueing(&mut self, new_fencing_token: u64) {
        self.shorten_rechecks(|_| CONFLICT_RETRY_DELAY);
        for response in &mut self.responses {
            if let Response::Queued { fencing_token, holder, .. } = response
                && *fencing_token == new_fencing_token
            {
                *response = Response::QueueFull { holder: holder.take() };
            }
        }
    }

    fn shorten_rechecks(&mut self, get_max_delay: impl Fn(EntryId) -> Duration) {
        for (operation, response) in self.operations.iter().zip(&mut self.responses) {
            if let Response::Queued { recheck_after, .. } = response {
                *recheck_after = get_max_delay(operation.entry_id).min(*recheck_after);
            }
        }
    }
}

/// A single acquire or release assumes that the lock is uncontended, which saves the read.
fn plan_first_request(
    operations: &[Operation],
    client: &ClientIdentity,
) -> (RowRequest, Vec<Response>) {
    if let [operation] = operations
        && operation.get_run_operation().is_none()
    {
        let sole_holder = format_entry((client.id, operation.entry_id));
        match operation.kind {
            OperationKind::Release { retention: Duration::ZERO, .. } => {
                return (RowRequest::Release { sole_holder }, vec![Response::Done]);
            }
            OperationKind::Acquire { .. } => {
                // The server supplies the time and the tokens, and `decode_row` adds them.
                let mut record = LockRecord::default();
                let response = record
                    .apply_operation(operation, &mut build_operation_context(client, 0, (0, 0)));
                if let (Some(lease_ms), Some(record)) = (record.get_expiry_ms(), record.encode()) {
                    return (RowRequest::Acquire { sole_holder, record, lease_ms }, vec![response]);
                }
            }
            _ => {}
        }
    }
    let is_inspection = operations.iter().all(is_read_only);
    (if is_inspection { RowRequest::Inspect } else { RowRequest::Read }, Vec::new())
}

fn decode_row(row: &RowResult) -> Option<(LockRecord, RunRecord)> {
    let mut record =
        row.record.as_deref().map_or(Some(LockRecord::default()), LockRecord::decode)?;
    if let Some(first_token) = row.first_token {
        record.complete_first_grant(row.expires_ms, (first_token, row.version));
    }
    Some((record, row.run.as_deref().map_or(Some(RunRecord::default()), RunRecord::decode)?))
}

/// No handoff is direct: the sender of a notification cannot tell whether its recipient is alive.
fn build_operation_context(
    client: &ClientIdentity,
    now_ms: u64,
    fencing_tokens: (u64, u64),
) -> OperationContext<'_> {
    OperationContext { now_ms, client, fencing_tokens, is_subscribed: &|_| false, events: vec![] }
}

fn format_entry((client_id, entry_id): (Uuid, EntryId)) -> String {
    format!("{}:{entry_id}", client_id.simple())
}

fn is_read_only(operation: &Operation) -> bool {
    matches!(operation.kind, OperationKind::Inspect | OperationKind::Watch)
        && operation.get_run_operation() != Some(RunOperation::Reset)
}

/// The loss of a lease admits a second holder, and that of a run's outcome can repeat the run.
fn needs_replication(operation: &Operation, response: &Response) -> bool {
    match (response, operation.get_run_operation()) {
        (Response::Failed(_), _) => false,
        (Response::Granted(_), _) => true,
        (_, Some(RunOperation::Finish(end))) => end.outcome.is_some(),
        _ => operation.kind.is_renewal() && matches!(response, Response::Done),
    }
}
