//! The public client, and the lookup of the ambient one.

use std::any::Any;
use std::fmt::{self, Display};
use std::future::poll_fn;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use super::scope::{self, Frame};
use crate::backend::memory::MemoryBackend;
use crate::client::{Client, ClientHandle};
use crate::{Builder, LockError, Request};

static GLOBAL: RwLock<Option<Locks>> = RwLock::new(None);
static FROM_ENVIRONMENT: OnceLock<Locks> = OnceLock::new();

/// A client for locks. Create one for the process and clone it: clones share its connections and
/// queues, and work from any thread or runtime.
///
/// ```no_run
/// # async fn example() -> Result<(), lock_core::LockError> {
/// let locks = lock_core::Locks::connect("redis://127.0.0.1:6379").await?;
/// let answer = locks.lock("report").run(async { 42 }).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Locks(Arc<ClientHandle>);

impl Locks {
    pub(crate) fn new(client: ClientHandle) -> Locks {
        Locks(Arc::new(client))
    }

    /// Connects with the default settings. [`Builder`] lists the URL formats.
    ///
    /// # Errors
    ///
    /// As for [`Builder::connect`].
    pub async fn connect(url: impl AsRef<str>) -> Result<Locks, LockError> {
        Locks::builder(url).connect().await
    }

    /// Returns a builder, for other settings.
    pub fn builder(url: impl AsRef<str>) -> Builder {
        Builder::new(url.as_ref())
    }

    /// Connects to independent Redis servers, a majority of which must grant each lock. See
    /// [`Builder::quorum`].
    ///
    /// # Errors
    ///
    /// As for [`Builder::connect`], if there is no majority.
    pub async fn quorum(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Locks, LockError> {
        Builder::quorum(urls).connect().await
    }

    /// A client with its own in-process backend, for tests. Its locks exclude only calls on this
    /// client and its clones.
    pub fn in_memory() -> Locks {
        Builder::open_in_memory()
    }

    /// Starts or ends a simulated outage of an [in-memory](Self::in_memory) backend.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) on any other client.
    pub fn simulate_outage(&self, down: bool) -> Result<(), LockError> {
        let backend: &dyn Any = &*self.get_client().backend;
        let cause = "`simulate_outage` requires the in-memory backend";
        let memory = backend.downcast_ref::<MemoryBackend>();
        memory.ok_or_else(|| LockError::invalid_configuration(cause))?.set_outage(down);
        Ok(())
    }

    /// Makes this the client of every `#[redis_lock]` function that has no other.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if one is already set. Tests should use
    /// [`scope`](Self::scope), and a reconfiguration [`replace_global`](Self::replace_global).
    pub fn set_global(&self) -> Result<(), LockError> {
        let mut global = GLOBAL.write().unwrap_or_else(PoisonError::into_inner);
        if global.is_some() {
            let cause = "the global client is already set; use `replace_global`, or `scope` to select another one temporarily";
            return Err(LockError::invalid_configuration(cause));
        }
        *global = Some(self.clone());
        Ok(())
    }

    /// Like [`set_global`](Self::set_global), but replaces and returns the current global client.
    /// Calls in progress keep the client that they started with.
    pub fn replace_global(&self) -> Option<Locks> {
        GLOBAL.write().unwrap_or_else(PoisonError::into_inner).replace(self.clone())
    }

    /// Makes this the client of the `#[redis_lock]` functions that `future` calls. Tasks that it
    /// spawns do not inherit it.
    pub fn scope<F: IntoFuture>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let (locks, mut future) = (self.clone(), Box::pin(future.into_future()));
        poll_fn(move |cx| locks.scope_blocking(|| future.as_mut().poll(cx)))
    }

    /// Like [`scope`](Self::scope), for code that is not async.
    pub fn scope_blocking<T>(&self, body: impl FnOnce() -> T) -> T {
        scope::enter_frame(Frame::Client(self.clone()), body)
    }

    /// The client that `#[redis_lock]` would use here: that of the innermost [`scope`](Self::scope)
    /// or locked body, else the [global](Self::set_global) one, else one opened from
    /// [the environment](Builder::from_env). It never blocks.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if there is none of these, or the URL is malformed.
    pub fn ambient() -> Result<Locks, LockError> {
        let get_global = || GLOBAL.read().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(locks) =
            scope::find_client().or_else(get_global).or_else(|| FROM_ENVIRONMENT.get().cloned())
        {
            return Ok(locks);
        }
        let opened = Builder::from_env()?.connect_lazy()?;
        Ok(FROM_ENVIRONMENT.get_or_init(|| opened).clone())
    }

    /// Requests the lock named `key`. It waits indefinitely unless given a [`max_wait`](Request::max_wait).
    pub fn lock(&self, key: impl Display) -> Request {
        Request::for_key(self, key)
    }

    /// Requests the lock named `key`, without waiting.
    pub fn try_lock(&self, key: impl Display) -> Request {
        self.lock(key).max_wait(Duration::ZERO)
    }

    /// Requests several locks, all or none. They are acquired in sorted order, so calls cannot deadlock.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
    /// # let locks = lock_core::Locks::in_memory();
    /// let guard = locks.lock_all(["account:9", "account:2"]).await?;
    /// assert_eq!(guard.key(), "account:9");
    /// assert!(guard.fence_of("account:2").is_some());
    /// # Ok(()) }
    /// ```
    pub fn lock_all(&self, keys: impl IntoIterator<Item: Display>) -> Request {
        Request::for_keys(self, keys)
    }

    /// Requests several locks, all or none, without waiting.
    pub fn try_lock_all(&self, keys: impl IntoIterator<Item: Display>) -> Request {
        self.lock_all(keys).max_wait(Duration::ZERO)
    }

    pub(crate) fn get_client(&self) -> &Client {
        &self.0
    }
}

impl fmt::Debug for Locks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locks").finish_non_exhaustive()
    }
}
