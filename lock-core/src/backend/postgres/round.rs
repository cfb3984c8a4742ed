//! One round of a worker: a statement with the next request of every unfinished key, the wait for
//! the standbys, and the delivery of the responses that are final.

use std::time::Duration;

use tokio::sync::oneshot;

use super::connection::Connection;
use super::key_update::{KeyUpdate, UpdateContext};
use super::pool::Pool;
use super::{errors, standbys, statements};
use crate::backend::BackendContext;
use crate::model::{
    BackendError, BackendErrorKind, BackendEvent, ClientIdentity, Operation, Response, Timestamp,
};

pub(super) struct ActiveBatch {
    /// The unfinished ones, each with the index of its first operation.
    updates: Vec<(usize, KeyUpdate)>,
    responses: Vec<Response>,
    deadline: Timestamp,
    response_sender: oneshot::Sender<Vec<Response>>,
}

impl ActiveBatch {
    pub(super) fn new(
        operations: &[Operation],
        deadline: Timestamp,
        response_sender: oneshot::Sender<Vec<Response>>,
        client: &ClientIdentity,
    ) -> ActiveBatch {
        let (mut updates, mut index) = (Vec::new(), 0);
        for group in operations.chunk_by(|a, b| a.key == b.key) {
            updates.push((index, KeyUpdate::new(group.to_vec(), client)));
            index += group.len();
        }
        let responses = vec![Response::NotFound; operations.len()];
        ActiveBatch { updates, responses, deadline, response_sender }
    }

    pub(super) fn count_pending_keys(&self) -> usize {
        self.updates.len()
    }

    pub(super) fn is_contended(&self) -> bool {
        self.updates.iter().all(|(_, update)| update.is_contended())
    }

    /// Rejects a batch that has been queued for too long. Under overload, every statement would
    /// otherwise start just before its deadline, and be rolled back.
    pub(super) fn admit(self, now: Timestamp, response_timeout: Duration) -> Option<ActiveBatch> {
        if now + response_timeout / 4 <= self.deadline {
            return (!self.response_sender.is_closed()).then_some(self);
        }
        let message = format!(
            "earlier requests to PostgreSQL were still unanswered after {:?} (3/4 of response_timeout)",
            response_timeout * 3 / 4
        );
        let error =
            BackendError { message: message.into(), ..BackendError::timeout(response_timeout) };
        // The caller may have timed out.
        let _ = self.response_sender.send(vec![Response::Failed(error); self.responses.len()]);
        None
    }

    fn fail_late_updates(&mut self, now: Timestamp, response_timeout: Duration) {
        for (_, update) in &mut self.updates {
            if self.deadline <= now {
                update.fail(&BackendError::timeout(response_timeout));
            } else if update.is_contended() && self.deadline <= now + response_timeout / 4 {
                // Its deadline would soon roll back the other keys of its statements.
                let message = "other PostgreSQL transactions kept the key's row locked or changing \
                               for 3/4 of response_timeout";
                update.fail(&BackendError::new(BackendErrorKind::Rejected, message));
            }
        }
    }

    fn collect_responses(&mut self, context: &BackendContext) {
        let finished = Vec::from_iter(self.updates.extract_if(.., |(_, it)| it.request.is_none()));
        let is_batch_undecided = !self.updates.is_empty();
        for (first_index, KeyUpdate { operations, responses, local_events, .. }) in finished {
            local_events.into_iter().for_each(|event| context.send_event(event));
            for (index, (operation, response)) in
                (first_index..).zip(operations.into_iter().zip(responses))
            {
                if is_batch_undecided
                    && operation.kind.is_unordered()
                    && response.as_error().is_none()
                {
                    context.send_event(BackendEvent::EarlyResponse(operation, response.clone()));
                }
                self.responses[index] = response;
            }
        }
    }
}

/// Removes the batches that it completes.
pub(super) async fn run_round(
    pool: &Pool,
    batches: &mut Vec<ActiveBatch>,
    stalled_since: Option<Timestamp>,
) {
    match pool.take_connection(stalled_since).await {
        Ok(mut connection) => {
            send_requests(pool, &mut connection, batches).await;
            pool.put_back(connection);
        }
        Err(error) => {
            let updates = batches.iter_mut().flat_map(|batch| &mut batch.updates);
            updates.for_each(|(_, update)| update.fail(&error));
        }
    }
    batches.iter_mut().for_each(|batch| batch.collect_responses(&pool.context));
    for batch in batches.extract_if(.., |batch| batch.updates.is_empty()) {
        // The caller may have timed out.
        let _ = batch.response_sender.send(batch.responses);
    }
}

async fn send_requests(pool: &Pool, connection: &mut Connection, batches: &mut [ActiveBatch]) {
    let Pool { config, context, .. } = pool;
    let (mut pending, mut deadline, now) = (Vec::new(), Timestamp::MAX, context.runtime.now());
    for batch in batches {
        batch.fail_late_updates(now, config.response_timeout);
        for (_, update) in batch.updates.iter_mut().filter(|(_, it)| it.request.is_some()) {
            deadline = deadline.min(batch.deadline);
            pending.push(update);
        }
    }
    if pending.is_empty() {
        return;
    }
    pending.sort_by(|a, b| a.get_key().cmp(b.get_key()));
    let requests =
        Vec::from_iter(pending.iter().filter_map(|it| Some((it.get_key(), it.request.as_ref()?))));
    let should_skip_locked = pending.iter().any(|update| update.may_be_blocked);
    let reply = statements::execute_requests(
        connection,
        &config.prefix,
        &requests,
        deadline,
        should_skip_locked,
    );
    let reply = match reply.await {
        Ok(reply) => reply,
        Err(error) if errors::is_conflict(&error) => {
            return pending.iter_mut().for_each(|update| update.may_be_blocked = true);
        }
        Err(error) => return pending.iter_mut().for_each(|update| update.fail(&error)),
    };
    // Without results, the next round has a corrected estimate of the server's clock.
    let Some(results) = reply.results else { return };
    let update_context = UpdateContext {
        client: &context.identity,
        prefix: &config.prefix,
        is_listening: pool.is_listening(),
    };
    for (update, result) in pending.iter_mut().zip(results) {
        update.may_be_blocked = result.is_none();
        if let Some(result) = result {
            update.handle_result(result, reply.now_micros, &update_context);
        }
    }

    pending.retain(|update| update.request.is_none() && update.needs_replication());
    if !pending.is_empty()
        && config.replica_acks.map_or(reply.has_standbys, |count| count > 0)
        && let Err(error) = standbys::wait_for_standbys(pool, connection, reply.server_id).await
    {
        pending.iter_mut().for_each(|update| update.fail_replication(&error));
    }
}
