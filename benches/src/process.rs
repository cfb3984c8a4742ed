//! The harness's handle to a driver process. Every wait has a timeout.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, error, fmt, fs, thread};

use anyhow::{Context, Result, bail, ensure};

use crate::job::{self, Job};

/// Includes the initial dependency download and build.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(300);

/// A run exceeded its timeout.
#[derive(Debug)]
pub(crate) struct StallError;

impl fmt::Display for StallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stalled")
    }
}

impl error::Error for StallError {}

pub(crate) struct Driver {
    child: Child,
    stdin: ChildStdin,
    replies: Receiver<String>,
}

impl Driver {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn())
            .with_context(|| format!("cannot start {command:?}"))?;
        let stdin = child.stdin.take().context("the driver's stdin is not piped")?;
        let output = child.stdout.take().context("the driver's stdout is not piped")?;
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        let driver = Self { child, stdin, replies };
        driver.receive_reply(STARTUP_TIMEOUT)?;
        Ok(driver)
    }

    pub(crate) fn send(&mut self, job: &Job) -> Result<()> {
        let line = format!("{job}\n");
        (self.stdin.write_all(line.as_bytes())).context("the driver has exited")
    }

    pub(crate) fn receive_reply(&self, timeout: Duration) -> Result<Vec<u64>> {
        match self.replies.recv_timeout(timeout) {
            Ok(line) => match line.strip_prefix("ok") {
                Some(numbers) => job::parse_numbers(numbers),
                None => bail!("{}", line.trim_start_matches("error ")),
            },
            Err(RecvTimeoutError::Timeout) => bail!(StallError),
            Err(RecvTimeoutError::Disconnected) => bail!("the driver has exited"),
        }
    }

    pub(crate) fn execute(&mut self, job: &Job, timeout: Duration) -> Result<Vec<u64>> {
        self.send(job)?;
        self.receive_reply(timeout)
    }

    /// Makes the Java driver close its clients.
    pub(crate) fn disconnect(&mut self, timeout: Duration) -> Result<()> {
        self.stdin.write_all(b"disconnect\n").context("the driver has exited")?;
        self.receive_reply(timeout).map(drop)
    }

    /// Returns the peak resident set size in bytes.
    pub(crate) fn read_peak_rss(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))
            .context("memory measurements require Linux")?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kib = peak.context("no VmHWM in /proc")?.trim_end_matches("kB");
        Ok(kib.trim().parse::<f64>()? * 1024.0)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // Both fail only if the process has already exited.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn build_cargo_command(directory: &Path, args: &[&str]) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(directory).args(args);
    cargo
}

/// Runs `commands` concurrently. All must succeed within `timeout`.
pub(crate) fn run_to_completion(
    commands: impl IntoIterator<Item = Command>,
    timeout: Duration,
) -> Result<()> {
    let wait_for_all = async {
        let mut children = Vec::new();
        for command in commands {
            let name = command.get_program().display().to_string();
            let child = tokio::process::Command::from(command).kill_on_drop(true).spawn();
            children.push((child.with_context(|| format!("cannot start {name}"))?, name));
        }
        for (child, name) in &mut children {
            let status = child.wait().await?;
            ensure!(status.success(), "{name} failed: {status}");
        }
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        tokio::time::timeout(timeout, wait_for_all).await.map_err(|_| StallError)?
    })
}
