//! One proxied connection, with a reader thread and a writer thread per direction.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Instant;

use super::fault::{FaultAction, FaultRule, MAX_PATTERN_LENGTH};
use super::{Direction, Shared};

pub(super) struct ProxiedConnection {
    client: TcpStream,
    /// `None` for a connection accepted in `AcceptMode::BlackHole`.
    server: Option<TcpStream>,
    /// Indexed by `Direction`. Once set, all further data is discarded, including the EOF.
    is_discarding: [AtomicBool; 2],
    has_intercepted_request: AtomicBool,
}

/// The result of one read. Empty `bytes` mean EOF.
struct Chunk {
    bytes: Vec<u8>,
    deliver_at: Instant,
    triggered_rules: Vec<Arc<FaultRule>>,
}

impl ProxiedConnection {
    pub(super) fn start(
        client: TcpStream,
        server: Option<TcpStream>,
        shared: &Arc<Shared>,
    ) -> Weak<Self> {
        let connection = Arc::new(Self {
            client,
            server,
            is_discarding: Default::default(),
            has_intercepted_request: AtomicBool::new(false),
        });
        let weak = Arc::downgrade(&connection);
        if connection.server.is_none() {
            thread::spawn(move || io::copy(&mut &connection.client, &mut io::sink()));
            return weak;
        }
        for direction in [Direction::Requests, Direction::Replies] {
            let (queue, chunks) = mpsc::channel();
            let (reader, reader_shared) = (connection.clone(), shared.clone());
            thread::spawn(move || reader.read_chunks(direction, &queue, &reader_shared));
            let (writer, writer_shared) = (connection.clone(), shared.clone());
            thread::spawn(move || writer.write_chunks(direction, chunks, &writer_shared));
        }
        weak
    }

    pub(super) fn discard_traffic(&self) {
        self.is_discarding.iter().for_each(|flag| flag.store(true, SeqCst));
    }

    /// Closes the connection, but keeps the server socket open for an intercepted request.
    pub(super) fn disconnect_client(&self) {
        if self.has_intercepted_request.load(SeqCst) {
            let _ = self.client.shutdown(Shutdown::Both);
        } else {
            self.close();
        }
    }

    pub(super) fn close(&self) {
        self.discard_traffic();
        for socket in self.server.iter().chain([&self.client]) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Returns the source and destination sockets for `direction`.
    fn get_sockets(&self, direction: Direction) -> (&TcpStream, &TcpStream) {
        let server = self.server.as_ref().expect("a black-holed connection has no server socket");
        match direction {
            Direction::Requests => (&self.client, server),
            Direction::Replies => (server, &self.client),
        }
    }

    fn read_chunks(&self, direction: Direction, queue: &Sender<Chunk>, shared: &Shared) {
        let (mut source, _) = self.get_sockets(direction);
        let mut buffer = vec![0; 64 * 1024];
        let mut recent = Vec::new();
        loop {
            let length = match source.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result.unwrap_or(0),
            };
            let bytes = buffer[..length].to_vec();
            recent.drain(..recent.len().saturating_sub(MAX_PATTERN_LENGTH));
            let scanned_length = recent.len();
            recent.extend(&bytes);

            let state = shared.lock_state();
            let mut triggered_rules = state.rules.clone();
            triggered_rules.retain(|rule| rule.record_matches(direction, &recent, scanned_length));
            for rule in &triggered_rules {
                match (rule.action, direction) {
                    (FaultAction::DropReplies, _) => {
                        self.is_discarding[Direction::Replies as usize].store(true, SeqCst);
                    }
                    (FaultAction::Intercept, Direction::Requests) => {
                        self.has_intercepted_request.store(true, SeqCst)
                    }
                    _ => {}
                }
            }
            let deliver_at = Instant::now() + state.flows[direction as usize].delay;
            drop(state);

            if queue.send(Chunk { bytes, deliver_at, triggered_rules }).is_err() || length == 0 {
                return;
            }
        }
    }

    fn write_chunks(&self, direction: Direction, chunks: Receiver<Chunk>, shared: &Shared) {
        let (_, mut destination) = self.get_sockets(direction);
        let _ = destination.set_nodelay(true);
        let is_discarding = &self.is_discarding[direction as usize];
        for chunk in chunks {
            thread::sleep(chunk.deliver_at.saturating_duration_since(Instant::now()));
            shared.wait_while(|state| {
                let held = chunk.triggered_rules.iter().any(|rule| rule.is_intercepting());
                (held || state.flows[direction as usize].is_stalled) && !is_discarding.load(SeqCst)
            });
            if is_discarding.load(SeqCst) {
                continue;
            }
            if chunk.bytes.is_empty() {
                let _ = destination.shutdown(Shutdown::Write);
            } else if destination.write_all(&chunk.bytes).is_err() {
                is_discarding.store(true, SeqCst);
            }
        }
    }
}
