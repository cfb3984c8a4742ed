//! Makes the job the terminal's foreground process group on demand.
//!
//! The job runs in a background process group, so the kernel stops it when it reads or configures
//! the terminal. It moves to the foreground only then, so that otherwise Ctrl-C also reaches a
//! calling script and a pager later in the pipeline can read input.

use std::fs::File;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpgid, getppid, tcgetpgrp, tcsetpgrp};

use super::job::has_members;

pub(super) struct Terminal {
    device: File,
    /// `lockctl`'s process group.
    parent_group: Pid,
    /// The group that was last moved to the foreground.
    granted_group: Option<Pid>,
    /// A group that was stopped by SIGTTIN or SIGTTOU and is waiting for the foreground.
    pending_group: Option<Pid>,
}

impl Terminal {
    /// Returns `None` if there is no controlling terminal, as under cron.
    pub(super) fn open() -> Option<Self> {
        let device = File::open("/dev/tty").ok()?;
        let parent_group = getpgid(Some(getppid())).ok()?;
        Some(Self { device, parent_group, granted_group: None, pending_group: None })
    }

    pub(super) fn handle_stop(&mut self, process: Pid, signal: Signal) {
        let Ok(group) = getpgid(Some(process)) else {
            return;
        };
        match signal {
            Signal::SIGTTIN | Signal::SIGTTOU => self.pending_group = Some(group),
            // Ctrl-Z. A suspended job would hold the lock and the terminal indefinitely.
            Signal::SIGTSTP => _ = killpg(group, Signal::SIGCONT),
            _ => {}
        }
    }

    /// While `lockctl` is itself in the background, the job stays stopped.
    pub(super) fn grant_pending_foreground(&mut self) {
        if let Some(group) = self.pending_group
            && self.owns_foreground()
            && tcsetpgrp(&self.device, group).is_ok()
        {
            self.granted_group = self.pending_group.take();
            let _ = killpg(group, Signal::SIGCONT);
        }
    }

    fn owns_foreground(&self) -> bool {
        tcgetpgrp(&self.device).is_ok_and(|foreground| {
            foreground == self.parent_group
                || Some(foreground) == self.granted_group
                || !has_members(foreground)
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.granted_group.is_some() && self.owns_foreground() {
            let _ = tcsetpgrp(&self.device, self.parent_group);
        }
    }
}
