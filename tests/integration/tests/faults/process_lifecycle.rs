//! Process exit and `fork`.

use fixtures::*;

/// Runs `task` in many processes, because a leak depends on a race with the exit.
fn assert_exit_leaves_no_lock(task: &str, expected_exit_code: i32) {
    const PROCESS_COUNT: usize = 40;
    let server = Server::start();
    for index in 0..PROCESS_COUNT {
        let key_option = format!("key={index}");
        let mut worker = Worker::start(&[task, &key_option], &[("REDIS_LOCK_URL", &server.url())]);
        worker.expect_line("entered");
        wait_until("the worker exits", || worker.process.try_wait().is_some());
        assert_eq!(worker.process.try_wait().unwrap().code(), Some(expected_exit_code));
    }
    // The last release may still be in the server's socket buffer.
    std::thread::sleep(OBSERVATION_PERIOD);
    let leaked_keys: Vec<String> = server.query(&["KEYS", "lock:?*"]);
    assert!(leaked_keys.is_empty(), "{PROCESS_COUNT} processes leaked {leaked_keys:?}");
}

#[test]
fn exit_after_body_panics_leaves_no_lock() {
    assert_exit_leaves_no_lock("exit-after-panic", 101);
}

#[test]
fn exit_after_body_is_cancelled_leaves_no_lock() {
    assert_exit_leaves_no_lock("exit-after-cancel", 0);
}

/// Asserts the result of the child's lock call, and that the parent's lock survives the child.
#[track_caller]
fn assert_forked_child_result(client_option: &str, expected: &str) {
    let server = Server::start();
    let worker = Worker::start(&["fork", client_option], &[("REDIS_LOCK_URL", &server.url())]);
    worker.expect_line(expected);
    worker.expect_line("ok");
}

#[test]
fn new_client_works_in_forked_child() {
    assert_forked_child_result("new_client", "child: ok");
}

#[test]
fn inherited_client_is_invalid_in_forked_child() {
    assert_forked_child_result("inherited_client", "child: Invalid");
}
