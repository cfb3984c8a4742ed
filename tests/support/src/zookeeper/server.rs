//! One ZooKeeper server process, in a temporary directory.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Stdio;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{ZooKeeperOptions, create_java_command};
use crate::port::ReservedPort;
use crate::process::TempDirectory;
use crate::{Process, TEST_TIMEOUT};

/// Several JVMs may start at once on a loaded machine.
const START_TIMEOUT: Duration = TEST_TIMEOUT.saturating_mul(6);

/// How long a suspended server delays a status query.
const QUERY_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct ServerPorts {
    client: ReservedPort,
    pub(super) quorum: ReservedPort,
    pub(super) election: ReservedPort,
}

impl ServerPorts {
    pub(super) fn reserve() -> Self {
        let [client, quorum, election] = [(); 3].map(|()| ReservedPort::reserve());
        Self { client, quorum, election }
    }
}

/// A member of a [`ZooKeeper`](super::ZooKeeper). It keeps its ports and data across restarts.
#[derive(Debug)]
pub struct ZooKeeperServer {
    process: Mutex<Process>,
    ports: ServerPorts,
    directory: TempDirectory,
    is_benchmark: bool,
}

impl ZooKeeperServer {
    pub(super) fn spawn(
        id: usize,
        ports: ServerPorts,
        members: &[String],
        options: &ZooKeeperOptions,
    ) -> Self {
        let (directory, is_benchmark) = (TempDirectory::new(), options.is_benchmark);
        let tick_ms = options.tick_time.as_millis();
        let mut lines = vec![
            format!("clientPort={}", ports.client.number),
            format!("tickTime={tick_ms}"),
            format!("initLimit={}", 4_000u128.div_ceil(tick_ms)),
            format!("syncLimit={}", 4_000u128.div_ceil(tick_ms)),
            format!("maxSessionTimeout={}", Duration::from_hours(30).as_millis()),
            "clientPortAddress=127.0.0.1\ndataDir=./data\nmaxClientCnxns=0".into(),
            "admin.enableServer=false\n4lw.commands.whitelist=srvr,mntr".into(),
        ];
        lines.extend((!is_benchmark).then(|| "forceSync=no\npreAllocSize=1024".into()));
        lines.extend(members.iter().chain(&options.config_lines).cloned());
        fs::write(directory.path().join("zoo.cfg"), lines.join("\n"))
            .expect("cannot write zoo.cfg");
        fs::create_dir(directory.path().join("data")).expect("cannot create the data directory");
        fs::write(directory.path().join("data/myid"), id.to_string()).expect("cannot write myid");
        let process = Mutex::new(spawn_process(&directory, is_benchmark));
        Self { process, ports, directory, is_benchmark }
    }

    /// The port for clients.
    pub fn port(&self) -> u16 {
        self.ports.client.number
    }

    /// A URL with only this server.
    pub fn url(&self) -> String {
        format!("zookeeper://127.0.0.1:{}", self.port())
    }

    /// The id of the current process.
    pub fn pid(&self) -> u32 {
        self.lock_process().pid()
    }

    /// Sends a signal, such as `"STOP"` to suspend the server or `"CONT"` to resume it.
    pub fn send_signal(&self, name: &str) {
        self.lock_process().send_signal(name);
    }

    /// Sends SIGKILL and reaps the server.
    pub fn kill(&self) {
        self.lock_process().kill();
    }

    /// Kills the server if it runs, and starts it again. It does not wait, because a member of an
    /// ensemble needs a quorum before it serves clients.
    pub fn restart(&self) {
        let mut process = self.lock_process();
        process.kill();
        *process = spawn_process(&self.directory, self.is_benchmark);
    }

    /// Waits until the server accepts sessions. Panics with its log if it exits.
    pub fn wait_until_serving(&self) {
        let start = Instant::now();
        while self.query_mode().is_none() {
            if self.lock_process().try_wait().is_some() || start.elapsed() > START_TIMEOUT {
                let log = fs::read_to_string(self.directory.path().join("server.log"));
                panic!("ZooKeeper did not start:\n{}", log.unwrap_or_default());
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Returns `standalone`, `leader` or `follower`, or `None` unless it serves clients.
    pub fn query_mode(&self) -> Option<String> {
        self.query_status("Mode")
    }

    /// Returns a field of the `srvr` command, such as `Connections` or `Received`.
    pub fn query_status(&self, field: &str) -> Option<String> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port())).ok()?;
        stream.set_read_timeout(Some(QUERY_TIMEOUT)).ok()?;
        stream.write_all(b"srvr").ok()?;
        let mut status = String::new();
        stream.read_to_string(&mut status).ok()?;
        status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(": ")?.into()))
    }

    fn lock_process(&self) -> MutexGuard<'_, Process> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn spawn_process(directory: &TempDirectory, is_benchmark: bool) -> Process {
    let log = File::create(directory.path().join("server.log")).expect("cannot write server.log");
    Process::spawn(
        create_java_command(is_benchmark)
            .arg("-Dzookeeper.jmx.log4j.disable=true")
            .args(["org.apache.zookeeper.server.quorum.QuorumPeerMain", "./zoo.cfg"])
            .current_dir(directory.path())
            .stdin(Stdio::null())
            .stderr(log.try_clone().expect("cannot share server.log"))
            .stdout(log),
    )
}
