//! The sessions of a client. A timeout belongs to a session, so each lease length needs its own.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use zookeeper_client::Client;

use super::config::Config;
use super::errors::convert_error;
use super::session::{NodeReservation, Session};
use crate::backend::BackendContext;
use crate::model::{BackendError, BackendErrorKind, Timestamp, round_up_to_millis};
use crate::runtime::read_clock;
use crate::sync::{Mutex, lock};

/// The library must complete its handshake in two fifths of the timeout that it requests, so it
/// cannot probe for a lower minimum than this.
const MIN_LEASE: Duration = Duration::from_secs(1);

/// Calls without a lease share the session of the default lease.
const ADMIN_LEASE: Duration = Duration::from_secs(30);

const MIN_CONNECTION_TIMEOUT: Duration = Duration::from_millis(500);

/// An unused session is closed after this time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);

/// A connection attempt. It continues when a caller times out.
type Attempt<T> = Shared<BoxFuture<'static, Result<T, BackendError>>>;

pub(super) struct SessionPool {
    config: Arc<Config>,
    context: BackendContext,
    lower_bound: Mutex<Option<Attempt<LowerBound>>>,
    sessions: Mutex<Vec<PooledSession>>,
}

struct PooledSession {
    /// Rounded up.
    lease: Duration,
    margin: Duration,
    attempt: Attempt<Arc<Session>>,
    used_at: Timestamp,
}

#[derive(Clone, Copy)]
struct LowerBound {
    min_lease: Duration,
    /// Added to a lease for its session's timeout. No less than the server's minimum timeout.
    margin: Duration,
    /// The probes were slow, so `margin` may be far above that minimum.
    is_estimate: bool,
}

impl SessionPool {
    pub(super) fn new(config: &Arc<Config>, context: &BackendContext) -> SessionPool {
        let (config, context) = (Arc::clone(config), context.clone());
        SessionPool { config, context, lower_bound: Mutex::default(), sessions: Mutex::default() }
    }

    /// Returns a session that can protect `lease`, with capacity for a path of `path_bytes`.
    pub(super) async fn reserve_node(
        &self,
        lease: Duration,
        path_bytes: usize,
    ) -> Result<NodeReservation, BackendError> {
        let mut can_probe_again = true;
        let LowerBound { min_lease, margin, .. } = loop {
            let bound = self.get_lower_bound().await?;
            if lease < bound.min_lease {
                break bound;
            }
            let session = self.get_or_open_session(lease, bound.margin, path_bytes).await?;
            if lease + bound.margin <= session.get_timeout() {
                // Other callers may have filled a session that had just been opened.
                if session.has_capacity(path_bytes) {
                    return Ok(NodeReservation::new(session, path_bytes));
                }
            } else if bound.is_estimate && std::mem::take(&mut can_probe_again) {
                lock(&self.lower_bound).take_if(|attempt| attempt.peek().is_some());
            } else {
                break bound;
            }
        };
        let longest_timeout = Duration::from_millis(i32::MAX as u64);
        let max_timeout = connect(&self.config, longest_timeout).await?.session_timeout();
        let max_lease = max_timeout.saturating_sub(margin);
        let message = format!(
            "the lease (expire) must be from {min_lease:?} to {max_lease:?} on this ZooKeeper \
             server, not {lease:?}: its maxSessionTimeout is {max_timeout:?}, and a session must \
             outlast its lease by {margin:?}"
        );
        Err(BackendError::new(BackendErrorKind::Invalid, message))
    }

    pub(super) async fn get_min_lease(&self) -> Result<Duration, BackendError> {
        Ok(self.get_lower_bound().await?.min_lease)
    }

    pub(super) async fn get_admin_session(&self) -> Result<Arc<Session>, BackendError> {
        let margin = self.get_lower_bound().await?.margin;
        self.get_or_open_session(ADMIN_LEASE, margin, 0).await
    }

    pub(super) fn close_idle_sessions(&self, now: Timestamp) {
        lock(&self.sessions).retain(|PooledSession { attempt, used_at, .. }| {
            let has_entries = matches!(attempt.peek(), Some(Ok(it)) if Arc::strong_count(it) > 1);
            has_entries || now < *used_at + IDLE_TIMEOUT
        });
    }

    async fn get_lower_bound(&self) -> Result<LowerBound, BackendError> {
        let attempt = {
            let mut attempt = lock(&self.lower_bound);
            match attempt.as_ref().map(Shared::peek) {
                Some(Some(Ok(lower_bound))) => return Ok(*lower_bound),
                Some(Some(Err(_))) => *attempt = None,
                _ => {}
            }
            let start = || self.spawn_attempt(probe_lower_bound(Arc::clone(&self.config)));
            attempt.get_or_insert_with(start).clone()
        };
        attempt.await
    }

    async fn get_or_open_session(
        &self,
        lease: Duration,
        margin: Duration,
        path_bytes: usize,
    ) -> Result<Arc<Session>, BackendError> {
        let lease = round_up_lease(lease);
        let open = || {
            let (config, context) = (Arc::clone(&self.config), self.context.clone());
            self.spawn_attempt(async move {
                let requested_at = read_clock();
                let client = connect(&config, lease + margin).await?;
                Ok(Arc::new(Session::start(client, requested_at, margin, &config, &context)))
            })
        };
        let attempt = {
            let (mut sessions, now) = (lock(&self.sessions), read_clock());
            // A session that is removed here stays open while it has entries.
            sessions.retain(|pooled| {
                pooled.attempt.peek().is_none_or(|it| it.as_ref().is_ok_and(|it| it.is_usable()))
            });
            let is_suitable = |pooled: &PooledSession| {
                let is_full =
                    matches!(pooled.attempt.peek(), Some(Ok(it)) if !it.has_capacity(path_bytes));
                (pooled.lease, pooled.margin) == (lease, margin) && !is_full
            };
            let pooled = match sessions.iter().position(is_suitable) {
                Some(index) => &mut sessions[index],
                None => sessions.push_mut(PooledSession {
                    lease,
                    margin,
                    attempt: open(),
                    used_at: now,
                }),
            };
            pooled.used_at = now;
            if let Some(result) = pooled.attempt.peek() {
                return result.clone();
            }
            pooled.attempt.clone()
        };
        attempt.await
    }

    fn spawn_attempt<T: Clone + Send + Sync + 'static>(
        &self,
        future: impl Future<Output = Result<T, BackendError>> + Send + 'static,
    ) -> Attempt<T> {
        let attempt = future.boxed().shared();
        self.context.runtime.spawn(attempt.clone().map(drop).boxed());
        attempt
    }
}

/// Rounds up by less than an eighth, so that computed leases need few connections.
fn round_up_lease(lease: Duration) -> Duration {
    let lease_ms = round_up_to_millis(lease);
    Duration::from_millis(lease_ms.next_multiple_of(1 << lease_ms.ilog2().saturating_sub(3)))
}

/// A first result may be an estimate only because the server was unreachable when the probes began.
async fn probe_lower_bound(config: Arc<Config>) -> Result<LowerBound, BackendError> {
    match request_short_session(&config).await? {
        bound if bound.is_estimate => Ok(request_short_session(&config).await.unwrap_or(bound)),
        bound => Ok(bound),
    }
}

/// The server raises a requested timeout to its minimum. The longer requests are for slow handshakes.
async fn request_short_session(config: &Config) -> Result<LowerBound, BackendError> {
    let mut requested = MIN_LEASE;
    loop {
        let started_at = read_clock();
        match connect(config, requested).await {
            Ok(client) => {
                let margin = client.session_timeout().max(MIN_LEASE);
                let min_lease = if margin > requested { margin } else { MIN_LEASE };
                return Ok(LowerBound { min_lease, margin, is_estimate: min_lease < margin });
            }
            Err(error) => {
                let was_slow = read_clock() - started_at > MIN_LEASE / 4;
                if !was_slow || error.is_permanent() || requested >= 8 * MIN_LEASE {
                    return Err(error);
                }
                requested *= 2;
            }
        }
    }
}

/// Tries each server once.
async fn connect(config: &Config, session_timeout: Duration) -> Result<Client, BackendError> {
    // An unresponsive server is abandoned early enough to renew through another.
    let connection_timeout =
        (session_timeout / 5).min(config.response_timeout).max(MIN_CONNECTION_TIMEOUT);
    let mut connector = Client::connector()
        .with_session_timeout(session_timeout)
        .with_connection_timeout(connection_timeout)
        .with_fail_eagerly();
    if let Some(credentials) = &config.credentials {
        connector = connector.with_auth("digest", credentials);
    }
    connector.connect(&config.hosts).await.map_err(|error| {
        let error = convert_error(error);
        BackendError { message: format!("{} ({})", error.message, config.hosts).into(), ..error }
    })
}
