//! `scripts/demo`.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, thread};

use lock_test_support::{Server, wait_until};
use tempfile::TempDir;

use crate::dispositions::reset_inherited_signal_dispositions;
use crate::process::{
    ExampleProcess, assert_one_run_per_period, get_binary_directory, lock_cpu_intensive_tests,
};

struct Demo {
    example: ExampleProcess,
    temp_directory: TempDir,
    /// Represents the user's own Redis, configured in the environment. The demo must not use it.
    unrelated_server: Server,
}

impl Demo {
    fn start(arguments: &[&str]) -> Self {
        reset_inherited_signal_dispositions();
        let (temp_directory, unrelated_server) = (TempDir::new().unwrap(), Server::start());
        // As root, the demo runs PostgreSQL as another user.
        fs::set_permissions(&temp_directory, fs::Permissions::from_mode(0o711)).unwrap();
        let example = ExampleProcess::spawn(
            Command::new("sh")
                .args(["-c", r#"ulimit -n 1024 && exec "$0" "$@""#])
                .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/demo"))
                .args(arguments)
                .env("DEMO_BIN_DIR", get_binary_directory())
                .env("TMPDIR", temp_directory.path())
                .env("REDIS_URL", unrelated_server.url())
                .env("REDIS_LOCK_URL", unrelated_server.url())
                .env("LOCK_URL", unrelated_server.url())
                .process_group(0),
        );
        Self { example, temp_directory, unrelated_server }
    }

    /// Signal `"0"` only checks whether the process group exists.
    fn signal_group(&self, name: &str) -> bool {
        let kill = format!("kill -{name} -{}", self.example.process.pid());
        Command::new("sh").args(["-c", &kill]).output().unwrap().status.success()
    }

    /// Returns the sold, left and oversold counts.
    fn parse_row(&self, label: &str) -> Vec<u32> {
        let cells = self.example.wait_for_line(label);
        cells.split_whitespace().map(|cell| cell.parse().unwrap()).collect()
    }

    #[track_caller]
    fn assert_cleaned_up(&self) {
        assert!(!self.signal_group("0"), "a process was leaked");
        assert_eq!(
            fs::read_dir(&self.temp_directory).unwrap().count(),
            0,
            "a temporary file was leaked"
        );
        assert_eq!(self.unrelated_server.query::<u32>(&["DBSIZE"]), 0);
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        if thread::panicking() {
            self.signal_group("KILL");
        }
    }
}

/// It must oversell only without the lock, and run the job once per period.
#[track_caller]
fn assert_demo_succeeds(arguments: &[&str], expected_scheme: &str) {
    let _serial_guard = lock_cpu_intensive_tests();
    let mut demo = Demo::start(arguments);
    demo.example.wait_for_long_run();
    assert!(demo.example.wait_for_exit().success());
    assert!(demo.example.wait_for_line("LOCK_URL=").starts_with(expected_scheme));
    assert_eq!(demo.parse_row("with the lock"), [1000, 0, 0]);
    assert!(demo.parse_row("without the lock")[2] > 0);
    let runs = demo.example.find_lines_with_prefix("period ");
    assert_one_run_per_period(&runs);
    let get_replica = |index: usize| runs[index].split(' ').nth(2);
    assert_ne!(get_replica(1), get_replica(3));
    demo.assert_cleaned_up();
}

#[test]
fn demo_runs_on_redis_by_default() {
    assert_demo_succeeds(&[], "unix:");
}

#[test]
fn demo_runs_on_postgres() {
    assert_demo_succeeds(&["postgres"], "postgres:");
}

#[test]
fn demo_runs_on_zookeeper() {
    assert_demo_succeeds(&["ZooKeeper"], "zookeeper:");
}

#[test]
fn demo_rejects_an_unknown_backend() {
    let mut demo = Demo::start(&["etcd"]);
    assert_eq!(demo.example.wait_for_exit().code(), Some(2));
    assert!(demo.example.read_output().contains("redis, postgres or zookeeper, not 'etcd'"));
}

#[test]
fn interrupted_demo_cleans_up_processes_and_files() {
    assert_interrupted_demo_cleans_up("redis");
}

#[test]
fn interrupted_demo_cleans_up_postgres() {
    assert_interrupted_demo_cleans_up("postgres");
}

#[track_caller]
fn assert_interrupted_demo_cleans_up(backend: &str) {
    let _serial_guard = lock_cpu_intensive_tests();
    let interruptions: [fn(&Demo); 2] =
        [|demo| assert!(demo.signal_group("INT")), |demo| demo.example.process.send_signal("TERM")];
    for interrupt in interruptions {
        let mut demo = Demo::start(&[backend]);
        // On a loaded machine, `initdb` can take longer than `TEST_TIMEOUT`.
        demo.example.wait_for_exit_or_output(|output| output.contains("LOCK_URL="));
        wait_until("the orders start", || demo.example.read_output().contains("oversold"));
        interrupt(&demo);
        assert!(!demo.example.wait_for_exit().success());
        demo.assert_cleaned_up();
    }
}
