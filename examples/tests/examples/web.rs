//! The web services, over HTTP.

use std::io::{self, Write};
use std::net::TcpStream;
use std::thread;

use lock_test_support::{Server, wait_until};

use crate::process::ExampleProcess;

struct Service {
    address: String,
    _example: ExampleProcess,
}

impl Service {
    fn start(server: &Server, name: &str) -> Self {
        let example = ExampleProcess::spawn_with_server(server, name, &["0"]);
        Self { address: example.wait_for_line("listening on http://"), _example: example }
    }

    /// Returns the status code.
    fn post(&self, path: &str) -> u16 {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let headers = "Host: test\r\nContent-Length: 0\r\nConnection: close";
        stream.write_all(format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).unwrap();
        io::read_to_string(stream).unwrap().split(' ').nth(1).unwrap().parse().unwrap()
    }
}

#[test]
fn two_stock_servers_sell_exactly_the_available_stock() {
    let server = Server::start();
    server.query::<()>(&["SET", "example:stock", "100"]);
    let services = [(); 2].map(|()| Service::start(&server, "stock"));
    let statuses: Vec<u16> = thread::scope(|scope| {
        let clients = services.iter().cycle().take(16);
        let clients: Vec<_> = clients
            .map(|service| scope.spawn(|| [(); 10].map(|()| service.post("/deduct-stock"))))
            .collect();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    let count_status = |expected| statuses.iter().filter(|&&status| status == expected).count();
    assert_eq!((count_status(200), count_status(410)), (100, 60));
    assert_eq!(server.query::<u32>(&["GET", "example:stock"]), 0);
}

#[test]
fn actix_rejects_concurrent_payments_only_for_the_same_order() {
    let server = Server::start();
    let services = [(); 2].map(|()| Service::start(&server, "actix"));
    thread::scope(|scope| {
        let first = scope.spawn(|| services[0].post("/orders/7/pay"));
        wait_until("the order is locked", || server.query(&["EXISTS", "lock:order:7"]));
        assert_eq!(services[1].post("/orders/7/pay"), 409);
        assert_eq!(services[1].post("/orders/8/pay"), 200);
        assert_eq!(first.join().unwrap(), 200);
    });
}
