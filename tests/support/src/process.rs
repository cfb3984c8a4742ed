//! Child processes and directories that are cleaned up even if the test process is killed.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};

use tempfile::TempDir;

/// A child process that is killed on drop or when this process exits.
#[derive(Debug)]
pub struct Process {
    child: Child,
    watchdog: Child,
}

impl Process {
    /// Starts the command.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_cleanup(command, r#"kill -KILL "$1""#)
    }

    /// `cleanup_script` receives the process id, and runs if this process exits first.
    pub(crate) fn spawn_with_cleanup(command: &mut Command, cleanup_script: &str) -> Self {
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let watchdog = spawn_watchdog(cleanup_script, child.id().to_string());
        Self { child, watchdog }
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal, named as `kill` names it: `"STOP"`, `"CONT"`, `"TERM"`.
    pub fn send_signal(&self, name: &str) {
        let status = Command::new("sh")
            .args(["-c", &format!("kill -{name} {}", self.pid())])
            .status()
            .expect("cannot start sh");
        assert!(status.success(), "cannot send {name} to {}", self.pid());
        if name == "STOP" {
            crate::wait_until("the process has stopped", || !self.has_running_thread());
        }
    }

    /// Always false where there is no Linux `/proc`.
    fn has_running_thread(&self) -> bool {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten();
        threads
            .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("stat")).ok())
            .any(|stat| stat.rsplit(") ").next().is_some_and(|rest| !rest.starts_with(['T', 'Z'])))
    }

    /// Takes the child's stdin, which must have been piped.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("stdin is not piped")
    }

    /// Takes the child's stdout, which must have been piped.
    pub fn take_stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().expect("stdout is not piped")
    }

    /// Returns the exit status, or `None` while the child is running.
    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().expect("cannot wait for the child")?;
        // The pid can be reused now, so the watchdog must not signal it.
        kill_and_wait(&mut self.watchdog);
        Some(status)
    }

    /// Sends SIGKILL and reaps the child.
    pub fn kill(&mut self) {
        kill_and_wait(&mut self.watchdog);
        kill_and_wait(&mut self.child);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A temporary directory that is removed on drop or when this process exits.
#[derive(Debug)]
pub(crate) struct TempDirectory {
    dir: TempDir,
    watchdog: Child,
}

impl TempDirectory {
    pub(crate) fn new() -> Self {
        let dir = TempDir::with_prefix("lock-test-support-")
            .expect("cannot create a temporary directory");
        // The delay lets the other watchdog kill the server that writes to the directory.
        let watchdog = spawn_watchdog(r#"sleep 1; rm -rf "$1""#, dir.path());
        Self { dir, watchdog }
    }

    pub(crate) fn path(&self) -> &Path {
        self.dir.path()
    }
}

impl Drop for TempDirectory {
    fn drop(&mut self) {
        kill_and_wait(&mut self.watchdog);
    }
}

/// Spawns a shell that runs `cleanup_script` when its stdin closes. That happens only if this
/// process exits without running the owner's destructor: it was killed, or the owner is in a
/// static.
fn spawn_watchdog(cleanup_script: &str, argument: impl AsRef<OsStr>) -> Child {
    let script = format!("trap '' HUP INT TERM; read -r _; {cleanup_script}");
    Command::new("sh")
        .args(["-c", &script, "watchdog"])
        .arg(argument)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .expect("cannot start sh")
}

fn kill_and_wait(child: &mut Child) {
    // Both calls fail only if the child has already exited.
    let _ = child.kill();
    let _ = child.wait();
}
