//! PgBouncer in transaction mode.

use super::build_url;
use super::launch::{create_command, create_directory, spawn_server, write_private_file};
use crate::Process;
use crate::port::ReservedPort;
use crate::process::TempDirectory;

/// A pooler on a loopback port, with 4 server connections. It is killed on drop or when this
/// process exits.
#[derive(Debug)]
pub struct PgBouncer {
    _process: Process,
    port: ReservedPort,
    _directory: TempDirectory,
}

impl PgBouncer {
    /// Starts the `pgbouncer` that is on `PATH`, for the server or proxy on `upstream_port`.
    pub fn start(upstream_port: u16) -> Self {
        let (directory, port) = (create_directory(), ReservedPort::reserve());
        // Round robin gives successive transactions of one client different sessions.
        let config = format!(
            "[databases]\n\
             postgres = host=127.0.0.1 port={upstream_port} user=postgres\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {}\n\
             unix_socket_dir =\n\
             auth_type = any\n\
             pool_mode = transaction\n\
             default_pool_size = 4\n\
             max_client_conn = 2000\n\
             server_round_robin = 1\n\
             server_login_retry = 1\n\
             log_connections = 0\n\
             log_disconnections = 0\n",
            port.number
        );
        write_private_file(&directory.path().join("pgbouncer.ini"), config.as_bytes());
        let mut command = create_command("pgbouncer", directory.path());
        let _process = spawn_server(command.arg("pgbouncer.ini"), directory.path(), "process up")
            .unwrap_or_else(|log| panic!("PgBouncer did not start:\n{log}"));
        Self { _process, port, _directory: directory }
    }

    /// `postgres://postgres@127.0.0.1:<port>/postgres`.
    pub fn url(&self) -> String {
        build_url(self.port())
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port.number
    }
}
