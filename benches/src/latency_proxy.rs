//! A TCP proxy that adds latency to the round trip to a server.
//!
//! Only replies are delayed, which halves the number of timers. Every path between two clients has
//! one request and one reply, so this is equivalent to a symmetric delay. The delay is constant, so
//! a FIFO queue is ordered by deadline.
//!
//! The proxy shares the cores with what it measures. So it is one thread that blocks in `epoll`,
//! with a `timerfd` for the first deadline: `epoll`'s own timeout has millisecond resolution.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use mio::net::{TcpListener, TcpStream};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use socket2::SockRef;

const PING_COUNT: usize = 201;
const MAX_CALIBRATION_ROUNDS: usize = 12;
const CALIBRATION_TOLERANCE: f64 = 0.02;
const READ_BUFFER_BYTES: usize = 256 * 1024;
/// A connection attempt beyond the backlog is delayed by a second, and 1,000 can arrive together.
const LISTEN_BACKLOG: i32 = 4096;

const LISTENER: Token = Token(usize::MAX);
const TIMER: Token = Token(usize::MAX - 1);
const SHUTDOWN: Token = Token(usize::MAX - 2);

/// Stops, and closes its connections, on drop.
pub(crate) struct LatencyProxy {
    pub(crate) port: u16,
    shutdown: Waker,
}

impl LatencyProxy {
    /// Starts a proxy to a loopback port.
    pub(crate) fn start(server_port: u16, delay: Duration) -> Result<Self> {
        let poll = Poll::new()?;
        let mut listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0).into())?;
        SockRef::from(&listener).listen(LISTEN_BACKLOG)?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let registry = poll.registry();
        registry.register(&mut listener, LISTENER, Interest::READABLE)?;
        registry.register(&mut SourceFd(&timer.as_raw_fd()), TIMER, Interest::READABLE)?;
        let proxy =
            Self { port: listener.local_addr()?.port(), shutdown: Waker::new(registry, SHUTDOWN)? };
        let event_loop = EventLoop {
            poll,
            listener,
            timer,
            server_port,
            delay,
            sockets: HashMap::new(),
            next_socket_id: 0,
            replies: VecDeque::new(),
        };
        thread::Builder::new().name("latency-proxy".to_owned()).spawn(move || {
            event_loop.run().unwrap_or_else(|error| eprintln!("the proxy failed: {error:#}"));
        })?;
        Ok(proxy)
    }
}

impl Drop for LatencyProxy {
    fn drop(&mut self) {
        // Fails only if the event loop has already ended.
        let _ = self.shutdown.wake();
    }
}

struct Socket {
    stream: TcpStream,
    /// Bytes that the kernel's send buffer has not accepted yet.
    unsent: Vec<u8>,
}

struct DelayedReply {
    deadline: Instant,
    client_id: usize,
    /// Empty if the server has closed the connection.
    bytes: Vec<u8>,
}

struct EventLoop {
    poll: Poll,
    listener: TcpListener,
    timer: OwnedFd,
    server_port: u16,
    delay: Duration,
    /// A client's socket has an even id, and its server's socket has the next one.
    sockets: HashMap<usize, Socket>,
    next_socket_id: usize,
    replies: VecDeque<DelayedReply>,
}

impl EventLoop {
    fn run(mut self) -> Result<()> {
        let (mut events, mut buffer) = (Events::with_capacity(1024), vec![0; READ_BUFFER_BYTES]);
        let mut timer_deadline = None;
        loop {
            match self.poll.poll(&mut events, None) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            for event in &events {
                match event.token() {
                    SHUTDOWN => return Ok(()),
                    LISTENER => self.accept_clients()?,
                    TIMER => {}
                    Token(id) => {
                        self.send(id, &[]);
                        if event.is_readable() {
                            self.receive(id, &mut buffer, event.is_read_closed());
                        }
                    }
                }
                self.send_due_replies();
            }
            if let Some(deadline) = self.replies.front().map(|reply| reply.deadline)
                && timer_deadline.replace(deadline) != Some(deadline)
            {
                self.set_timer(deadline)?;
            }
        }
    }

    fn accept_clients(&mut self) -> io::Result<()> {
        loop {
            let client = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                result => result?.0,
            };
            // Does not block. If the server refuses, the first read fails and closes both sockets.
            let server = TcpStream::connect((Ipv4Addr::LOCALHOST, self.server_port).into())?;
            for mut stream in [client, server] {
                stream.set_nodelay(true)?;
                let interest = Interest::READABLE | Interest::WRITABLE;
                self.poll.registry().register(&mut stream, Token(self.next_socket_id), interest)?;
                self.sockets.insert(self.next_socket_id, Socket { stream, unsent: Vec::new() });
                self.next_socket_id += 1;
            }
        }
    }

    fn receive(&mut self, id: usize, buffer: &mut [u8], is_read_closed: bool) {
        while let Some(socket) = self.sockets.get_mut(&id) {
            let byte_count = match socket.stream.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                result => result.unwrap_or(0),
            };
            let bytes = &buffer[..byte_count];
            if id.is_multiple_of(2) {
                self.forward(id + 1, bytes);
            } else {
                let (deadline, bytes) = (Instant::now() + self.delay, bytes.to_vec());
                self.replies.push_back(DelayedReply { deadline, client_id: id - 1, bytes });
            }
            // A short read has drained the socket, so the read that would block is skipped.
            if byte_count == 0 || (byte_count < buffer.len() && !is_read_closed) {
                return;
            }
        }
    }

    fn send_due_replies(&mut self) {
        let now = Instant::now();
        while let Some(reply) = self.replies.pop_front_if(|reply| reply.deadline <= now) {
            self.forward(reply.client_id, &reply.bytes);
        }
    }

    /// Empty `bytes` are the end of the stream, which closes both sockets.
    fn forward(&mut self, id: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            self.sockets.remove(&id);
            self.sockets.remove(&(id ^ 1));
        } else {
            self.send(id, bytes);
        }
    }

    fn send(&mut self, id: usize, bytes: &[u8]) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        socket.unsent.extend_from_slice(bytes);
        // After an error, either the socket becomes writable again or its next read fails.
        while !socket.unsent.is_empty()
            && let Ok(byte_count) = socket.stream.write(&socket.unsent)
        {
            socket.unsent.drain(..byte_count);
        }
    }

    fn set_timer(&self, deadline: Instant) -> Result<()> {
        // A zero timeout would disarm the timer.
        let timeout = deadline.duration_since(Instant::now()).max(Duration::from_nanos(1));
        let setting = Itimerspec { it_interval: Default::default(), it_value: timeout.try_into()? };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
        Ok(())
    }
}

/// Returns the delay with which a `PING` to the Redis on `server_port` takes `target_rtt`.
pub(crate) fn calibrate_delay(server_port: u16, target_rtt: Duration) -> Result<Duration> {
    let mut delay = target_rtt;
    for _ in 0..MAX_CALIBRATION_ROUNDS {
        let proxy = LatencyProxy::start(server_port, delay)?;
        let rtt = measure_rtt(&format!("redis://127.0.0.1:{}", proxy.port))?;
        if rtt.abs_diff(target_rtt) < target_rtt.mul_f64(CALIBRATION_TOLERANCE) {
            break;
        }
        delay = (delay + target_rtt).saturating_sub(rtt);
    }
    Ok(delay)
}

/// Returns the median round-trip time of a `PING`.
pub(crate) fn measure_rtt(url: &str) -> Result<Duration> {
    let mut connection = redis::Client::open(url)?.get_connection()?;
    connection.set_read_timeout(Some(lock_test_support::TEST_TIMEOUT))?;
    let mut rtts = Vec::new();
    for _ in 0..PING_COUNT {
        let start = Instant::now();
        redis::cmd("PING").exec(&mut connection)?;
        rtts.push(start.elapsed());
    }
    rtts.sort();
    Ok(rtts[PING_COUNT / 2])
}

#[cfg(test)]
mod tests {
    use std::net;

    use super::*;

    #[test]
    fn stream_larger_than_the_socket_buffers_arrives_intact_after_the_delay() {
        let listener = net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let delay = Duration::from_millis(50);
        let proxy = LatencyProxy::start(listener.local_addr().unwrap().port(), delay).unwrap();
        thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            io::copy(&mut &stream, &mut &stream)
        });
        let mut client = net::TcpStream::connect((Ipv4Addr::LOCALHOST, proxy.port)).unwrap();
        client.set_read_timeout(Some(lock_test_support::TEST_TIMEOUT)).unwrap();

        let start = Instant::now();
        client.write_all(b"x").unwrap();
        client.read_exact(&mut [0]).unwrap();
        assert!(start.elapsed() >= delay);

        let expected: Vec<u8> = (0..4_000_000_u32).flat_map(u32::to_le_bytes).collect();
        let mut actual = vec![0; expected.len()];
        client.write_all(&expected).unwrap();
        client.read_exact(&mut actual).unwrap();
        assert!(actual == expected);
    }
}
