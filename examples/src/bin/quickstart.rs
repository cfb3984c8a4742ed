//! Three tasks contend for one lock. Requires no server.
//!
//! `cargo run --bin quickstart`

use std::time::Duration;

use lock_core::{LockError, Locks, redis_lock};

#[redis_lock(key = "order:{order}", max_wait_ms = 10_000)]
async fn process_order(order: u32, worker: &str) -> Result<(), LockError> {
    println!("{worker} starts on order {order}");
    tokio::time::sleep(Duration::from_millis(200)).await;
    println!("{worker} is done");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), LockError> {
    println!("This uses the in-memory backend, which locks within one process only.");
    // To lock across processes, delete this line and set LOCK_URL.
    Locks::in_memory().set_global()?;

    tokio::try_join!(process_order(7, "A"), process_order(7, "B"), process_order(7, "C"))?;
    Ok(())
}
