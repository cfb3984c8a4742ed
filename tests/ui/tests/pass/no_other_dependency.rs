//! The generated code needs lock-core alone: no tokio, and no runtime.
#![deny(warnings)]

use lock_core::{LockError, Locks, redis_lock};

#[redis_lock(key = "a:{id}", client = locks, max_wait_ms = 1, on_lost = "finish")]
async fn unpolled(locks: &Locks, id: u8) -> Result<(), LockError> {
    panic!("only polling runs the body")
}

#[redis_lock(key = "k", client = Locks::in_memory())]
fn main() -> Result<(), LockError> {
    assert!(lock_core::holds("k"));
    drop(unpolled(&Locks::ambient()?, 1));
    Ok(())
}
