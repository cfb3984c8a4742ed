//! Acquires all keys of a call, or none.
//!
//! The keys are sorted, and a call waits for one only while it holds none that sorts later. So no two
//! calls wait for each other, whatever the order in which they named their keys.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::{Acquisitions, Client, Dispatch};
use crate::engine::timing::{MIN_HOLD_MARGIN, MIN_STEP_TIMEOUT};
use crate::engine::{
    Acquisition, AcquisitionRequest, Command, GrantStatus, LockOptions, ReleaseReason,
};
use crate::model::{BackendError, ErrorKind, Extension, Key, LockError, Mode, Timestamp};

pub(crate) struct CallOptions {
    pub(crate) mode: Mode,
    pub(crate) lease: Duration,
    pub(crate) max_wait: Duration,
    pub(crate) min_hold: Duration,
    pub(crate) max_hold: Duration,
    pub(crate) extension: Option<Arc<Extension>>,
}

/// Returns the acquisition of a key by an enclosing call on the same client.
pub(crate) type FindParent = fn(&Client, &str) -> Option<Arc<Acquisition>>;

/// A call that is acquiring its keys. Dropping it releases those that it has.
pub(crate) struct AcquireCall<'a> {
    client: &'a Client,
    /// Sorted, and without duplicates.
    keys: &'a [Key],
    options: CallOptions,
    dispatch: Dispatch,
    find_parent: FindParent,
    wait_deadline: Timestamp,
    response_deadline: Timestamp,
    missed_grant_count: u8,
    /// For a prefix of `keys`.
    acquisitions: Acquisitions,
}

/// An error, and the index of the key that caused it.
type KeyError = (usize, LockError);

impl<'a> AcquireCall<'a> {
    pub(crate) fn new(
        client: &'a Client,
        keys: &'a [Key],
        options: CallOptions,
        dispatch: Dispatch,
        find_parent: FindParent,
        started_at: Timestamp,
    ) -> AcquireCall<'a> {
        AcquireCall {
            client,
            keys,
            dispatch,
            find_parent,
            wait_deadline: started_at + options.max_wait,
            response_deadline: started_at
                + options.max_wait.max(client.capabilities.response_timeout),
            options,
            missed_grant_count: 0,
            acquisitions: Acquisitions::new(),
        }
    }

    /// Returns a running acquisition for each key. The caller must release them.
    pub(crate) async fn run(&mut self) -> Result<Acquisitions, LockError> {
        self.client.check_process()?;
        loop {
            match self.keys {
                [_] => {
                    if let Err(error) = self.wait_for_next_key(self.response_deadline).await {
                        Box::pin(self.wait_for_next_period(error)).await?;
                        continue;
                    }
                }
                // Boxed, like the other rare paths, to keep the future of a locked function small.
                _ => Box::pin(self.acquire_remaining_keys()).await?,
            }
            if !self.options.min_hold.is_zero() {
                Box::pin(self.reserve_min_hold()).await?;
            }
            let Err(index) = self.start() else {
                return Ok(std::mem::take(&mut self.acquisitions));
            };
            self.prepare_retry(index)?;
        }
    }

    /// Returns `error`, unless it only means that a job was called just before its next period.
    async fn wait_for_next_period(&mut self, error: LockError) -> Result<(), LockError> {
        let delay = error.get_next_period_delay().ok_or(error)?;
        self.release_from(0);
        self.client.sleep(delay).await;
        self.response_deadline = self
            .response_deadline
            .max(self.client.now() + self.client.capabilities.response_timeout);
        Ok(())
    }

    async fn acquire_remaining_keys(&mut self) -> Result<(), LockError> {
        while self.acquisitions.len() < self.keys.len() {
            // One round trip acquires all keys that are free.
            let (first_index, now) = (self.acquisitions.len(), self.client.now());
            let deadline =
                self.get_step_deadline().min(now + self.client.capabilities.response_timeout);
            self.request_keys(self.keys.len(), Timestamp::MIN, deadline)?;
            let Err((index, mut error)) = self.wait_for_grants(first_index).await else { break };
            let can_wait = matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable);
            if can_wait && self.client.now() < self.wait_deadline {
                self.release_from(index);
                match self.wait_for_next_key(self.get_step_deadline()).await {
                    // An earlier lease may have expired during the wait.
                    Ok(()) => {
                        self.find_withdrawn_grant()
                            .map_or(Ok(()), |index| self.prepare_retry(index))?;
                        continue;
                    }
                    Err(wait_error) => error = wait_error,
                }
            }
            if error.kind() == ErrorKind::Busy {
                // The backend is healthy, so the other keys should be free when the call returns.
                let acquired = self.release_from(0);
                let _ = self.client.wait_for_release(&acquired).await;
            }
            return Err(error);
        }
        Ok(())
    }

    async fn wait_for_next_key(&mut self, response_deadline: Timestamp) -> Result<(), LockError> {
        let index = self.acquisitions.len();
        self.request_keys(index + 1, self.wait_deadline, response_deadline)?;
        self.wait_for_grants(index).await.map_err(|(_, error)| error)
    }

    /// Enqueues an acquisition for each key below `end_index` that has none.
    fn request_keys(
        &mut self,
        end_index: usize,
        wait_deadline: Timestamp,
        response_deadline: Timestamp,
    ) -> Result<(), LockError> {
        let missed_counts = self.acquisitions.iter().map(|it| it.get_missed_grant_count());
        self.missed_grant_count = missed_counts.fold(self.missed_grant_count, Ord::max);
        let first_index = self.acquisitions.len();
        for key in &self.keys[first_index..end_index] {
            let parent = (self.find_parent)(self.client, key);
            let options = match &parent {
                Some(parent) => self.build_reentrant_options(parent)?,
                None => LockOptions {
                    mode: self.options.mode,
                    lease_ms: self.options.lease.as_millis() as u32,
                    requires_dedicated_entry: self.options.extension.is_some()
                        || !(self.options.min_hold.is_zero() || self.options.mode == Mode::Shared),
                    extension: self.options.extension.clone(),
                },
            };
            self.acquisitions.push(Acquisition::new(AcquisitionRequest {
                id: self.client.allocate_acquisition_id(),
                key: key.clone(),
                options,
                wait_deadline,
                response_deadline,
                missed_grant_count: self.missed_grant_count,
                parent,
            }));
        }
        let commands = self.acquisitions[first_index..].iter().cloned().map(Command::Acquire);
        self.client.dispatch_commands(commands, self.dispatch);
        Ok(())
    }

    /// The options under which this call competes with the other calls that re-enter `parent`.
    fn build_reentrant_options(&self, parent: &Acquisition) -> Result<LockOptions, LockError> {
        parent.check_lease(self.client.now())?;
        if self.options.extension.as_ref().is_some_and(|extension| extension.run.is_some()) {
            let cause = "once_per and tick cannot be used inside a body that holds the same lock";
            return Err(LockError::new(ErrorKind::Invalid, &*parent.key, cause));
        }
        let root_options = &parent.get_root().options;
        let held_mode = match root_options.mode {
            Mode::Permits(_) => root_options.mode,
            _ => parent.options.mode,
        };
        let mode = match (self.options.mode, held_mode) {
            (Mode::Shared, Mode::Exclusive | Mode::Shared) => Mode::Shared,
            (Mode::Permits(requested), Mode::Permits(held)) if requested != held => {
                return Err(
                    BackendError::permit_mismatch(requested, held).to_lock_error(&parent.key)
                );
            }
            (_, Mode::Exclusive) | (Mode::Permits(_), Mode::Permits(_)) => Mode::Exclusive,
            (requested, held) => {
                let cause = format!(
                    "requested as {requested:?} inside a body that holds it as {held:?}, which would deadlock"
                );
                return Err(LockError::new(ErrorKind::Invalid, &*parent.key, cause));
            }
        };
        Ok(LockOptions {
            mode,
            lease_ms: root_options.lease_ms,
            requires_dedicated_entry: false,
            extension: None,
        })
    }

    /// Waits until each acquisition from `first_index` on is granted or has failed. An error is that
    /// of the first key that failed, unless no wait can fix that of another.
    ///
    /// Earlier acquisitions are polled too, since the engine withdraws a grant that is not. They are
    /// not requeued, because the call would then wait for a key while it holds a later one.
    async fn wait_for_grants(&self, first_index: usize) -> Result<(), KeyError> {
        poll_fn(|context| {
            let (now, mut is_pending, mut first_error) = (self.client.now(), false, None);
            for (index, acquisition) in self.acquisitions.iter().enumerate() {
                match acquisition.poll_grant(context.waker(), now) {
                    Poll::Ready(GrantStatus::Failed(error)) => match error.kind() {
                        ErrorKind::Invalid | ErrorKind::Lost => {
                            return Poll::Ready(Err((index, error)));
                        }
                        _ => first_error = first_error.or(Some((index, error))),
                    },
                    Poll::Ready(GrantStatus::Granted) => {}
                    Poll::Ready(GrantStatus::Stalled) if index < first_index => {}
                    Poll::Ready(GrantStatus::Stalled) => {
                        self.client.submit_commands([Command::Requeue(Arc::clone(acquisition))]);
                        is_pending = true;
                    }
                    Poll::Pending => is_pending = true,
                }
            }
            if is_pending { Poll::Pending } else { Poll::Ready(first_error.map_or(Ok(()), Err)) }
        })
        .await
    }

    /// A call that is dropped before this completes frees its keys immediately.
    async fn reserve_min_hold(&self) -> Result<(), LockError> {
        let (mut margin, response_deadline) = (MIN_HOLD_MARGIN, self.get_step_deadline());
        loop {
            let requested_at = self.client.now();
            let until = requested_at + margin + self.options.min_hold;
            let reserve =
                |acquisition| Command::ReserveMinHold { acquisition, until, response_deadline };
            self.client.submit_commands(self.acquisitions.iter().cloned().map(reserve));
            self.wait_for_grants(self.acquisitions.len()).await.map_err(|(_, error)| error)?;
            // After a slow confirmation, the reservation would end before the `min_hold` does.
            let elapsed = self.client.now() - requested_at;
            if elapsed <= margin {
                return Ok(());
            }
            margin = 2 * elapsed;
        }
    }

    /// Accepts all grants. An error is the index from which the keys must be acquired again.
    fn start(&self) -> Result<(), usize> {
        let (now, CallOptions { min_hold, max_hold, .. }) = (self.client.now(), &self.options);
        if let [_, _, ..] = self.keys
            && let Some(index) = self.find_withdrawn_grant()
        {
            return Err(index);
        }
        let inherited_deadlines = self.acquisitions.iter().map(|it| it.get_max_hold_deadline());
        let max_hold_deadline = inherited_deadlines.fold(now + *max_hold, Ord::min);
        if !self.acquisitions.iter().all(|acquisition| acquisition.start(now, max_hold_deadline)) {
            // A running acquisition has no liveness check, so it must not stay during another wait.
            return Err(0);
        }
        let min_hold_deadline = (!min_hold.is_zero()).then(|| now + *min_hold);
        if min_hold_deadline.is_some() || max_hold_deadline != Timestamp::MAX {
            let start_timers =
                |acquisition| Command::StartHoldTimers { acquisition, min_hold_deadline };
            self.client.submit_commands(self.acquisitions.iter().cloned().map(start_timers));
        }
        Ok(())
    }

    fn find_withdrawn_grant(&self) -> Option<usize> {
        let now = self.client.now();
        self.acquisitions.iter().position(|acquisition| !acquisition.is_granted(now))
    }

    /// Releases the keys from `index` on, whose grant was withdrawn, unless the call is out of time.
    fn prepare_retry(&mut self, index: usize) -> Result<(), LockError> {
        self.release_from(index);
        if self.response_deadline <= self.client.now() {
            let cause = "the grant expired before the call could start, and max_wait has elapsed";
            return Err(LockError::new(ErrorKind::Unavailable, &*self.keys[index], cause));
        }
        Ok(())
    }

    fn release_from(&mut self, index: usize) -> Acquisitions {
        let released: Acquisitions = self.acquisitions.drain(index..).collect();
        let missed_counts = released.iter().map(|acquisition| acquisition.get_missed_grant_count());
        self.missed_grant_count = missed_counts.fold(self.missed_grant_count, Ord::max);
        let releases = released.iter().map(|acquisition| (acquisition, ReleaseReason::Aborted));
        self.client.release_by(releases, self.get_step_deadline(), Dispatch::Background);
        released
    }

    fn get_step_deadline(&self) -> Timestamp {
        self.response_deadline.max(self.client.now() + MIN_STEP_TIMEOUT)
    }
}

impl Drop for AcquireCall<'_> {
    fn drop(&mut self) {
        if !self.acquisitions.is_empty() {
            self.release_from(0);
        }
    }
}
