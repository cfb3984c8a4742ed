//! Waits until every standby that could be promoted has a grant or renewal.
//!
//! From the primary, a promotion looks like a standby that has disconnected. So the database
//! remembers how many standbys it has had, and nothing is confirmed with fewer. This does not rely
//! on synchronous replication, whose wait can be cancelled after the commit.

use std::time::Duration;

use super::connection::Connection;
use super::errors::parse_column;
use super::pool::Pool;
use crate::model::{BackendError, BackendErrorKind};

const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A nearby standby acknowledges sooner than the shortest sleep ends.
const BUSY_POLL_DURATION: Duration = Duration::from_millis(2);

/// Confirms all that the server `server_id` has committed so far.
pub(super) async fn wait_for_standbys(
    pool: &Pool,
    connection: &mut Connection,
    server_id: u64,
) -> Result<(), BackendError> {
    let runtime = &pool.context.runtime;
    let (started_at, max_wait) = (runtime.now(), pool.config.response_timeout / 2);
    let mut target_lsn = "NULL".to_owned();
    loop {
        let sql = format!(
            "SELECT target_lsn - '0/0', server_id, expected_count, connected_count, \
             acknowledged_count, lagging_count, hidden_count \
             FROM distributed_lock.count_standbys('0/0'::pg_lsn + {target_lsn}::numeric)"
        );
        let row = connection.query_row(&sql).await?;
        target_lsn = parse_column::<u64>(&row, 0)?.to_string();
        // A pooler can move a connection to another server between two statements.
        if parse_column::<u64>(&row, 1)? != server_id {
            let message = "PostgreSQL restarted or failed over during the request";
            return Err(BackendError::new(BackendErrorKind::Interrupted, message));
        }
        let parse_count = |index| parse_column::<usize>(&row, index);
        let (connected_count, acknowledged_count) = (parse_count(3)?, parse_count(4)?);
        if parse_count(6)? > 0 {
            let message = "PostgreSQL has a standby or a streaming backup, and this role cannot \
                           see its progress: run GRANT pg_read_all_stats TO the role, or accept \
                           a second holder after a failover with replica_acks=0";
            return Err(BackendError::new(BackendErrorKind::PermissionDenied, message));
        }
        let required_count = match pool.config.replica_acks {
            Some(count) => count,
            None => parse_count(2)?.max(acknowledged_count + parse_count(5)?),
        };
        if acknowledged_count >= required_count {
            return Ok(());
        }
        let elapsed = runtime.now() - started_at;
        if connected_count < required_count {
            if pool.switch_to_promoted_host(connection).await {
                let message = "another PostgreSQL host has been promoted";
                return Err(BackendError::new(BackendErrorKind::Interrupted, message));
            }
            let hint = match pool.config.replica_acks {
                Some(_) => "`replica_acks` requires them",
                None => {
                    "a missing one may have been promoted. If it was removed permanently, run \
                     UPDATE distributed_lock.state SET standby_count = 0"
                }
            };
            let message = format!(
                "{connected_count} of {required_count} PostgreSQL standbys are connected, and {hint}"
            );
            return Err(BackendError::new(BackendErrorKind::Rejected, message));
        } else if elapsed >= max_wait {
            let message = format!(
                "{acknowledged_count} of {required_count} PostgreSQL standbys acknowledged the \
                 write within {max_wait:?} (response_timeout / 2)"
            );
            return Err(BackendError::new(BackendErrorKind::Rejected, message));
        } else if elapsed >= BUSY_POLL_DURATION {
            tokio::time::sleep((elapsed / 4).min(MAX_POLL_INTERVAL)).await;
        }
    }
}
