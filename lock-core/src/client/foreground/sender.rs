//! Executes batches on an application's runtime.

use std::future::{pending, poll_fn};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::runtime::Handle;

use super::STALL_TIMEOUT;
use crate::client::{Client, State};
use crate::model::{Operation, Response, Timestamp};
use crate::runtime::ApplicationRuntime;
use crate::sync::{Mutex, lock};

pub(crate) struct Sender {
    pub(super) runtime: Arc<ApplicationRuntime>,
    /// `None` once the sender is stopped. The driver must be able to drop these futures, because they
    /// can hold locks of the backend.
    in_flight: Mutex<Option<FuturesUnordered<BoxFuture<'static, CompletedBatch>>>>,
    has_woken_several_callers: AtomicBool,
}

struct Batch {
    /// In `SenderState::batches`.
    index: usize,
    operations: Arc<Vec<Operation>>,
}

pub(super) struct CompletedBatch(Batch, Vec<Response>);

/// A method returns `None` once the sender is stopped.
impl Sender {
    pub(super) fn new(handle: Handle) -> Sender {
        // A set that has polled all its futures wakes its task again, and tokio then wakes another
        // worker. One future that is never woken prevents that.
        let in_flight = FuturesUnordered::from_iter([pending().boxed()]);
        Sender {
            runtime: Arc::new(ApplicationRuntime::new(handle)),
            in_flight: Mutex::new(Some(in_flight)),
            has_woken_several_callers: AtomicBool::new(false),
        }
    }

    pub(super) fn spawn_task(self: &Arc<Self>, client: Weak<Client>) {
        let task = SenderTask { client, sender: Arc::clone(self) };
        self.runtime.spawn(poll_fn(move |context| match task.poll(context.waker()) {
            Some(()) => Poll::Pending,
            None => Poll::Ready(()),
        }));
    }

    pub(super) fn expects_more_callers(&self) -> bool {
        self.has_woken_several_callers.load(Relaxed)
    }

    pub(super) fn cancel_batches(&self) {
        let in_flight = lock(&self.in_flight).take();
        drop(in_flight);
    }

    /// Passes `completed` to the engine, and starts the batches that are due.
    pub(super) fn send_batches(
        &self,
        client: &Client,
        mut completed: Vec<CompletedBatch>,
        task_waker: &Waker,
    ) -> Option<()> {
        loop {
            let mut response_count = 0;
            for CompletedBatch(batch, responses) in &completed {
                client.error_logger.log_failures(&batch.operations, responses, client.now());
                response_count += responses.len();
            }
            self.has_woken_several_callers.fetch_or(response_count > 1, Relaxed);
            let batches = self.exchange_batches(client, completed, task_waker)?;
            if batches.is_empty() {
                return Some(());
            }
            let execute = |batch: Batch| {
                let (backend, runtime) = (Arc::clone(&client.backend), Arc::clone(&self.runtime));
                let execution = async move {
                    let responses = backend.execute_batch_on(&batch.operations, &runtime).await;
                    CompletedBatch(batch, responses)
                };
                execution.boxed()
            };
            completed = self.poll_batches(task_waker, batches.into_iter().map(execute))?;
            if completed.is_empty() {
                return Some(());
            }
        }
    }

    fn poll_batches(
        &self,
        task_waker: &Waker,
        new_batches: impl IntoIterator<Item = BoxFuture<'static, CompletedBatch>>,
    ) -> Option<Vec<CompletedBatch>> {
        let mut in_flight = lock(&self.in_flight);
        let in_flight = in_flight.as_mut()?;
        in_flight.extend(new_batches);
        let poll_next = || match in_flight.poll_next_unpin(&mut Context::from_waker(task_waker)) {
            Poll::Ready(batch) => batch,
            Poll::Pending => None,
        };
        Some(self.runtime.run_in_background_context(|| std::iter::from_fn(poll_next).collect()))
    }

    fn exchange_batches(
        &self,
        client: &Client,
        completed: Vec<CompletedBatch>,
        task_waker: &Waker,
    ) -> Option<Vec<Batch>> {
        let mut waker = Some(task_waker.clone());
        let exchange = |State { engine, foreground, .. }: &mut State, now| {
            let state = foreground.find_state(self)?;
            if !completed.is_empty() || state.batches.is_empty() {
                state.stall_deadline = now + STALL_TIMEOUT;
            }
            for CompletedBatch(batch, responses) in completed {
                engine.handle_responses(&state.batches.remove(batch.index), responses);
            }
            let (mut operations, mut batches) = (Vec::new(), Vec::new());
            if engine.count_ready_keys() > 0 {
                engine.poll_operations(&mut operations);
            }
            if !operations.is_empty() {
                for operations in client.backend.split_into_batches(operations) {
                    let operations = Arc::new(operations);
                    batches.push(Batch {
                        index: state.batches.insert(operations.clone()),
                        operations,
                    });
                }
            }
            state.owns_ready_keys = engine.count_ready_keys() > 0;
            if state.batches.is_empty() && !state.owns_ready_keys {
                state.stall_deadline = Timestamp::MAX;
            }
            std::mem::swap(&mut state.waker, &mut waker);
            Some((batches, state.owns_ready_keys))
        };
        let (batches, has_more_keys) = client.update_state(exchange)?;
        if has_more_keys {
            task_waker.wake_by_ref();
        }
        Some(batches)
    }
}

struct SenderTask {
    client: Weak<Client>,
    sender: Arc<Sender>,
}

impl SenderTask {
    fn poll(&self, waker: &Waker) -> Option<()> {
        let client = self.client.upgrade()?;
        let completed = self.sender.poll_batches(waker, [])?;
        // The first of several woken callers wakes this task ahead of the others. After a yield,
        // one batch serves them all.
        if completed.is_empty() && self.sender.has_woken_several_callers.swap(false, Relaxed) {
            waker.wake_by_ref();
            return Some(());
        }
        self.sender.send_batches(&client, completed, waker)
    }
}

impl Drop for SenderTask {
    /// The runtime may be shutting down.
    fn drop(&mut self) {
        if let Some(client) = self.client.upgrade().filter(|client| client.check_process().is_ok())
        {
            client.update_state(|State { engine, foreground, .. }, _| {
                foreground.find_state(&self.sender)?;
                foreground.stop_sender(engine)
            });
        }
    }
}
