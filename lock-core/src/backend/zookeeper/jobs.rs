//! Applies [`RunRecord`] to the node of a job. The write that
//! results is committed with the change to the lock, on the condition that the node is unchanged.

use zookeeper_client::CreateMode;

use super::batcher::Write;
use super::key_state::Execution;
use super::queue::Queue;
use crate::backend::run_record::RunRecord;
use crate::model::{BackendError, BackendErrorKind, Grant, OperationKind, Response};

impl Execution<'_> {
    /// Returns `AlreadyRun` if the period is consumed, and the write that must accompany a grant.
    pub(super) fn evaluate_claim(
        &self,
        queue: &Queue,
        is_grantable: bool,
    ) -> Result<(Option<Response>, Option<Write>), BackendError> {
        // The run record depends only on whether there is a grant.
        let grant = Grant { first_fencing_token: 0, last_fencing_token: 0, permit_count: 1 };
        let (response, write) =
            self.evaluate_run_operation(queue, is_grantable.then_some(grant))?;
        Ok((response.filter(|it| matches!(it, Response::AlreadyRun { .. })), write))
    }

    /// Both results are `None` for an operation that does not involve a run record.
    pub(super) fn evaluate_run_operation(
        &self,
        queue: &Queue,
        grant: Option<Grant>,
    ) -> Result<(Option<Response>, Option<Write>), BackendError> {
        let Execution { store, operation, .. } = self;
        let Some(run_operation) = operation.get_run_operation() else { return Ok((None, None)) };
        let path = store.config.layout.build_run_path(&operation.key);
        let (stored_data, version) =
            queue.run_node.as_ref().map(|(data, stat)| (data, stat.version)).unzip();
        let mut record = match stored_data {
            Some(data) => RunRecord::decode(data).ok_or_else(|| {
                let message = format!("the ZooKeeper node {path} is not a run record; delete it");
                BackendError::new(BackendErrorKind::Invalid, message)
            })?,
            None => RunRecord::default(),
        };
        let execute = |kind| match kind {
            OperationKind::Inspect => queue.describe(&operation.key, self.get_owner()),
            _ => grant.map_or(Response::NotFound, Response::Granted),
        };
        let identity = &store.context.identity;
        let response =
            record.apply_operation(operation, run_operation, identity, queue.now_ms, execute);
        let write = match record.encode() {
            data if data.as_ref() == stored_data => None,
            None => Some(Write::Delete { path, version }),
            Some(data) if version.is_some() => Some(Write::Set { path, data, version }),
            Some(data) => {
                store.persistent_node_written.notify_one();
                Some(Write::Create { path, data, mode: CreateMode::Persistent })
            }
        };
        Ok((Some(response), write))
    }
}
