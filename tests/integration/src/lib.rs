//! Fixtures, assertions and re-exports shared by the test targets, which glob-import this crate.
//!
//! Most test time is spent waiting for leases to expire, so use more threads than cores:
//! `-- --test-threads 8`.

mod assertions;
mod backend_fixture;
mod backends;
mod calls;
mod concurrency;
#[cfg(doctest)]
mod doc_examples;
mod postgres_storage;
mod proxy_fixture;
mod storage;
mod timing;
mod worker;
mod zookeeper_storage;

pub use std::assert_matches;
pub use std::future::{IntoFuture, pending};
pub use std::sync::Arc;
pub use std::time::{Duration, Instant};

pub use futures_util::FutureExt;
pub use futures_util::future::{join_all, try_join_all};
pub use lock_core::ErrorKind::{Busy, Invalid, Lost, Unavailable};
pub use lock_core::{Guard, LockError, Locks, Mode, OnLost, Request, redis_lock};
pub use lock_test_support::{
    Deployment, DeploymentOptions, Proxy, Server, TEST_TIMEOUT, wait_until, wait_until_async,
};
pub use lock_test_support::{ZooKeeper, ZooKeeperOptions};
pub use macro_rules_attribute::apply;
pub use tokio::time::{sleep, timeout};

pub use assertions::*;
pub use backend_fixture::*;
pub use backends::*;
pub use calls::*;
pub use concurrency::*;
pub use postgres_storage::PostgresStorage;
pub use proxy_fixture::*;
pub use storage::Storage;
pub use timing::*;
pub use worker::*;
