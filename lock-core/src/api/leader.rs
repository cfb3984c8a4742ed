//! Leader election: a loop that runs a task under a lock, and a handle that observes and stops it.

use std::fmt::{self, Display};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use tokio::runtime::Handle;
use tokio::sync::{SetOnce, broadcast};

use crate::model::backoff::add_jitter;
use crate::sync::{Mutex, lock};
use crate::{ErrorKind, Guard, Holder, Lease, LockError, Locks, Request, runtime};

/// The delay before the next campaign doubles between these bounds.
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// How many unread changes a subscriber keeps.
const MAX_UNREAD_CHANGES: usize = 64;

impl Locks {
    /// Returns a candidate for the lock named `key`, whose holder is the leader.
    pub fn leader_election(&self, key: impl Display) -> LeaderElection {
        let key = key.to_string();
        LeaderElection { locks: self.clone(), request: self.lock(&key), key }
    }
}

/// The options of a candidate, from [`Locks::leader_election`].
///
/// ```
/// # use std::time::Duration;
/// # use lock_core::Leadership;
/// # async fn consume() { std::future::pending().await }
/// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
/// # let locks = lock_core::Locks::in_memory();
/// let election = locks.leader_election("consumer").identity("pod-7").expire(Duration::from_secs(5));
/// let handle = election.spawn(|| async { consume().await });
///
/// let mut changes = handle.subscribe();
/// while changes.recv().await == Some(Leadership::Follower) {}
/// assert!(handle.is_leader());
/// assert_eq!(handle.fetch_leader().await?.unwrap().identity.unwrap(), "pod-7");
///
/// handle.resign().await;
/// assert!(handle.fetch_leader().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "an election does nothing until it is spawned"]
pub struct LeaderElection {
    locks: Locks,
    key: String,
    request: Request,
}

impl LeaderElection {
    /// Names this candidate in [`Holder::identity`]. See [`Request::identity`].
    pub fn identity(self, identity: impl Into<String>) -> LeaderElection {
        LeaderElection { request: self.request.identity(identity), ..self }
    }

    /// How long there is no leader after a crash: 30 s by default. See [`Request::expire`].
    pub fn expire(self, lease: Duration) -> LeaderElection {
        LeaderElection { request: self.request.expire(lease), ..self }
    }

    /// Names the election in metrics. See [`Request::label`].
    pub fn label(self, label: &'static str) -> LeaderElection {
        LeaderElection { request: self.request.label(label), ..self }
    }

    /// Starts to campaign. Each election calls `task` and runs its future as a locked body, and a loss
    /// drops that future. [`current`](crate::current) gives it the fencing token.
    ///
    /// A task that returns or panics releases the lock, so that another candidate can lead. After
    /// that, after a loss and after a backend error, the candidate logs the cause and campaigns
    /// again, with a backoff from 100 ms to 5 s. It stops only when it resigns, when the client is
    /// shut down, or if an option is invalid, which [`LeaderHandle::join`] reports.
    ///
    /// The campaign and `task` run on the current tokio runtime, and end with it. Outside a runtime
    /// they get a dedicated thread. They never run on the thread that renews leases.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, if the thread cannot be created.
    pub fn spawn<F>(self, task: impl FnMut() -> F + Send + 'static) -> LeaderHandle
    where
        F: Future<Output: LeaderOutput> + Send + 'static,
    {
        let sender = Some(broadcast::Sender::new(MAX_UNREAD_CHANGES));
        let candidate = Arc::new(Candidate {
            election: self,
            state: Mutex::new(State { lease: None, sender }),
            resignation: SetOnce::new(),
            result: SetOnce::new(),
        });
        let campaign = Campaign(Arc::clone(&candidate));
        if let Err(error) = candidate.election.request.validate() {
            tracing::error!(target: "lock_core", key = error.key(), %error, "election not started");
            candidate.stop(Err(error));
        } else if let Ok(handle) = Handle::try_current() {
            handle.spawn(campaign.run(task));
        } else {
            std::thread::Builder::new()
                .name("lock-leader".into())
                .spawn(|| runtime::block_on(campaign.run(task)))
                .expect("cannot start the lock-leader thread");
        }
        LeaderHandle(candidate)
    }
}

/// What a leader's task may return: `()`, `!`, or a `Result` whose error is logged.
#[diagnostic::on_unimplemented(
    message = "a leader's task cannot return `{Self}`",
    label = "return `()`, or `Result<T, E>` where `E: Display`"
)]
pub trait LeaderOutput {
    /// The message to log, if this value is a failure.
    fn into_error_message(self) -> Option<String>;
}

impl LeaderOutput for () {
    fn into_error_message(self) -> Option<String> {
        None
    }
}

impl LeaderOutput for ! {
    fn into_error_message(self) -> Option<String> {
        self
    }
}

impl<T, E: Display> LeaderOutput for Result<T, E> {
    fn into_error_message(self) -> Option<String> {
        self.err().map(|error| format!("{error:#}"))
    }
}

/// The role of a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leadership {
    /// It holds the lock.
    Leader {
        /// The fencing token of this term, which is above those of all earlier terms.
        fence: u64,
    },
    /// It does not hold the lock, and its task is not running.
    Follower,
}

/// A running candidate. Dropping it resigns, without waiting for the release.
#[must_use = "the candidate resigns when the handle is dropped"]
pub struct LeaderHandle(Arc<Candidate>);

impl LeaderHandle {
    /// Whether this candidate leads, with a valid lease. It reads a clock and sends no request.
    pub fn is_leader(&self) -> bool {
        let lease = lock(&self.0.state).lease.clone();
        lease.is_some_and(|lease| !lease.is_lost())
    }

    /// Returns a receiver of this candidate's current role, and then of each change.
    pub fn subscribe(&self) -> LeadershipChanges {
        let state = lock(&self.0.state);
        LeadershipChanges {
            receiver: state.sender.as_ref().map(broadcast::Sender::subscribe),
            role: state.get_role(),
            is_role_delivered: false,
        }
    }

    /// Reads the current leader from the backend, or `None` if there is none.
    ///
    /// # Errors
    ///
    /// As for [`Locks::inspect`], and [`Invalid`](ErrorKind::Invalid) if an option is invalid.
    pub async fn fetch_leader(&self) -> Result<Option<Holder>, LockError> {
        let LeaderElection { locks, key, request } = &self.0.election;
        request.validate()?;
        Ok(locks.inspect(key).await?.and_then(|info| info.holders.into_iter().next()))
    }

    /// Drops the task, releases the lock and stops campaigning, and waits for all of that.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the candidate resigns even if this future is dropped.
    pub async fn resign(&self) {
        let _ = self.0.resignation.set(());
        self.0.result.wait().await;
    }

    /// Waits until the candidate has stopped, which is `Ok` if it resigned. Cancel safe.
    ///
    /// # Errors
    ///
    /// - [`Invalid`](ErrorKind::Invalid), immediately: the key, identity or lease is out of range.
    /// - [`Unavailable`](ErrorKind::Unavailable): the client was shut down, or the runtime ended.
    pub async fn join(&self) -> Result<(), LockError> {
        self.0.result.wait().await.clone()
    }
}

impl Drop for LeaderHandle {
    fn drop(&mut self) {
        let _ = self.0.resignation.set(());
    }
}

impl fmt::Debug for LeaderHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut handle = f.debug_struct("LeaderHandle");
        handle.field("key", &self.0.election.key).field("is_leader", &self.is_leader()).finish()
    }
}

/// The changes of one candidate's role, from [`LeaderHandle::subscribe`].
#[derive(Debug)]
pub struct LeadershipChanges {
    receiver: Option<broadcast::Receiver<Leadership>>,
    role: Leadership,
    is_role_delivered: bool,
}

impl LeadershipChanges {
    /// Returns the role at the time of subscribing, then each change, and `None` once the candidate
    /// has stopped. A receiver that falls 64 changes behind skips the oldest. Cancel safe.
    pub async fn recv(&mut self) -> Option<Leadership> {
        while std::mem::replace(&mut self.is_role_delivered, true) {
            match self.receiver.as_mut()?.recv().await {
                Ok(role) if role != self.role => {
                    (self.role, self.is_role_delivered) = (role, false)
                }
                Ok(_) | Err(broadcast::error::RecvError::Lagged(_)) => {}
                Err(broadcast::error::RecvError::Closed) => return None,
            }
        }
        Some(self.role)
    }
}

/// What the handle and the campaign share.
struct Candidate {
    election: LeaderElection,
    state: Mutex<State>,
    resignation: SetOnce<()>,
    /// Set when the campaign has stopped.
    result: SetOnce<Result<(), LockError>>,
}

struct State {
    lease: Option<Lease>,
    /// `None` once the campaign has stopped.
    sender: Option<broadcast::Sender<Leadership>>,
}

impl State {
    fn get_role(&self) -> Leadership {
        let lease = self.lease.as_ref();
        lease.map_or(Leadership::Follower, |lease| Leadership::Leader { fence: lease.fence() })
    }
}

impl Candidate {
    fn set_lease(&self, lease: Option<Lease>) {
        let mut state = lock(&self.state);
        state.lease = lease;
        let (sender, role) = (state.sender.clone(), state.get_role());
        // Sending runs wakers, which may use the handle.
        drop(state);
        if let Some(sender) = sender {
            let _ = sender.send(role);
        }
    }

    /// Only the first result counts.
    fn stop(&self, result: Result<(), LockError>) {
        let sender = lock(&self.state).sender.take();
        drop(sender);
        let _ = self.result.set(result);
    }

    /// Returns `None`, and does not poll `future` again, once the candidate has resigned.
    async fn run_until_resignation<T>(&self, future: impl IntoFuture<Output = T>) -> Option<T> {
        match select(pin!(self.resignation.wait()), pin!(future.into_future())).await {
            Either::Left(_) => None,
            Either::Right((output, _)) => Some(output),
        }
    }

    fn build_unavailable_error(&self, cause: &str) -> LockError {
        LockError::new(ErrorKind::Unavailable, &self.election.key, cause)
    }
}

/// The loop. Dropping it, as a runtime does when it ends, stops the candidate.
struct Campaign(Arc<Candidate>);

impl Campaign {
    async fn run<F: Future<Output: LeaderOutput>>(self, mut task: impl FnMut() -> F) {
        let candidate = &*self.0;
        let LeaderElection { locks, key, request } = &candidate.election;
        let (client, mut backoff) = (locks.get_client(), MIN_BACKOFF);
        while let Some(acquired) = candidate.run_until_resignation(request.clone()).await {
            match acquired {
                Ok(guard) => {
                    let elected_at = client.now();
                    self.run_term(guard, &mut task).await;
                    if client.now() - elected_at > MAX_BACKOFF {
                        backoff = MIN_BACKOFF;
                    }
                }
                Err(_) if client.is_shut_down() => {}
                Err(error) => tracing::warn!(target: "lock_core", key, %error, "campaign failed"),
            }
            if client.is_shut_down() && !candidate.resignation.initialized() {
                let error = candidate.build_unavailable_error("the client was shut down");
                return candidate.stop(Err(error));
            }
            let delay = add_jitter(backoff.min(MAX_BACKOFF / 2), client.now());
            candidate.run_until_resignation(client.sleep(delay)).await;
            backoff = (2 * backoff).min(MAX_BACKOFF);
        }
        candidate.stop(Ok(()));
    }

    async fn run_term<F: Future<Output: LeaderOutput>>(
        &self,
        guard: Guard,
        task: &mut impl FnMut() -> F,
    ) {
        let (candidate, lease) = (&*self.0, guard.lease());
        let key = &candidate.election.key;
        let body = candidate.run_until_resignation(async move {
            tracing::info!(target: "lock_core", key, fence = lease.fence(), "elected leader");
            let _term = Term::start(candidate, lease);
            task().await.into_error_message()
        });
        match AssertUnwindSafe(guard.run(body)).catch_unwind().await {
            Ok(Ok(None)) => tracing::info!(target: "lock_core", key, "leader resigned"),
            Ok(Ok(Some(None))) => tracing::info!(target: "lock_core", key, "leader task returned"),
            Ok(Ok(Some(Some(error)))) => {
                tracing::error!(target: "lock_core", key, error, "leader task failed");
            }
            // The guard has logged the loss.
            Ok(Err(_)) => {}
            Err(_) => tracing::error!(target: "lock_core", key, "leader task panicked"),
        }
    }
}

impl Drop for Campaign {
    fn drop(&mut self) {
        self.0.stop(Err(self.0.build_unavailable_error("the election's runtime has ended")));
    }
}

/// Publishes the role. It is dropped after the task and before the release.
struct Term<'a>(&'a Candidate);

impl Term<'_> {
    fn start(candidate: &Candidate, lease: Lease) -> Term<'_> {
        candidate.set_lease(Some(lease));
        Term(candidate)
    }
}

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.set_lease(None);
    }
}
