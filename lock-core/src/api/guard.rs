//! A held lock, and running a body under it.

use std::fmt::{self, Display};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::scope::{self, Frame};
#[cfg(doc)]
use crate::ErrorKind;
use crate::client::{Client, Dispatch};
use crate::engine::ReleaseReason;
use crate::model::Timestamp;
use crate::telemetry::{self, Label};
use crate::{Lease, LockError, RunOutcome, runtime};

/// What happens to a running body when its lease is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnLost {
    /// It is dropped at its next `.await`, and the call returns [`ErrorKind::Lost`].
    #[default]
    Cancel,
    /// It runs to completion, possibly alongside another holder, and the call returns its value. The
    /// loss is logged, and is visible through [`current`](crate::current).
    Finish,
}

/// A held lock, renewed until it is released or dropped.
///
/// A loss of the lease does not cancel the code that holds a guard: await [`lost`](Self::lost),
/// or pass the work to [`run`](Self::run). Only a body given to `run` can re-enter its lock.
///
/// Dropping the guard releases in the background. Before the thread that dropped it exits, it waits
/// up to 1 s for that release.
///
/// For a [job](crate::Request::once_per), [`release`](Self::release) records a success, unless the run
/// was [marked failed](Lease::mark_failed). Dropping the guard abandons the run.
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard {
    lease: Lease,
    options: GuardOptions,
    acquired_at: Timestamp,
    is_loss_reported: bool,
    /// Set when the release starts: whether the lease was valid until then.
    release_result: Option<Result<(), LockError>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GuardOptions {
    pub(crate) on_lost: OnLost,
    pub(crate) waits_for_release: bool,
    pub(crate) label: Label,
}

impl Guard {
    pub(crate) fn new(lease: Lease, options: GuardOptions, acquired_at: Timestamp) -> Guard {
        if options.on_lost == OnLost::Finish {
            lease.mark_uninterruptible();
        }
        Guard { lease, options, acquired_at, is_loss_reported: false, release_result: None }
    }

    /// See [`Lease::key`].
    pub fn key(&self) -> &str {
        self.lease.key()
    }

    /// The fencing token. See [`Lease::fence`].
    pub fn fence(&self) -> u64 {
        self.lease.fence()
    }

    /// See [`Lease::fence_of`].
    pub fn fence_of(&self, key: impl Display) -> Option<u64> {
        self.lease.fence_of(key)
    }

    /// Whether another holder could have the lock by now. See [`Lease::is_lost`].
    pub fn is_lost(&self) -> bool {
        self.lease.is_lost()
    }

    /// See [`Lease::time_left`].
    pub fn time_left(&self) -> Duration {
        self.lease.time_left()
    }

    /// Waits until the lock is lost. Cancel safe.
    pub async fn lost(&self) {
        self.lease.lost().await;
    }

    /// A view of this lock that can be cloned and sent to other tasks.
    pub fn lease(&self) -> Lease {
        self.lease.clone()
    }

    /// Releases the lock, and waits until other clients can acquire it, unless the request has
    /// [`release_in_background`](crate::Request::release_in_background).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Lost`] if the lease had already ended. An unreachable server is not an error:
    /// the lease was valid until this call, and the release is retried in the background.
    ///
    /// # Cancel safety
    ///
    /// The lock is released even if this future is dropped.
    pub async fn release(self) -> Result<(), LockError> {
        self.release_with(Dispatch::Foreground).await
    }

    async fn release_with(mut self, mut dispatch: Dispatch) -> Result<(), LockError> {
        if dispatch == Dispatch::Foreground && !self.options.waits_for_release {
            dispatch = Dispatch::ForegroundDeferred;
        }
        Guard::start_release(std::slice::from_mut(&mut self), ReleaseReason::Completed, dispatch);
        let result = match self.options.waits_for_release {
            true => self.complete_release().await,
            false => self.release_result.clone().unwrap_or(Ok(())),
        };
        result.map_err(|error| error.with_body_completed(true))
    }

    /// Like [`release`](Self::release), but blocks the thread.
    ///
    /// # Errors
    ///
    /// As for [`release`](Self::release).
    pub fn release_blocking(self) -> Result<(), LockError> {
        runtime::block_on(self.release_with(Dispatch::Background))
    }

    /// Runs `body` under the lock, then releases it. The body is not polled once the lease is
    /// lost, unless the request chose [`OnLost::Finish`].
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Lost`] if the lease ended before the body did.
    ///
    /// # Cancel safety
    ///
    /// Dropping this future drops the body, and then releases the lock.
    pub fn run<F: IntoFuture>(self, body: F) -> impl Future<Output = Result<F::Output, LockError>> {
        self.run_pinned(Box::pin(body.into_future()))
    }

    pub(crate) fn run_pinned<F: Future + Unpin>(
        self,
        body: F,
    ) -> impl Future<Output = Result<F::Output, LockError>> {
        GuardedBody { body: Body { future: Some(body), lease: self.lease() }, guard: self }.run()
    }

    /// Runs `body` on this thread under the lock, then releases it. The body cannot be
    /// interrupted, so a long one should check [`current`](crate::current) periodically.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Lost`] if the lease ended before the body did, unless the request chose
    /// [`OnLost::Finish`].
    pub fn run_blocking<T>(self, body: impl FnOnce() -> T) -> Result<T, LockError> {
        self.lease.mark_uninterruptible();
        // Outside the `block_on`, so that the body can start a runtime or block too.
        let output = self
            .lease
            .check_before_body()
            .map(|()| scope::enter_frame(Frame::Body(self.lease()), body));
        runtime::block_on(self.release_and_return(output, Dispatch::Background))
    }

    async fn release_and_return<T>(
        self,
        output: Result<T, LockError>,
        dispatch: Dispatch,
    ) -> Result<T, LockError> {
        let on_lost = self.options.on_lost;
        match self.release_with(dispatch).await {
            Err(error) if on_lost == OnLost::Cancel => output.and(Err(error)),
            _ => output,
        }
    }

    pub(crate) fn get_client(&self) -> &Client {
        self.lease.get_locks().get_client()
    }

    /// Starts the release of guards of one client, in one batch.
    pub(crate) fn start_release(guards: &mut [Guard], reason: ReleaseReason, dispatch: Dispatch) {
        guards.iter_mut().for_each(|guard| guard.record_result(reason));
        let Some(first) = guards.first() else { return };
        let acquisitions = guards.iter().flat_map(|guard| {
            let is_valid = matches!(guard.release_result, Some(Ok(())));
            let reason = if is_valid { reason } else { ReleaseReason::Aborted };
            guard.lease.get_acquisitions().iter().map(move |acquisition| (acquisition, reason))
        });
        first.get_client().release(acquisitions, dispatch);
    }

    fn record_result(&mut self, reason: ReleaseReason) {
        let result = self.release_result.insert(self.lease.check());
        // A re-entrant guard does not end the run of the call that encloses it.
        if !self.lease.get_acquisitions()[0].options.is_job() {
            return;
        }
        let is_panicking = std::thread::panicking();
        let run_end = self.lease.update_run_end(|end| {
            end.outcome = end.outcome.map(|outcome| match reason {
                _ if result.is_err() => RunOutcome::Abandoned,
                _ if outcome == RunOutcome::Failed => outcome,
                ReleaseReason::Completed => RunOutcome::Succeeded,
                ReleaseReason::Aborted if is_panicking => RunOutcome::Failed,
                ReleaseReason::Aborted => RunOutcome::Abandoned,
            });
        });
        run_end
            .and_then(|end| end.outcome)
            .inspect(|&outcome| telemetry::record_run(self.options.label, outcome));
    }

    /// Follows [`start_release`](Self::start_release).
    pub(crate) async fn complete_release(&mut self) -> Result<(), LockError> {
        let confirmed = self.get_client().wait_for_release(self.lease.get_acquisitions()).await;
        let result = self.release_result.clone().unwrap_or(Ok(())).and(confirmed);
        result.inspect_err(|error| self.report_loss(error))
    }

    fn report_loss(&mut self, error: &LockError) {
        if !std::mem::replace(&mut self.is_loss_reported, true) {
            telemetry::record_loss(self.options.label, error);
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.release_result.is_none() {
            Guard::start_release(
                std::slice::from_mut(self),
                ReleaseReason::Aborted,
                Dispatch::Background,
            );
        }
        if let Some(Err(error)) = self.release_result.take() {
            self.report_loss(&error);
        }
        telemetry::record_hold_time(self.options.label, || {
            self.get_client().now() - self.acquired_at
        });
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.lease).finish()
    }
}

/// Fields drop in order, so the body is always dropped before the lock is released.
struct GuardedBody<F> {
    body: Body<F>,
    guard: Guard,
}

/// A future that is inside its lock whenever any of its code runs, destructors too.
struct Body<F> {
    future: Option<F>,
    lease: Lease,
}

impl<F> Body<F> {
    fn run_in_scope<R>(&mut self, run: impl FnOnce(&mut Option<F>) -> R) -> R {
        scope::enter_frame(Frame::Body(self.lease.clone()), || run(&mut self.future))
    }
}

impl<F: Future + Unpin> Body<F> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<F::Output> {
        self.run_in_scope(|stored_future| {
            let Some(future) = stored_future else { return Poll::Pending };
            let output = ready!(Pin::new(future).poll(context));
            *stored_future = None;
            Poll::Ready(output)
        })
    }
}

impl<F> Drop for Body<F> {
    fn drop(&mut self) {
        if self.future.is_some() {
            self.run_in_scope(|future| *future = None);
        }
    }
}

impl<F: Future + Unpin> GuardedBody<F> {
    async fn run(mut self) -> Result<F::Output, LockError> {
        let output = self.supervise().await;
        drop(self.body);
        self.guard.release_and_return(output, Dispatch::Foreground).await
    }

    async fn supervise(&mut self) -> Result<F::Output, LockError> {
        let lease = self.guard.lease();
        let should_cancel = self.guard.options.on_lost == OnLost::Cancel;
        let mut lost = pin!(lease.lost());
        let mut is_started = false;
        poll_fn(|context| {
            if !std::mem::replace(&mut is_started, true) {
                lease.check_before_body()?;
            } else if should_cancel {
                lease.check()?;
            }
            let poll = self.body.poll(context);
            if poll.is_pending()
                && !self.guard.is_loss_reported
                && lost.as_mut().poll(context).is_ready()
                && let Err(error) = lease.check()
            {
                self.guard.report_loss(&error);
                if should_cancel {
                    return Poll::Ready(Err(error));
                }
            }
            poll.map(Ok)
        })
        .await
    }
}
