//! Runs `src/bin/worker.rs` as a child process.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};

use lock_test_support::Process;

use crate::*;

/// Returns a command for a binary of this package, with only `environment` selecting a server.
pub fn create_command(binary: &str, environment: &[(&str, &str)]) -> Command {
    let path = std::env::var_os(format!("CARGO_BIN_EXE_{binary}"));
    let mut command = Command::new(path.expect("CARGO_BIN_EXE_* is unset; use `cargo test`"));
    command
        .env_remove("LOCK_URL")
        .env_remove("REDIS_LOCK_URL")
        .env_remove("REDIS_URL")
        .envs(environment.iter().copied());
    command
}

pub struct Worker {
    pub process: Process,
    lines: Receiver<String>,
}

impl Worker {
    /// Starts the worker. It does not inherit the variables that select a server.
    pub fn start(args: &[&str], environment: &[(&str, &str)]) -> Self {
        let mut command = create_command("lock-test-worker", environment);
        let mut process = Process::spawn(command.args(args).stdout(Stdio::piped()));

        let stdout = BufReader::new(process.take_stdout());
        let (sender, lines) = mpsc::channel();
        let mut output = stdout.lines().map_while(Result::ok);
        std::thread::spawn(move || output.try_for_each(|line| sender.send(line)));
        Self { process, lines }
    }

    #[track_caller]
    pub fn read_line(&self) -> String {
        let line = self.lines.recv_timeout(TEST_TIMEOUT);
        line.expect("the worker exited or timed out before printing a line")
    }

    #[track_caller]
    pub fn expect_line(&self, prefix: &str) {
        let line = self.read_line();
        assert!(line.starts_with(prefix), "expected {prefix:?}, got {line:?}");
    }

    #[track_caller]
    pub fn expect_no_output(&self, duration: Duration) {
        assert_eq!(self.lines.recv_timeout(duration).ok(), None);
    }
}
