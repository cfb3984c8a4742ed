//! Temporary Redis deployments and a fault-injecting TCP proxy for tests.
//!
//! Every component listens on loopback only and runs on its own threads, so it is independent of
//! the test's async runtime. Failures panic with their cause.

mod command_proxy;
mod deployment;
mod port;
#[cfg(feature = "postgres")]
mod postgres;
mod process;
mod proxy;
mod server;
mod wait;
#[cfg(feature = "zookeeper")]
mod zookeeper;

pub use command_proxy::{Forward, start_command_proxy};
pub use deployment::{
    AclRule, Certificates, Deployment, DeploymentOptions, Migration, read_documented_acl,
};
pub use port::reserve_unused_port;
#[cfg(feature = "postgres")]
pub use postgres::{PgBouncer, PostgresServer, PostgresSession};
pub use process::Process;
pub use proxy::{FaultHandle, Proxy};
pub use server::Server;
pub use wait::{TEST_TIMEOUT, wait_until, wait_until_async};
#[cfg(feature = "zookeeper")]
pub use zookeeper::{Curator, ZooKeeper, ZooKeeperOptions, ZooKeeperServer};
