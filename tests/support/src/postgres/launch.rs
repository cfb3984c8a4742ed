//! Runs the programs of PostgreSQL and PgBouncer, which refuse to run as root.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process};

use crate::process::TempDirectory;
use crate::{Process, wait_until};

/// The id of the user `nobody`, and of its group.
const UNPRIVILEGED_ID: u32 = 65534;

fn transfer_ownership(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(UNPRIVILEGED_ID), Some(UNPRIVILEGED_ID)).expect("cannot change the owner");
    }
}

pub(super) fn create_directory() -> TempDirectory {
    let directory = TempDirectory::new();
    transfer_ownership(directory.path());
    directory
}

pub(super) fn write_private_file(path: &Path, content: &[u8]) {
    fs::write(path, content).expect("cannot write the file");
    fs::set_permissions(path, Permissions::from_mode(0o600)).expect("cannot set the permissions");
    transfer_ownership(path);
}

pub(super) fn create_command(name: &str, directory: &Path) -> Command {
    let program = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("no {name} on PATH; `. scripts/find-postgres` installs it"));
    let mut command = Command::new(program);
    command.current_dir(directory).env("LC_ALL", "C").stdin(Stdio::null());
    if geteuid().is_root() {
        command.uid(UNPRIVILEGED_ID).gid(UNPRIVILEGED_ID).env("HOME", directory);
    }
    command
}

pub(super) fn run_to_completion(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

pub(super) fn read_log(directory: &Path) -> String {
    String::from_utf8_lossy(&fs::read(directory.join("server.log")).unwrap_or_default()).into()
}

/// Returns the log as the error if the server exits before it logs `ready_line`.
pub(super) fn spawn_server(
    command: &mut Command,
    directory: &Path,
    ready_line: &str,
) -> Result<Process, String> {
    let log = File::create(directory.join("server.log")).expect("cannot write server.log");
    command.stderr(log.try_clone().expect("cannot share server.log")).stdout(log);
    // After SIGKILL, PostgreSQL would leave a shared memory segment behind. PgBouncer has no handler
    // for SIGQUIT, which a background job inherits as ignored.
    let cleanup_script = r#"kill -QUIT "$1"; kill -TERM "$1"; kill -CONT "$1""#;
    let mut process = Process::spawn_with_cleanup(command, cleanup_script);
    wait_until("the server is ready", || {
        read_log(directory).contains(ready_line) || process.try_wait().is_some()
    });
    match process.try_wait() {
        None => Ok(process),
        Some(_) => Err(read_log(directory)),
    }
}

/// Each child of a postmaster has a process group of its own.
pub(super) fn send_signal_to_tree(postmaster: &Process, name: &str) {
    // While it is stopped, it neither starts nor reaps a child.
    postmaster.send_signal("STOP");
    let pid = postmaster.pid();
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).or_else(|_| {
        let output = Command::new("pgrep").args(["-P", &pid.to_string()]).output()?;
        Ok::<_, std::io::Error>(String::from_utf8_lossy(&output.stdout).into())
    });
    let signal = match name {
        "STOP" => Signal::STOP,
        "CONT" => Signal::CONT,
        _ => Signal::KILL,
    };
    for child in children.expect("cannot list the server's processes").split_whitespace() {
        let child = child.parse().ok().and_then(Pid::from_raw).expect("not a process id");
        // It may have exited.
        let _ = kill_process(child, signal);
    }
    if name == "CONT" {
        postmaster.send_signal(name);
    }
}

/// Kills the children, and lets the postmaster free the shared memory.
pub(super) fn stop_immediately(postmaster: &mut Process) {
    if postmaster.try_wait().is_none() {
        send_signal_to_tree(postmaster, "KILL");
        postmaster.send_signal("QUIT");
        postmaster.send_signal("CONT");
        wait_until("the server has exited", || postmaster.try_wait().is_some());
    }
}
