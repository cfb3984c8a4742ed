//! Checks that a write on a primary would survive a failover. [`ReplicaSet`](super::replica_set)
//! has the rules.

use std::time::Duration;

use super::RedisBackend;
use super::node::Node;
use super::replica_set::Suspicion;
use crate::model::{BackendError, BackendErrorKind, Operation, OperationKind};
use crate::runtime::read_clock;

/// The time that the sentinels or the cluster need to notice a promotion.
const FAILOVER_DETECTION_DELAY: Duration = Duration::from_millis(250);

/// A connected replica gets this long to recover, since writes without it can be lost in a failover.
const MIN_SILENCE: Duration = Duration::from_millis(1500);

/// How often to reconnect while replicas are lacking, in case the address has moved to a new primary.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);

/// The result of the `WAIT` after a call.
#[derive(Clone, Copy)]
pub(super) struct Acknowledgements {
    pub(super) requested: usize,
    pub(super) received: usize,
}

/// Whether losing the operation's write could admit a second holder.
pub(super) fn needs_replication(operation: &Operation) -> bool {
    use OperationKind::{ForceRelease, Inspect, Release};
    !matches!(operation.kind, Release { .. } | ForceRelease { .. } | Inspect)
}

impl RedisBackend {
    pub(super) async fn check_replication(
        &self,
        node: &Node,
        acks: Acknowledgements,
    ) -> Result<(), BackendError> {
        let monitor = &node.server.monitor;
        if let Some(required) = self.context.config.replica_acks {
            return check_ack_count(acks, required)
                .inspect_err(|_| node.server.reconnect_if_older_than(RECONNECT_INTERVAL));
        }
        monitor.expire_suspicion();
        let (required, suspicion, has_authority) = {
            let replicas = &monitor.lock_state().replicas;
            (replicas.count_required(), replicas.get_suspicion(), replicas.has_authority())
        };
        check_ack_count(acks, required)?;
        let Some(suspicion) = suspicion else { return Ok(()) };
        if !has_authority {
            node.server.reconnect_if_older_than(RECONNECT_INTERVAL);
        } else if Box::pin(self.confirm_primary(node, suspicion)).await {
            return Ok(());
        }
        let Suspicion { healthy_count, expected_count, .. } = suspicion;
        let message = format!(
            "only {healthy_count} of {expected_count} replicas are responding, so one may have been promoted"
        );
        Err(BackendError::new(BackendErrorKind::Rejected, message))
    }

    async fn confirm_primary(&self, node: &Node, suspicion: Suspicion) -> bool {
        let Some(provider) = &self.router.provider else { return false };
        if suspicion.has_silent_replica && read_clock() - suspicion.since < MIN_SILENCE {
            return false;
        }
        self.context.client.runtime.sleep_until(suspicion.since + FAILOVER_DETECTION_DELAY).await;
        let is_confirmed = provider.confirm_primary(node.get_address(), suspicion).await;
        let monitor = &node.server.monitor;
        if is_confirmed && monitor.lock_state().replicas.confirm_primary(suspicion, read_clock()) {
            monitor.log_replica_loss(suspicion);
        }
        is_confirmed
    }
}

fn check_ack_count(
    Acknowledgements { requested, received }: Acknowledgements,
    required: usize,
) -> Result<(), BackendError> {
    if required <= received {
        return Ok(());
    }
    // If too few were requested, a replica has just connected, and a retry succeeds.
    let kind = if requested < required {
        BackendErrorKind::Interrupted
    } else {
        BackendErrorKind::Rejected
    };
    Err(BackendError::new(
        kind,
        format!("only {received} of {required} replicas acknowledged the write"),
    ))
}
