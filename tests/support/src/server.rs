//! One Redis or Valkey server, in a temporary directory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use redis::{Connection, FromRedisValue, RedisResult};

use crate::port::ReservedPort;
use crate::process::TempDirectory;
use crate::{Process, TEST_TIMEOUT, wait_until};

const START_ATTEMPTS: usize = 5;
/// Lowercase log messages that a server or a sentinel writes once it accepts connections.
const READY_LINES: [&str; 2] = ["ready to accept connections", "sentinel id is"];

/// A server on a loopback port, without persistence. It is killed on drop or when this process
/// exits, so it can be stored in a static.
#[derive(Debug)]
pub struct Server {
    process: Mutex<Process>,
    launch_config: LaunchConfig,
}

/// The parameters needed to restart a server.
#[derive(Debug)]
struct LaunchConfig {
    args: Vec<String>,
    port: ReservedPort,
    dir: TempDirectory,
}

impl Server {
    /// Starts the first `redis-server` or `valkey-server` on `PATH`.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a server with additional `args`, which override the defaults.
    pub fn start_with(args: &[&str]) -> Self {
        Self::start_configured(|_, _| args.iter().map(ToString::to_string).collect())
    }

    /// Starts a server with the arguments that `configure` builds from its port and directory.
    /// `configure` may write files there, including `redis.conf`. It is called again if another
    /// process binds the port first.
    pub fn start_configured(configure: impl Fn(u16, &Path) -> Vec<String>) -> Self {
        let mut log = String::new();
        for _ in 0..START_ATTEMPTS {
            let port = ReservedPort::reserve();
            let dir = TempDirectory::new();
            File::create(dir.path().join("redis.conf")).expect("cannot write redis.conf");
            let args = configure(port.number, dir.path());
            let launch_config = LaunchConfig { args, port, dir };
            match launch_config.spawn_server() {
                Ok(process) => {
                    let process = Mutex::new(process);
                    return Self { process, launch_config };
                }
                Err(output) => log = output,
            }
        }
        panic!("the server did not start:\n{log}");
    }

    /// `redis://127.0.0.1:<port>`.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port())
    }

    /// The TCP port, which is stable across restarts.
    pub fn port(&self) -> u16 {
        self.launch_config.port.number
    }

    /// The id of the current process.
    pub fn pid(&self) -> u32 {
        self.lock_process().pid()
    }

    /// The server's own directory.
    pub fn dir(&self) -> &Path {
        self.launch_config.dir.path()
    }

    /// The Unix socket that the server also listens on.
    pub fn socket_path(&self) -> PathBuf {
        self.launch_config.socket_path()
    }

    /// Connects as the default user, with the `--requirepass` password if set. Uses the Unix
    /// socket, so it also works for TLS-only servers.
    pub fn connect(&self) -> RedisResult<Connection> {
        let url = format!("unix://{}", self.socket_path().display());
        let mut connection = redis::Client::open(url)?.get_connection()?;
        connection.set_read_timeout(Some(TEST_TIMEOUT))?;
        let mut from_flag =
            (self.launch_config.args.iter()).skip_while(|arg| *arg != "--requirepass");
        if let Some(password) = from_flag.nth(1) {
            redis::cmd("AUTH").arg(password).exec(&mut connection)?;
        }
        Ok(connection)
    }

    /// Runs one command on a new connection. Panics if it fails.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command: &[&str]) -> T {
        match self.try_query(command) {
            Ok(reply) => reply,
            Err(error) => panic!("{command:?} failed: {error}"),
        }
    }

    /// Runs one command on a new connection.
    pub fn try_query<T: FromRedisValue>(&self, command: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(command).query(&mut self.connect()?)
    }

    /// Whether the server has the commands of Redis `major.minor`.
    pub fn has_version(&self, major: u32, minor: u32) -> bool {
        let info: redis::InfoDict = self.query(&["INFO", "server"]);
        let version: String = info.get("redis_version").expect("INFO has no redis_version");
        let numbers = version.split('.').map(|number| number.parse::<u32>().expect("not a number"));
        numbers.ge([major, minor])
    }

    /// Returns how often the server has executed `command` (lowercase), including in scripts.
    pub fn count_calls(&self, command: &str) -> u64 {
        let stats: redis::InfoDict = self.query(&["INFO", "commandstats"]);
        stats.get::<String>(&format!("cmdstat_{command}")).map_or(0, |fields| {
            let calls = fields.split(',').find_map(|field| field.strip_prefix("calls="));
            calls.and_then(|count| count.parse().ok()).expect("commandstats has no call count")
        })
    }

    /// Returns the `PTTL` of `key`: -1 without an expiry, -2 if this server does not store it.
    /// Also reads a cluster slot that is being imported.
    #[track_caller]
    pub fn get_ttl_ms(&self, key: &str) -> i64 {
        let mut connection = self.connect().expect("cannot connect to the server");
        // Fails, harmlessly, outside cluster mode.
        drop(redis::cmd("ASKING").exec(&mut connection));
        match redis::cmd("PTTL").arg(key).query(&mut connection) {
            Ok(ttl_ms) => ttl_ms,
            Err(error) if matches!(error.code(), Some("MOVED" | "ASK")) => -2,
            Err(error) => panic!("PTTL {key} failed: {error}"),
        }
    }

    /// Whether this server stores `key`.
    #[track_caller]
    pub fn has_key(&self, key: &str) -> bool {
        self.get_ttl_ms(key) != -2
    }

    /// Sends a signal, such as `"STOP"` to suspend the server or `"CONT"` to resume it.
    pub fn send_signal(&self, name: &str) {
        self.lock_process().send_signal(name);
    }

    /// Sends SIGKILL and reaps the server.
    pub fn kill(&self) {
        self.lock_process().kill();
    }

    /// Kills the server if it runs, and starts it on the same port, without its unsaved data.
    pub fn restart(&self) {
        let mut process = self.lock_process();
        process.kill();
        *process = (self.launch_config.spawn_server())
            .unwrap_or_else(|log| panic!("the server did not restart:\n{log}"));
    }

    fn lock_process(&self) -> MutexGuard<'_, Process> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl LaunchConfig {
    fn socket_path(&self) -> PathBuf {
        self.dir.path().join("redis.sock")
    }

    /// Returns the log as the error if the server exits. Readiness is read from the log, because a
    /// response on the port could come from another process.
    fn spawn_server(&self) -> Result<Process, String> {
        let dir = self.dir.path();
        let log_path = dir.join("redis.log");
        let log = File::create(&log_path).expect("cannot write redis.log");
        let mut command = Command::new(find_server_executable());
        command
            .current_dir(dir)
            .arg(dir.join("redis.conf"))
            .args(["--bind", "127.0.0.1", "--save", "", "--port"])
            .arg(self.port.number.to_string())
            .arg("--unixsocket")
            .arg(self.socket_path())
            .args(&self.args)
            .stdin(Stdio::null())
            .stderr(log.try_clone().expect("cannot share redis.log"))
            .stdout(log);
        let mut process = Process::spawn(&mut command);

        let read_log = || fs::read_to_string(&log_path).unwrap_or_default();
        wait_until("the server is ready", || {
            let log = read_log().to_lowercase();
            READY_LINES.iter().any(|line| log.contains(line)) || process.try_wait().is_some()
        });
        match process.try_wait() {
            None => Ok(process),
            Some(_) => Err(read_log()),
        }
    }
}

fn find_server_executable() -> PathBuf {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .flat_map(|dir| ["redis-server", "valkey-server"].map(|name| dir.join(name)))
        .find(|path| path.is_file())
        .expect("no redis-server or valkey-server on PATH; scripts/test installs one")
}
