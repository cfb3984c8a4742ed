//! A second socket to the server process of a connection, on an application's runtime.
//!
//! Both sockets lead to the same process, so the probes of the first hold for both.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use redis::{AsyncConnectionConfig, ConnectionInfo, InfoDict, cmd};
use tokio::time::timeout;

use super::{Connection, Connector, decode_reply};
use crate::model::Timestamp;
use crate::runtime::{ApplicationRuntime, BackgroundTask, read_clock};
use crate::sync::{Mutex, lock};

/// It has no heartbeat, so a server or a NAT may have closed it after a longer time.
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Companion(Mutex<Option<CompanionAttempt>>);

struct CompanionAttempt {
    runtime: Weak<ApplicationRuntime>,
    connection: Arc<OnceLock<Arc<Connection>>>,
    last_used_at: Timestamp,
    _task: BackgroundTask,
}

impl Companion {
    /// Returns `None` until the socket is open, and if it cannot be opened or leads to a server
    /// whose id is not `run_id`. No request waits for it.
    pub(super) fn get_or_connect(
        &self,
        runtime: &Arc<ApplicationRuntime>,
        run_id: &str,
        info: &ConnectionInfo,
        connector: &Connector,
    ) -> Option<Arc<Connection>> {
        let mut attempt = lock(&self.0);
        let now = read_clock();
        attempt.take_if(|attempt| {
            now - std::mem::replace(&mut attempt.last_used_at, now) > MAX_IDLE_TIME
                || attempt.runtime.as_ptr() != Arc::as_ptr(runtime)
        });
        let start_attempt = || {
            let connection = Arc::new(OnceLock::new());
            let (result, max_wait) = (Arc::clone(&connection), connector.response_timeout);
            let connect = connect(connector.clone(), info.clone(), runtime.clone(), run_id.into());
            let task = async move {
                if let Ok(Some(connection)) = timeout(max_wait, connect).await {
                    let _ = result.set(Arc::new(connection));
                }
            };
            let runtime = Arc::downgrade(runtime);
            CompanionAttempt {
                runtime,
                connection,
                last_used_at: now,
                _task: BackgroundTask::spawn(task),
            }
        };
        attempt.get_or_insert_with(start_attempt).connection.get().cloned()
    }

    pub(super) fn disconnect(&self) {
        lock(&self.0).take();
    }
}

async fn connect(
    connector: Connector,
    info: ConnectionInfo,
    runtime: Arc<ApplicationRuntime>,
    expected_run_id: String,
) -> Option<Connection> {
    let connection = connector.connect(info, AsyncConnectionConfig::new(), Some(runtime));
    let connection = connection.await.ok()?;
    let reply = connection.send(cmd("INFO").arg("server")).await.ok()?;
    let run_id: String = decode_reply::<InfoDict>(reply).ok()?.get("run_id")?;
    (run_id == expected_run_id).then_some(connection)
}
