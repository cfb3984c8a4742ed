//! Settings, and the choice of a backend from the URL.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use futures_util::{FutureExt, TryFutureExt};

#[cfg(not(all(feature = "postgres", feature = "zookeeper")))]
use crate::backend::describe_missing_feature;
use crate::backend::memory::MemoryBackend;
use crate::backend::quorum::QuorumBackend;
use crate::backend::{Backend, BackendContext, BackendUrl, Settings, redis};
use crate::client::ClientHandle;
use crate::model::ClientIdentity;
use crate::{Credentials, LockError, Locks, runtime};

/// The settings of a client. Most are also URL parameters, over which the methods take precedence.
///
/// | URL | Backend | Feature |
/// |---|---|---|
/// | `redis://[user:password@]host[:port][/db]`, or `valkey://` | one Redis or Valkey server, with or without replicas | |
/// | `unix:///path[?db=1&user=name&pass=password]` | the same, over a Unix socket | |
/// | `rediss://…` | the same, over TLS | `tls` |
/// | `redis+sentinel://[user:password@]host:port,host:port/name[/db]` | Sentinel | `sentinel` |
/// | `redis+cluster://[user:password@]host:port,host:port` | Cluster | `cluster` |
/// | `rediss+sentinel://…`, `rediss+cluster://…` | those two, over TLS | `tls` too |
/// | `postgres://[user:password@]host[:port][,host:port]/database`, with libpq's parameters | PostgreSQL | `postgres` |
/// | `zookeeper://[user:password@]host:port,host:port[/chroot]` | ZooKeeper | `zookeeper` |
/// | `memory://` | a new [in-memory](Locks::in_memory) backend | |
///
/// The parameters are `prefix`, `allow_eviction`, `replica_acks` and `response_timeout_ms`; for
/// TLS, `tls_server_name` and the paths `ca_cert`, `client_cert` and `client_key`; and for sentinels,
/// `sentinel_username` and `sentinel_password`. A TLS URL that ends in `#insecure` accepts any
/// certificate. A setting that the backend does not support is [`Invalid`](crate::ErrorKind::Invalid).
///
/// ```no_run
/// # async fn example() -> Result<(), lock_core::LockError> {
/// let locks = lock_core::Locks::builder("redis://127.0.0.1").prefix("shop:").connect().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a builder does nothing until it connects"]
pub struct Builder {
    urls: Vec<String>,
    is_quorum: bool,
    settings: Settings,
    /// The environment variable that the URLs came from.
    variable: Option<&'static str>,
}

impl Builder {
    pub(crate) fn new(url: &str) -> Builder {
        Builder { is_quorum: false, ..Builder::quorum([url]) }
    }

    /// Selects Redlock: a majority of these independent Redis servers must grant each lock, so locking
    /// continues while a minority is down. It supports only exclusive locks and no jobs, and waiters poll.
    pub fn quorum(urls: impl IntoIterator<Item: AsRef<str>>) -> Builder {
        let urls = urls.into_iter().map(|url| url.as_ref().into()).collect();
        Builder { urls, is_quorum: true, settings: Settings::default(), variable: None }
    }

    /// Reads the URL from `LOCK_URL`, else `REDIS_LOCK_URL`, else `REDIS_URL`. A blank
    /// variable counts as unset. Several URLs separated by spaces form a
    /// [quorum](Self::quorum).
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if none is set.
    pub fn from_env() -> Result<Builder, LockError> {
        for name in ["LOCK_URL", "REDIS_LOCK_URL", "REDIS_URL"] {
            let url = env::var_os(name).unwrap_or_default().into_string();
            let url =
                url.map_err(|_| LockError::invalid_configuration(format!("{name} is not UTF-8")))?;
            let builder =
                match BackendUrl::remove_quotes(&url).split_whitespace().collect::<Vec<_>>()[..] {
                    [] => continue,
                    ref urls @ [_, _, ..] if urls.iter().all(|url| url.contains("://")) => {
                        Builder::quorum(urls)
                    }
                    _ => Builder::new(&url),
                };
            return Ok(Builder { variable: Some(name), ..builder });
        }
        Err(LockError::invalid_configuration(
            "there is no client: set LOCK_URL, REDIS_LOCK_URL or REDIS_URL, or call \
             `set_global()` on a `Locks`, or in a test use `Locks::in_memory().scope(..)`",
        ))
    }

    /// The prefix of every lock's name in the server: `lock:` by default. Only clients with the same
    /// prefix share locks. In Redis, the prefix alone is the key of the fencing counter.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Builder {
        self.settings.prefix = Some(prefix.into());
        self
    }

    /// Accepts a Redis server that may evict keys. When its memory is full it can then delete a held lock,
    /// and admit a second holder until the first one is notified. It also accepts a server that
    /// does not reveal its eviction policy.
    pub fn allow_eviction(mut self) -> Builder {
        self.settings.allow_eviction = Some(true);
        self
    }

    /// How many Redis replicas or PostgreSQL standbys must acknowledge each grant and renewal: all by
    /// default. With fewer, a failover can admit a second holder.
    pub fn replica_acks(mut self, replicas: usize) -> Builder {
        self.settings.replica_acks = Some(replicas);
        self
    }

    /// How long the server has to respond: from 50 ms to 60 s, and 2 s by default.
    pub fn response_timeout(mut self, timeout: Duration) -> Builder {
        self.settings.response_timeout = Some(timeout);
        self
    }

    /// Supplies the user name and password instead of the URL, for secrets that rotate or expire.
    ///
    /// It is called for each new connection to a Redis data node or to PostgreSQL, and on Redis again
    /// before a token [expires](Credentials::expires_in). It runs on the library's tokio runtime and must
    /// not block. Its timeout is half the response timeout, so it should cache what is slow to fetch.
    ///
    /// ```no_run
    /// # use lock_core::{Credentials, Locks};
    /// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
    /// # async fn example() -> Result<(), lock_core::LockError> {
    /// let builder = Locks::builder("redis://cache.internal").credentials_provider(|| async {
    ///     let credentials = Credentials::new("app", fetch_token().await?);
    ///     Ok::<_, std::io::Error>(credentials.expires_in(std::time::Duration::from_mins(15)))
    /// });
    /// let locks = builder.connect().await?;
    /// # Ok(()) }
    /// ```
    pub fn credentials_provider<F, E>(
        mut self,
        provider: impl Fn() -> F + Send + Sync + 'static,
    ) -> Builder
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        self.settings.credentials_provider =
            Some(Arc::new(move || provider().map_err(E::into).boxed()));
        self
    }

    /// The name that every server's certificate must have, instead of the host that the URL, a
    /// sentinel or the cluster gives for it.
    #[cfg(any(feature = "tls", feature = "postgres"))]
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Builder {
        self.settings.tls_server_name = Some(name.into());
        self
    }

    /// Trusts this certificate authority, in PEM, instead of the system's.
    #[cfg(any(feature = "tls", feature = "postgres"))]
    pub fn ca_cert(mut self, pem: impl Into<Vec<u8>>) -> Builder {
        self.settings.ca_cert = Some(pem.into());
        self
    }

    /// Presents this client certificate. It and its key are in PEM.
    #[cfg(any(feature = "tls", feature = "postgres"))]
    pub fn client_cert(mut self, cert: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Builder {
        (self.settings.client_cert, self.settings.client_key) =
            (Some(cert.into()), Some(key.into()));
        self
    }

    /// Connects, and verifies that the server is safe for locks and permits every operation. The
    /// client then reconnects automatically.
    ///
    /// # Errors
    ///
    /// - [`Invalid`](crate::ErrorKind::Invalid): the URL is malformed or needs a missing feature, or the
    ///   server may evict keys or fails the self-test.
    /// - [`Unavailable`](crate::ErrorKind::Unavailable): the server does not respond, rejects the
    ///   credentials or denies a command.
    pub async fn connect(self) -> Result<Locks, LockError> {
        let locks = self.connect_lazy()?;
        let check = locks.get_client().call_backend(|backend| async move {
            backend.verify_server().await.map_err(|error| error.to_lock_error(""))
        });
        check.await.map(|()| locks.clone())
    }

    /// Like [`connect`](Self::connect), but blocks the thread, and needs no runtime.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    pub fn connect_blocking(self) -> Result<Locks, LockError> {
        runtime::block_on(self.connect())
    }

    /// Returns immediately and connects in the background, for a service that must start while the
    /// server is down. The server is checked before the first lock is granted.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the URL is malformed or needs a missing feature.
    pub fn connect_lazy(self) -> Result<Locks, LockError> {
        let is_memory = |url: &String| BackendUrl::parse(url).is_ok_and(|it| it.scheme == "memory");
        let runtime = runtime::select_runtime(self.urls.iter().all(is_memory));
        let (context, events) = BackendContext::new(ClientIdentity::generate(), runtime);
        let backend = self.open_backend(&context).map_err(|cause| match self.variable {
            Some(name) => LockError::invalid_configuration(format!("with {name}: {cause}")),
            None => LockError::invalid_configuration(cause),
        })?;
        Ok(Locks::new(ClientHandle::start(backend, context, events)))
    }

    pub(crate) fn open_in_memory() -> Locks {
        Builder::new("memory://").connect_lazy().expect("the URL is valid")
    }

    fn open_backend(&self, context: &BackendContext) -> Result<Arc<dyn Backend>, String> {
        let mut urls =
            self.urls.iter().map(|url| BackendUrl::parse(url)).collect::<Result<Vec<_>, _>>()?;
        let Some(url) = urls.pop_if(|_| !self.is_quorum) else {
            let other_schemes = ["memory", "postgres", "postgresql", "zookeeper"];
            if let Some(url) = urls.iter().find(|url| other_schemes.contains(&&*url.scheme)) {
                return Err(format!("{}:// cannot be a member of a quorum", url.scheme));
            }
            let members = redis::open_quorum_members(urls, &self.settings, context)?;
            return Ok(Arc::new(QuorumBackend::new(members, context)));
        };
        match url.scheme.as_str() {
            "memory" => {
                self.settings.merge_parameters(&url.parameters)?;
                Ok(Arc::new(MemoryBackend::new(context)))
            }
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => {
                crate::backend::postgres::PostgresBackend::open(url, &self.settings, context)
            }
            #[cfg(not(feature = "postgres"))]
            "postgres" | "postgresql" => Err(describe_missing_feature("postgres")),

            #[cfg(feature = "zookeeper")]
            "zookeeper" => crate::backend::zookeeper::open(&url, &self.settings, context),
            #[cfg(not(feature = "zookeeper"))]
            "zookeeper" => Err(describe_missing_feature("zookeeper")),

            _ => redis::open(url, &self.settings, context),
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // URLs and private keys are secret.
        f.debug_struct("Builder").field("prefix", &self.settings.prefix).finish_non_exhaustive()
    }
}
