//! Heap usage during an outage. This is a separate binary because it measures all allocations.

use std::alloc::System;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use cap::Cap;
use lock_core::{ErrorKind, Locks};
use lock_test_support::{Server, wait_until_async};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);
static CALL_COUNT: AtomicUsize = AtomicUsize::new(0);

const TASK_COUNT: usize = 200;
const CALLS_PER_ROUND: usize = 5_000;
/// Leaking one key per call would add more than twice this over three rounds.
const MAX_HEAP_GROWTH: usize = 3 << 20;

/// Each call uses a new key. Half of the tasks cancel early, like callers with a deadline.
async fn call_repeatedly(locks: Locks, task_index: usize) {
    let call_timeout =
        Duration::from_millis(if task_index.is_multiple_of(2) { 20 } else { 10_000 });
    loop {
        let key = format!("{:0512}", CALL_COUNT.fetch_add(1, Relaxed));
        if let Ok(Err(error)) = timeout(call_timeout, locks.try_lock(key).run(async {})).await {
            assert_ne!(error.kind(), ErrorKind::Busy, "{error}");
        }
        sleep(Duration::from_millis(20)).await;
    }
}

/// Returns the minimum heap size during one round of calls.
async fn measure_min_heap_size() -> usize {
    let (end, mut min_size) = (CALL_COUNT.load(Relaxed) + CALLS_PER_ROUND, usize::MAX);
    wait_until_async("the round completes", async || {
        min_size = min_size.min(ALLOCATOR.allocated());
        CALL_COUNT.load(Relaxed) >= end
    })
    .await;
    min_size
}

#[tokio::test]
async fn heap_is_bounded_while_server_is_suspended_or_killed() {
    let server = Server::start();
    let builder = Locks::builder(server.url()).response_timeout(Duration::from_millis(500));
    let locks = builder.connect_lazy().unwrap();
    let mut load = JoinSet::new();
    for task_index in 0..TASK_COUNT {
        load.spawn(call_repeatedly(locks.clone(), task_index));
    }
    measure_min_heap_size().await;

    for (outage, signal) in [("suspended", "STOP"), ("killed", "KILL")] {
        server.send_signal(signal);
        let mut heap_sizes = Vec::new();
        for _ in 0..5 {
            heap_sizes.push(measure_min_heap_size().await);
        }
        println!("heap while Redis is {outage}: {heap_sizes:?}");
        assert!(heap_sizes[4] < heap_sizes[1] + MAX_HEAP_GROWTH, "{outage}: {heap_sizes:?}");
    }
    assert!(load.try_join_next().is_none(), "a task panicked");

    load.shutdown().await;
    server.restart();
    wait_until_async("a lock is granted", async || locks.try_lock("k").await.is_ok()).await;
}
