//! The async shell around the engine.
//!
//! Callers and the [driver](driver) share the engine through one mutex. A caller applies its own
//! commands, so a lock passes between local calls without a thread switch, and wakes the driver only
//! if that leaves work to do. No foreign code (wakers, `tracing` subscribers) runs under the mutex.

mod acquire;
mod batch_policy;
mod direct;
mod driver;
mod exit_barrier;
mod foreground;

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use futures_util::FutureExt;
use smallvec::SmallVec;
use tokio::sync::{mpsc, oneshot};

pub(crate) use self::acquire::{AcquireCall, CallOptions};
use self::batch_policy::BatchPolicy;
pub(crate) use self::foreground::Dispatch;
use self::foreground::Foreground;
use crate::backend::{Activity, Backend, BackendContext, Capabilities};
use crate::engine::{Acquisition, Command, Engine, EngineConfig, ReleaseReason};
use crate::model::{BackendEvent, ClientIdentity, LockError, Timestamp};
use crate::runtime::{ApplicationRuntime, Runtime};
use crate::sync::{AtomicU64, Mutex, lock};
use crate::telemetry::ErrorLogger;

pub(crate) type Acquisitions = SmallVec<Arc<Acquisition>, 1>;

/// Owns a client. After it is dropped, the driver completes pending releases and exits.
pub(crate) struct ClientHandle(Arc<Client>);

pub(crate) struct Client {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) capabilities: Capabilities,
    pub(crate) identity: ClientIdentity,
    runtime: Arc<dyn Runtime>,
    activity: Arc<Activity>,
    next_acquisition_id: AtomicU64,
    /// Cheaper than comparing process ids, which takes a system call.
    fork_guard: forkguard::Guard,
    error_logger: ErrorLogger,
    state: Mutex<State>,
    weak_self: Weak<Client>,
}

struct State {
    engine: Engine,
    batch_policy: BatchPolicy,
    foreground: Foreground,
    /// Set while the driver sleeps, with the time at which it wakes by itself.
    sleeping_driver: Option<(Waker, Timestamp)>,
    is_handle_dropped: bool,
}

impl State {
    /// When the driver must next poll the engine.
    fn get_driver_deadline(&self) -> Timestamp {
        let engine = &self.engine;
        let flush_time =
            self.batch_policy.get_flush_time(engine.count_ready_keys(), engine.get_rtt());
        let deadline = match self.foreground.owns_ready_keys() {
            _ if self.is_finished() => Timestamp::MIN,
            true => engine.get_timer_deadline(),
            false => engine.poll_timeout().max(flush_time),
        };
        deadline.min(self.foreground.get_stall_deadline())
    }

    fn is_finished(&self) -> bool {
        self.is_handle_dropped && self.engine.is_empty()
    }
}

impl ClientHandle {
    pub(crate) fn start(
        backend: Arc<dyn Backend>,
        context: BackendContext,
        events: mpsc::UnboundedReceiver<BackendEvent>,
    ) -> ClientHandle {
        let BackendContext { identity, runtime, activity, .. } = context;
        let capabilities = backend.get_capabilities();
        let engine = Engine::new(EngineConfig {
            response_timeout: capabilities.response_timeout,
            waiter_ttl: capabilities.waiter_ttl,
            supports_watch: capabilities.supports_watch,
            process: identity.process.clone(),
        });
        let batch_policy = BatchPolicy::default();
        let error_logger = ErrorLogger::new(capabilities.server_name);
        let client = Arc::new_cyclic(|weak_self| Client {
            weak_self: weak_self.clone(),
            backend,
            capabilities,
            identity,
            runtime,
            activity,
            next_acquisition_id: AtomicU64::new(0),
            fork_guard: forkguard::new(),
            error_logger,
            state: Mutex::new(State {
                engine,
                batch_policy,
                foreground: Foreground::default(),
                sleeping_driver: None,
                is_handle_dropped: false,
            }),
        });
        client.runtime.spawn(driver::run_driver(Arc::clone(&client), events).boxed());
        ClientHandle(client)
    }
}

impl Deref for ClientHandle {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}

impl Drop for ClientHandle {
    fn drop(&mut self) {
        if self.check_process().is_ok() {
            self.update_state(|state, _| state.is_handle_dropped = true);
        }
    }
}

impl Client {
    pub(crate) fn now(&self) -> Timestamp {
        self.runtime.now()
    }

    /// Fails in a forked child, which inherits the client but not the thread that drives it.
    pub(crate) fn check_process(&self) -> Result<(), LockError> {
        if !self.fork_guard.clone().detected_fork() {
            return Ok(());
        }
        let (owner_id, process_id) = (self.identity.process.pid, std::process::id());
        Err(LockError::invalid_configuration(format!(
            "the client belongs to process {owner_id}, and this is its forked child {process_id}; \
             create a new client after fork"
        )))
    }

    /// Starts the release of running acquisitions, all in one batch.
    pub(crate) fn release<'a>(
        &self,
        acquisitions: impl IntoIterator<Item = (&'a Arc<Acquisition>, ReleaseReason)>,
        dispatch: Dispatch,
    ) {
        self.release_by(acquisitions, Timestamp::MAX, dispatch);
    }

    fn release_by<'a>(
        &self,
        acquisitions: impl IntoIterator<Item = (&'a Arc<Acquisition>, ReleaseReason)>,
        response_deadline: Timestamp,
        dispatch: Dispatch,
    ) {
        // In a forked child, the locks still belong to the parent.
        if self.check_process().is_ok() {
            let build_command = |(acquisition, reason): (&Arc<Acquisition>, _)| {
                acquisition.set_release_token(exit_barrier::create_token());
                Command::Release { acquisition: Arc::clone(acquisition), reason, response_deadline }
            };
            let commands: SmallVec<_, 1> = acquisitions.into_iter().map(build_command).collect();
            self.dispatch_commands(commands, dispatch);
        }
    }

    /// Waits until other clients can acquire the locks. Only a loss is an error: a release that
    /// fails is retried in the background.
    pub(crate) async fn wait_for_release(
        &self,
        acquisitions: &[Arc<Acquisition>],
    ) -> Result<(), LockError> {
        self.check_process()?;
        let mut result = Ok(());
        for acquisition in acquisitions {
            let released = poll_fn(|context| acquisition.poll_release(context.waker())).await;
            result = result.and(released.map_err(|reason| reason.to_lock_error(&acquisition.key)));
        }
        result
    }

    pub(crate) async fn shut_down(&self) {
        if self.check_process().is_ok() {
            let (sender, completed) = oneshot::channel();
            self.submit_commands([Command::Shutdown(sender)]);
            let _ = completed.await;
        }
    }

    /// Works on any executor. It ends early if the client is shut down.
    pub(crate) async fn sleep(&self, duration: Duration) {
        let (sender, completed) = oneshot::channel();
        self.submit_commands([Command::Sleep(duration, sender)]);
        let _ = completed.await;
    }

    pub(crate) fn is_shut_down(&self) -> bool {
        lock(&self.state).engine.check_running("").is_err()
    }

    pub(crate) async fn check_health(&self) -> Result<(), LockError> {
        self.check_process()?;
        lock(&self.state).engine.check_running("")?;
        self.call_backend(|backend| async move {
            backend.check_health().await.map_err(|error| error.to_lock_error(""))
        })
        .await
    }

    pub(crate) fn count_local_waiters(&self, key: &str) -> usize {
        lock(&self.state).engine.count_waiters(key)
    }

    pub(crate) fn handle_event(&self, event: BackendEvent) {
        self.update_engine(Dispatch::Background, |engine| engine.handle_event(event));
    }

    /// Runs a backend call on the client's runtime, for a caller on any executor. Dropping the
    /// future cancels the call.
    pub(crate) async fn call_backend<T: Send + 'static, F>(
        &self,
        call: impl FnOnce(Arc<dyn Backend>) -> F,
    ) -> Result<T, LockError>
    where
        F: Future<Output = Result<T, LockError>> + Send + 'static,
    {
        self.check_process()?;
        let (task, result) = call(Arc::clone(&self.backend)).remote_handle();
        self.runtime.spawn(task.boxed());
        result.await
    }

    fn allocate_acquisition_id(&self) -> u64 {
        self.next_acquisition_id.fetch_add(1, Relaxed)
    }

    /// The commands take effect together, before this returns.
    fn submit_commands(&self, commands: impl IntoIterator<Item = Command>) {
        self.dispatch_commands(commands, Dispatch::Background);
    }

    fn dispatch_commands(&self, commands: impl IntoIterator<Item = Command>, dispatch: Dispatch) {
        self.update_engine(dispatch, |engine| {
            commands.into_iter().for_each(|command| engine.handle_command(command))
        });
    }

    /// For a caller's thread. With an in-process backend, also executes the resulting operations.
    fn update_engine(&self, dispatch: Dispatch, change: impl FnOnce(&mut Engine)) {
        let take_inline_operations = |engine: &mut Engine| {
            let mut operations = Vec::new();
            while self.capabilities.is_in_process && engine.has_due_work() {
                engine.poll_operations(&mut operations);
            }
            operations
        };
        let is_foreground =
            dispatch != Dispatch::Background && self.capabilities.supports_application_runtime;
        let caller_runtime = is_foreground.then(ApplicationRuntime::find_current_handle).flatten();
        let (mut batch, action) = self.update_state(|State { engine, foreground, .. }, now| {
            change(engine);
            let batch = take_inline_operations(engine);
            (batch, foreground.dispatch_ready_keys(dispatch, caller_runtime.as_ref(), engine, now))
        });
        if let Some(action) = action {
            action.perform(self);
        }
        while !batch.is_empty() {
            let responses = self.backend.execute_batch(&batch).now_or_never();
            let responses = responses.expect("an in-process backend completes on the first poll");
            self.error_logger.log_failures(&batch, &responses, self.now());
            batch = self.update_state(|state, _| {
                state.engine.handle_responses(&batch, responses);
                take_inline_operations(&mut state.engine)
            });
        }
    }

    /// Applies `change` under the mutex, and then wakes the callers and the driver that it affects.
    fn update_state<R>(&self, change: impl FnOnce(&mut State, Timestamp) -> R) -> R {
        let mut state = lock(&self.state);
        // Read under the mutex, so that the engine's time never decreases.
        let now = self.now();
        state.engine.set_time(now);
        let result = change(&mut state, now);
        self.activity.record(!state.engine.is_empty(), now);
        let wakeups = state.engine.poll_wakeups();
        let deadline = state.get_driver_deadline();
        let driver = state.sleeping_driver.take_if(|(_, wakes_at)| deadline < *wakes_at);
        drop(state);
        if let Some((waker, _)) = driver {
            waker.wake();
        }
        wakeups.deliver();
        result
    }
}
