//! A read-only view of a held lock.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;

use crate::client::Acquisitions;
use crate::engine::Acquisition;
use crate::model::{RunEnd, Timestamp};
use crate::{LockError, Locks, RunOutcome};

/// A view of a held lock, from [`current`](crate::current) or [`Guard::lease`](crate::Guard::lease).
///
/// It does not keep the lock held. A clone can be sent to another task; once the lock is released,
/// it counts as lost.
#[derive(Clone)]
pub struct Lease(Arc<LeaseInner>);

struct LeaseInner {
    locks: Locks,
    /// Sorted by key.
    acquisitions: Acquisitions,
    /// The index of the key that the caller named first.
    first_key_index: usize,
}

impl Lease {
    pub(crate) fn new(locks: Locks, acquisitions: Acquisitions, first_key_index: usize) -> Lease {
        Lease(Arc::new(LeaseInner { locks, acquisitions, first_key_index }))
    }

    /// The lock's name, without the prefix. With several keys, the first one named.
    pub fn key(&self) -> &str {
        &self.0.acquisitions[self.0.first_key_index].key
    }

    /// The fencing token of [`key`](Self::key).
    ///
    /// Each exclusive holder's token is above those of all earlier holders of the key, and below 2^53.
    /// Send it with each write, and have the resource reject a token lower than one that it has accepted.
    /// Holders of a shared lock or of permits may have equal tokens.
    pub fn fence(&self) -> u64 {
        self.0.acquisitions[self.0.first_key_index].get_fencing_token()
    }

    /// The fencing token of any of the keys, or `None` if `key` is not one of them.
    pub fn fence_of(&self, key: impl Display) -> Option<u64> {
        self.find_acquisition(&key.to_string()).map(|acquisition| acquisition.get_fencing_token())
    }

    /// Whether another holder could have the lock by now. It reads a clock and sends no request.
    /// Once true it stays true.
    pub fn is_lost(&self) -> bool {
        let now = self.0.locks.get_client().now();
        self.0.acquisitions.iter().any(|acquisition| acquisition.get_loss(now).is_some())
    }

    /// How long the lock is certain to last if no further renewal succeeds. Zero once lost.
    pub fn time_left(&self) -> Duration {
        let deadlines = self.0.acquisitions.iter().map(|acquisition| acquisition.get_deadline());
        deadlines.fold(Timestamp::MAX, Ord::min) - self.0.locks.get_client().now()
    }

    /// Waits until the lock [is lost](Self::is_lost).
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn lost(&self) {
        // Created before the check, so that no notification falls in between.
        let revocations = self.0.acquisitions.iter().flat_map(|it| it.watch_revocation());
        let revoked = select_all(revocations.map(Box::pin));
        if !self.is_lost() {
            revoked.await;
        }
    }

    /// Makes a [job](crate::Request::once_per)'s run count as [`Failed`](RunOutcome::Failed). `run`
    /// and the attribute do this for an `Err`. On any other lock it has no effect.
    pub fn mark_failed(&self) {
        self.update_run_end(|end| end.outcome = Some(RunOutcome::Failed));
    }

    /// Records an exit code with a job's run. A nonzero one also [marks it failed](Self::mark_failed).
    pub fn set_exit_code(&self, exit_code: i32) {
        self.update_run_end(|end| end.exit_code = Some(exit_code));
        if exit_code != 0 {
            self.mark_failed();
        }
    }

    /// Records that a job did none of its work, so that the release leaves its period or tick unconsumed.
    pub fn mark_not_started(&self) {
        self.update_run_end(|end| end.outcome = None);
    }

    /// Returns the updated value, or `None` if the lock is not a job's.
    pub(crate) fn update_run_end(&self, update: impl FnOnce(&mut RunEnd)) -> Option<RunEnd> {
        let root = self.0.acquisitions[0].get_root();
        root.options.is_job().then(|| root.update_run_end(update))
    }

    pub(crate) fn check(&self) -> Result<(), LockError> {
        let now = self.0.locks.get_client().now();
        self.0.acquisitions.iter().try_for_each(|acquisition| acquisition.check_lease(now))
    }

    pub(crate) fn check_before_body(&self) -> Result<(), LockError> {
        let is_job = self.0.acquisitions[0].options.is_job();
        self.check().inspect_err(|_| _ = is_job.then(|| self.mark_not_started()))
    }

    pub(crate) fn get_locks(&self) -> &Locks {
        &self.0.locks
    }

    pub(crate) fn get_acquisitions(&self) -> &[Arc<Acquisition>] {
        &self.0.acquisitions
    }

    pub(crate) fn find_acquisition(&self, key: &str) -> Option<&Arc<Acquisition>> {
        let index = self.0.acquisitions.binary_search_by(|acquisition| (*acquisition.key).cmp(key));
        self.0.acquisitions.get(index.ok()?)
    }

    pub(crate) fn mark_uninterruptible(&self) {
        self.0.acquisitions.iter().for_each(|acquisition| acquisition.mark_uninterruptible());
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lease = f.debug_struct("Lease");
        lease.field("key", &self.key()).field("fence", &self.fence()).finish_non_exhaustive()
    }
}
