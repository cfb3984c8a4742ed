//! Primaries and replicas.

use crate::{Server, wait_until};

/// Disk-based sync starts without delay. The RDB file is deleted so that a restart starts empty.
pub(super) const FAST_SYNC_ARGS: [&str; 4] =
    ["--repl-diskless-sync", "no", "--rdb-del-sync-files", "yes"];

impl Server {
    /// Makes this server a replica of the server at loopback `port`.
    pub fn replicate_from(&self, port: u16) {
        self.query::<()>(&["REPLICAOF", "127.0.0.1", &port.to_string()]);
    }

    /// Makes this server a primary.
    pub fn promote(&self) {
        self.query::<()>(&["REPLICAOF", "NO", "ONE"]);
    }

    /// Whether the server is running and reports the primary role.
    pub fn is_primary(&self) -> bool {
        self.get_replication_field("role").as_deref() == Some("master")
    }

    /// Waits until exactly `count` replicas are online and have caught up. A primary reports a
    /// replica as online while it is still loading the initial snapshot.
    pub fn wait_for_replicas(&self, count: usize) {
        wait_until("the replicas are online", || self.has_replicas(count));
        let mut probe = redis::pipe();
        probe.cmd("PUBLISH").arg(("probe", "")).cmd("WAIT").arg((count, 0));
        let mut connection = self.connect().expect("the primary is down");
        probe.exec(&mut connection).expect("the replicas did not catch up");
    }

    pub(super) fn has_replicas(&self, count: usize) -> bool {
        (self.try_query::<String>(&["INFO", "replication"]))
            .is_ok_and(|info| info.matches("state=online").count() == count)
    }

    /// Returns `field` of `INFO replication`, or `None` if it is absent or the server is down.
    pub(super) fn get_replication_field(&self, field: &str) -> Option<String> {
        let info: redis::InfoDict = self.try_query(&["INFO", "replication"]).ok()?;
        info.get(field)
    }
}
