//! A backend inside the process: a map of [`LockRecord`]s.

use std::collections::{BTreeSet, HashMap};
use std::future::ready;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use uuid::Uuid;

use super::record::{FencingCounter, LockRecord, OperationContext};
use super::run_record::RunRecord;
use super::{Backend, BackendContext, Capabilities, DEFAULT_RESPONSE_TIMEOUT};
use crate::model::{
    BackendError, BackendErrorKind, BackendEvent, ClientIdentity, Key, Operation, OperationKind,
    Response, Timestamp,
};
use crate::sync::{Mutex, MutexGuard, lock};

#[derive(Default)]
pub(crate) struct RecordStore {
    records: HashMap<Key, LockRecord>,
    /// The expiry of each record, in ms.
    expiries: BTreeSet<(u64, Key)>,
    run_records: HashMap<Key, RunRecord>,
    fencing_counter: FencingCounter,
}

impl RecordStore {
    /// Returns the responses, and the events with the ids of their recipients.
    pub(crate) fn execute_batch(
        &mut self,
        batch: &[Operation],
        client: &ClientIdentity,
        now_micros: u64,
        is_subscribed: &dyn Fn(Uuid) -> bool,
    ) -> (Vec<Response>, Vec<(Uuid, BackendEvent)>) {
        let now_ms = now_micros / 1000;
        self.remove_expired_records(now_ms);
        // Tokens need only increase for each key, so one block serves the whole batch.
        let needs_tokens =
            |it: &Operation| it.kind.is_acquire() && it.get_run_operation().is_none();
        let fencing_tokens = match batch.iter().any(needs_tokens) {
            true => self.fencing_counter.allocate_tokens(now_micros),
            false => (0, 0),
        };
        let mut context =
            OperationContext { now_ms, client, fencing_tokens, is_subscribed, events: Vec::new() };
        let execute = |operation: &Operation| {
            let Some(run_operation) = operation.get_run_operation() else {
                return self.execute(operation, now_micros, &mut context);
            };
            let mut record = self.run_records.remove(&operation.key).unwrap_or_default();
            let response =
                record.apply_operation(operation, run_operation, client, now_ms, |kind| {
                    self.execute(&Operation { kind, ..operation.clone() }, now_micros, &mut context)
                });
            if !record.is_expired(now_ms) {
                self.run_records.insert(operation.key.clone(), record);
            }
            response
        };
        (batch.iter().map(execute).collect(), context.events)
    }

    fn execute(
        &mut self,
        operation: &Operation,
        now_micros: u64,
        context: &mut OperationContext,
    ) -> Response {
        // A claim allocates tokens only if its period is unconsumed.
        if operation.kind.is_acquire() && context.fencing_tokens == (0, 0) {
            context.fencing_tokens = self.fencing_counter.allocate_tokens(now_micros);
        }
        let key = &operation.key;
        let mut record = self.records.remove(key).unwrap_or_default();
        if let Some(expiry_ms) = record.get_expiry_ms() {
            self.expiries.remove(&(expiry_ms, key.clone()));
        }
        let response = record.apply_operation(operation, context);
        if let Some(expiry_ms) = record.get_expiry_ms() {
            self.expiries.insert((expiry_ms, key.clone()));
            self.records.insert(key.clone(), record);
        }
        if let (OperationKind::AdvanceFencingCounter { fencing_token }, Response::Done) =
            (operation.kind, &response)
        {
            self.fencing_counter.advance(fencing_token);
        }
        response
    }

    fn remove_expired_records(&mut self, now_ms: u64) {
        while self.expiries.first().is_some_and(|(expiry_ms, _)| *expiry_ms <= now_ms)
            && let Some((_, key)) = self.expiries.pop_first()
        {
            self.records.remove(&key);
        }
    }
}

fn filter_keys<T>(records: &HashMap<Key, T>, prefix: &str) -> Vec<Key> {
    records.keys().filter(|key| key.starts_with(prefix)).cloned().collect()
}

/// It has a single client, whose engine does all the queueing.
pub(crate) struct MemoryBackend {
    context: BackendContext,
    /// One moment on both clocks. With it, fencing tokens also increase between runs of a program.
    created_at: (Timestamp, Duration),
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    store: RecordStore,
    is_down: bool,
}

impl MemoryBackend {
    pub(crate) fn new(context: &BackendContext) -> MemoryBackend {
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::from_secs(1));
        let created_at = (context.runtime.now(), unix_time);
        MemoryBackend { context: context.clone(), created_at, state: Mutex::default() }
    }

    pub(crate) fn set_outage(&self, is_down: bool) {
        lock(&self.state).is_down = is_down;
    }

    fn lock_unless_down(&self) -> Result<MutexGuard<'_, State>, BackendError> {
        let message = "the in-memory backend is simulating an outage";
        let state = Some(lock(&self.state)).filter(|state| !state.is_down);
        state.ok_or_else(|| BackendError::new(BackendErrorKind::Unreachable, message))
    }
}

impl Backend for MemoryBackend {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            description: "the in-memory backend",
            // It stands in for Redis, so tests see the same events.
            server_name: "Redis",
            supports_application_runtime: false,
            supports_multiple_holders: true,
            waiter_ttl: None,
            supports_watch: false,
            supports_jobs: true,
            response_timeout: DEFAULT_RESPONSE_TIMEOUT,
            is_in_process: true,
        }
    }

    fn execute_batch<'a>(&'a self, batch: &'a [Operation]) -> BoxFuture<'a, Vec<Response>> {
        let responses = self.lock_unless_down().map(|mut state| {
            let (created_at, unix_time) = self.created_at;
            let now_micros = (unix_time + (self.context.runtime.now() - created_at)).as_micros();
            let batch: Vec<_> = batch.iter().map(Operation::without_queueing).collect();
            state
                .store
                .execute_batch(&batch, &self.context.identity, now_micros as u64, &|_| false)
                .0
        });
        ready(responses.unwrap_or_else(|error| vec![Response::Failed(error); batch.len()])).boxed()
    }

    fn check_health(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        ready(self.lock_unless_down().map(drop)).boxed()
    }

    fn list_keys<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        ready(self.lock_unless_down().map(|state| filter_keys(&state.store.records, prefix)))
            .boxed()
    }

    fn list_jobs<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        ready(self.lock_unless_down().map(|state| filter_keys(&state.store.run_records, prefix)))
            .boxed()
    }
}
