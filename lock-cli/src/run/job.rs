//! The job: the command's process group and, on Linux, descendants that have left that group.

use std::collections::BTreeSet;
use std::fs;
use std::process::Child;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpgid, getsid};
use rustix::process::{WaitOptions, wait};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ProcessScope {
    Group,
    /// Excludes daemons, which run in their own session.
    Session,
    All,
}

pub(super) struct Job {
    leader: Pid,
    ancestor: Pid,
}

impl Job {
    /// A job consists of the process group of `leader` and those of all descendants of `ancestor`.
    pub(super) fn new(leader: Pid, ancestor: Pid) -> Self {
        Self { leader, ancestor }
    }

    pub(super) fn leader(&self) -> Pid {
        self.leader
    }

    pub(super) fn send_signal(&self, signal: Signal, scope: ProcessScope) {
        for group in self.find_groups(scope) {
            let _ = killpg(group, signal);
        }
    }

    pub(super) fn is_running(&self, scope: ProcessScope) -> bool {
        self.find_groups(scope).into_iter().any(has_members)
    }

    /// Kills the job after its supervisor has died, and waits until all its processes have exited.
    pub(super) async fn kill_unsupervised(&self) {
        // Collected once, because the children of a killed process are reparented.
        let mut groups = self.find_groups(ProcessScope::All);
        while !groups.is_empty() {
            groups.iter().for_each(|&group| _ = killpg(group, Signal::SIGKILL));
            tokio::time::sleep(Duration::from_millis(10)).await;
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
            groups.retain(|&group| has_members(group));
        }
    }

    fn find_groups(&self, scope: ProcessScope) -> BTreeSet<Pid> {
        let mut groups = BTreeSet::from([self.leader]);
        let mut unvisited =
            if scope == ProcessScope::Group { Vec::new() } else { list_children(self.ancestor) };
        while let Some(process) = unvisited.pop() {
            if scope == ProcessScope::All || getsid(Some(process)) == getsid(None) {
                groups.extend(getpgid(Some(process)));
            }
            unvisited.extend(list_children(process));
        }
        groups
    }
}

/// Reparents orphaned descendants to this process, so that it can enumerate and reap them.
pub(super) fn become_subreaper() {
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_child_subreaper(true);
}

/// Includes processes that this user lacks permission to signal.
pub(super) fn has_members(group: Pid) -> bool {
    killpg(group, None) != Err(Errno::ESRCH)
}

pub(super) fn get_child_pid(child: &Child) -> Pid {
    Pid::from_raw(child.id().cast_signed())
}

/// Returns an empty list on systems without a Linux `/proc`.
fn list_children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    let ids: String = lists.collect();
    ids.split_whitespace().filter_map(|id| id.parse().ok()).map(Pid::from_raw).collect()
}
