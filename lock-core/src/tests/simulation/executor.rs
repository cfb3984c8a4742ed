//! A deterministic executor on virtual time, whose tasks can be stalled.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::model::Timestamp;
use crate::runtime::Runtime;

/// Intervals of virtual time in which a task is not polled.
pub(super) type Stalls = Vec<Range<Duration>>;

#[derive(Clone)]
pub(super) struct Executor(Arc<Mutex<State>>);

struct State {
    now: Duration,
    rng: Rng,
    events: BTreeMap<(Duration, u64), Event>,
    event_count: u64,
}

enum Event {
    Poll(Arc<Task>),
    Timer(Waker),
}

struct Task {
    executor: Executor,
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    stalls: Stalls,
    is_scheduled: AtomicBool,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        if !self.is_scheduled.swap(true, Relaxed) {
            // A random delay interleaves tasks as threads would.
            let delay = self.executor.with_rng(|rng| Duration::from_micros(rng.u64(..30)));
            self.executor.schedule(self.executor.now() + delay, Event::Poll(self.clone()));
        }
    }
}

impl Executor {
    pub(super) fn new(seed: u64) -> Executor {
        let state = State {
            now: Duration::ZERO,
            rng: Rng::with_seed(seed),
            events: BTreeMap::new(),
            event_count: 0,
        };
        Executor(Arc::new(Mutex::new(state)))
    }

    pub(super) fn now(&self) -> Duration {
        self.0.lock().unwrap().now
    }

    pub(super) fn with_rng<T>(&self, generate: impl FnOnce(&mut Rng) -> T) -> T {
        generate(&mut self.0.lock().unwrap().rng)
    }

    pub(super) fn spawn(&self, stalls: Stalls, future: impl Future<Output = ()> + Send + 'static) {
        let (executor, future) = (self.clone(), Mutex::new(Some(future.boxed())));
        Arc::new(Task { executor, future, stalls, is_scheduled: AtomicBool::new(false) }).wake();
    }

    pub(super) fn sleep_until(&self, deadline: Duration) -> BoxFuture<'static, ()> {
        let (executor, mut is_registered) = (self.clone(), false);
        Box::pin(poll_fn(move |context| {
            if deadline <= executor.now() {
                return Poll::Ready(());
            }
            if !std::mem::replace(&mut is_registered, true) {
                executor.schedule(deadline, Event::Timer(context.waker().clone()));
            }
            Poll::Pending
        }))
    }

    /// Runs the next event. Returns `false` if there is none before `limit`.
    pub(super) fn step(&self, limit: Duration) -> bool {
        let mut state = self.0.lock().unwrap();
        assert!(state.event_count < 3_000_000, "livelock at {:?}", state.now);
        let Some(entry) = state.events.first_entry().filter(|entry| entry.key().0 <= limit) else {
            state.now = state.now.max(limit);
            return false;
        };
        let ((now, _), event) = entry.remove_entry();
        state.now = now;
        drop(state);
        match event {
            Event::Timer(waker) => waker.wake(),
            Event::Poll(task) => {
                if let Some(stall) = task.stalls.iter().find(|stall| stall.contains(&now)) {
                    let delay = self.with_rng(|rng| Duration::from_nanos(rng.u64(..100)));
                    self.schedule(stall.end + delay, Event::Poll(task.clone()));
                    return true;
                }
                task.is_scheduled.store(false, Relaxed);
                let waker = Waker::from(task.clone());
                let mut future = task.future.lock().unwrap();
                future.take_if(|future| {
                    future.poll_unpin(&mut Context::from_waker(&waker)).is_ready()
                });
            }
        }
        true
    }

    fn schedule(&self, time: Duration, event: Event) {
        let mut state = self.0.lock().unwrap();
        state.event_count += 1;
        let key = (time, state.event_count);
        state.events.insert(key, event);
    }
}

/// The runtime of one client. Its clock drifts, and it can freeze as under `SIGSTOP`.
pub(super) struct SimulatedProcess {
    pub(super) executor: Executor,
    pub(super) clock_rate: f64,
    pub(super) freezes: Stalls,
    pub(super) background_task_count: Arc<AtomicUsize>,
}

const CLOCK_ORIGIN: Timestamp = Timestamp::from_nanos(1_000_000_000);

impl SimulatedProcess {
    pub(super) fn convert_to_virtual_time(&self, timestamp: Timestamp) -> Duration {
        (timestamp - CLOCK_ORIGIN).div_f64(self.clock_rate) + Duration::from_nanos(2)
    }
}

impl Runtime for SimulatedProcess {
    fn now(&self) -> Timestamp {
        CLOCK_ORIGIN + self.executor.now().mul_f64(self.clock_rate)
    }

    fn sleep_until(&self, deadline: Timestamp) -> BoxFuture<'static, ()> {
        self.executor.sleep_until(self.convert_to_virtual_time(deadline))
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        let count = self.background_task_count.clone();
        count.fetch_add(1, Relaxed);
        self.executor
            .spawn(self.freezes.clone(), task.map(move |()| _ = count.fetch_sub(1, Relaxed)));
    }
}
