//! A proxy that parses RESP2 commands, to imitate the endpoints of hosted services.

use std::io::{BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use redis::{ConnectionLike, Parser, Value};

use crate::Server;

/// Runs a command on the upstream server with this index.
pub type Forward<'a> = dyn FnMut(usize, &[Vec<u8>]) -> Value + 'a;

/// Starts a proxy whose replies come from `handle`, and returns its URL. It runs until the process
/// exits. It does not support RESP3.
pub fn start_command_proxy(
    servers: &[&Server],
    handle: fn(&[Vec<u8>], &mut Forward) -> Value,
) -> String {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("cannot listen on loopback");
    let url = format!("redis://{}", listener.local_addr().expect("the listener has no address"));
    let upstream_urls: Vec<_> = servers.iter().map(|server| server.url()).collect();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let upstream_urls = upstream_urls.clone();
            std::thread::spawn(move || serve_connection(socket, &upstream_urls, handle));
        }
    });
    url
}

fn serve_connection(
    mut socket: TcpStream,
    upstream_urls: &[String],
    handle: fn(&[Vec<u8>], &mut Forward) -> Value,
) -> redis::RedisResult<()> {
    let connect = |url: &String| redis::Client::open(url.as_str())?.get_connection();
    let mut upstreams = upstream_urls.iter().map(connect).collect::<Result<Vec<_>, _>>()?;
    let mut forward = |index: usize, command: &[Vec<u8>]| {
        let packed = redis::Cmd::new().arg(command).get_packed_command();
        upstreams[index].req_packed_command(&packed).unwrap_or(Value::Nil)
    };
    let (mut reader, mut parser) = (BufReader::new(socket.try_clone()?), Parser::new());
    socket.set_nodelay(true)?;
    loop {
        let command: Vec<Vec<u8>> = redis::from_redis_value(parser.parse_value(&mut reader)?)?;
        match &command[0][..] {
            b"HELLO" => socket.write_all(b"-ERR unknown command 'HELLO'\r\n")?,
            _ => socket.write_all(&encode_value(handle(&command, &mut forward)))?,
        }
    }
}

fn encode_value(value: Value) -> Vec<u8> {
    match value {
        Value::Int(number) => format!(":{number}\r\n").into(),
        Value::BulkString(bytes) => {
            [format!("${}\r\n", bytes.len()).as_bytes(), &bytes, b"\r\n"].concat()
        }
        Value::Array(items) => format!("*{}\r\n", items.len())
            .bytes()
            .chain(items.into_iter().flat_map(encode_value))
            .collect(),
        Value::ServerError(error) => {
            format!("-{} {}\r\n", error.code(), error.details().unwrap_or_default()).into()
        }
        Value::Nil => b"$-1\r\n".into(),
        _ => b"+OK\r\n".into(),
    }
}
