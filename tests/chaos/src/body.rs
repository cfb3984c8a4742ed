//! The locked bodies, which record when they ran.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use lock_core::Lease;

use crate::history::{CallOutcome, Section, get_monotonic_time};
use crate::workload::Workload;

/// How often a long body is polled, or checks its lease.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

thread_local! {
    static POLL_STARTED_AT: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Records the time of each poll of `task` before the library checks the lease. A time that the
/// body read itself could follow a SIGSTOP that came after the check.
pub(crate) async fn record_poll_times<F: Future>(task: F) -> F::Output {
    let mut task = pin!(task);
    poll_fn(|context| {
        POLL_STARTED_AT.set(get_monotonic_time());
        task.as_mut().poll(context)
    })
    .await
}

/// What a body has recorded. It outlives a body that is dropped.
struct Trace {
    start: Duration,
    last_valid_at: Duration,
    end: Duration,
    fences: Vec<(String, u64)>,
}

#[derive(Clone)]
pub(crate) struct Body {
    workload: Workload,
    pub(crate) keys: Vec<String>,
    duration: Duration,
    trace: Arc<Mutex<Option<Trace>>>,
}

impl Body {
    pub(crate) fn new(workload: Workload, keys: Vec<String>, duration: Duration) -> Self {
        Self { workload, keys, duration, trace: Arc::default() }
    }

    pub(crate) async fn run(&self) {
        self.run_under(&get_current_lease()).await;
    }

    /// Nothing cancels the code under a guard, so it checks the lease itself.
    pub(crate) async fn run_until_lost(&self, lease: &Lease) {
        let mut body = pin!(self.run_under(lease));
        poll_fn(
            |context| if lease.is_lost() { Poll::Ready(()) } else { body.as_mut().poll(context) },
        )
        .await;
    }

    async fn run_under(&self, lease: &Lease) {
        let deadline = self.record_start(lease, POLL_STARTED_AT.get()) + self.duration;
        loop {
            tokio::time::sleep(compute_sleep_time(deadline)).await;
            if self.record_progress(Some(POLL_STARTED_AT.get())) >= deadline {
                return;
            }
        }
    }

    /// For a task that the library spawns, whose poll times are not recorded. Each poll shows that
    /// the library found the lease valid after the previous one.
    pub(crate) async fn run_until_cancelled(&self) {
        let mut previous_poll_at = self.record_start(&get_current_lease(), Duration::ZERO);
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            previous_poll_at = self.record_progress(Some(previous_poll_at));
        }
    }

    /// Runs to its end whatever happens to the lease, and records until when that was valid.
    pub(crate) fn run_blocking(&self, called_at: Duration, on_start: impl FnOnce()) {
        let lease = get_current_lease();
        self.record_start(&lease, called_at);
        on_start();
        let deadline = get_monotonic_time() + self.duration;
        loop {
            std::thread::sleep(compute_sleep_time(deadline));
            let checked_at = get_monotonic_time();
            if self.record_progress((!lease.is_lost()).then_some(checked_at)) >= deadline {
                return;
            }
        }
    }

    fn record_start(&self, lease: &Lease, last_valid_at: Duration) -> Duration {
        let start = get_monotonic_time();
        let with_fence =
            |key: &String| (key.clone(), lease.fence_of(key).expect("the lease lacks a key"));
        let fences = self.keys.iter().map(with_fence).collect();
        *self.trace.lock().expect("a body panicked") =
            Some(Trace { start, last_valid_at, end: start, fences });
        start
    }

    /// Returns the current time.
    fn record_progress(&self, valid_at: Option<Duration>) -> Duration {
        let mut trace = self.trace.lock().expect("a body panicked");
        let trace = trace.as_mut().expect("the body has not started");
        trace.last_valid_at = valid_at.unwrap_or(trace.last_valid_at);
        trace.end = get_monotonic_time();
        trace.end
    }

    /// Returns `None` if the body never started.
    pub(crate) fn take_section(&self, outcome: CallOutcome) -> Option<Section> {
        let trace = self.trace.lock().expect("a body panicked").take()?;
        Some(Section {
            workload: self.workload,
            outcome,
            start: trace.start,
            end: if outcome == CallOutcome::Success { trace.end } else { trace.last_valid_at },
            returned_at: get_monotonic_time(),
            fences: trace.fences,
            worker: Default::default(),
        })
    }
}

fn compute_sleep_time(deadline: Duration) -> Duration {
    deadline.saturating_sub(get_monotonic_time()).min(POLL_INTERVAL)
}

fn get_current_lease() -> Lease {
    lock_core::current().expect("the body runs without a lease")
}
