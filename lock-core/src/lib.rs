//! Distributed locks as one attribute, on Redis, Valkey, PostgreSQL or ZooKeeper.
//!
//! ```
//! use lock_core::{LockError, Locks, redis_lock};
//!
//! #[redis_lock(key = "stock:{sku}", max_wait = "500ms")]
//! async fn deduct_stock(sku: &str) -> Result<u32, LockError> {
//!     Ok(41)
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), LockError> {
//! Locks::connect("memory://").await?.set_global()?; // Or omit this, and set LOCK_URL.
//! assert_eq!(deduct_stock("tea").await?, 41);
//! # Ok(()) }
//! ```
//!
//! - [`macro@redis_lock`] locks a function, and lists the options.
//! - [`Locks`] is the client, and [`Builder`] has its URLs and settings.
//! - A [`Request`] acquires a lock explicitly, for a [`Guard`] or around a future.
//! - A [`LeaderElection`] runs a task on one replica at a time, and fails over.
//! - [`current`] gives a locked body its [`Lease`], with the fencing token.
//! - [`LockError`] reports why a body did not run, or was cancelled.
//!
//! One background thread, started on first use, renews the leases of the whole process and can do all
//! network I/O, so the futures of this crate work on any executor.
//!
//! # Features
//!
//! None is enabled by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum`, `actix-web` | [`LockError`] as an HTTP response |
//! | `tls`, `sentinel`, `cluster` | `rediss://`, `redis+sentinel://` and `redis+cluster://` URLs |
//! | `postgres` | `postgres://` URLs, with TLS |
//! | `zookeeper` | `zookeeper://` URLs |
//! | `metrics` | Wait times, hold times, and the outcomes of locks and jobs |

#![warn(missing_docs)]

#[doc(hidden)]
#[path = "macro_support.rs"]
pub mod __private;
mod api;
mod backend;
mod client;
mod engine;
mod model;
mod runtime;
mod sync;
mod telemetry;
#[cfg(test)]
mod tests;

pub use api::{
    Builder, Guard, Job, JobOutput, Lease, Locks, OnLost, Plain, Request, current, holds,
    skip_if_busy,
};
pub use api::{LeaderElection, LeaderHandle, LeaderOutput, Leadership, LeadershipChanges};
#[cfg(feature = "postgres")]
pub use backend::postgres::build_postgres_schema;
#[doc = include_str!("redis_lock.md")]
pub use lock_macros::redis_lock;
/// An alias of [`macro@redis_lock`]. Both names work on every backend.
pub use lock_macros::redis_lock as distributed_lock;
pub use model::{
    Credentials, ErrorKind, Holder, LockError, LockInfo, Mode, RunInfo, RunOutcome, RunSchedule,
};
