//! Test fixture: a Redis server, a temporary directory, and helpers that run `lockctl`.

use std::fs::{self, File};
use std::process::{Command, ExitStatus, Stdio};

use lock_test_support::{Process, Server, wait_until};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::dispositions::reset_inherited_signal_dispositions;

pub(crate) const LOCKCTL: &str = env!("CARGO_BIN_EXE_lockctl");

pub(crate) const INVALID: i32 = 64;
pub(crate) const UNAVAILABLE: i32 = 69;
pub(crate) const SYSTEM: i32 = 71;
pub(crate) const BUSY: i32 = 75;
pub(crate) const LOST: i32 = 76;

/// Shell loop that blocks until [`Fixture::unblock_commands`] or removal of the temporary
/// directory.
pub(crate) const BLOCK_SCRIPT: &str = "while [ -e hold ]; do sleep 0.05; done";

pub(crate) struct Fixture {
    pub(crate) server: Server,
    pub(crate) directory: TempDir,
}

#[derive(Debug)]
pub(crate) struct CommandOutput {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl CommandOutput {
    pub(crate) fn capture(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().expect("terminated by a signal"),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    pub(crate) fn assert_exit_code(self, expected: i32) -> Self {
        assert_eq!(self.code, expected, "{self:?}");
        self
    }

    #[track_caller]
    pub(crate) fn assert_stderr_contains(self, expected: &str) -> Self {
        assert!(self.stderr.contains(expected), "no {expected:?} in {self:?}");
        self
    }

    pub(crate) fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

impl Fixture {
    pub(crate) fn new() -> Self {
        Self::with_server(Server::start())
    }

    pub(crate) fn with_server(server: Server) -> Self {
        reset_inherited_signal_dispositions();
        let directory = TempDir::new().unwrap();
        File::create(directory.path().join("hold")).unwrap();
        Self { server, directory }
    }

    /// Builds a command that runs in the temporary directory with `$LOCKCTL` and the server URL
    /// set.
    pub(crate) fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.directory)
            .env("LOCKCTL", LOCKCTL)
            .env("REDIS_LOCK_URL", self.server.url())
            .env_remove("LOCK_URL")
            .env_remove("REDIS_URL")
            .stdin(Stdio::null());
        command
    }

    pub(crate) fn run_lockctl(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::capture(self.build_command(LOCKCTL).args(args))
    }

    pub(crate) fn run_shell(&self, script: &str) -> CommandOutput {
        CommandOutput::capture(self.build_command("sh").args(["-c", script]))
    }

    fn build_run_command(&self, options: &str, script: &str) -> Command {
        let mut command = self.build_command(LOCKCTL);
        command.arg("run").args(options.split(' ')).args(["--", "sh", "-c", script]);
        command
    }

    /// Runs `lockctl run OPTIONS -- sh -c SCRIPT` to completion.
    pub(crate) fn run_locked(&self, options: &str, script: &str) -> CommandOutput {
        CommandOutput::capture(&mut self.build_run_command(options, script))
    }

    /// Like [`Self::run_locked`], but in the background, with stderr appended to the file `stderr`.
    pub(crate) fn spawn_locked(&self, options: &str, script: &str) -> Process {
        let stderr =
            File::options().create(true).append(true).open(self.directory.path().join("stderr"));
        Process::spawn(self.build_run_command(options, script).stderr(stderr.unwrap()))
    }

    /// Returns once the command holds the lock. It blocks until [`Self::unblock_commands`].
    pub(crate) fn spawn_holder(&self, options: &str) -> Process {
        let holder = self.spawn_locked(options, &format!("echo > holding; {BLOCK_SCRIPT}"));
        self.wait_for_file("holding");
        fs::remove_file(self.directory.path().join("holding")).unwrap();
        holder
    }

    /// Returns once the process is queued for the lock `job`.
    pub(crate) fn spawn_waiter(&self, script: &str) -> Process {
        let waiter = self.spawn_locked("job --max-wait-ms forever", script);
        self.wait_for_waiter();
        waiter
    }

    pub(crate) fn wait_for_waiter(&self) {
        wait_until("a waiter is queued", || self.get_status("job")["waiters"] == 1);
    }

    pub(crate) fn unblock_commands(&self) {
        fs::remove_file(self.directory.path().join("hold")).unwrap();
    }

    pub(crate) fn get_status(&self, key: &str) -> Value {
        self.run_lockctl(&["status", key, "--json"]).parse_json()
    }

    pub(crate) fn is_locked(&self, key: &str) -> bool {
        self.server.query(&["EXISTS", &format!("lock:{key}")])
    }

    /// Returns an empty string if `file` does not exist.
    pub(crate) fn read_file(&self, file: &str) -> String {
        fs::read_to_string(self.directory.path().join(file)).unwrap_or_default()
    }

    pub(crate) fn wait_for_file(&self, file: &str) -> String {
        wait_until(&format!("{file} is written"), || self.read_file(file).ends_with('\n'));
        self.read_file(file).trim().to_owned()
    }

    pub(crate) fn wait_for_pid_file(&self, file: &str) -> Pid {
        Pid::from_raw(self.wait_for_file(file).parse().unwrap())
    }
}

pub(crate) fn parse_table(output: &CommandOutput) -> Vec<Vec<&str>> {
    let split_cells = |line| str::split(line, "  ").map(str::trim).filter(|cell| !cell.is_empty());
    output.stdout.lines().map(|line| split_cells(line).collect()).collect()
}

#[track_caller]
pub(crate) fn wait_for_exit(process: &mut Process) -> ExitStatus {
    wait_until("lockctl exits", || process.try_wait().is_some());
    process.try_wait().unwrap()
}

#[track_caller]
pub(crate) fn wait_for_exit_code(process: &mut Process) -> i32 {
    wait_for_exit(process).code().expect("terminated by a signal")
}

/// Also true for a zombie, so `false` proves that the process was reaped.
pub(crate) fn process_exists(process: Pid) -> bool {
    kill(process, None).is_ok()
}
