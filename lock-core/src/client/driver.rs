//! The task that connects a client's engine to its backend and its timer.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;

use super::Client;
use crate::model::{BackendEvent, Operation, Response, Timestamp};

/// Each poll makes one pass, and then yields so that the backend's own tasks can run.
pub(super) async fn run_driver(
    client: Arc<Client>,
    mut event_receiver: mpsc::UnboundedReceiver<BackendEvent>,
) {
    let execute = async |batch: Vec<Operation>| {
        let responses = client.backend.execute_batch(&batch).await;
        client.error_logger.log_failures(&batch, &responses, client.now());
        (batch, responses)
    };
    let mut in_flight = FuturesUnordered::new();
    let (mut timer, mut timer_deadline) = (pending().boxed(), Timestamp::MAX);
    let mut completed: Vec<(Vec<Operation>, Vec<Response>)> = Vec::new();
    let mut events = Vec::new();
    poll_fn(|context| {
        while let Poll::Ready(Some(batch)) = in_flight.poll_next_unpin(context) {
            completed.push(batch);
        }
        while let Poll::Ready(Some(event)) = event_receiver.poll_recv(context) {
            events.push(event);
        }

        let (mut operations, mut waker) = (Vec::new(), Some(context.waker().clone()));
        let mut stopped_sender = None;
        let (deadline, now, is_finished) = client.update_state(|state, now| {
            state.foreground.disown_ready_keys();
            stopped_sender = state.foreground.stop_stalled_sender(&mut state.engine, now);
            for (batch, responses) in completed.drain(..) {
                state.batch_policy.record_response(batch.len());
                state.engine.handle_responses(&batch, responses);
            }
            events.drain(..).for_each(|event| state.engine.handle_event(event));
            if state.get_driver_deadline() <= now {
                state.engine.poll_operations(&mut operations);
                state.batch_policy.record_send(operations.len(), now);
            }
            let deadline = state.get_driver_deadline();
            state.sleeping_driver = waker.take().map(|waker| (waker, deadline.min(timer_deadline)));
            if state.is_finished() && stopped_sender.is_none() {
                stopped_sender = state.foreground.stop_sender(&mut state.engine);
            }
            (deadline, now, state.is_finished())
        });
        drop(stopped_sender);
        if is_finished {
            return Poll::Ready(());
        }

        // The timer only moves earlier, because most deadlines are cancelled long before they expire.
        if now < deadline && deadline < timer_deadline {
            (timer, timer_deadline) = (client.runtime.sleep_until(deadline), deadline);
        }
        let has_timer_fired = timer.poll_unpin(context).is_ready();
        if has_timer_fired {
            (timer, timer_deadline) = (pending().boxed(), Timestamp::MAX);
        }
        if has_timer_fired || deadline <= now || !operations.is_empty() {
            context.waker().wake_by_ref();
        }
        if !operations.is_empty() {
            in_flight
                .extend(client.backend.split_into_batches(operations).into_iter().map(&execute));
        }
        Poll::Pending
    })
    .await;
}
