//! Queues batches for workers. Those that arrive while the workers are busy share the next statement,
//! and so its commit.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::config::PostgresConfig;
use super::pool::Pool;
use super::round::{self, ActiveBatch};
use crate::backend::BackendContext;
use crate::model::{BackendError, BackendEvent, Operation, OperationKind, Response, Timestamp};
use crate::sync::lock;

/// A statement with this many operations takes a few milliseconds.
const TARGET_BATCH_SIZE: usize = 256;

/// Without `LISTEN`, how often a holder checks for a forced release.
const MIN_WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// Limits those checks to 1,000 keys a second.
const WATCH_INTERVAL_PER_KEY: Duration = Duration::from_millis(1);

/// After this long without a reply to a renewal, the next one does not trust an idle connection.
const RENEWAL_STALL_TIMEOUT: Duration = Duration::from_millis(100);

/// The delay before a statement whose keys are all waiting for other clients.
const CONTENTION_BACKOFF: Duration = Duration::from_millis(2);

/// Each has its own queue and connections, so that a backlog delays no renewal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Renewal,
    Update,
    Watch,
    Inspect,
}

impl Lane {
    fn of(operation: &Operation) -> Lane {
        match operation.kind {
            OperationKind::Renew { .. } => Lane::Renewal,
            OperationKind::Watch => Lane::Watch,
            OperationKind::Inspect => Lane::Inspect,
            _ => Lane::Update,
        }
    }

    /// With two, one statement runs while another commits, or is stuck.
    fn get_max_worker_count(self) -> usize {
        match self {
            Lane::Renewal | Lane::Update => 2,
            Lane::Watch | Lane::Inspect => 1,
        }
    }
}

pub(super) fn split_into_batches(mut operations: Vec<Operation>) -> Vec<Vec<Operation>> {
    operations.sort_by_key(Lane::of);
    let mut batches: Vec<Vec<Operation>> = Vec::new();
    for operation in operations {
        let fits = |batch: &&mut Vec<Operation>| {
            batch.last().is_some_and(|last| {
                Lane::of(last) == Lane::of(&operation)
                    && (batch.len() < TARGET_BATCH_SIZE || last.key == operation.key)
            })
        };
        match batches.last_mut().filter(fits) {
            Some(batch) => batch.push(operation),
            None => batches.push(vec![operation]),
        }
    }
    batches
}

#[derive(Default)]
struct Queue {
    batches: VecDeque<ActiveBatch>,
    worker_count: usize,
    /// When each running round began.
    round_start_times: Vec<Timestamp>,
}

pub(super) struct Executor {
    pub(super) pool: Pool,
    /// Indexed by [`Lane`].
    queues: [Mutex<Queue>; 4],
    /// The time up to which the rate limit of watches is used.
    watch_limit_used_until: Mutex<Timestamp>,
}

impl Executor {
    pub(super) fn new(config: PostgresConfig, context: &BackendContext) -> Executor {
        Executor {
            pool: Pool::new(config, context),
            queues: Default::default(),
            watch_limit_used_until: Mutex::default(),
        }
    }

    pub(super) async fn execute_batch(self: &Arc<Self>, batch: &[Operation]) -> Vec<Response> {
        let lane = Lane::of(&batch[0]);
        if lane == Lane::Watch && self.pool.is_listening() {
            // A forced release is notified.
            return vec![Response::Watching { min_interval: Duration::ZERO }; batch.len()];
        }
        let (runtime, response_timeout) =
            (&self.pool.context.runtime, self.pool.config.response_timeout);
        let now = runtime.now();
        let acquires = batch.iter().filter(|operation| operation.kind.is_acquire());
        let sent_at = acquires.map(|operation| operation.metadata.sent_at).min();
        let deadline = sent_at.unwrap_or(now) + response_timeout;
        let (response_sender, response_receiver) = oneshot::channel();
        self.enqueue(
            lane,
            ActiveBatch::new(batch, deadline, response_sender, &self.pool.context.identity),
        );
        // The margin lets a worker report the cause of its own timeout.
        let max_wait = response_timeout + response_timeout / 16;
        let Ok(Ok(mut responses)) = tokio::time::timeout(max_wait, response_receiver).await else {
            let error = BackendError::timeout(response_timeout).into_indeterminate();
            return vec![Response::Failed(error); batch.len()];
        };
        if lane == Lane::Watch {
            self.schedule_next_watches(batch, &mut responses);
        }
        responses
    }

    fn enqueue(self: &Arc<Self>, lane: Lane, batch: ActiveBatch) {
        let mut queue = lock(&self.queues[lane as usize]);
        // A worker that has not started yet will also take this batch.
        let needs_worker = queue.worker_count == 0
            || (queue.batches.is_empty() && queue.worker_count < lane.get_max_worker_count());
        queue.batches.push_back(batch);
        if needs_worker {
            self.start_worker(lane, &mut queue);
        }
    }

    fn start_worker(self: &Arc<Self>, lane: Lane, queue: &mut Queue) {
        queue.worker_count += 1;
        self.pool.context.runtime.spawn(Arc::clone(self).run_worker(lane).boxed());
    }

    /// New batches join the unfinished ones after each round, so a contended key delays no other.
    async fn run_worker(self: Arc<Self>, lane: Lane) {
        let mut batches = Vec::new();
        while let Some(started_at) = self.start_round(lane, &mut batches) {
            let queue = &self.queues[lane as usize];
            let stalled_since = lock(queue).round_start_times.first().copied().filter(|&time| {
                lane == Lane::Renewal && started_at - time >= RENEWAL_STALL_TIMEOUT
            });
            round::run_round(&self.pool, &mut batches, stalled_since).await;
            lock(queue).round_start_times.extract_if(.., |time| *time == started_at).next();
            if !batches.is_empty() && batches.iter().all(ActiveBatch::is_contended) {
                tokio::time::sleep(CONTENTION_BACKOFF).await;
            }
        }
    }

    /// Adds queued batches to `batches`, and returns the current time. `None` ends the worker.
    fn start_round(
        self: &Arc<Self>,
        lane: Lane,
        batches: &mut Vec<ActiveBatch>,
    ) -> Option<Timestamp> {
        let mut queue = lock(&self.queues[lane as usize]);
        let (now, response_timeout) =
            (self.pool.context.runtime.now(), self.pool.config.response_timeout);
        let mut size: usize = batches.iter().map(ActiveBatch::count_pending_keys).sum();
        while size < TARGET_BATCH_SIZE
            && let Some(batch) = queue.batches.pop_front()
        {
            if let Some(batch) = batch.admit(now, response_timeout) {
                size += batch.count_pending_keys();
                batches.push(batch);
            }
        }
        if batches.is_empty() {
            queue.worker_count -= 1;
            return None;
        }
        if !queue.batches.is_empty() && queue.worker_count < lane.get_max_worker_count() {
            self.start_worker(lane, &mut queue);
        }
        queue.round_start_times.push(now);
        Some(now)
    }

    /// No notification will arrive, so each watch requests the next one.
    fn schedule_next_watches(&self, batch: &[Operation], responses: &mut [Response]) {
        let now = self.pool.context.runtime.now();
        let mut used_until = lock(&self.watch_limit_used_until);
        for (operation, response) in batch.iter().zip(responses) {
            if let Response::Watching { min_interval } = response {
                *used_until = used_until.max(now) + WATCH_INTERVAL_PER_KEY;
                *min_interval = MIN_WATCH_INTERVAL.max(*used_until - now);
                self.pool.context.send_event(BackendEvent::Changed { key: operation.key.clone() });
            }
        }
    }
}
