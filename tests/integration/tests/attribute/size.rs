//! The size that the attribute adds to a future.

use std::hint::black_box;

use lock_core::redis_lock;

use crate::support::LockResult;

async fn borrow_across_await(buffer: &[u8]) -> LockResult<usize> {
    tokio::task::yield_now().await;
    Ok(black_box(buffer).len())
}

fn assert_adds_under_1_kib(plain: impl Future, locked: impl Future) {
    let (plain, locked) = (size_of_val(&plain), size_of_val(&locked));
    println!("{plain} bytes plain, {locked} locked");
    assert!(plain > 8192);
    assert!(locked < plain + 1024, "{plain} bytes became {locked}");
}

#[test]
fn body_future_is_stored_once() {
    async fn plain(id: u8) -> LockResult<usize> {
        borrow_across_await(&[id; 8192]).await
    }
    #[redis_lock(key = ["a:{id}", "b"], max_wait_ms = 1, min_hold_s = 1, fallback = Err)]
    async fn locked(id: u8) -> LockResult<usize> {
        borrow_across_await(&[id; 8192]).await
    }
    assert_adds_under_1_kib(plain(1), locked(1));
}

#[test]
fn arguments_are_not_duplicated() {
    async fn plain(buffer: [u8; 8192]) -> LockResult<usize> {
        borrow_across_await(&buffer).await
    }
    #[redis_lock(key = "k")]
    async fn locked(buffer: [u8; 8192]) -> LockResult<usize> {
        borrow_across_await(&buffer).await
    }
    assert_adds_under_1_kib(plain([0; 8192]), locked([0; 8192]));
}
