//! Sends the operations of a busy client from its callers' tokio runtime. That saves two thread
//! switches for each round trip, which cost as much as a round trip within a data center.
//!
//! Nothing depends on that runtime. If its *sender* task makes no progress for `STALL_TIMEOUT`, the
//! driver treats the sender's batches as lost replies, and continues on the background thread.

mod sender;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use slab::Slab;
use tokio::runtime::Handle;

use self::sender::Sender;
use super::Client;
use crate::engine::Engine;
use crate::model::{BackendError, BackendErrorKind, Operation, Response, Timestamp};

const STALL_TIMEOUT: Duration = Duration::from_millis(100);

/// How long a client stays on the background thread after a stall.
const STALL_BACKOFF: Duration = Duration::from_secs(10);

/// A sender needs a connection of its own, so it starts only after this many requests in a series.
const MIN_REQUEST_COUNT: u32 = 64;

/// Ends a series, before a server or a NAT would close the sender's idle connection.
const MAX_REQUEST_GAP: Duration = Duration::from_secs(5);

/// At a longer round-trip time, the thread switches are negligible, and a response looks like a stall.
const MAX_RTT: Duration = Duration::from_millis(20);

/// Which thread may send the operations of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dispatch {
    /// The caller may block its thread next.
    Background,
    /// The caller is a future, and awaits the result.
    Foreground,
    /// The caller is a future, and continues. Its next command can share the batch.
    ForegroundDeferred,
}

#[derive(Default)]
pub(super) struct Foreground {
    sender: Option<SenderState>,
    request_count: u32,
    last_request_at: Timestamp,
    disabled_until: Timestamp,
}

struct SenderState {
    sender: Arc<Sender>,
    /// Set while the task sleeps.
    waker: Option<Waker>,
    /// The driver leaves the engine's ready keys to the sender.
    owns_ready_keys: bool,
    batches: Slab<Arc<Vec<Operation>>>,
    /// `MAX` while the sender has no work.
    stall_deadline: Timestamp,
}

/// A sender that no longer has operations. Dropping it, outside the client's mutex, ends its task.
pub(super) struct StoppedSender(SenderState);

impl Drop for StoppedSender {
    fn drop(&mut self) {
        self.0.sender.cancel_batches();
        self.0.waker.take().into_iter().for_each(Waker::wake);
    }
}

/// What a caller must do after it has unlocked the client's mutex.
pub(super) enum SenderAction {
    Start(Arc<Sender>),
    /// With the waker of the sender's task.
    Send(Arc<Sender>, Waker),
    Wake(Waker),
    Stop(#[expect(dead_code, reason = "dropping it is the action")] StoppedSender),
}

impl SenderAction {
    pub(super) fn perform(self, client: &Client) {
        match self {
            SenderAction::Start(sender) => sender.spawn_task(client.weak_self.clone()),
            SenderAction::Send(sender, waker) => {
                _ = sender.send_batches(client, Vec::new(), &waker)
            }
            SenderAction::Wake(waker) => waker.wake(),
            SenderAction::Stop(_) => {}
        }
    }
}

impl Foreground {
    /// After a command. `caller_runtime` is `None` for `Dispatch::Background`.
    pub(super) fn dispatch_ready_keys(
        &mut self,
        dispatch: Dispatch,
        caller_runtime: Option<&Handle>,
        engine: &mut Engine,
        now: Timestamp,
    ) -> Option<SenderAction> {
        if engine.count_ready_keys() == 0 {
            return None;
        }
        self.disown_ready_keys();
        let handle = caller_runtime.filter(|_| engine.get_rtt() < MAX_RTT)?;
        if self.sender.as_ref().is_some_and(|state| state.sender.runtime.id != handle.id()) {
            // Another runtime can have the sender once its own has stopped using it.
            let is_idle = now - self.last_request_at > MAX_REQUEST_GAP;
            return is_idle.then(|| self.stop_sender(engine).map(SenderAction::Stop))?;
        }
        if now - std::mem::replace(&mut self.last_request_at, now) > MAX_REQUEST_GAP {
            return self.stop_sender(engine).map(SenderAction::Stop);
        }
        let Some(state) = &mut self.sender else {
            self.request_count = self.request_count.saturating_add(1);
            let is_due = self.request_count >= MIN_REQUEST_COUNT && self.disabled_until <= now;
            return is_due.then(|| self.start_sender(handle));
        };
        state.owns_ready_keys = true;
        state.stall_deadline = state.stall_deadline.min(now + STALL_TIMEOUT);
        // A lone caller sends its own request. Through the task, the chain of wakeups would be long
        // enough for tokio to wake another worker.
        let is_alone = state.batches.is_empty() && !state.sender.expects_more_callers();
        if dispatch == Dispatch::Foreground && is_alone {
            return Some(SenderAction::Send(Arc::clone(&state.sender), state.waker.clone()?));
        }
        state.waker.take().map(SenderAction::Wake)
    }

    fn start_sender(&mut self, handle: &Handle) -> SenderAction {
        let sender = Arc::new(Sender::new(handle.clone()));
        self.sender = Some(SenderState {
            sender: Arc::clone(&sender),
            waker: None,
            owns_ready_keys: false,
            batches: Slab::new(),
            stall_deadline: Timestamp::MAX,
        });
        SenderAction::Start(sender)
    }

    pub(super) fn owns_ready_keys(&self) -> bool {
        self.sender.as_ref().is_some_and(|state| state.owns_ready_keys)
    }

    pub(super) fn disown_ready_keys(&mut self) {
        self.sender.iter_mut().for_each(|state| state.owns_ready_keys = false);
    }

    pub(super) fn get_stall_deadline(&self) -> Timestamp {
        self.sender.as_ref().map_or(Timestamp::MAX, |state| state.stall_deadline)
    }

    pub(super) fn stop_stalled_sender(
        &mut self,
        engine: &mut Engine,
        now: Timestamp,
    ) -> Option<StoppedSender> {
        if now < self.get_stall_deadline() {
            return None;
        }
        self.disabled_until = now + STALL_BACKOFF;
        self.stop_sender(engine)
    }

    /// The engine repeats the sender's operations immediately, as after a broken connection.
    pub(super) fn stop_sender(&mut self, engine: &mut Engine) -> Option<StoppedSender> {
        self.request_count = 0;
        let mut state = self.sender.take()?;
        let message = "the application's runtime did not deliver a response";
        let error = BackendError::new(BackendErrorKind::Interrupted, message).into_indeterminate();
        for batch in state.batches.drain() {
            engine.handle_responses(&batch, vec![Response::Failed(error.clone()); batch.len()]);
        }
        Some(StoppedSender(state))
    }

    fn find_state(&mut self, sender: &Sender) -> Option<&mut SenderState> {
        self.sender.as_mut().filter(|state| std::ptr::eq(&*state.sender, sender))
    }
}
