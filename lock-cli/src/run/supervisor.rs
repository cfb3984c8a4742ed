//! The supervisor process: spawns the job, waits for all its processes, and kills them at the
//! deadline.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::sleep;

use super::channel::{SupervisorChannel, SupervisorCommand, SupervisorEvent, read_clock};
use super::job::{Job, ProcessScope, become_subreaper, get_child_pid};
use super::terminal::Terminal;
use crate::args::SuperviseArgs;
use crate::error::{CliError, exit_code};

/// Differs from "lockctl", so that killing processes by that name leaves the supervisor alive to
/// terminate the job.
pub(super) const PROCESS_NAME: &str = "lock-supervisor";

/// Detects changes that raise no signal: a daemon detaching, or `lockctl` entering the foreground.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) async fn supervise_job(args: &SuperviseArgs) -> Result<u8, CliError> {
    let (mut channel, stdin) = SupervisorChannel::from_stdin()?;
    become_subreaper();
    #[cfg(target_os = "linux")]
    let _ = std::ffi::CString::new(PROCESS_NAME).map(|name| nix::sys::prctl::set_name(&name));
    let sigchld = unix::signal(SignalKind::child())?;
    let terminal = Terminal::open();

    let event = match channel.receive().await {
        Some(SupervisorCommand::SetDeadline { deadline, cancel_on_loss })
            if read_clock() < deadline =>
        {
            match spawn_command(&args.command, stdin) {
                Ok(leader) => {
                    channel.send(&SupervisorEvent::Started { pid: leader.as_raw() }).await;
                    let job = Job::new(leader, Pid::this());
                    let monitor = JobMonitor { job, terminal, sigchld, exit_code: None };
                    let grace_period = Duration::from_millis(args.grace_ms.into());
                    let deadline = cancel_on_loss.then_some(deadline);
                    monitor.wait_for_job(&mut channel, deadline, grace_period).await
                }
                Err(error) => SupervisorEvent::Exited {
                    code: build_spawn_error(&args.command[0], &error).report(),
                },
            }
        }
        _ => SupervisorEvent::Terminated,
    };
    channel.send(&event).await;
    Ok(0)
}

fn spawn_command(command: &[OsString], stdin: OwnedFd) -> io::Result<Pid> {
    // The command inherits the signal mask, so clear it for the spawn. Then block all signals but
    // SIGCHLD, so that only SIGKILL can terminate the supervisor before the job exits.
    SigSet::empty().thread_set_mask()?;
    let child = Command::new(&command[0]).args(&command[1..]).stdin(stdin).process_group(0).spawn();
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGCHLD);
    let _ = blocked.thread_set_mask();
    Ok(get_child_pid(&child?))
}

fn build_spawn_error(program: &OsString, error: &io::Error) -> CliError {
    let code = match error.kind() {
        io::ErrorKind::NotFound => exit_code::NOT_FOUND,
        _ => exit_code::CANNOT_EXECUTE,
    };
    CliError::new(code, format!("cannot run {program:?}: {error}"))
}

struct JobMonitor {
    job: Job,
    terminal: Option<Terminal>,
    sigchld: unix::Signal,
    exit_code: Option<u8>,
}

impl JobMonitor {
    async fn wait_for_job(
        mut self,
        channel: &mut SupervisorChannel,
        mut deadline: Option<Duration>,
        grace_period: Duration,
    ) -> SupervisorEvent {
        let mut is_connected = true;
        loop {
            self.reap_children();
            if let Some(code) = self.exit_code
                && !self.job.is_running(ProcessScope::Session)
            {
                return SupervisorEvent::Exited { code };
            }
            let time_left =
                deadline.map_or(POLL_INTERVAL, |deadline| deadline.saturating_sub(read_clock()));
            tokio::select! {
                // A buffered command may extend the deadline.
                biased;
                command = channel.receive(), if is_connected => match command {
                    Some(SupervisorCommand::SetDeadline { deadline: updated, cancel_on_loss }) => {
                        deadline = cancel_on_loss.then_some(updated);
                    }
                    Some(SupervisorCommand::ForwardSignal(number)) => self.forward_signal(number),
                    None if deadline.is_some() => break,
                    None => is_connected = false,
                },
                () = async {}, if time_left.is_zero() => break,
                _ = self.sigchld.recv() => {}
                () = sleep(time_left.min(POLL_INTERVAL)) => {}
            }
        }
        self.terminate_job(grace_period).await;
        SupervisorEvent::Terminated
    }

    fn forward_signal(&self, number: i32) {
        if let Ok(signal) = Signal::try_from(number) {
            // While it runs, the command is responsible for signalling the groups that it created.
            let scope =
                if self.exit_code.is_none() { ProcessScope::Group } else { ProcessScope::Session };
            self.signal_and_resume(signal, scope);
        }
    }

    /// A stopped process handles a signal only after SIGCONT.
    fn signal_and_resume(&self, signal: Signal, scope: ProcessScope) {
        self.job.send_signal(signal, scope);
        self.job.send_signal(Signal::SIGCONT, scope);
    }

    /// Includes other sessions, because `su -c` and `sudo` run their command in a new one.
    async fn terminate_job(&mut self, grace_period: Duration) {
        if !grace_period.is_zero() {
            self.signal_and_resume(Signal::SIGTERM, ProcessScope::All);
        }
        let grace_deadline = read_clock() + grace_period;
        while self.job.is_running(ProcessScope::All) {
            let grace_remaining = grace_deadline.saturating_sub(read_clock());
            let timeout = if grace_remaining.is_zero() {
                // Repeated on each iteration: a process may fork just before it is killed.
                self.job.send_signal(Signal::SIGKILL, ProcessScope::All);
                POLL_INTERVAL
            } else {
                grace_remaining.min(POLL_INTERVAL)
            };
            let _ = tokio::time::timeout(timeout, self.sigchld.recv()).await;
            self.reap_children();
        }
    }

    fn reap_children(&mut self) {
        while let Ok(Some((process, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            let process = Pid::from_raw(process.as_raw_pid());
            if let Some(number) = status.stopping_signal() {
                if let Some(terminal) = &mut self.terminal
                    && let Ok(signal) = number.try_into()
                {
                    terminal.handle_stop(process, signal);
                }
            } else if process == self.job.leader() {
                let exited = status.exit_status().map(|code| code as u8);
                self.exit_code = exited.or(status.terminating_signal().map(exit_code::from_signal));
            }
        }
        if let Some(terminal) = &mut self.terminal {
            terminal.grant_pending_foreground();
        }
    }
}
