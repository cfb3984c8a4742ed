//! Wakers and `tracing` subscribers may call into the client.
//!
//! Each scenario runs in a child process, because a deadlock would also block the library's
//! background thread, and with it every other test.

use fixtures::*;

#[test]
fn replaced_waker_can_own_guard() {
    let worker = Worker::start(&["replace-waker"], &[]);
    worker.expect_line("replacing waker");
    worker.expect_line("ok");
}

#[test]
fn tracing_subscriber_can_call_client() {
    let worker = Worker::start(&["call-from-subscriber"], &[]);
    worker.expect_line("calling client");
    worker.expect_line("ok");
}
