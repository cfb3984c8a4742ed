//! Executes the operations of admin calls, which bypass the engine.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Client;
use crate::backend::Backend;
use crate::model::backoff::compute_outage_backoff;
use crate::model::{BackendErrorKind, LockError, Operation, Response, RunOperation};
use crate::runtime::Runtime;

impl Client {
    /// Stops at the first failure.
    pub(crate) async fn execute_operations(
        &self,
        operations: Vec<Operation>,
    ) -> Result<Vec<(Operation, Response)>, LockError> {
        if operations.is_empty() {
            return Ok(Vec::new());
        }
        let runtime = Arc::clone(&self.runtime);
        let call = self.call_backend(|backend| async move {
            let execute = |batch: Vec<Operation>| async {
                let responses = execute_with_retries(&*backend, &*runtime, &batch).await;
                stream::iter(batch.into_iter().zip(responses))
            };
            let check = |(operation, response): (Operation, Response)| match response {
                Response::Failed(error) => Err(error.to_lock_error(&operation.key)),
                response => Ok((operation, response)),
            };
            // Two batches at a time, so that renewals do not queue behind them.
            let batches = stream::iter(backend.split_into_batches(operations));
            batches.map(execute).buffered(2).flatten().map(check).try_collect().await
        });
        call.await
    }
}

/// Like a lock call, it outlasts a closed connection, or a route that a failover has made stale.
async fn execute_with_retries(
    backend: &dyn Backend,
    runtime: &dyn Runtime,
    batch: &[Operation],
) -> Vec<Response> {
    let (started_at, max_duration) =
        (runtime.now(), backend.get_capabilities().response_timeout / 2);
    // A repeated reset could delete the record of a later run.
    let is_repeatable = batch.iter().all(|it| it.get_run_operation() != Some(RunOperation::Reset));
    loop {
        let responses = backend.execute_batch(batch).await;
        let is_interrupted = (responses.iter().filter_map(Response::as_error))
            .any(|error| error.kind == BackendErrorKind::Interrupted);
        let now = runtime.now();
        if !(is_interrupted && is_repeatable) || now - started_at >= max_duration {
            return responses;
        }
        runtime.sleep_until(now + compute_outage_backoff(now - started_at, now)).await;
    }
}
