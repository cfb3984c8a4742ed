//! The options of one call, and their validation.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::guard::GuardOptions;
use super::{Plain, scope};
use crate::client::{AcquireCall, CallOptions, Dispatch};
use crate::model::limits::{
    self, LEASE_RANGE, MAX_IDENTITY_BYTES, MAX_KEY_COUNT, MAX_MIN_HOLD, MAX_PERMITS, PERIOD_RANGE,
};
use crate::model::{Extension, JobSchedule, Key, RunOperation};
use crate::telemetry;
use crate::{ErrorKind, Guard, Lease, LockError, Locks, Mode, OnLost, runtime};

const DEFAULT_LEASE: Duration = Duration::from_secs(30);

/// A lock to acquire, and its options. Await it for a [`Guard`], or give it a body to [`run`](Self::run).
///
/// Calls on one client get a lock in the order in which they were first polled, and clients take
/// turns.
///
/// # Errors
///
/// - [`ErrorKind::Busy`]: another holder had it until `max_wait` elapsed.
/// - [`ErrorKind::Unavailable`]: the server did not respond, or rejected the request.
/// - [`ErrorKind::Invalid`]: an option is out of range, a key is not 1 to 4,096 bytes long, there
///   are not 1 to 1,000 keys, or the server is not safe for locks.
/// - [`ErrorKind::Lost`]: the call is inside a body that has lost this same lock.
///
/// # Cancel safety
///
/// A request that is dropped at any point loses its queue position and holds nothing.
#[derive(Clone, Debug)]
#[must_use = "a request does nothing until it is awaited or run"]
pub struct Request<Kind = Plain> {
    locks: Locks,
    /// Sorted, and without duplicates.
    keys: SmallVec<Key, 1>,
    options: Options,
    kind: PhantomData<fn() -> Kind>,
}

#[derive(Clone, Debug)]
struct Options {
    /// The index of the key that the caller named first.
    first_key_index: usize,
    max_wait: Duration,
    lease: Option<Duration>,
    min_hold: Duration,
    max_hold: Duration,
    guard: GuardOptions,
    shared: bool,
    permits: Option<u32>,
    rare_options: Option<Box<RareOptions>>,
}

/// Boxed, to keep the future of a locked function small.
#[derive(Clone, Debug, Default)]
struct RareOptions {
    identity: Option<String>,
    schedule: Option<JobSchedule>,
    retry_failed: bool,
}

impl Request {
    pub(crate) fn for_key(locks: &Locks, key: impl Display) -> Request {
        Request::new(locks, SmallVec::from([render_key(key)]), 0)
    }

    pub(crate) fn for_keys(locks: &Locks, named: impl IntoIterator<Item: Display>) -> Request {
        let (mut keys, mut first) = (BTreeSet::<Key>::new(), None);
        for key in named {
            let key = render_key(key);
            first.get_or_insert_with(|| key.clone());
            if keys.insert(key) && keys.len() > MAX_KEY_COUNT {
                break;
            }
        }
        let first_key_index = keys.iter().position(|key| Some(key) == first.as_ref()).unwrap_or(0);
        Request::new(locks, keys.into_iter().collect(), first_key_index)
    }

    fn new(locks: &Locks, keys: SmallVec<Key, 1>, first_key_index: usize) -> Request {
        let options = Options {
            first_key_index,
            max_wait: Duration::MAX,
            lease: None,
            min_hold: Duration::ZERO,
            max_hold: Duration::MAX,
            guard: GuardOptions {
                on_lost: OnLost::Cancel,
                waits_for_release: true,
                label: "unlabelled",
            },
            shared: false,
            permits: None,
            rare_options: None,
        };
        Request { locks: locks.clone(), keys, options, kind: PhantomData }
    }
}

impl<Kind> Request<Kind> {
    /// How long to wait. Zero tries once, and [`Duration::MAX`] waits indefinitely.
    ///
    /// Even with a shorter wait, a request in flight gets the whole response timeout, 2 s by default.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
    /// # let locks = lock_core::Locks::in_memory();
    /// let _held = locks.lock("report").await?;
    /// let second = locks.lock("report").max_wait(Duration::from_millis(20)).await;
    /// assert_eq!(second.unwrap_err().kind(), lock_core::ErrorKind::Busy);
    /// # Ok(()) }
    /// ```
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.options.max_wait = max_wait;
        self
    }

    /// The lease: how long the lock stays held after its holder crashes. From 100 ms to 24 h, or
    /// within a ZooKeeper server's range, and 30 s by default. It is renewed while the lock is held,
    /// so it does not limit the body's duration.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let locks = lock_core::Locks::in_memory();
    /// locks.lock("leader").expire(Duration::from_secs(5)).run_blocking(|| ())?;
    /// # Ok::<(), lock_core::LockError>(())
    /// ```
    pub fn expire(mut self, lease: Duration) -> Self {
        self.options.lease = Some(lease);
        self
    }

    /// Once acquired, the lock stays held this long, even if the body ends or the process dies. The
    /// caller does not wait for it. Up to 366 days.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let locks = lock_core::Locks::in_memory();
    /// let send_mail = || locks.try_lock("mail:7").min_hold(Duration::from_mins(1)).run_blocking(|| ());
    /// assert!(send_mail().is_ok());
    /// assert!(send_mail().is_err()); // within the cooldown
    /// ```
    pub fn min_hold(mut self, min_hold: Duration) -> Self {
        self.options.min_hold = min_hold;
        self
    }

    /// The lease counts as lost after this long, so that a hung body cannot hold the lock indefinitely.
    ///
    /// The holder is notified first. The lock is freed when the holder releases it, or after 500 ms.
    /// For a blocking body or with [`OnLost::Finish`], that grace period is a whole lease.
    ///
    /// ```
    /// # use std::{future::pending, time::Duration};
    /// # #[tokio::main] async fn main() {
    /// # let locks = lock_core::Locks::in_memory();
    /// let hung = locks.lock("import").max_hold(Duration::from_millis(20)).run(pending::<()>());
    /// assert_eq!(hung.await.unwrap_err().kind(), lock_core::ErrorKind::Lost);
    /// # }
    /// ```
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.options.max_hold = max_hold;
        self
    }

    /// What happens to the body if the lease is lost. By default it is cancelled.
    ///
    /// ```
    /// # use lock_core::OnLost;
    /// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
    /// # let locks = lock_core::Locks::in_memory();
    /// let body = async { locks.force_release("mail").await.map(|_| "sent") };
    /// assert_eq!(locks.lock("mail").on_lost(OnLost::Finish).run(body).await??, "sent");
    /// # Ok(()) }
    /// ```
    pub fn on_lost(mut self, on_lost: OnLost) -> Self {
        self.options.guard.on_lost = on_lost;
        self
    }

    /// The call returns without waiting for the reply to its release, which saves one of its two round
    /// trips. Other processes can then find the lock still held just after the call, and a loss
    /// that only the release would reveal is not reported.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
    /// # let locks = lock_core::Locks::in_memory();
    /// locks.lock("cart:7").release_in_background().run(async {}).await?;
    /// # Ok(()) }
    /// ```
    pub fn release_in_background(mut self) -> Self {
        self.options.guard.waits_for_release = false;
        self
    }

    /// Requests a read lock: any number of shared holders, or one exclusive holder. New readers
    /// queue behind a waiting writer.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
    /// # let locks = lock_core::Locks::in_memory();
    /// let _first = locks.try_lock("prices").shared().await?;
    /// let _second = locks.try_lock("prices").shared().await?;
    /// assert!(locks.try_lock("prices").await.is_err());
    /// # Ok(()) }
    /// ```
    pub fn shared(mut self) -> Self {
        self.options.shared = true;
        self
    }

    /// Requests one permit of a semaphore that has `permits`, from 1 to 10,000. All holders of a
    /// key must pass the same number.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
    /// # let locks = lock_core::Locks::in_memory();
    /// let export = || locks.try_lock("exports").permits(2);
    /// let _running = (export().await?, export().await?);
    /// assert!(export().await.is_err());
    /// # Ok(()) }
    /// ```
    pub fn permits(mut self, permits: u32) -> Self {
        self.options.permits = Some(permits);
        self
    }

    /// Names the lock in metrics, which never contain the key itself. The attribute passes its key's
    /// template.
    ///
    /// ```
    /// # let (locks, id) = (lock_core::Locks::in_memory(), 7);
    /// locks.lock(format!("order:{id}")).label("order:{id}").run_blocking(|| ())?;
    /// # Ok::<(), lock_core::LockError>(())
    /// ```
    pub fn label(mut self, label: &'static str) -> Self {
        self.options.guard.label = label;
        self
    }

    /// Names the holder for [`inspect`](Locks::inspect), in addition to its host and process id: 1 to 256
    /// bytes, without control characters.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
    /// # let locks = lock_core::Locks::in_memory();
    /// let _guard = locks.lock("consumer").identity("pod-7").await?;
    /// let holders = locks.inspect("consumer").await?.unwrap().holders;
    /// assert_eq!(holders[0].identity.as_deref(), Some("pod-7"));
    /// # Ok(()) }
    /// ```
    pub fn identity(mut self, identity: impl Into<String>) -> Self {
        self.options.rare_options.get_or_insert_default().identity = Some(identity.into());
        self
    }

    pub(crate) fn with_job(mut self, schedule: JobSchedule) -> Self {
        self.options.rare_options.get_or_insert_default().schedule = Some(schedule);
        self
    }

    pub(crate) fn with_retry_failed(mut self, retry_failed: bool) -> Self {
        self.options.rare_options.get_or_insert_default().retry_failed = retry_failed;
        self
    }

    pub(crate) fn convert_kind<Other>(self) -> Request<Other> {
        Request { locks: self.locks, keys: self.keys, options: self.options, kind: PhantomData }
    }
}

impl Request {
    /// Acquires the lock, runs `body` under it, and releases it, as the attribute does.
    ///
    /// # Errors
    ///
    /// Those of [`Request`], and then the body has not run. [`ErrorKind::Lost`] if the lease ended
    /// before the body did.
    ///
    /// # Cancel safety
    ///
    /// Dropping this future drops the body, and then releases the lock.
    pub fn run<F: IntoFuture>(self, body: F) -> impl Future<Output = Result<F::Output, LockError>> {
        self.run_pinned(Box::pin(body.into_future()))
    }

    #[expect(clippy::manual_async_fn, reason = "an `async fn` would store the request twice")]
    pub(crate) fn run_pinned<F: Future + Unpin>(
        self,
        body: F,
    ) -> impl Future<Output = Result<F::Output, LockError>> {
        async move { self.acquire(Dispatch::Foreground).await?.run_pinned(body).await }
    }

    /// Like [`run`](Self::run), but blocks the thread, and needs no runtime. The body cannot be
    /// interrupted: it runs to completion, and then a loss is reported.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    pub fn run_blocking<T>(self, body: impl FnOnce() -> T) -> Result<T, LockError> {
        self.acquire_blocking()?.run_blocking(body)
    }
}

impl<Kind> Request<Kind> {
    /// Like awaiting the request, but blocks the thread, and needs no runtime.
    ///
    /// # Errors
    ///
    /// Those of [`Request`].
    pub fn acquire_blocking(self) -> Result<Guard, LockError> {
        runtime::block_on(self.acquire(Dispatch::Background))
    }

    async fn acquire(&self, dispatch: Dispatch) -> Result<Guard, LockError> {
        let client = self.locks.get_client();
        let started_at = client.now();
        let result = match self.validate() {
            Ok(options) => {
                AcquireCall::new(
                    client,
                    &self.keys,
                    options,
                    dispatch,
                    scope::find_parent,
                    started_at,
                )
                .run()
                .await
            }
            Err(error) => Err(error),
        };
        let now = client.now();
        let acquisitions = result.inspect_err(|error| {
            telemetry::record_failure(self.options.guard.label, error, now - started_at)
        })?;
        let lease = Lease::new(self.locks.clone(), acquisitions, self.options.first_key_index);
        let guard = Guard::new(lease, self.options.guard, now);
        telemetry::record_acquisition(
            self.options.guard.label,
            guard.key(),
            guard.fence(),
            now - started_at,
        );
        Ok(guard)
    }

    pub(crate) fn build_invalid_error(&self, cause: String) -> LockError {
        let key = self.keys.get(self.options.first_key_index).map_or("", |key| key);
        LockError::new(ErrorKind::Invalid, key, cause)
    }

    pub(crate) fn validate(&self) -> Result<CallOptions, LockError> {
        self.keys.iter().try_for_each(|key| limits::validate_key(key))?;
        let reject = |cause: String| Err(self.build_invalid_error(cause));
        let Options { max_wait, min_hold, max_hold, .. } = self.options;
        let extension = self.build_extension().map_err(|cause| self.build_invalid_error(cause))?;
        let lease = match (
            self.options.lease,
            self.options.rare_options.as_ref().and_then(|options| options.schedule),
        ) {
            (None, Some(JobSchedule::Period(period))) => period.min(DEFAULT_LEASE),
            (lease, _) => lease.unwrap_or(DEFAULT_LEASE),
        };
        let capabilities = &self.locks.get_client().capabilities;
        match self.keys.len() {
            0 => return Err(LockError::invalid_key("", "a call needs at least one key")),
            1..=MAX_KEY_COUNT => {}
            _ => {
                let key = &*self.keys[self.options.first_key_index];
                return Err(LockError::invalid_key(key, "a call takes at most 1,000 keys"));
            }
        }
        if !LEASE_RANGE.contains(&lease) {
            return reject(format!(
                "the lease (expire) must be from 100 ms to 24 h, not {lease:?}"
            ));
        }
        if min_hold > MAX_MIN_HOLD {
            return reject(format!("min_hold must be at most 366 days, not {min_hold:?}"));
        }
        if max_hold.is_zero() {
            return reject("max_hold must be above zero; omit it for no limit".into());
        }
        let mode = match (self.options.shared, self.options.permits) {
            (false, None) => Mode::Exclusive,
            (true, None) => Mode::Shared,
            (false, Some(permits @ 1..=MAX_PERMITS)) => Mode::Permits(permits),
            (false, Some(permits)) => {
                return reject(format!("permits must be from 1 to 10,000, not {permits}"));
            }
            (true, Some(_)) => return reject("shared and permits cannot be combined".into()),
        };
        if mode != Mode::Exclusive && !capabilities.supports_multiple_holders {
            let backend = capabilities.description;
            return reject(format!(
                "{backend} supports only exclusive locks, not shared or permits"
            ));
        }
        Ok(CallOptions { mode, lease, max_wait, min_hold, max_hold, extension })
    }

    fn build_extension(&self) -> Result<Option<Arc<Extension>>, String> {
        let Some(RareOptions { identity, schedule, retry_failed }) =
            self.options.rare_options.as_deref()
        else {
            return Ok(None);
        };
        if let Some(identity) = identity
            && (!(1..=MAX_IDENTITY_BYTES).contains(&identity.len())
                || identity.contains(char::is_control))
        {
            let truncated: String = identity.chars().take(MAX_IDENTITY_BYTES + 1).collect();
            return Err(format!(
                "identity must have 1 to 256 bytes and no control characters, not {truncated:?}"
            ));
        }
        if let Some(JobSchedule::Period(period)) = schedule
            && !(PERIOD_RANGE.contains(period) && period.subsec_nanos() % 1_000_000 == 0)
        {
            return Err(format!(
                "once_per must be from 1 s to 366 days, in whole milliseconds, not {period:?}"
            ));
        }
        if schedule.is_some() {
            self.locks.check_supports_jobs()?;
            if self.options.shared || self.options.permits.is_some() || self.keys.len() > 1 {
                return Err("once_per and tick need an exclusive lock on one key".into());
            }
        }
        let run =
            schedule.map(|schedule| RunOperation::Claim { schedule, retry_failed: *retry_failed });
        Ok((identity.is_some() || run.is_some())
            .then(|| Arc::new(Extension { identity: identity.clone(), run })))
    }
}

fn render_key(key: impl Display) -> Key {
    // Unlike `to_string`, this rarely reallocates.
    let mut text = String::with_capacity(64);
    write!(text, "{key}").expect("a key's Display implementation returned an error");
    text.into()
}

impl<Kind: 'static> IntoFuture for Request<Kind> {
    type Output = Result<Guard, LockError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.acquire(Dispatch::Foreground).await })
    }
}
