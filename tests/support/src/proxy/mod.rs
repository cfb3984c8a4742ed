//! A loopback TCP proxy that injects network faults.
//!
//! It can delay, stall, black-hole or close a connection. As with real TCP, the delivered data is
//! always a prefix of the sent data.

mod connection;
mod fault;

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crate::port::ReservedPort;
use connection::ProxiedConnection;
pub use fault::FaultHandle;
use fault::{FaultAction, FaultRule};

/// A proxy to a server on another loopback port. Dropping it closes every connection.
pub struct Proxy {
    port: ReservedPort,
    shared: Arc<Shared>,
}

const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Requests,
    Replies,
}

/// How new connections are handled.
#[derive(Clone, Copy, Default, PartialEq)]
enum AcceptMode {
    #[default]
    Forward,
    BlackHole,
    Refuse,
    Stopped,
}

#[derive(Clone, Copy, Default)]
struct FlowControl {
    delay: Duration,
    is_stalled: bool,
}

#[derive(Default)]
struct State {
    upstream_port: u16,
    /// How often to repeat a connection that the upstream server refuses.
    connect_retry_count: usize,
    accept_mode: AcceptMode,
    /// Indexed by `Direction`.
    flows: [FlowControl; 2],
    connections: Vec<Weak<ProxiedConnection>>,
    rules: Vec<Arc<FaultRule>>,
    accepted_count: usize,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, mutate: impl FnOnce(&mut State)) {
        mutate(&mut self.lock_state());
        self.changed.notify_all();
    }

    fn wait_while(&self, is_blocked: impl Fn(&State) -> bool) {
        let still_blocked =
            |state: &mut State| state.accept_mode != AcceptMode::Stopped && is_blocked(state);
        drop(self.changed.wait_while(self.lock_state(), still_blocked));
    }
}

impl State {
    fn for_each_connection(&self, action: impl Fn(&ProxiedConnection)) {
        (self.connections.iter().filter_map(Weak::upgrade))
            .for_each(|connection| action(&connection));
    }
}

impl Proxy {
    /// Starts a proxy to `upstream_port` on loopback.
    pub fn start(upstream_port: u16) -> Self {
        let (listener, port) = std::iter::repeat_with(ReservedPort::reserve)
            .take(100)
            .find_map(|port| {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.number)).ok()?;
                Some((listener, port))
            })
            .expect("cannot listen on loopback");
        let shared = Arc::<Shared>::default();
        shared.lock_state().upstream_port = upstream_port;
        std::thread::spawn({
            let shared = shared.clone();
            move || accept_connections(&listener, &shared)
        });
        Self { port, shared }
    }

    /// Like [`start`](Self::start), but a client waits for up to a second until the server listens.
    pub fn start_with_retries(upstream_port: u16) -> Self {
        let proxy = Self::start(upstream_port);
        proxy.shared.lock_state().connect_retry_count = 50;
        proxy
    }

    /// `redis://127.0.0.1:<port>`.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port())
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// The number of connections accepted so far, including refused and black-holed ones.
    pub fn accepted_connection_count(&self) -> usize {
        self.shared.lock_state().accepted_count
    }

    /// Forwards new connections to `upstream_port`. Existing connections are unaffected.
    pub fn set_upstream_port(&self, upstream_port: u16) {
        self.shared.update(|state| state.upstream_port = upstream_port);
    }

    /// Adds `delay` to subsequent client-to-server data.
    pub fn delay_requests(&self, delay: Duration) {
        self.update_flow(Direction::Requests, |flow| flow.delay = delay);
    }

    /// Adds `delay` to subsequent server-to-client data.
    pub fn delay_replies(&self, delay: Duration) {
        self.update_flow(Direction::Replies, |flow| flow.delay = delay);
    }

    /// Buffers the traffic of existing and new connections until [`resume`](Self::resume).
    pub fn stall(&self) {
        self.update_flow(Direction::Requests, |flow| flow.is_stalled = true);
        self.stall_replies();
    }

    /// As [`stall`](Self::stall), but requests still reach the server.
    pub fn stall_replies(&self) {
        self.update_flow(Direction::Replies, |flow| flow.is_stalled = true);
    }

    /// Ends a stall and delivers the buffered data.
    pub fn resume(&self) {
        for direction in [Direction::Requests, Direction::Replies] {
            self.update_flow(direction, |flow| flow.is_stalled = false);
        }
    }

    /// Permanently discards the traffic of existing connections without closing them, and of
    /// connections accepted before [`restore`](Self::restore).
    pub fn black_hole(&self) {
        self.shared.update(|state| {
            state.accept_mode = AcceptMode::BlackHole;
            state.for_each_connection(ProxiedConnection::discard_traffic);
        });
    }

    /// Closes every connection. New ones work as before.
    pub fn close_connections(&self) {
        self.shared.update(|state| state.for_each_connection(ProxiedConnection::disconnect_client));
    }

    /// Closes every connection, and each new one until [`restore`](Self::restore).
    pub fn refuse_connections(&self) {
        self.shared.update(|state| state.accept_mode = AcceptMode::Refuse);
        self.close_connections();
    }

    /// Forwards new connections again, after [`black_hole`](Self::black_hole) or
    /// [`refuse_connections`](Self::refuse_connections).
    pub fn restore(&self) {
        self.shared.update(|state| state.accept_mode = AcceptMode::Forward);
    }

    /// Counts how often clients send `pattern` from now on.
    pub fn count_requests(&self, pattern: &str) -> FaultHandle {
        self.add_rule(Direction::Requests, pattern, FaultAction::Count)
    }

    /// Forwards the next request that contains `pattern`, then discards all replies on its
    /// connection.
    pub fn drop_replies_after(&self, pattern: &str) -> FaultHandle {
        self.add_rule(Direction::Requests, pattern, FaultAction::DropReplies)
    }

    /// Buffers the next request that contains `pattern`, and later data on its connection, until
    /// [`FaultHandle::deliver`]. The server receives it even if the client has disconnected.
    pub fn intercept_request(&self, pattern: &str) -> FaultHandle {
        self.add_rule(Direction::Requests, pattern, FaultAction::Intercept)
    }

    /// Buffers the next reply or push message that contains `pattern`, and later data on its
    /// connection, until [`FaultHandle::deliver`].
    pub fn intercept_reply(&self, pattern: &str) -> FaultHandle {
        self.add_rule(Direction::Replies, pattern, FaultAction::Intercept)
    }

    fn add_rule(&self, direction: Direction, pattern: &str, action: FaultAction) -> FaultHandle {
        let rule = Arc::new(FaultRule::new(direction, pattern, action));
        self.shared.lock_state().rules.push(rule.clone());
        FaultHandle::new(rule, self.shared.clone())
    }

    fn update_flow(&self, direction: Direction, mutate: impl FnOnce(&mut FlowControl)) {
        (self.shared).update(|state| mutate(&mut state.flows[direction as usize]));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.update(|state| {
            state.accept_mode = AcceptMode::Stopped;
            state.for_each_connection(ProxiedConnection::close);
        });
        // Unblocks the accept loop so that it exits.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port()));
    }
}

fn accept_connections(listener: &TcpListener, shared: &Arc<Shared>) {
    for client in listener.incoming().flatten() {
        // Held throughout, so that a fault cannot miss a connection that is being set up.
        let mut state = shared.lock_state();
        state.accepted_count += 1;
        let server = match state.accept_mode {
            AcceptMode::Stopped => return,
            AcceptMode::Refuse => continue,
            AcceptMode::BlackHole => None,
            AcceptMode::Forward => {
                let connect = |attempt_index| {
                    if attempt_index > 0 {
                        std::thread::sleep(CONNECT_RETRY_DELAY);
                    }
                    TcpStream::connect((Ipv4Addr::LOCALHOST, state.upstream_port)).ok()
                };
                let Some(server) = (0..=state.connect_retry_count).find_map(connect) else {
                    continue;
                };
                Some(server)
            }
        };
        state.connections.retain(|connection| connection.strong_count() > 0);
        state.connections.push(ProxiedConnection::start(client, server, shared));
    }
}
