//! Runs an example as a child process.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use lock_test_support::{Process, Server, wait_until};
use tempfile::NamedTempFile;

/// Serializes the tests that would saturate the CPUs of a small machine.
pub(crate) fn lock_cpu_intensive_tests() -> MutexGuard<'static, ()> {
    static MUTEX: Mutex<()> = Mutex::new(());
    MUTEX.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn get_binary_directory() -> PathBuf {
    Path::new(env!("CARGO_BIN_EXE_stock")).with_file_name("")
}

/// Builds a command for the example `name`, with no Redis URL in its environment.
pub(crate) fn build_example_command(name: &str) -> Command {
    let mut command = Command::new(get_binary_directory().join(name));
    command.env_remove("REDIS_URL").env_remove("REDIS_LOCK_URL").env_remove("LOCK_URL");
    command
}

pub(crate) struct ExampleProcess {
    pub(crate) process: Process,
    output: NamedTempFile,
}

impl ExampleProcess {
    pub(crate) fn spawn_with_server(server: &Server, name: &str, args: &[&str]) -> Self {
        Self::spawn(build_example_command(name).env("REDIS_URL", server.url()).args(args))
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = output.as_file();
        command.stdout(file.try_clone().unwrap()).stderr(file.try_clone().unwrap());
        Self { process: Process::spawn(command), output }
    }

    /// Returns the combined stdout and stderr written so far.
    pub(crate) fn read_output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    /// Returns the complete lines that start with `prefix`, with the prefix removed.
    pub(crate) fn find_lines_with_prefix(&self, prefix: &str) -> Vec<String> {
        let strip_line =
            |line: &str| Some(line.strip_prefix(prefix)?.strip_suffix('\n')?.to_owned());
        self.read_output().split_inclusive('\n').filter_map(strip_line).collect()
    }

    #[track_caller]
    pub(crate) fn wait_for_line(&self, prefix: &str) -> String {
        wait_until(&format!("a line starts with {prefix:?}"), || {
            !self.find_lines_with_prefix(prefix).is_empty()
        });
        self.find_lines_with_prefix(prefix).remove(0)
    }

    #[track_caller]
    pub(crate) fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("the example exits", || self.process.try_wait().is_some());
        self.process.try_wait().unwrap()
    }

    /// Returns after the exit or after five minutes, for thousands of requests in a debug build.
    pub(crate) fn wait_for_long_run(&mut self) {
        self.wait_for_exit_or_output(|_| false);
    }

    /// Like [`Self::wait_for_long_run`], but also returns once the output satisfies `condition`.
    pub(crate) fn wait_for_exit_or_output(&mut self, condition: impl Fn(&str) -> bool) {
        let deadline = Instant::now() + Duration::from_mins(5);
        while self.process.try_wait().is_none()
            && !condition(&self.read_output())
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Returns the output.
    #[track_caller]
    pub(crate) fn wait_for_success(mut self) -> String {
        assert!(self.wait_for_exit().success());
        self.read_output()
    }
}

impl Drop for ExampleProcess {
    fn drop(&mut self) {
        // The test harness shows this if the test fails.
        println!("Process {} printed:\n{}", self.process.pid(), self.read_output());
    }
}

/// Asserts that no tick ran twice. `runs` are the `tick ` lines of all `scheduled` replicas,
/// without that prefix.
#[track_caller]
pub(crate) fn assert_one_run_per_period(runs: &[String]) {
    let mut periods: Vec<&str> = runs.iter().map(|run| run.split_once(':').unwrap().0).collect();
    periods.sort_unstable();
    periods.dedup();
    assert!(runs.len() >= 3 && periods.len() == runs.len(), "{runs:#?}");
}
