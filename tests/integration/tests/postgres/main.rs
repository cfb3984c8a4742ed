//! What is specific to PostgreSQL. The conformance suite covers the semantics of its locks.

// The module puts `postgres` in the name of each test, for `--skip postgres`.
#[path = "."]
mod postgres {
    mod connection;
    mod contention;
    mod failover;
    mod faults;
    mod schema;
    mod storage;
    mod support;
    mod tls;
    mod traffic;
}
