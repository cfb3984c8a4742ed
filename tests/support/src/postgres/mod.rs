//! One PostgreSQL server or standby, in a temporary directory.

mod client;
mod launch;
mod pgbouncer;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

pub use self::client::PostgresSession;
use self::launch::{create_command, create_directory, run_to_completion, spawn_server};
pub use self::pgbouncer::PgBouncer;
use crate::port::ReservedPort;
use crate::process::TempDirectory;
use crate::{Process, wait_until};

/// Overridden by the settings that a test passes.
const DEFAULT_SETTINGS: [&str; 7] = [
    "listen_addresses=127.0.0.1",
    "fsync=off",
    "max_connections=200",
    "shared_buffers=32MB",
    // Leaves nothing in /dev/shm if the server is killed.
    "dynamic_shared_memory_type=mmap",
    "wal_keep_size=256MB",
    "wal_retrieve_retry_interval=100ms",
];

/// A server on a loopback port, with the superuser and database `postgres`. It trusts every role
/// except the members of `password_users` and `certificate_users`, if a test creates those. It is
/// stopped on drop or when this process exits, so it can be stored in a static.
#[derive(Debug)]
pub struct PostgresServer {
    process: Mutex<Process>,
    settings: Vec<String>,
    port: ReservedPort,
    directory: TempDirectory,
}

impl PostgresServer {
    /// Starts the `postgres` that is on `PATH`, without `fsync`.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a server with additional `settings`, such as `"fsync=on"`.
    pub fn start_with(settings: &[&str]) -> Self {
        Self::start_with_files(settings, &[])
    }

    /// Also copies `files` into the data directory, where settings can name them.
    pub fn start_with_files(settings: &[&str], files: &[PathBuf]) -> Self {
        let directory = create_directory();
        let mut copy = create_command("cp", directory.path());
        run_to_completion(copy.arg("-Rp").arg(get_template().path().join("data")).arg("data"));
        for file in files {
            let name = file.file_name().expect("the path has no file name");
            let content = fs::read(file).expect("cannot read the file");
            launch::write_private_file(&directory.path().join("data").join(name), &content);
        }
        Self::launch(directory, settings.iter().map(ToString::to_string).collect())
    }

    /// Starts an asynchronous standby with the same settings, and waits until it streams.
    pub fn start_standby(&self) -> Self {
        self.start_standby_through(self.port())
    }

    /// As [`start_standby`](Self::start_standby), replicating through a proxy on `port`.
    pub fn start_standby_through(&self, port: u16) -> Self {
        let (directory, count) = (create_directory(), self.count_standbys());
        let mut backup = create_command("pg_basebackup", directory.path());
        backup.args(["-D", "data", "-R", "--no-sync", "--checkpoint=fast", "-d"]);
        run_to_completion(backup.arg(build_url(port)));
        let standby = Self::launch(directory, self.settings.clone());
        wait_until("the standby streams", || self.count_standbys() > count);
        standby
    }

    fn launch(directory: TempDirectory, settings: Vec<String>) -> Self {
        let port = ReservedPort::reserve();
        let process = spawn_postgres(directory.path(), port.number, &settings)
            .unwrap_or_else(|log| panic!("PostgreSQL did not start:\n{log}"));
        Self { process: Mutex::new(process), settings, port, directory }
    }

    /// `postgres://postgres@127.0.0.1:<port>/postgres`.
    pub fn url(&self) -> String {
        build_url(self.port())
    }

    /// The TCP port, which is stable across restarts.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// The id of the current postmaster.
    pub fn pid(&self) -> u32 {
        self.lock_process().pid()
    }

    /// The server's own directory, which has its Unix socket.
    pub fn dir(&self) -> &Path {
        self.directory.path()
    }

    /// The log since the last start.
    pub fn read_log(&self) -> String {
        launch::read_log(self.dir())
    }

    /// Opens a session as the superuser.
    pub fn connect(&self) -> PostgresSession {
        PostgresSession::connect(&self.url()).expect("cannot connect to PostgreSQL")
    }

    /// Runs `sql` in a new session, and returns the first column of each row. Panics if it fails.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<String> {
        self.connect().query(sql)
    }

    /// As [`query`](Self::query), for one number.
    #[track_caller]
    pub fn query_number(&self, sql: &str) -> i64 {
        self.query(sql)[0].parse().expect("the result is not a number")
    }

    /// The number of standbys that stream from this server.
    pub fn count_standbys(&self) -> i64 {
        self.query_number(
            "SELECT count(*) FROM pg_stat_replication \
             WHERE state = 'streaming' AND replay_lsn IS NOT NULL",
        )
    }

    /// Makes this standby a primary, and waits until it accepts writes.
    pub fn promote(&self) {
        // `pg_promote()` holds a snapshot, so the replay of the remaining WAL could cancel it.
        run_to_completion(create_command("pg_ctl", self.dir()).args(["promote", "-D", "data"]));
        wait_until("the server accepts writes", || {
            self.query_number("SELECT pg_is_in_recovery()::integer") == 0
        });
    }

    /// Suspends all the server's processes until [`resume`](Self::resume).
    pub fn freeze(&self) {
        launch::send_signal_to_tree(&self.lock_process(), "STOP");
    }

    /// Ends a [`freeze`](Self::freeze).
    pub fn resume(&self) {
        launch::send_signal_to_tree(&self.lock_process(), "CONT");
    }

    /// Ends the server as a crash does: it writes nothing more, and recovers at its next start.
    pub fn kill(&self) {
        launch::stop_immediately(&mut self.lock_process());
    }

    /// Kills the server if it runs, and starts it on the same port and data.
    pub fn restart(&self) {
        let mut process = self.lock_process();
        launch::stop_immediately(&mut process);
        *process = spawn_postgres(self.dir(), self.port(), &self.settings)
            .unwrap_or_else(|log| panic!("PostgreSQL did not restart:\n{log}"));
    }

    fn lock_process(&self) -> MutexGuard<'_, Process> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn build_url(port: u16) -> String {
    format!("postgres://postgres@127.0.0.1:{port}/postgres")
}

fn spawn_postgres(directory: &Path, port: u16, settings: &[String]) -> Result<Process, String> {
    let mut command = create_command("postgres", directory);
    command.args(["-D", "data", "-p", &port.to_string(), "-k"]).arg(directory);
    for setting in DEFAULT_SETTINGS.into_iter().chain(settings.iter().map(String::as_str)) {
        command.args(["-c", setting]);
    }
    spawn_server(&mut command, directory, "database system is ready to accept")
}

/// `initdb` takes far longer than a copy of its result.
fn get_template() -> &'static TempDirectory {
    static TEMPLATE: OnceLock<TempDirectory> = OnceLock::new();
    TEMPLATE.get_or_init(|| {
        let directory = create_directory();
        run_to_completion(create_command("initdb", directory.path()).args([
            "--pgdata=data",
            "--username=postgres",
            "--auth=trust",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        ]));
        let rules = "host all +password_users 127.0.0.1/32 scram-sha-256\n\
                     hostssl all +certificate_users 127.0.0.1/32 trust clientcert=verify-ca\n\
                     host all +certificate_users 127.0.0.1/32 reject\n\
                     host all all 127.0.0.1/32 trust\n\
                     host replication all 127.0.0.1/32 trust\n\
                     local all all trust\n";
        launch::write_private_file(&directory.path().join("data/pg_hba.conf"), rules.as_bytes());
        directory
    })
}
