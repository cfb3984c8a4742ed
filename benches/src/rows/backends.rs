//! The exclusive lock compared with its peers on PostgreSQL and ZooKeeper, at equal durability.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use lock_test_support::{PostgresServer, ZooKeeper, ZooKeeperOptions};

use super::Row;
use super::peers::PeerGroup;
use crate::endpoint::Endpoint;
use crate::harness::{Harness, Load};
use crate::implementation::Implementation::{self, Advisory, Curator, LockCore, Pglock, Shedlock};
use crate::job::{KeyScope, Workload};

pub(crate) const POSTGRES_TABLE: &str = "postgres";
pub(crate) const ZOOKEEPER_TABLE: &str = "zookeeper";

/// The server's defaults, which the tests' fixture overrides, and room for every peer's pool.
const POSTGRES_SETTINGS: [&str; 4] =
    ["fsync=on", "synchronous_commit=on", "shared_buffers=128MB", "max_connections=400"];
/// Long enough for the first attempts of all tasks, each of which may wait for the disk.
const CONTENDED_WARM_UP: Duration = Duration::from_millis(500);
/// The value in ZooKeeper's sample configuration.
const ZOOKEEPER_TICK_TIME: Duration = Duration::from_secs(2);
const ZOOKEEPER_WARM_UP: Duration = Duration::from_secs(4);

pub(super) fn define_rows() -> Vec<Row> {
    let postgres_locks = &[LockCore, Shedlock, Pglock, Advisory];
    let mut rows = define_backend_rows(POSTGRES_TABLE, postgres_locks, start_postgres);
    rows.extend(define_backend_rows(ZOOKEEPER_TABLE, &[LockCore, Curator], start_zookeeper));
    rows
}

fn define_backend_rows(
    table: &'static str,
    implementations: &'static [Implementation],
    start_server: fn(&mut Harness) -> Result<Endpoint>,
) -> Vec<Row> {
    // The first row that runs starts the server, and dropping the last row stops it.
    let shared_endpoint = Rc::new(OnceCell::new());
    let define_row = |name, is_contended, load| {
        let shared_endpoint = shared_endpoint.clone();
        Row::new(format!("{table}/{name}"), move |harness| {
            let endpoint = match shared_endpoint.get() {
                Some(endpoint) => endpoint,
                None => start_server(harness).map(|new| shared_endpoint.get_or_init(|| new))?,
            };
            let label = if is_contended { "one key" } else { "own keys" };
            let group = PeerGroup { table, label, endpoint, implementations };
            match is_contended {
                true => group.measure_contended(harness, load, CONTENDED_WARM_UP),
                // A new key costs ShedLock a row and Curator a parent node, which both then keep.
                false => group.measure_uncontended(harness, load, KeyScope::Task),
            }
        })
    };
    vec![
        define_row("uncontended-1x256", false, Load::new(1, 256)),
        define_row("uncontended-1x01", false, Load::new(1, 1)),
        define_row("contended-4x16", true, Load::new(4, 16)),
    ]
}

pub(super) fn start_postgres(harness: &mut Harness) -> Result<Endpoint> {
    let server = PostgresServer::start_with(&POSTGRES_SETTINGS);
    let version = server.query("SELECT split_part(current_setting('server_version'), ' ', 1)");
    let (name, url, port) = (format!("PostgreSQL {}", version[0]), server.url(), server.port());
    Endpoint::new(server, name, url, &[port], harness.delay)
}

pub(super) fn start_zookeeper(harness: &mut Harness) -> Result<Endpoint> {
    let zookeeper = ZooKeeper::start_with(&ZooKeeperOptions {
        is_benchmark: true,
        tick_time: ZOOKEEPER_TICK_TIME,
        ..ZooKeeperOptions::default()
    });
    let server = &zookeeper.servers()[0];
    let version = server.query_status("Zookeeper version").context("ZooKeeper has no version")?;
    let name = format!("ZooKeeper {}", version.split('-').next().unwrap_or_default());
    let (url, port) = (zookeeper.url(), server.port());
    let endpoint = Endpoint::new(zookeeper, name, url, &[port], harness.delay)?;

    // The server is a JVM too. Curator's warm-up covers Curator's requests, and this covers ours.
    let duration_ms = ZOOKEEPER_WARM_UP.as_millis() as u64;
    let workload = Workload::Cycles { key_scope: KeyScope::Task, task_count: 64, duration_ms };
    let job = harness.create_job(LockCore, &endpoint.url, workload);
    harness.run_job(&job, ZOOKEEPER_WARM_UP)?;
    Ok(endpoint)
}
