//! The backend table, and the attributes that generate one test per backend.
//!
//! `#[apply(on_all_backends)] async fn name(fixture: BackendFixture)` generates `name::memory`,
//! `name::single` and so on.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use crate::*;

/// Generates the tests for each backend that matches `$filter`. To add a backend, add one row.
#[macro_export]
macro_rules! for_each_backend {
    ($filter:ident, $($test:tt)*) => {
        $crate::generate_tests! {
            $filter,
            [
                // Test name, storage, whether it has a waiter queue, constructor of a `Storage`.
                (memory, memory, queue, ())
                (single, redis, queue, $crate::Deployment::single)
                (zookeeper, zookeeper, queue, $crate::ZooKeeper::start)
                (unix, redis, queue, $crate::Deployment::unix)
                (tls, redis, queue, $crate::Deployment::tls)
                (acl, redis, queue, $crate::Deployment::acl)
                (replicated, redis, queue, $crate::Deployment::replicated)
                (sentinel, redis, queue, $crate::Deployment::sentinel)
                (cluster, redis, queue, $crate::Deployment::cluster)
                (quorum, redis, no_queue, $crate::Deployment::quorum)
                (postgres, postgres, queue, $crate::PostgresStorage::start)
                (pgbouncer, postgres, queue, $crate::PostgresStorage::start_with_pgbouncer)
            ]
            $($test)*
        }
    };
}

#[macro_export]
macro_rules! on_all_backends {
    ($($test:tt)*) => { $crate::for_each_backend! { all, $($test)* } };
}

/// Backends with a waiter queue, which shared locks and permits also require.
#[macro_export]
macro_rules! on_queue_backends {
    ($($test:tt)*) => { $crate::for_each_backend! { queue, $($test)* } };
}

#[macro_export]
macro_rules! on_queueless_backends {
    ($($test:tt)*) => { $crate::for_each_backend! { no_queue, $($test)* } };
}

/// Backends with independent clients, and a [`Storage`] that a test can read and modify.
#[macro_export]
macro_rules! on_server_backends {
    ($($test:tt)*) => { $crate::for_each_backend! { server, $($test)* } };
}

#[macro_export]
macro_rules! on_server_queue_backends {
    ($($test:tt)*) => { $crate::for_each_backend! { server_queue, $($test)* } };
}

/// For a test that sends Redis commands, or relies on client-side tracking.
#[macro_export]
macro_rules! on_redis_backends {
    ($($test:tt)*) => { $crate::for_each_backend! { redis, $($test)* } };
}

#[macro_export]
macro_rules! on_redis_queue_backends {
    ($($test:tt)*) => { $crate::for_each_backend! { redis_queue, $($test)* } };
}

#[macro_export]
macro_rules! on_memory_backend {
    ($($test:tt)*) => { $crate::for_each_backend! { memory, $($test)* } };
}

/// Emits `$test` if the storage and queue columns match the filter in the first argument.
#[macro_export]
macro_rules! filter_backend {
    (all, $storage:ident, $queue:ident, $test:item) => {
        $test
    };
    (queue, $storage:ident, queue, $test:item) => {
        $test
    };
    (no_queue, $storage:ident, no_queue, $test:item) => {
        $test
    };
    (server, memory, $queue:ident, $test:item) => {};
    (server, $storage:ident, $queue:ident, $test:item) => {
        $test
    };
    (server_queue, memory, $queue:ident, $test:item) => {};
    (server_queue, $storage:ident, queue, $test:item) => {
        $test
    };
    (redis, redis, $queue:ident, $test:item) => {
        $test
    };
    (redis_queue, redis, queue, $test:item) => {
        $test
    };
    (memory, memory, $queue:ident, $test:item) => {
        $test
    };
    ($filter:ident, $storage:ident, queue, $test:item) => {};
    ($filter:ident, $storage:ident, no_queue, $test:item) => {};
}

#[macro_export]
macro_rules! generate_tests {
    (
        $filter:ident,
        [$(($backend:ident, $storage:ident, $queue:ident, $start:expr))*]
        $(#[$meta:meta])* async fn $name:ident $($rest:tt)*
    ) => {
        $(#[$meta])*
        async fn $name $($rest)*

        mod $name {
            $($crate::filter_backend! {
                $filter, $storage, $queue,
                #[test]
                fn $backend() {
                    let storage = $crate::start_storage!($backend, $start);
                    $crate::BackendFixture::run(storage, super::$name);
                }
            })*
        }
    };
}

#[macro_export]
macro_rules! start_storage {
    (memory, $start:expr) => {
        None
    };
    ($backend:ident, $start:expr) => {
        Some($crate::get_shared_storage(stringify!($backend), || Box::new($start())))
    };
}

/// Returns the servers that all tests of `backend` share, and starts them on first use.
pub fn get_shared_storage(
    backend: &'static str,
    start: fn() -> Box<dyn Storage>,
) -> &'static dyn Storage {
    static STORAGES: Mutex<BTreeMap<&str, &OnceLock<Box<dyn Storage>>>> =
        Mutex::new(BTreeMap::new());
    // Started outside the mutex, so that slow servers do not block the other backends.
    let cell =
        *STORAGES.lock().unwrap().entry(backend).or_insert_with(|| Box::leak(Box::default()));
    &**cell.get_or_init(start)
}
