//! Verifies that the injected faults take effect, since the other tests depend on them.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use lock_test_support::{Proxy, Server, TEST_TIMEOUT, wait_until};

const OBSERVATION_PERIOD: Duration = Duration::from_millis(200);

struct Client(TcpStream);

impl Client {
    fn connect(proxy: &Proxy) -> Self {
        Self(TcpStream::connect((Ipv4Addr::LOCALHOST, proxy.port())).unwrap())
    }

    fn send(&mut self, text: &str) -> &mut Self {
        self.0.write_all(text.as_bytes()).unwrap();
        self
    }

    fn assert_receives(&mut self, expected: &str) {
        let mut reply = vec![0; expected.len()];
        self.0.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        self.0.read_exact(&mut reply).unwrap();
        assert_eq!(reply, expected.as_bytes());
    }

    fn assert_no_response(&mut self) {
        self.0.set_read_timeout(Some(OBSERVATION_PERIOD)).unwrap();
        let error = self.0.read(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
    }
}

fn start_proxied_server() -> (Server, Proxy, Client) {
    let server = Server::start();
    let proxy = Proxy::start(server.port());
    let mut client = Client::connect(&proxy);
    client.send("PING\r\n").assert_receives("+PONG\r\n");
    (server, proxy, client)
}

fn get_counter(server: &Server) -> Option<u32> {
    server.query(&["GET", "n"])
}

#[test]
fn restart_keeps_port_and_loses_data() {
    let (server, proxy, mut client) = start_proxied_server();
    client.send("INCR n\r\n").assert_receives(":1\r\n");
    server.restart();
    Client::connect(&proxy).send("INCR n\r\n").assert_receives(":1\r\n");
}

#[test]
fn dropping_server_removes_process_and_directory() {
    let server = Server::start_with(&["--requirepass", "secret"]);
    assert_eq!(get_counter(&server), None);
    let (dir, process) = (server.dir().to_owned(), server.pid().to_string());
    drop(server);
    assert!(!dir.exists());
    let probe = std::process::Command::new("sh").args(["-c", "kill -0 $0", &process]).output();
    assert!(!probe.unwrap().status.success());
}

#[test]
fn delays_accumulate_and_preserve_order() {
    let (_server, proxy, mut client) = start_proxied_server();
    proxy.delay_requests(OBSERVATION_PERIOD);
    proxy.delay_replies(OBSERVATION_PERIOD);
    let start = Instant::now();
    client.send("INCR n\r\n").send("INCR n\r\n");
    client.assert_receives(":1\r\n:2\r\n");
    assert!(start.elapsed() >= 2 * OBSERVATION_PERIOD);
}

#[test]
fn stall_preserves_data() {
    let (server, proxy, mut client) = start_proxied_server();
    proxy.stall();
    client.send("INCR n\r\n").assert_no_response();
    assert_eq!(get_counter(&server), None);
    proxy.resume();
    client.assert_receives(":1\r\n");
}

#[test]
fn black_holed_connection_never_recovers() {
    let (_server, proxy, mut old_client) = start_proxied_server();
    proxy.black_hole();
    Client::connect(&proxy).send("INCR n\r\n").assert_no_response();
    proxy.restore();
    old_client.send("INCR n\r\n").assert_no_response();
    Client::connect(&proxy).send("INCR n\r\n").assert_receives(":1\r\n");
}

#[test]
fn dropped_reply_discards_later_replies_on_same_connection() {
    let (server, proxy, mut client) = start_proxied_server();
    proxy.drop_replies_after("INCR");
    client.send("INCR n\r\n").assert_no_response();
    wait_until("the request has run", || get_counter(&server) == Some(1));
    client.send("PING\r\n").assert_no_response();
    Client::connect(&proxy).send("INCR n\r\n").assert_receives(":2\r\n");
}

#[test]
fn intercepted_request_is_delivered_after_client_disconnects() {
    let (server, proxy, mut client) = start_proxied_server();
    let fault = proxy.intercept_request("INCR");
    client.send("IN").assert_no_response();
    client.send("CR n\r\n");
    wait_until("the request is intercepted", || fault.is_triggered());
    proxy.close_connections();
    assert_eq!(client.0.read(&mut [0]).unwrap(), 0);
    assert_eq!(get_counter(&server), None);
    fault.deliver();
    wait_until("the request has run", || get_counter(&server) == Some(1));
    assert_eq!(fault.match_count(), 1);
}

#[test]
fn changing_upstream_affects_only_new_connections() {
    let (first, proxy, mut old_client) = start_proxied_server();
    let second = Server::start();
    proxy.set_upstream_port(second.port());
    old_client.send("INCR n\r\n").assert_receives(":1\r\n");
    Client::connect(&proxy).send("INCRBY n 5\r\n").assert_receives(":5\r\n");
    assert_eq!((get_counter(&first), get_counter(&second)), (Some(1), Some(5)));
}
