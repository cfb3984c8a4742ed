//! The clock, timers and executor of a client, and the background thread that provides them.

mod application;
mod pausable;
mod tokio_clock;

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, coop};

pub(crate) use self::application::ApplicationRuntime;
use self::pausable::PausableRuntime;
use crate::model::Timestamp;

/// What a client needs from its environment. The simulation implements it on virtual time.
pub(crate) trait Runtime: Send + Sync {
    /// Reads a monotonic clock whose rate is within 1% of the backend's.
    fn now(&self) -> Timestamp;

    /// The future is polled only by tasks of this runtime.
    fn sleep_until(&self, deadline: Timestamp) -> BoxFuture<'static, ()>;

    fn spawn(&self, task: BoxFuture<'static, ()>);
}

/// Only an in-process backend can follow a paused clock: a server's leases expire in real time.
pub(crate) fn select_runtime(is_in_process: bool) -> Arc<dyn Runtime> {
    match is_in_process.then(PausableRuntime::attach_to_current).flatten() {
        Some(runtime) => Arc::new(runtime),
        None => Arc::new(BackgroundRuntime::get()),
    }
}

/// A single-threaded tokio runtime that all clients of a process share. Sockets and timers live
/// here, so renewals continue while an application's runtime is blocked, and after it has ended.
pub(crate) struct BackgroundRuntime(Handle);

impl BackgroundRuntime {
    /// Starts the thread on first use, and again in a forked child, which inherits no threads.
    pub(crate) fn get() -> BackgroundRuntime {
        static STARTED: Mutex<Option<(u32, Handle)>> = Mutex::new(None);
        let process_id = std::process::id();
        let mut started = STARTED.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        // The parent's handle is leaked: its I/O driver shares file descriptors with the parent.
        std::mem::forget(started.take_if(|(owner_id, _)| *owner_id != process_id));
        BackgroundRuntime(started.get_or_insert_with(|| (process_id, start_thread())).1.clone())
    }
}

fn start_thread() -> Handle {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build();
    let runtime = runtime.expect("cannot create the lock-core runtime");
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("lock-core".into())
        .spawn(move || runtime.block_on(pending::<()>()))
        .expect("cannot start the lock-core thread");
    handle
}

impl Runtime for BackgroundRuntime {
    fn now(&self) -> Timestamp {
        read_clock()
    }

    fn sleep_until(&self, deadline: Timestamp) -> BoxFuture<'static, ()> {
        sleep_on_clock(read_clock, deadline).boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.0.spawn(task);
    }
}

/// Sleeps in steps, because tokio's clock stops during a system suspend and leases do not.
pub(crate) async fn sleep_on_clock(read_clock: impl Fn() -> Timestamp, deadline: Timestamp) {
    const MAX_STEP: Duration = Duration::from_secs(1);
    while read_clock() < deadline {
        tokio::time::sleep((deadline - read_clock()).min(MAX_STEP)).await;
    }
}

/// Reads a clock that includes system suspend, which `Instant` omits on Linux and macOS.
pub(crate) fn read_clock() -> Timestamp {
    cfg_select! {
        unix => {
            use rustix::time::{ClockId, clock_gettime};
            let reading = clock_gettime(cfg_select! {
                any(target_os = "linux", target_os = "android") => ClockId::Boottime,
                _ => ClockId::Monotonic,
            });
            Timestamp::MIN + Duration::new(reading.tv_sec as u64, reading.tv_nsec as u32)
        }
        _ => {
            use std::{sync::LazyLock, time::Instant};
            static START: LazyLock<Instant> = LazyLock::new(Instant::now);
            Timestamp::from_nanos(1) + START.elapsed()
        }
    }
}

/// A task on the background runtime that is aborted when this handle is dropped.
pub(crate) struct BackgroundTask(AbortHandle);

impl BackgroundTask {
    pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) -> BackgroundTask {
        BackgroundTask(BackgroundRuntime::get().0.spawn(task).abort_handle())
    }
}

impl Drop for BackgroundTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    // Inside a tokio task, an exhausted coop budget would not be refilled while this blocks.
    pollster::block_on(coop::unconstrained(future))
}
