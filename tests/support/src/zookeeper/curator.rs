//! Runs `zookeeper/CuratorMutex.java`, which documents its commands.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, Stdio};
use std::sync::mpsc::{self, Receiver};

use super::{ZooKeeper, create_java_command};
use crate::{Process, TEST_TIMEOUT};

/// A process that uses Apache Curator's `InterProcessMutex`.
pub struct Curator {
    _process: Process,
    stdin: ChildStdin,
    replies: Receiver<String>,
}

impl Curator {
    /// Starts the process, which connects to `zookeeper`.
    pub fn start(zookeeper: &ZooKeeper) -> Self {
        let mut process = Process::spawn(
            create_java_command(false)
                .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/zookeeper/CuratorMutex.java"))
                .arg(zookeeper.connection_string())
                .stdin(Stdio::piped())
                .stdout(Stdio::piped()),
        );
        let mut lines = BufReader::new(process.take_stdout()).lines().map_while(Result::ok);
        let (sender, replies) = mpsc::channel();
        std::thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        Self { stdin: process.take_stdin(), _process: process, replies }
    }

    /// Sends a command without waiting for its reply.
    pub fn send_command(&mut self, command: &str) {
        writeln!(self.stdin, "{command}").expect("Curator has exited");
    }

    /// Returns the reply to the oldest command. The first one also waits for the Java compiler.
    #[track_caller]
    pub fn read_reply(&self) -> String {
        self.replies.recv_timeout(4 * TEST_TIMEOUT).expect("Curator exited or did not reply")
    }

    /// Sends a command, and returns its reply.
    #[track_caller]
    pub fn execute_command(&mut self, command: &str) -> String {
        self.send_command(command);
        self.read_reply()
    }
}
