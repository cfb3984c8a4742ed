//! The sans-I/O state machine: local queues, leases, retries and every deadline.
//!
//! It never reads a clock, spawns or sleeps. Its owner sets the time, passes in commands, responses
//! and events (`handle_*`), and takes out operations, wakeups and the next deadline (`poll_*`).
//!
//! Calls queue locally in one [`KeyState`] for each key, and one backend entry represents them all:
//!
//! ```text
//!      Acquire                   grant               last holder releases             Release
//! --------------> PendingAcquire ------> HeldLease ----------------------> PendingRelease ------>
//!                       |                                                        ^
//!                       +---------------- last waiter cancels -------------------+
//! ```
//!
//! A lease passes from one local call to the next until its *time slice* ends. Then its `Release`
//! and a new `Acquire` are sent together.
//!
//! The calls that re-enter one acquisition have a `KeyState` of their own, which grants without the
//! backend. They get the same ordering, timeouts and stall detection as any other call.

mod acquisition;
mod command;
mod held_lease;
mod key_state;
mod min_hold;
mod pending_acquire;
mod pending_release;
mod release_waiters;
mod responses;
pub(crate) mod timing;
mod wait_queue;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hashbrown::HashTable;
use slab::Slab;
use tokio::sync::oneshot;

use self::acquisition::NO_INDEX;
pub(crate) use self::acquisition::{Acquisition, AcquisitionRequest, GrantStatus};
pub(crate) use self::command::{Command, LockOptions, LossReason, ReleaseReason, Wakeups};
use self::key_state::{KeyState, Ownership};
use self::release_waiters::ReleaseWaiter;
use crate::model::{
    BackendEvent, ErrorKind, LockError, Operation, ProcessIdentity, Response, Timestamp,
};

/// Bounds the time for which one [`Engine::poll_operations`] blocks callers and responses.
const MAX_KEYS_PER_POLL: usize = 512;

/// An empty engine frees its memory if it has capacity for more keys than this.
const MAX_IDLE_CAPACITY: usize = 4096;

#[derive(Debug)]
pub(crate) struct EngineConfig {
    pub(crate) response_timeout: Duration,
    /// How long the backend keeps a queue position, or `None` if it has no queue.
    pub(crate) waiter_ttl: Option<Duration>,
    pub(crate) supports_watch: bool,
    pub(crate) process: ProcessIdentity,
}

/// What all key states share.
#[derive(Debug)]
struct Context {
    config: EngineConfig,
    now: Timestamp,
    sequence_number: u64,
    /// Above the id of every acquisition so far.
    acquisition_id_limit: u64,
    /// The round-trip time of a batch that does not queue. Zero until the first response.
    rtt: Duration,
    wakeups: Wakeups,
}

#[derive(Debug)]
pub(crate) struct Engine {
    states: Slab<KeyState>,
    /// Each state stores the hash of its key, so that a key is hashed once and stored once.
    indices_by_key: HashTable<usize>,
    hasher: RandomState,
    /// The states to poll next. An index may refer to a state that has since been removed.
    ready_indices: VecDeque<usize>,
    timers: BTreeSet<(Timestamp, usize)>,
    is_shut_down: bool,
    /// In order of their deadlines.
    shutdown_waiters: Vec<(Timestamp, oneshot::Sender<()>)>,
    sleepers: BTreeMap<Timestamp, Vec<oneshot::Sender<()>>>,
    context: Context,
}

impl Engine {
    pub(crate) fn new(config: EngineConfig) -> Engine {
        Engine {
            states: Slab::new(),
            indices_by_key: HashTable::new(),
            hasher: RandomState::new(),
            ready_indices: VecDeque::new(),
            timers: BTreeSet::new(),
            is_shut_down: false,
            shutdown_waiters: Vec::new(),
            sleepers: BTreeMap::new(),
            context: Context {
                config,
                now: Timestamp::MIN,
                sequence_number: 0,
                acquisition_id_limit: 0,
                rtt: Duration::ZERO,
                wakeups: Wakeups::default(),
            },
        }
    }

    /// Sets the time for the method calls that follow.
    pub(crate) fn set_time(&mut self, now: Timestamp) {
        self.context.now = now;
    }

    pub(crate) fn handle_command(&mut self, command: Command) {
        let (now, response_timeout) = (self.context.now, self.context.config.response_timeout);
        match command {
            Command::Acquire(acquisition) => self.enqueue(acquisition),
            Command::Requeue(acquisition) => {
                if acquisition.resume_waiting(now + response_timeout) {
                    self.enqueue(acquisition);
                }
            }
            Command::ReserveMinHold { acquisition, until, response_deadline } => {
                self.update_lease(acquisition.get_root(), |lease, context| {
                    lease.reserve_min_hold(&acquisition, until, response_deadline, context);
                });
            }
            Command::StartHoldTimers { acquisition, min_hold_deadline } => {
                let (root, deadline) =
                    (acquisition.get_root(), acquisition.get_max_hold_deadline());
                self.update_lease(&acquisition, |lease, _| lease.schedule_holder_check(deadline));
                if let Some(until) = min_hold_deadline {
                    self.update_lease(root, |lease, _| lease.start_min_hold(root.id, until));
                }
            }
            Command::Release { acquisition, reason, response_deadline } => {
                let deadline = response_deadline.min(now + response_timeout);
                let waiter = ReleaseWaiter::new(Arc::clone(&acquisition), deadline);
                self.release(&acquisition, reason, Some(waiter));
            }
            Command::Sleep(duration, sender) => {
                self.sleepers.entry(now + duration).or_default().push(sender)
            }
            Command::Shutdown(sender) => {
                self.is_shut_down = true;
                self.shutdown_waiters.push((now + timing::GRACE_PERIOD + response_timeout, sender));
                self.update_all(KeyState::shut_down);
            }
        }
    }

    /// Takes the responses to one batch.
    pub(crate) fn handle_responses(&mut self, batch: &[Operation], responses: Vec<Response>) {
        if let (Some(operation), Some(Response::Done | Response::Granted(_))) =
            (batch.first(), responses.first())
        {
            self.update_rtt(self.context.now - operation.metadata.sent_at, batch.len());
        }
        self.context.wakeups.wakers.reserve(batch.len());
        for (operation, response) in batch.iter().zip(responses) {
            self.handle_response(operation, response);
        }
    }

    pub(crate) fn handle_event(&mut self, event: BackendEvent) {
        match event {
            BackendEvent::Handoff { key, entry_id, grant } => {
                self.update_key(&key, |state, _| state.handle_handoff(entry_id, grant));
            }
            BackendEvent::ForceReleased { key, entry_id } => {
                self.update_key(&key, |state, context| {
                    state.handle_force_release(entry_id, context)
                });
            }
            BackendEvent::Changed { key } => {
                self.update_key(&key, |state, _| state.handle_change())
            }
            BackendEvent::EarlyResponse(operation, response) => {
                self.handle_response(&operation, response)
            }
            BackendEvent::Reconnected => self.update_all(KeyState::handle_reconnection),
        }
    }

    /// Fires expired timers and appends the operations that are due. Those of one key are adjacent,
    /// and must execute in the order given.
    pub(crate) fn poll_operations(&mut self, operations: &mut Vec<Operation>) {
        self.context.sequence_number += 1;
        while let Some(&(deadline, index)) = self.timers.first()
            && deadline <= self.context.now
        {
            self.timers.pop_first();
            self.states[index].timer_deadline = Timestamp::MAX;
            self.mark_ready(index);
        }
        let key_count = self.ready_indices.len().min(MAX_KEYS_PER_POLL);
        operations.reserve(key_count);
        for _ in 0..key_count {
            let Some(index) = self.ready_indices.pop_front() else { break };
            if let Some(state) = self.states.get_mut(index).filter(|state| state.is_ready) {
                state.is_ready = false;
                state.poll_operations(index, operations, &mut self.context);
                self.reschedule(index, None);
            }
        }
    }

    /// When the engine must next be polled.
    pub(crate) fn poll_timeout(&self) -> Timestamp {
        if !self.ready_indices.is_empty() {
            return Timestamp::MIN;
        }
        self.get_timer_deadline()
    }

    /// Like [`poll_timeout`](Self::poll_timeout), without the keys that are ready now.
    pub(crate) fn get_timer_deadline(&self) -> Timestamp {
        let timer_deadline = self.timers.first().map_or(Timestamp::MAX, |(deadline, _)| *deadline);
        let shutdown_deadlines = self.shutdown_waiters.iter().map(|(deadline, _)| deadline);
        shutdown_deadlines
            .chain(self.sleepers.keys().next())
            .copied()
            .fold(timer_deadline, Ord::min)
    }

    pub(crate) fn poll_wakeups(&mut self) -> Wakeups {
        let mut wakeups = std::mem::take(&mut self.context.wakeups);
        let (is_empty, now) = (self.is_empty(), self.context.now);
        let completed =
            self.shutdown_waiters.extract_if(.., |(deadline, _)| is_empty || *deadline <= now);
        wakeups.completed_waits.extend(completed.map(|(_, sender)| sender));
        while let Some(due) =
            self.sleepers.first_entry().filter(|it| self.is_shut_down || *it.key() <= now)
        {
            wakeups.completed_waits.extend(due.remove());
        }
        wakeups
    }

    /// Whether [`poll_operations`](Self::poll_operations) has work at the current time.
    pub(crate) fn has_due_work(&self) -> bool {
        let has_expired_timer = |(deadline, _): &(Timestamp, usize)| *deadline <= self.context.now;
        !self.ready_indices.is_empty() || self.timers.first().is_some_and(has_expired_timer)
    }

    pub(crate) fn check_running(&self, key: &str) -> Result<(), LockError> {
        if self.is_shut_down { Err(build_shutdown_error(key)) } else { Ok(()) }
    }

    pub(crate) fn count_ready_keys(&self) -> usize {
        self.ready_indices.len()
    }

    pub(crate) fn count_waiters(&self, key: &str) -> usize {
        let index = self.find_index(self.hasher.hash_one(key), key);
        index.map_or(0, |index| self.states[index].wait_queue.waiters.len())
    }

    pub(crate) fn get_rtt(&self) -> Duration {
        self.context.rtt
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    fn enqueue(&mut self, acquisition: Arc<Acquisition>) {
        let status = self.check_running(&acquisition.key);
        let context = &mut self.context;
        context.acquisition_id_limit = context.acquisition_id_limit.max(acquisition.id + 1);
        let key = &acquisition.key;
        if let Err(error) = status {
            return acquisition.fail(error, context);
        }
        let index = if let Some(parent) = &acquisition.parent {
            if parent.reentry_index.load(SeqCst) == NO_INDEX {
                let ownership = Ownership::Reentrant { parent: parent.clone(), is_released: false };
                let index = self.states.insert(KeyState::new(key.clone(), ownership));
                parent.reentry_index.store(index, SeqCst);
            }
            parent.reentry_index.load(SeqCst)
        } else {
            let hash = self.hasher.hash_one(&**key);
            self.find_index(hash, key).unwrap_or_else(|| {
                let index =
                    self.states.insert(KeyState::new(key.clone(), Ownership::Direct { hash }));
                self.indices_by_key
                    .insert_unique(hash, index, |&index| self.states[index].get_hash());
                index
            })
        };
        acquisition.state_index.store(index, SeqCst);
        self.update(index, |state, context| state.enqueue(acquisition, context));
    }

    /// `waiter` is completed once other clients can acquire whatever this frees.
    fn release(
        &mut self,
        acquisition: &Arc<Acquisition>,
        reason: ReleaseReason,
        mut waiter: Option<ReleaseWaiter>,
    ) {
        let index = acquisition.state_index.load(SeqCst);
        if let Some(reentry) = self.states.get_mut(acquisition.reentry_index.load(SeqCst))
            && let Ownership::Reentrant { is_released, .. } = &mut reentry.ownership
        {
            // It keeps the lock, and its `max_hold`, until the last re-entrant call has ended.
            *is_released = true;
        } else if let Some(state) = self.states.get_mut(index) {
            state.release(acquisition, reason, &mut waiter, &mut self.context);
            return self.reschedule(index, waiter);
        }
        if let Some(waiter) = waiter {
            waiter.complete(Ok(()), &mut self.context);
        }
    }

    fn handle_response(&mut self, operation: &Operation, response: Response) {
        let index = operation.metadata.state_index;
        // A late renewal response can find its index reused for another key.
        if self.states.get(index).is_some_and(|state| state.key == operation.key) {
            self.update(index, |state, context| {
                state.handle_response(operation, response, context)
            });
        }
    }

    /// Falls immediately. Rises slowly, and only for small batches, since a large one queues.
    fn update_rtt(&mut self, sample: Duration, batch_size: usize) {
        let rtt = &mut self.context.rtt;
        if sample < *rtt || rtt.is_zero() {
            *rtt = sample;
        } else {
            *rtt += (sample - *rtt) / if batch_size <= 2 { 8 } else { 1024 };
        }
    }

    fn find_index(&self, hash: u64, key: &str) -> Option<usize> {
        self.indices_by_key.find(hash, |&index| *self.states[index].key == *key).copied()
    }

    fn update(&mut self, index: usize, change: impl FnOnce(&mut KeyState, &mut Context)) {
        if let Some(state) = self.states.get_mut(index) {
            change(state, &mut self.context);
            state.advance(&mut self.context);
            self.reschedule(index, None);
        }
    }

    fn update_lease(
        &mut self,
        holder: &Acquisition,
        change: impl FnOnce(&mut held_lease::HeldLease, &mut Context),
    ) {
        self.update(holder.state_index.load(SeqCst), |state, context| {
            if let Some((lease, _)) = state.find_holder(holder.id) {
                change(lease, context);
            }
        });
    }

    fn update_key(&mut self, key: &str, change: impl FnOnce(&mut KeyState, &mut Context)) {
        if let Some(index) = self.find_index(self.hasher.hash_one(key), key) {
            self.update(index, change);
        }
    }

    fn update_all(&mut self, mut change: impl FnMut(&mut KeyState, &mut Context)) {
        let indices: Vec<usize> = self.states.iter().map(|(index, _)| index).collect();
        for index in indices {
            self.update(index, &mut change);
        }
    }

    fn mark_ready(&mut self, index: usize) {
        if !std::mem::replace(&mut self.states[index].is_ready, true) {
            self.ready_indices.push_back(index);
        }
    }

    /// Removes an empty state, or moves its timer earlier. A timer that fires early is harmless.
    ///
    /// Removing a re-entrant state may release its parent, which then inherits `release_waiter`.
    fn reschedule(&mut self, index: usize, release_waiter: Option<ReleaseWaiter>) {
        let state = &mut self.states[index];
        let deadline = state.get_next_deadline();
        if state.is_empty() {
            if let Some(parent) = self.remove_state(index) {
                return self.release(&parent, ReleaseReason::Aborted, release_waiter);
            }
        } else if deadline <= self.context.now {
            self.mark_ready(index);
        } else if deadline < state.timer_deadline {
            self.timers.remove(&(std::mem::replace(&mut state.timer_deadline, deadline), index));
            self.timers.insert((deadline, index));
        }
        if let Some(waiter) = release_waiter {
            waiter.complete(Ok(()), &mut self.context);
        }
    }

    /// Returns the parent of a re-entrant state, if its release was deferred until now.
    fn remove_state(&mut self, index: usize) -> Option<Arc<Acquisition>> {
        let state = self.states.remove(index);
        self.timers.remove(&(state.timer_deadline, index));
        if self.states.is_empty() && self.states.capacity() > MAX_IDLE_CAPACITY {
            (self.states, self.indices_by_key, self.ready_indices) = Default::default();
        }
        match state.ownership {
            Ownership::Direct { hash } => {
                if let Ok(entry) = self.indices_by_key.find_entry(hash, |&other| other == index) {
                    entry.remove();
                }
                None
            }
            Ownership::Reentrant { parent, is_released } => {
                parent.reentry_index.store(NO_INDEX, SeqCst);
                is_released.then_some(parent)
            }
        }
    }

    #[cfg(test)]
    pub(crate) fn get_capacity(&self) -> usize {
        self.states.capacity()
    }
}

fn build_shutdown_error(key: &str) -> LockError {
    LockError::new(ErrorKind::Unavailable, key, "the client was shut down")
}
