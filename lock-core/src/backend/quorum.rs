//! Redlock: each operation goes to several independent backends, and a majority decides.
//!
//! There is no queue, because independent queues would disagree. A grant has the highest fencing
//! tokens that its majority allocated, and they are written back to a majority before use. The next
//! holder's majority overlaps that one, so it allocates higher tokens.

use std::future::pending;
use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::sync::mpsc;

use super::{Backend, BackendContext, Capabilities};
use crate::model::{
    BackendError, BackendErrorKind, BackendEvent, Grant, Key, Operation, OperationKind, Response,
    Timestamp,
};
use crate::sync::{Mutex, lock};

/// How long a split vote waits for the remaining members, if one has recently been unresponsive.
const SHORT_STRAGGLER_TIMEOUT: Duration = Duration::from_millis(100);
const SHORT_STRAGGLER_TIMEOUT_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct QuorumBackend {
    members: Vec<Arc<dyn Backend>>,
    context: BackendContext,
    response_timeout: Duration,
    /// When a vote last ended without a response from every member.
    last_straggler_at: Mutex<Option<Timestamp>>,
}

impl QuorumBackend {
    /// `members` must not be empty.
    pub(crate) fn new(members: Vec<Arc<dyn Backend>>, context: &BackendContext) -> QuorumBackend {
        let timeouts = members.iter().map(|member| member.get_capabilities().response_timeout);
        QuorumBackend {
            response_timeout: timeouts.max().unwrap_or_default(),
            members,
            context: context.clone(),
            last_straggler_at: Mutex::default(),
        }
    }

    fn get_majority_size(&self) -> usize {
        self.members.len() / 2 + 1
    }

    /// A minority may be unreachable, but a misconfigured member is always an error.
    fn require_majority<T>(
        &self,
        results: Vec<Result<T, BackendError>>,
    ) -> Result<Vec<T>, BackendError> {
        let errors = || results.iter().filter_map(|result| result.as_ref().err());
        if let Some(invalid) = errors().find(|error| error.is_invalid()) {
            return Err(invalid.clone());
        }
        if results.len() - errors().count() < self.get_majority_size() {
            return Err(self.build_no_majority_error(errors()));
        }
        Ok(results.into_iter().flatten().collect())
    }

    async fn execute(&self, batch: &[Operation]) -> Vec<Response> {
        let mut responses =
            self.collect_votes(batch.iter().map(Operation::without_queueing).collect()).await;
        let build_follow_up = |(index, (operation, response)): (usize, (&Operation, &Response))| {
            let kind = match response {
                Response::Granted(Grant { last_fencing_token, .. }) => {
                    OperationKind::AdvanceFencingCounter { fencing_token: *last_fencing_token }
                }
                // A minority may have granted it. The engine never uses this entry id again.
                Response::Busy { .. } => OperationKind::RELEASE_NOW,
                _ => return None,
            };
            Some((index, Operation { kind, ..operation.clone() }))
        };
        let (indices, follow_ups): (Vec<_>, Vec<_>) =
            batch.iter().zip(&responses).enumerate().filter_map(build_follow_up).unzip();
        for (index, follow_up) in indices.into_iter().zip(self.collect_votes(follow_ups).await) {
            if matches!(responses[index], Response::Granted(_))
                && !matches!(follow_up, Response::Done)
            {
                let message = "no majority of the quorum stored the fencing token";
                let error = BackendError::new(BackendErrorKind::Interrupted, message);
                responses[index] = Response::Failed(error.into_indeterminate());
            }
        }
        responses
    }

    /// Returns as soon as every result is decided. Slow members still receive the batch.
    async fn collect_votes(&self, batch: Vec<Operation>) -> Vec<Response> {
        if batch.is_empty() {
            return Vec::new();
        }
        let runtime = &self.context.runtime;
        let mut receiver = self.send_to_members(batch.clone());
        let mut votes = vec![Vec::new(); batch.len()];
        let mut decisions: Vec<Option<Response>> = vec![None; batch.len()];
        let (mut straggler_timer, mut is_timer_started) = (pending().boxed(), false);
        loop {
            let responses = tokio::select! {
                biased;
                responses = receiver.recv() => responses,
                () = &mut straggler_timer => {
                    *lock(&self.last_straggler_at) = Some(runtime.now());
                    None
                }
            };
            let Some(responses) = responses else { break };
            let mut early_responses = Vec::new();
            for (index, response) in responses.into_iter().enumerate() {
                votes[index].push(response);
                if decisions[index].is_none() {
                    decisions[index] = self.find_majority(&votes[index]);
                    if batch[index].kind.is_unordered() {
                        early_responses.extend(decisions[index].clone().map(|it| (index, it)));
                    }
                }
            }
            let mut undecided =
                (0..batch.len()).filter(|&index| decisions[index].is_none()).peekable();
            if undecided.peek().is_none() {
                break;
            }
            // Neither a renewal nor a loss may wait with another operation for a slow member.
            for (index, response) in early_responses {
                self.context
                    .send_event(BackendEvent::EarlyResponse(batch[index].clone(), response));
            }
            // A renewal waits for every member, since any of them may complete its majority.
            let can_time_out = |index: usize| {
                !batch[index].kind.is_renewal() && self.has_answered_majority(&votes[index])
            };
            if !is_timer_started && undecided.all(can_time_out) {
                straggler_timer = runtime.sleep_until(runtime.now() + self.get_straggler_timeout());
                is_timer_started = true;
            }
        }
        let resolve = |(decision, (operation, votes)): (Option<_>, (_, &Vec<_>))| {
            decision.unwrap_or_else(|| self.resolve_split_vote(operation, votes))
        };
        decisions.into_iter().zip(batch.iter().zip(&votes)).map(resolve).collect()
    }

    fn send_to_members(&self, mut batch: Vec<Operation>) -> mpsc::UnboundedReceiver<Vec<Response>> {
        for operation in &mut batch {
            // Each member allocated different tokens for the entry.
            if let OperationKind::Renew { fencing_token, .. } = &mut operation.kind {
                *fencing_token = None;
            }
        }
        let (batch, (sender, receiver)) = (Arc::<[_]>::from(batch), mpsc::unbounded_channel());
        for member in &self.members {
            let task = execute_on_member(Arc::clone(member), Arc::clone(&batch), sender.clone());
            self.context.runtime.spawn(task.boxed());
        }
        receiver
    }

    /// A member that is only slow may have the deciding vote, and a free lock must not seem busy.
    fn get_straggler_timeout(&self) -> Duration {
        let now = self.context.runtime.now();
        match *lock(&self.last_straggler_at) {
            Some(time) if now - time < SHORT_STRAGGLER_TIMEOUT_PERIOD => SHORT_STRAGGLER_TIMEOUT,
            _ => self.response_timeout / 2,
        }
    }

    fn has_answered_majority(&self, votes: &[Response]) -> bool {
        votes.iter().filter(|vote| vote.as_error().is_none()).count() >= self.get_majority_size()
    }

    fn find_majority(&self, votes: &[Response]) -> Option<Response> {
        let is_equivalent = |a: &Response, b: &Response| match (a, b) {
            (Response::Failed(_), _) => false,
            (Response::Found(a), Response::Found(b)) => a.entries == b.entries,
            _ => discriminant(a) == discriminant(b),
        };
        let has_majority = |vote: &&Response| {
            votes.iter().filter(|other| is_equivalent(vote, other)).count()
                >= self.get_majority_size()
        };
        let keep_highest_tokens = |highest: Response, vote: &Response| match (highest, vote) {
            (Response::Granted(a), Response::Granted(b)) => Response::Granted(Grant {
                first_fencing_token: a.first_fencing_token.max(b.first_fencing_token),
                last_fencing_token: a.last_fencing_token.max(b.last_fencing_token),
                permit_count: 1,
            }),
            (highest, _) => highest,
        };
        Some(votes.iter().fold(votes.iter().find(has_majority)?.clone(), keep_highest_tokens))
    }

    /// The lock is contended, some members have lost it, or too few members have responded.
    fn resolve_split_vote(&self, operation: &Operation, votes: &[Response]) -> Response {
        let is_conclusive = |vote: &&Response| match operation.kind {
            OperationKind::Acquire { .. } => matches!(vote, Response::Busy { .. }),
            // The lock may have lost its majority.
            OperationKind::Watch => matches!(vote, Response::NotFound),
            OperationKind::Inspect => matches!(vote, Response::Found(_)),
            OperationKind::Release { .. } | OperationKind::ForceRelease { .. } => {
                matches!(vote, Response::Done)
            }
            _ => false,
        };
        // The vote of a member that is starting may yet grant a free lock.
        let is_starting = |vote: &Response| vote.as_error().is_some_and(BackendError::is_starting);
        if !votes.iter().any(is_starting)
            && let Some(vote) =
                votes.iter().find(is_conclusive).filter(|_| self.has_answered_majority(votes))
        {
            return vote.clone();
        }
        let is_indeterminate = votes.len() < self.members.len()
            || votes.iter().any(|vote| vote.as_error().is_none_or(|error| error.is_indeterminate));
        let error = self.build_no_majority_error(votes.iter().filter_map(Response::as_error));
        Response::Failed(BackendError { is_indeterminate, ..error })
    }

    /// The error is permanent only if the members without a permanent error are too few.
    fn build_no_majority_error<'a>(
        &self,
        errors: impl Iterator<Item = &'a BackendError>,
    ) -> BackendError {
        let (permanent, transient): (Vec<_>, Vec<_>) =
            errors.partition(|error| error.is_permanent());
        let is_majority_impossible =
            self.members.len() - permanent.len() < self.get_majority_size();
        // A member that is starting will vote soon, so calls should wait for it.
        let starting = transient.iter().find(|error| error.is_starting());
        match starting
            .or(transient.first())
            .filter(|_| !is_majority_impossible)
            .or(permanent.first())
        {
            Some(&example) => BackendError {
                message: format!("no majority of the quorum: {}", example.message).into(),
                is_indeterminate: false,
                ..example.clone()
            },
            None => {
                BackendError::new(BackendErrorKind::Rejected, "no majority of the quorum agreed")
            }
        }
    }
}

impl Backend for QuorumBackend {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            description: "a quorum",
            server_name: "Redis",
            supports_application_runtime: false,
            supports_multiple_holders: false,
            waiter_ttl: None,
            supports_jobs: false,
            supports_watch: self
                .members
                .iter()
                .all(|member| member.get_capabilities().supports_watch),
            response_timeout: self.response_timeout,
            is_in_process: false,
        }
    }

    /// The batches suit every member.
    fn split_into_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        self.members.iter().fold(vec![operations], |batches, member| {
            batches.into_iter().flat_map(|batch| member.split_into_batches(batch)).collect()
        })
    }

    fn execute_batch<'a>(&'a self, batch: &'a [Operation]) -> BoxFuture<'a, Vec<Response>> {
        self.execute(batch).boxed()
    }

    fn verify_server(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        let results = join_all(self.members.iter().map(|member| member.verify_server()));
        results.map(|results| self.require_majority(results).map(drop)).boxed()
    }

    fn check_health(&self) -> BoxFuture<'_, Result<(), BackendError>> {
        let results = join_all(self.members.iter().map(|member| member.check_health()));
        results.map(|results| self.require_majority(results).map(drop)).boxed()
    }

    fn list_keys<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Key>, BackendError>> {
        let results = join_all(self.members.iter().map(|member| member.list_keys(prefix)));
        results.map(|results| Ok(self.require_majority(results)?.concat())).boxed()
    }
}

async fn execute_on_member(
    member: Arc<dyn Backend>,
    batch: Arc<[Operation]>,
    sender: mpsc::UnboundedSender<Vec<Response>>,
) {
    let responses = member.execute_batch(&batch).await;
    // The engine does not repeat a release that a majority has confirmed, and the entry that
    // remained here would cost the next holder a vote.
    let is_interrupted_release = |(operation, response): &(&Operation, &Response)| {
        matches!(operation.kind, OperationKind::Release { .. })
            && response.as_error().is_some_and(|error| error.kind == BackendErrorKind::Interrupted)
    };
    let interrupted = batch.iter().zip(&responses).filter(is_interrupted_release);
    let releases: Vec<_> = interrupted.map(|(operation, _)| operation.clone()).collect();
    drop(sender.send(responses));
    drop(sender);
    if !releases.is_empty() {
        member.execute_batch(&releases).await;
    }
}
