//! A locked test fails if its body is skipped.

use std::process::Command;

use lock_core::{Locks, holds, redis_lock};

/// Set in a child process, where it makes the lock of each test in `cases` busy.
const BUSY_VARIABLE: &str = "LOCK_TEST_BUSY";

fn create_client(is_busy: bool) -> Locks {
    let locks = Locks::in_memory();
    if is_busy {
        std::mem::forget(locks.try_lock("k").acquire_blocking().unwrap());
    }
    locks
}

mod cases {
    use super::*;

    fn select_client() -> Locks {
        create_client(std::env::var_os(BUSY_VARIABLE).is_some())
    }

    #[test]
    #[redis_lock(key = "k", client = select_client())]
    fn test_above() {
        assert!(holds("k"));
    }

    #[redis_lock(key = "k", client = select_client())]
    #[test]
    fn test_below() {
        assert!(holds("k"));
    }

    #[tokio::test]
    #[redis_lock(key = "k", client = select_client())]
    async fn tokio_test_above() {
        assert!(holds("k"));
    }

    #[redis_lock(key = "k", client = select_client())]
    #[tokio::test]
    async fn tokio_test_below() {
        assert!(holds("k"));
    }

    #[actix_web::test]
    #[redis_lock(key = "k", client = select_client())]
    async fn actix_test_above() {
        assert!(holds("k"));
    }

    #[test]
    #[redis_lock(key = "k", client = select_client())]
    fn r#match() {
        assert!(holds("k"));
    }

    #[test]
    #[should_panic]
    #[redis_lock(key = "k", client = select_client())]
    fn should_panic_above() {
        assert!(!holds("k"));
    }
}

#[test]
fn each_case_fails_when_its_lock_is_busy() {
    for thread_count in ["1", "4"] {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["locked_tests::cases::", "--test-threads", thread_count])
            .env(BUSY_VARIABLE, "1")
            .output()
            .unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(report.contains("0 passed; 7 failed"), "{report}");
        assert_eq!(report.matches("did not run to completion under its lock").count(), 6);
    }
}

#[test]
fn job_that_a_test_calls_is_still_skipped() {
    #[redis_lock(key = "k", client = create_client(true))]
    fn job() {
        panic!("the body ran without its lock");
    }
    assert!(std::panic::catch_unwind(job).is_ok());
}
