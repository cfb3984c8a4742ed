//! The signals that `lockctl run` receives.
//!
//! They are blocked and received with `sigwait` instead of a handler, so the command inherits the
//! original dispositions: under `nohup` it still ignores SIGHUP.

use std::{fs, future, io, thread};

use nix::sys::signal::Signal::{
    self, SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGUSR1, SIGUSR2,
};
use nix::sys::signal::{SigSet, raise};
use tokio::sync::mpsc;

use crate::error::exit_code;

const FORWARDED_SIGNALS: [Signal; 7] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// Blocked because a stopped `lockctl` cannot renew its lease.
const STOP_SIGNALS: [Signal; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];

pub(super) struct Signals {
    receiver: mpsc::UnboundedReceiver<Signal>,
    interrupted: bool,
}

impl Signals {
    /// Call this before any other thread starts: threads inherit the mask.
    pub(super) fn intercept() -> io::Result<Self> {
        let ignored = read_ignored_signal_mask().unwrap_or(0);
        let is_not_ignored = |signal: &Signal| ignored & (1 << (*signal as i32 - 1)) == 0;
        let forwarded: SigSet = FORWARDED_SIGNALS.into_iter().filter(is_not_ignored).collect();
        forwarded.thread_block()?;
        SigSet::from_iter(STOP_SIGNALS).thread_block()?;

        let (sender, receiver) = mpsc::unbounded_channel();
        thread::Builder::new().spawn(move || {
            while forwarded.wait().is_ok_and(|signal| sender.send(signal).is_ok()) {}
        })?;
        Ok(Self { receiver, interrupted: false })
    }

    /// Cancel safe.
    pub(super) async fn next(&mut self) -> Signal {
        let Some(signal) = self.receiver.recv().await else {
            return future::pending().await;
        };
        self.interrupted |= signal == SIGINT;
        signal
    }

    /// A shell aborts its loop or script on Ctrl-C only if the child is terminated by SIGINT.
    pub(super) fn reraise_if_interrupted(&self, code: u8) {
        if self.interrupted && code == exit_code::from_signal(SIGINT as i32) {
            let _ = SigSet::from(SIGINT).thread_unblock();
            let _ = raise(SIGINT);
        }
    }
}

/// Linux queues a blocked signal even if it is ignored, so those must stay unblocked.
fn read_ignored_signal_mask() -> Option<u128> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    u128::from_str_radix(mask.trim(), 16).ok()
}
