//! A runtime for the in-memory backend that follows `tokio::time::pause`.
//!
//! A paused tokio runtime advances its clock to its next timer as soon as its own tasks are idle, so
//! it would skip the deadlines of tasks on the background thread. Each task is therefore shared: the
//! background thread polls it as usual, and while the clock is paused so does a *poller* task on the
//! application's runtime, which also holds a tokio timer for the earliest deadline. Every wakeup
//! reaches the poller, so the application's runtime is idle only when the shared tasks are.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;
use slab::Slab;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::AbortHandle;
use tokio::time::Sleep;

use super::tokio_clock::{TokioClock, is_current_clock_paused};
use super::{BackgroundRuntime, Runtime, sleep_on_clock};
use crate::model::Timestamp;

pub(super) struct PausableRuntime {
    scheduler: Arc<Scheduler>,
    poller: AbortHandle,
}

struct Scheduler {
    clock: TokioClock,
    background: Handle,
    tasks: Mutex<Slab<Arc<SharedTask>>>,
    /// The deadline and the id of each pending timer.
    timers: Mutex<BTreeSet<(Timestamp, u64)>>,
    next_timer_id: AtomicU64,
    poller_waker: AtomicWaker,
    /// Whether the clock was paused when the poller last ran.
    is_paused: AtomicBool,
}

impl PausableRuntime {
    /// Returns `None` outside a current-thread runtime, which is the only kind that tokio can pause.
    pub(super) fn attach_to_current() -> Option<PausableRuntime> {
        let handle = Handle::try_current().ok();
        let handle = handle.filter(|it| it.runtime_flavor() == RuntimeFlavor::CurrentThread)?;
        let scheduler = Arc::new(Scheduler {
            clock: TokioClock::new(handle.clone()),
            background: BackgroundRuntime::get().0,
            tasks: Mutex::default(),
            timers: Mutex::default(),
            next_timer_id: AtomicU64::new(0),
            poller_waker: AtomicWaker::new(),
            is_paused: AtomicBool::new(false),
        });
        let poller = handle.spawn(Poller { scheduler: Arc::clone(&scheduler), timer: None });
        Some(PausableRuntime { scheduler, poller: poller.abort_handle() })
    }
}

impl Drop for PausableRuntime {
    fn drop(&mut self) {
        self.poller.abort();
    }
}

impl Runtime for PausableRuntime {
    fn now(&self) -> Timestamp {
        let (now, has_advanced) = self.scheduler.clock.read();
        // tokio does not announce a pause, and the poller has no timer until it observes one.
        if !has_advanced && !self.scheduler.is_paused.load(Relaxed) {
            self.scheduler.poller_waker.wake();
        }
        now
    }

    fn sleep_until(&self, deadline: Timestamp) -> BoxFuture<'static, ()> {
        let timer = Timer::register(Arc::clone(&self.scheduler), deadline);
        async move {
            let read_clock = || timer.scheduler.clock.read().0;
            let mut background_sleep = pin!(sleep_on_clock(read_clock, deadline));
            poll_fn(|context| match read_clock() < deadline {
                true => background_sleep.as_mut().poll(context),
                false => Poll::Ready(()),
            })
            .await;
        }
        .boxed()
    }

    fn spawn(&self, future: BoxFuture<'static, ()>) {
        let task = Arc::new(SharedTask {
            scheduler: Arc::clone(&self.scheduler),
            future: Mutex::new(Some(future)),
            background_waker: AtomicWaker::new(),
        });
        let index = lock(&self.scheduler.tasks).insert(Arc::clone(&task));
        self.scheduler.poller_waker.wake();
        self.scheduler.background.spawn(async move {
            poll_fn(|context| {
                task.background_waker.register(context.waker());
                task.poll()
            })
            .await;
            lock(&task.scheduler.tasks).remove(index);
        });
    }
}

struct SharedTask {
    scheduler: Arc<Scheduler>,
    /// `None` once it has completed or panicked.
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    background_waker: AtomicWaker,
}

impl SharedTask {
    /// Blocks while the other thread polls, so that the clock cannot advance during that poll.
    fn poll(self: &Arc<Self>) -> Poll<()> {
        let mut stored_future = lock(&self.future);
        let waker = Waker::from(Arc::clone(self));
        if let Some(mut future) = stored_future.take()
            && future.poll_unpin(&mut Context::from_waker(&waker)).is_pending()
        {
            *stored_future = Some(future);
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}

impl Wake for SharedTask {
    fn wake(self: Arc<Self>) {
        self.scheduler.poller_waker.wake();
        self.background_waker.wake();
    }
}

/// Makes the poller poll every task at a deadline, unless it is dropped first.
struct Timer {
    scheduler: Arc<Scheduler>,
    entry: (Timestamp, u64),
}

impl Timer {
    fn register(scheduler: Arc<Scheduler>, deadline: Timestamp) -> Timer {
        let entry = (deadline, scheduler.next_timer_id.fetch_add(1, Relaxed));
        lock(&scheduler.timers).insert(entry);
        scheduler.poller_waker.wake();
        Timer { scheduler, entry }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        lock(&self.scheduler.timers).remove(&self.entry);
    }
}

/// The task on the application's runtime. It is dropped when that runtime ends.
struct Poller {
    scheduler: Arc<Scheduler>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Future for Poller {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let Poller { scheduler, timer } = &mut *self;
        scheduler.poller_waker.register(context.waker());
        let is_paused = is_current_clock_paused();
        scheduler.is_paused.store(is_paused, Relaxed);
        if !is_paused {
            // The background thread suffices, and this runtime may have no time driver.
            return Poll::Pending;
        }

        let (now, _) = scheduler.clock.read();
        let tasks: Vec<_> = lock(&scheduler.tasks).iter().map(|(_, it)| Arc::clone(it)).collect();
        for task in tasks {
            // The task's real-time timers must belong to the runtime that outlives this one.
            let _context = scheduler.background.enter();
            if task.poll().is_ready() {
                task.background_waker.wake();
            }
        }

        let next_timer = lock(&scheduler.timers).range((now, u64::MAX)..).next().copied();
        *timer = next_timer.map(|(deadline, _)| {
            Box::pin(tokio::time::sleep_until(scheduler.clock.to_instant(deadline)))
        });
        if timer.as_mut().is_some_and(|timer| timer.poll_unpin(context).is_ready()) {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.scheduler.clock.detach();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}
