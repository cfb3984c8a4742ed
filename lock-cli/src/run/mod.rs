//! The `run` subcommand: executes a command while holding a lock.
//!
//! ```text
//! lockctl  --- commands -->  supervisor  --- signals -->  job
//! holds the lock             own process group            the command and its descendants
//! ```
//!
//! A killed or stopped process cannot terminate its children. `lockctl` therefore sends the lease
//! deadline periodically to a supervisor process, which kills the job when the deadline expires or
//! the channel closes. If the supervisor dies instead, `lockctl` kills the job.

mod channel;
mod job;
mod signals;
mod supervisor;
mod terminal;

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use lock_core::{Guard, Lease};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::args::{LossPolicy, RunArgs, ServerArgs};
use crate::error::{CliError, exit_code, print_warning};
use channel::{SupervisorChannel, SupervisorCommand, SupervisorEvent};
use job::Job;
use signals::Signals;
pub(crate) use supervisor::supervise_job;

pub(crate) async fn run_command(server: &ServerArgs, options: &RunArgs) -> Result<u8, CliError> {
    let mut signals = Signals::intercept()?;
    let outcome = lock_and_run(server, options, &mut signals).await;
    if let Ok(code) = outcome {
        signals.reraise_if_interrupted(code);
    }
    match outcome {
        Err(error) if error.code == exit_code::BUSY && options.skip_if_busy => Ok(0),
        outcome => outcome,
    }
}

async fn lock_and_run(
    server: &ServerArgs,
    options: &RunArgs,
    signals: &mut Signals,
) -> Result<u8, CliError> {
    let locks = if options.get_max_wait().is_zero() {
        tokio::select! {
            locks = server.connect() => locks?,
            signal = signals.next() => return Ok(exit_code::from_signal(signal as i32)),
        }
    } else {
        // Connect lazily, so that `--max-wait` also covers an outage at startup.
        server.connect_lazy()?
    };
    let outcome = tokio::select! {
        guard = options.acquire_lock(&locks) => match guard {
            Ok(guard) => run_and_release(guard, options, signals).await,
            Err(error) => Err(error.into()),
        },
        signal = signals.next() => Ok(exit_code::from_signal(signal as i32)),
    };
    // Leave the queue or retry a failed release, so that no waiter blocks on an exited process.
    locks.shutdown().await;
    outcome
}

async fn run_and_release(
    guard: Guard,
    options: &RunArgs,
    signals: &mut Signals,
) -> Result<u8, CliError> {
    let outcome = run_job(&guard.lease(), options, signals).await;
    if matches!(outcome, Ok(JobOutcome::Terminated)) {
        // The job is killed before the lease expires; wait for the loss to obtain its cause.
        let _ = tokio::time::timeout(2 * compute_kill_margin(options), guard.lost()).await;
    }
    let release_result = guard.release().await;
    match (outcome?, release_result) {
        (JobOutcome::Exited(code), Ok(())) => Ok(code),
        (JobOutcome::Exited(code), Err(error)) if options.on_lost == LossPolicy::Finish => {
            print_warning(&format!("{error}; the command ran to completion (--on-lost finish)"));
            Ok(code)
        }
        (JobOutcome::Exited(code), Err(error)) => {
            let message = format!("{error}; the command had exited with code {code}");
            Err(CliError::new(exit_code::LOST, message))
        }
        (JobOutcome::Terminated, release_result) => {
            let cause = match release_result {
                Err(error) => error.to_string(),
                Ok(()) => format!("the lease on {:?} was about to expire", options.keys[0]),
            };
            Err(CliError::new(exit_code::LOST, format!("{cause}; the command was terminated")))
        }
    }
}

/// How long before lease expiry the job is killed, because termination is not instantaneous.
fn compute_kill_margin(options: &RunArgs) -> Duration {
    let limits = [
        options.get_lease_limit().map(|lease| lease / 10),
        options.get_max_hold().map(|max_hold| max_hold / 50),
    ];
    limits.into_iter().flatten().fold(Duration::from_secs(1), Duration::min)
}

enum JobOutcome {
    Exited(u8),
    Terminated,
}

/// Returns after every process of the job has exited, with the outcome recorded on `lease`.
async fn run_job(
    lease: &Lease,
    options: &RunArgs,
    signals: &mut Signals,
) -> Result<JobOutcome, CliError> {
    job::become_subreaper();
    let mut supervisor =
        Supervisor::spawn(lease, options).inspect_err(|_| lease.mark_not_started())?;
    let cancel_on_loss = options.on_lost == LossPolicy::Cancel;
    let kill_margin = if cancel_on_loss { compute_kill_margin(options) } else { Duration::ZERO };
    let mut leader = None;
    let outcome = loop {
        // Read the clock first, so that a pause between the reads can only shorten the deadline.
        let (now, time_left) = (channel::read_clock(), lease.time_left());
        let deadline = now + time_left.saturating_sub(kill_margin);
        supervisor.send_command(SupervisorCommand::SetDeadline { deadline, cancel_on_loss }).await;
        let is_lost = time_left.is_zero();
        let refresh_interval =
            (time_left / 8).clamp(Duration::from_millis(5), Duration::from_secs(1));
        tokio::select! {
            event = supervisor.channel.receive() => match event {
                Some(SupervisorEvent::Started { pid }) => leader = Some(Pid::from_raw(pid)),
                Some(SupervisorEvent::Exited { code }) => break Ok(JobOutcome::Exited(code)),
                Some(SupervisorEvent::Terminated) => break Ok(JobOutcome::Terminated),
                None => {
                    if let Some(leader) = leader {
                        Job::new(leader, leader).kill_unsupervised().await;
                    }
                    let message = "the supervisor process died; the command was terminated";
                    break Err(CliError::new(exit_code::SYSTEM, message));
                }
            },
            signal = signals.next() => {
                supervisor.send_command(SupervisorCommand::ForwardSignal(signal as i32)).await;
            }
            () = lease.lost(), if !is_lost => {}
            () = tokio::time::sleep(refresh_interval), if !is_lost => {}
        }
    };
    let _ = supervisor.process.wait();
    match outcome {
        Ok(_) if leader.is_none() => lease.mark_not_started(),
        Ok(JobOutcome::Exited(code)) => lease.set_exit_code(code.into()),
        // A supervisor that died may have started the command without reporting it.
        Ok(JobOutcome::Terminated) | Err(_) => lease.mark_failed(),
    }
    outcome
}

struct Supervisor {
    process: Child,
    channel: SupervisorChannel,
}

impl Supervisor {
    fn spawn(lease: &Lease, options: &RunArgs) -> io::Result<Self> {
        let (channel, remote_endpoint) = SupervisorChannel::create_pair()?;
        let fences = options.keys.iter().filter_map(|key| lease.fence_of(key));
        let fences: Vec<String> = fences.map(|fence| fence.to_string()).collect();
        let process = Command::new(get_executable_path()?)
            .arg0(supervisor::PROCESS_NAME)
            .args(["supervise", "--grace-ms", &options.grace_ms.to_string(), "--"])
            .args(&options.command)
            .env("LOCK_KEY", lease.key())
            .env("LOCK_FENCE", lease.fence().to_string())
            .env("LOCK_FENCES", fences.join(" "))
            .stdin(remote_endpoint)
            // A signal to `lockctl`'s process group must not also kill the supervisor.
            .process_group(0)
            .spawn()?;
        Ok(Self { process, channel })
    }

    async fn send_command(&mut self, command: SupervisorCommand) {
        // Resume the supervisor in case it was stopped: it cannot enforce the deadline otherwise.
        let _ = kill(job::get_child_pid(&self.process), Signal::SIGCONT);
        self.channel.send(&command).await;
    }
}

fn get_executable_path() -> io::Result<PathBuf> {
    // This path stays valid if the executable is replaced while waiting for the lock.
    let running_image = PathBuf::from("/proc/self/exe");
    if running_image.exists() { Ok(running_image) } else { std::env::current_exe() }
}
