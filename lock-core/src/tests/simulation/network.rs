//! A backend that reaches the real script over a network that loses and delays messages.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::executor::{Executor, SimulatedProcess};
use crate::backend::record::WAITER_TTL;
use crate::backend::{Backend, BackendContext, Capabilities, redis};
use crate::model::{BackendError, BackendErrorKind, Key, Operation, Response};
use crate::tests::lua_server::{LuaServer, ScriptRequest};
use crate::tests::{EPOCH_MICROS, RESPONSE_TIMEOUT, ms};

#[derive(Clone)]
pub(super) struct Network {
    pub(super) executor: Executor,
    /// Messages are lost and delayed until this time.
    pub(super) faults_end: Duration,
}

impl Network {
    fn inject_fault(&self, one_in: u32) -> bool {
        self.executor.now() < self.faults_end
            && self.executor.with_rng(|rng| rng.u32(..one_in) == 0)
    }

    fn sample_arrival_time(&self) -> Duration {
        let max_micros = if self.inject_fault(15) { 900_000 } else { 400 };
        self.executor.now()
            + Duration::from_micros(self.executor.with_rng(|rng| rng.u64(50..max_micros)))
    }
}

pub(super) struct SimulatedServer {
    lua: LuaServer,
    clock_offset: Duration,
    pub(super) clients: HashMap<Uuid, BackendContext>,
    pub(super) call_count: usize,
    pub(super) peak_entry_count: usize,
}

impl SimulatedServer {
    pub(super) fn new(clock_offset: Duration) -> SimulatedServer {
        SimulatedServer {
            lua: LuaServer::new(),
            clock_offset,
            clients: HashMap::new(),
            call_count: 0,
            peak_entry_count: 0,
        }
    }

    pub(super) fn get_max_entry_count(&self, now: Duration) -> usize {
        self.lua.get_max_entry_count(self.convert_to_micros(now))
    }

    fn convert_to_micros(&self, time: Duration) -> u64 {
        EPOCH_MICROS + (time + self.clock_offset).as_micros() as u64
    }
}

#[derive(Clone)]
pub(super) struct SimulatedBackend {
    pub(super) network: Network,
    pub(super) server: Arc<Mutex<SimulatedServer>>,
    pub(super) process: Arc<SimulatedProcess>,
    pub(super) context: BackendContext,
    /// When the previous request arrives: a connection delivers in order.
    pub(super) last_arrival: Arc<Mutex<Duration>>,
}

impl SimulatedBackend {
    fn execute_on_server(&self, batch: &[Operation]) -> Vec<Response> {
        let (executor, mut server) = (&self.network.executor, self.server.lock().unwrap());
        let deadline =
            self.process.convert_to_virtual_time(batch[0].metadata.sent_at + RESPONSE_TIMEOUT);
        let (responses, events) = server.lua.execute(ScriptRequest {
            client: &self.context.identity,
            batch,
            now_micros: server.convert_to_micros(executor.now()),
            deadline_micros: server.convert_to_micros(deadline),
            is_subscribed: true,
        });
        for error in responses.iter().filter_map(Response::as_error) {
            assert!(deadline < executor.now(), "the script failed: {error:?}");
        }
        server.call_count += 1;
        server.peak_entry_count =
            server.peak_entry_count.max(server.get_max_entry_count(executor.now()));
        let mut events = events;
        // Lua publishes in the order of a hash table.
        events.sort_by_key(|event| format!("{event:?}"));
        for (recipient, event) in events.into_iter().filter(|_| !self.network.inject_fault(10)) {
            let delay = if self.network.inject_fault(10) { ms(2500) } else { ms(0) };
            let arrival = executor.sleep_until(self.network.sample_arrival_time() + delay);
            let recipient = server.clients[&recipient].clone();
            executor.spawn(Vec::new(), async move {
                arrival.await;
                recipient.send_event(event);
            });
        }
        responses
    }

    async fn send_batch(&self, batch: &[Operation]) -> Vec<Response> {
        let (network, executor) = (&self.network, &self.network.executor);
        let (mut arrival, mut failure) =
            (network.sample_arrival_time(), (BackendErrorKind::Unreachable, RESPONSE_TIMEOUT));
        let is_reply_lost = network.inject_fault(12);
        if is_reply_lost {
            // The request may still arrive, before the client sees the failure or long after.
            arrival += ms([0, 5, 300, 1500, 4000][executor.with_rng(|rng| rng.usize(..5))]);
            if network.inject_fault(2) {
                failure = (BackendErrorKind::Interrupted, ms(1));
            }
        } else if network.faults_end <= executor.now() {
            let mut last_arrival = self.last_arrival.lock().unwrap();
            arrival = arrival.max(*last_arrival + Duration::from_micros(30));
            *last_arrival = arrival;
        }
        let (sender, reply) = oneshot::channel();
        if !(is_reply_lost && network.inject_fault(4)) {
            let (backend, batch) = (self.clone(), batch.to_vec());
            executor.spawn(Vec::new(), async move {
                backend.network.executor.sleep_until(arrival).await;
                let calls = batch.chunk_by(redis::script::can_share_call);
                let responses: Vec<_> =
                    calls.flat_map(|call| backend.execute_on_server(call)).collect();
                backend.network.executor.sleep_until(backend.network.sample_arrival_time()).await;
                drop(sender.send(responses));
            });
        }
        tokio::select! {
            biased;
            Ok(responses) = reply, if !is_reply_lost => responses,
            () = executor.sleep_until(executor.now() + failure.1) => {
                vec![Response::Failed(BackendError::new(failure.0, "injected").into_indeterminate()); batch.len()]
            }
        }
    }
}

impl Backend for SimulatedBackend {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            description: "the simulation",
            server_name: "Redis",
            supports_application_runtime: false,
            supports_multiple_holders: true,
            waiter_ttl: Some(WAITER_TTL),
            supports_watch: false,
            supports_jobs: true,
            response_timeout: RESPONSE_TIMEOUT,
            is_in_process: false,
        }
    }

    fn split_into_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        redis::batches::split_into_batches(operations, |_| None)
    }

    fn execute_batch<'a>(&'a self, batch: &'a [Operation]) -> BoxFuture<'a, Vec<Response>> {
        Box::pin(self.send_batch(batch))
    }

    fn check_health(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        unreachable!("simulated clients connect lazily")
    }

    fn list_keys<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        unreachable!("simulated calls only acquire and release")
    }
}
