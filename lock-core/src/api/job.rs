//! Requests that run a job once for each period or tick.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use crate::model::{
    Extension, JobSchedule, Key, Operation, OperationKind, Response, RunOperation, limits,
};
use crate::{ErrorKind, LockError, Locks, Request, RunInfo};

/// Marks a [`Request`] without a period or tick.
#[derive(Clone, Copy, Debug)]
pub enum Plain {}

/// Marks a [`Request`] with [`once_per`](Request::once_per) or [`tick`](Request::tick).
#[derive(Clone, Copy, Debug)]
pub enum Job {}

/// The value of a job's body, which decides whether the run [failed](crate::RunOutcome::Failed).
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say whether the job failed",
    label = "return a `Result`, or write `impl JobOutput for {Self} {{}}`"
)]
pub trait JobOutput {
    /// `false` by default.
    fn is_failure(&self) -> bool {
        false
    }
}

impl<T, E> JobOutput for Result<T, E> {
    fn is_failure(&self) -> bool {
        self.is_err()
    }
}

impl<T> JobOutput for Option<T> {}
impl<T> JobOutput for Vec<T> {}

macro_rules! impl_job_output {
    ($($ty:ty)*) => { $(#[diagnostic::do_not_recommend] impl JobOutput for $ty {})* };
}

impl_job_output!(() ! bool u8 u16 u32 u64 usize i8 i16 i32 i64 isize f32 f64 String &str);

impl Request {
    /// Runs the body at most once in each `period`, from 1 s to 366 days, whichever replica calls
    /// and whenever its timer fires.
    ///
    /// Periods are multiples of `period` since the Unix epoch, on the server's clock. The first call
    /// in a period runs. The others are [`Busy`](ErrorKind::Busy), with
    /// [`is_already_run`](LockError::is_already_run). A call that finds the lock held, or whose body
    /// never starts, consumes nothing.
    ///
    /// If the current period has run and ends within a tenth of its length, at most 30 s, the call
    /// waits for the next one regardless of `max_wait`. So a timer that jitters around the boundary
    /// misses no period.
    ///
    /// The default lease becomes the smaller of 30 s and `period`. The lock must be exclusive and
    /// have one key, and the backend must not be a quorum.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let locks = lock_core::Locks::in_memory();
    /// let send = || locks.try_lock("invoices").once_per(Duration::from_hours(24)).run_blocking(|| ());
    /// send()?;
    /// println!("{:?}", send()); // Err(Busy(lock "invoices" is busy: this period or tick has already run))
    /// # Ok::<(), lock_core::LockError>(())
    /// ```
    pub fn once_per(self, period: Duration) -> Request<Job> {
        self.with_job(JobSchedule::Period(period)).convert_kind()
    }

    /// Runs the body only if `tick` is above the last one recorded for the key. Use it instead of
    /// [`once_per`](Self::once_per) when a scheduler gives every replica the same fire time.
    ///
    /// ```
    /// # let locks = lock_core::Locks::in_memory();
    /// let report = |fire_time| locks.try_lock("report").tick(fire_time).run_blocking(|| ());
    /// report(1_800_000_000)?;
    /// assert!(report(1_800_000_000).unwrap_err().is_already_run());
    /// report(1_800_000_060)?;
    /// # Ok::<(), lock_core::LockError>(())
    /// ```
    pub fn tick(self, tick: u64) -> Request<Job> {
        self.with_job(JobSchedule::Tick(tick)).convert_kind()
    }
}

impl Request<Job> {
    /// Lets this call run again in a period or tick whose run returned `Err`, panicked, was lost or
    /// cancelled, or died. Without it, any run that has started consumes its period.
    pub fn retry_failed(self) -> Request<Job> {
        self.with_retry_failed(true)
    }

    /// Like `run` on any other request, and records the outcome of `body`.
    ///
    /// # Errors
    ///
    /// Those of [`Request`]. [`ErrorKind::Lost`] if the lease ended before the body did.
    pub fn run<F: IntoFuture<Output: JobOutput>>(
        self,
        body: F,
    ) -> impl Future<Output = Result<F::Output, LockError>> {
        let body = body.into_future();
        self.convert_kind::<Plain>().run(async { record_output(body.await, JobOutput::is_failure) })
    }

    /// Like [`run`](Self::run), but blocks the thread, and needs no runtime.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    pub fn run_blocking<T: JobOutput>(self, body: impl FnOnce() -> T) -> Result<T, LockError> {
        self.convert_kind::<Plain>().run_blocking(|| record_output(body(), T::is_failure))
    }
}

/// Must run inside the job's body.
pub(crate) fn record_output<T>(output: T, is_failure: fn(&T) -> bool) -> T {
    if is_failure(&output)
        && let Some(lease) = crate::current()
    {
        lease.mark_failed();
    }
    output
}

impl Locks {
    /// The last run of the job `key`, or `None` if there is no record of one.
    ///
    /// # Errors
    ///
    /// As for [`inspect`](Self::inspect), and [`Invalid`](ErrorKind::Invalid) on a quorum.
    pub async fn fetch_last_run(&self, key: impl Display) -> Result<Option<RunInfo>, LockError> {
        Ok(self.fetch_runs(vec![key.to_string().into()]).await?.pop())
    }

    /// The last run of every job whose name starts with `prefix`, sorted by name.
    ///
    /// # Errors
    ///
    /// As for [`fetch_last_run`](Self::fetch_last_run).
    pub async fn list_runs(&self, prefix: &str) -> Result<Vec<RunInfo>, LockError> {
        let prefix = prefix.to_owned();
        let keys = self.get_client().call_backend(|backend| async move {
            backend.list_jobs(&prefix).await.map_err(|error| error.to_lock_error(""))
        });
        let mut runs = self.fetch_runs(keys.await?).await?;
        runs.sort_by(|a, b| a.key.cmp(&b.key));
        runs.dedup_by(|a, b| a.key == b.key);
        Ok(runs)
    }

    /// Deletes the run record of `key`, so that the next call runs. Returns whether there was one.
    /// A run in progress keeps its lock.
    ///
    /// # Errors
    ///
    /// As for [`fetch_last_run`](Self::fetch_last_run).
    pub async fn reset_run(&self, key: impl Display) -> Result<bool, LockError> {
        let responses =
            self.execute_run_operations(vec![key.to_string().into()], RunOperation::Reset).await?;
        Ok(matches!(responses[..], [(_, Response::Done)]))
    }

    async fn fetch_runs(&self, keys: Vec<Key>) -> Result<Vec<RunInfo>, LockError> {
        let responses = self.execute_run_operations(keys, RunOperation::Fetch).await?.into_iter();
        Ok(responses
            .filter_map(
                |(_, response)| if let Response::Run(run) = response { Some(*run) } else { None },
            )
            .collect())
    }

    async fn execute_run_operations(
        &self,
        keys: Vec<Key>,
        run_operation: RunOperation,
    ) -> Result<Vec<(Operation, Response)>, LockError> {
        self.check_supports_jobs()
            .map_err(|cause| LockError::new(ErrorKind::Invalid, "", cause))?;
        keys.iter().try_for_each(|key| limits::validate_key(key))?;
        let extension = Some(Arc::new(Extension { identity: None, run: Some(run_operation) }));
        let build_operation = |key| Operation {
            extension: extension.clone(),
            ..Operation::new(key, 0, OperationKind::Inspect)
        };
        self.get_client().execute_operations(keys.into_iter().map(build_operation).collect()).await
    }

    pub(crate) fn check_supports_jobs(&self) -> Result<(), String> {
        let capabilities = &self.get_client().capabilities;
        let backend = capabilities.description;
        capabilities
            .supports_jobs
            .then_some(())
            .ok_or_else(|| format!("{backend} does not support once_per, tick or run records"))
    }
}
