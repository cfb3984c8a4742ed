//! The ACL rules in `docs/deployment.md`, so that the tests verify what users copy.

use crate::Server;

const DEPLOYMENT_GUIDE: &str = include_str!("../../../../docs/deployment.md");

/// The `ACL SETUSER` commands in the deployment guide, in document order.
#[derive(Clone, Copy, Debug)]
pub enum AclRule {
    /// Creates the user `locks` with the password `PASSWORD`.
    Locks,
    /// Adds the permissions required on a cluster.
    Cluster,
    /// Adds the commands that Redis 6.2 lacks.
    ShardedChannels,
    /// Creates the same user on a sentinel.
    Sentinels,
}

/// Returns the arguments of the documented command for `rule`.
pub fn read_documented_acl(rule: AclRule) -> Vec<&'static str> {
    let mut lines = DEPLOYMENT_GUIDE.lines().filter(|line| line.starts_with("ACL SETUSER"));
    let line = lines.nth(rule as usize).expect("docs/deployment.md lacks an ACL SETUSER line");
    line.split_whitespace().collect()
}

impl Server {
    /// Runs an `ACL SETUSER` command, without its channel rules on Redis 6.0, which has none.
    #[track_caller]
    pub fn apply_acl(&self, command: &[&str]) {
        let mut command = command.to_vec();
        if !self.has_version(6, 2) {
            command.retain(|rule| *rule != "resetchannels" && !rule.starts_with('&'));
        }
        self.query::<()>(&command);
    }
}
