//! Checks the code that crosses threads under shuttle's random schedules.
//!
//! The client and the engine are compiled again here, against shuttle's mutex and atomics.

#![allow(dead_code, unreachable_pub, unused_imports, reason = "the API is not included")]

#[path = "../src/client/mod.rs"]
mod client;
#[path = "../src/engine/mod.rs"]
mod engine;
#[path = "../src/model/mod.rs"]
mod model;
#[path = "../src/runtime/mod.rs"]
mod runtime;
#[path = "../src/telemetry.rs"]
mod telemetry;

#[path = "../src/backend"]
mod backend {
    mod activity;
    mod contract;
    pub(crate) mod memory;
    pub(crate) mod record;
    mod run_record;

    pub(crate) use activity::*;
    pub(crate) use contract::*;
}

mod sync {
    pub(crate) use shuttle::sync::atomic::{AtomicU64, AtomicUsize};
    pub(crate) use shuttle::sync::{Mutex, MutexGuard};

    pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_all};
use shuttle::future::{JoinHandle, block_on, yield_now};
use shuttle::scheduler::RandomScheduler;
use shuttle::{Config, Runner, thread};

use crate::backend::memory::MemoryBackend;
use crate::backend::{Backend, BackendContext, Capabilities};
use crate::client::{AcquireCall, Acquisitions, CallOptions, Client, ClientHandle, Dispatch};
use crate::engine::ReleaseReason;
use crate::model::{
    BackendError, BackendEvent, ClientIdentity, Key, Mode, Operation, Response, Timestamp,
};
use crate::runtime::Runtime;

const LEASE: Duration = Duration::from_secs(30);

/// Its timers never fire, so a lost wakeup is a deadlock, which shuttle reports.
#[derive(Default)]
struct ShuttleRuntime {
    elapsed_secs: AtomicU64,
    driver: std::sync::Mutex<Option<JoinHandle<()>>>,
}

impl Runtime for ShuttleRuntime {
    fn now(&self) -> Timestamp {
        Timestamp::from_nanos(1) + Duration::from_secs(self.elapsed_secs.load(SeqCst))
    }

    fn sleep_until(&self, _: Timestamp) -> BoxFuture<'static, ()> {
        pending().boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        let driver = shuttle::future::spawn(task);
        *self.driver.lock().unwrap() = Some(driver);
    }
}

/// The in-memory backend as a remote one, so that the driver executes all operations.
struct RemoteBackend(MemoryBackend);

impl Backend for RemoteBackend {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities { is_in_process: false, ..self.0.get_capabilities() }
    }

    fn execute_batch<'a>(&'a self, batch: &'a [Operation]) -> BoxFuture<'a, Vec<Response>> {
        yield_now().then(|()| self.0.execute_batch(batch)).boxed()
    }

    fn check_health(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        self.0.check_health()
    }

    fn list_keys<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        self.0.list_keys(prefix)
    }
}

/// Runs `test` under many schedules, with both kinds of backend. Afterwards no lock may remain, and
/// the driver must exit.
fn check_schedules(test: fn(&Arc<ClientHandle>, &ShuttleRuntime)) {
    for is_remote in [false, true] {
        let mut config = Config::new();
        (config.silence_warnings, config.stack_size) = (true, 1 << 20);
        Runner::new(RandomScheduler::new_from_seed(1, 500), config).run(move || {
            let runtime = Arc::new(ShuttleRuntime::default());
            let (context, events) =
                BackendContext::new(ClientIdentity::generate(), runtime.clone());
            let memory = MemoryBackend::new(&context);
            let backend: Arc<dyn Backend> =
                if is_remote { Arc::new(RemoteBackend(memory)) } else { Arc::new(memory) };
            test(&Arc::new(ClientHandle::start(backend.clone(), context, events)), &runtime);
            let driver = runtime.driver.lock().unwrap().take().unwrap();
            block_on(driver).unwrap();
            assert_eq!(block_on(backend.list_keys("")).unwrap(), []);
        });
    }
}

async fn acquire(client: &Client, names: &[&str]) -> Acquisitions {
    let keys: Vec<Key> = names.iter().map(|&name| name.into()).collect();
    let options = CallOptions {
        mode: Mode::Exclusive,
        lease: LEASE,
        max_wait: Duration::MAX,
        min_hold: Duration::ZERO,
        max_hold: Duration::MAX,
        extension: None,
    };
    AcquireCall::new(client, &keys, options, Dispatch::Background, |_, _| None, client.now())
        .run()
        .await
        .unwrap()
}

fn release(client: &Client, acquisitions: &Acquisitions) {
    let releases = acquisitions.iter().map(|acquisition| (acquisition, ReleaseReason::Completed));
    client.release(releases, Dispatch::Background);
    drop(block_on(client.wait_for_release(acquisitions)));
}

fn spawn_with_client(
    client: &Arc<ClientHandle>,
    run: impl FnOnce(&Client) + Send + 'static,
) -> thread::JoinHandle<()> {
    let client = client.clone();
    thread::spawn(move || run(&client))
}

#[test]
fn concurrent_calls_exclude_each_other_and_miss_no_wakeup() {
    check_schedules(|client, _| {
        let holder_count = Arc::new(AtomicUsize::new(0));
        let threads = [&["a"][..], &["a"], &["a", "b"]].map(|keys| {
            let holder_count = holder_count.clone();
            spawn_with_client(client, move |client| {
                let acquisitions = block_on(acquire(client, keys));
                assert_eq!(holder_count.fetch_add(1, SeqCst), 0);
                thread::yield_now();
                holder_count.fetch_sub(1, SeqCst);
                release(client, &acquisitions);
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn cancellation_that_races_with_a_grant_leaves_nothing() {
    check_schedules(|client, _| {
        let held = block_on(acquire(client, &["a"]));
        let cancelled = spawn_with_client(client, |client| {
            acquire(client, &["a"])
                .now_or_never()
                .inspect(|acquisitions| release(client, acquisitions));
        });
        let waiter =
            spawn_with_client(client, |client| release(client, &block_on(acquire(client, &["a"]))));
        release(client, &held);
        [cancelled, waiter].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn watcher_misses_no_revocation() {
    check_schedules(|client, _| {
        let held = block_on(acquire(client, &["a"]));
        let acquisition = held[0].clone();
        let watcher = spawn_with_client(client, move |client| {
            let revoked = select_all(acquisition.watch_revocation().map(Box::pin));
            if acquisition.get_loss(client.now()).is_none() {
                block_on(revoked);
            }
            assert!(acquisition.get_loss(client.now()).is_some());
        });
        release(client, &held);
        watcher.join().unwrap();
    });
}

#[test]
fn renewal_that_races_with_an_observed_loss_does_not_reverse_it() {
    check_schedules(|client, runtime| {
        let held = block_on(acquire(client, &["a"]));
        runtime.elapsed_secs.store(20, SeqCst);
        let renewer =
            spawn_with_client(client, |client| client.handle_event(BackendEvent::Reconnected));
        let after_first_lease = client.now() + LEASE / 2;
        let was_lost = held[0].get_loss(after_first_lease).is_some();
        renewer.join().unwrap();
        assert!(!was_lost || held[0].get_loss(after_first_lease).is_some());
        release(client, &held);
    });
}
