//! Batching, watches and permits in the queue of a lock.

use std::collections::BTreeSet;

use fixtures::*;

use crate::fixture::*;

#[tokio::test]
async fn keys_of_one_call_are_created_in_few_transactions() {
    let locks = Fixture::new().connect().await;
    let guard = locks.lock_all(0..200).await.unwrap();
    let fences = BTreeSet::from_iter((0..200).map(|key| guard.fence_of(key)));
    assert!(fences.len() <= 4, "{} transactions", fences.len());
}

#[tokio::test]
async fn held_keys_fail_only_their_own_calls_in_a_batch() {
    let fixture = Fixture::new();
    let (locks, other_locks) = (fixture.connect().await, fixture.connect().await);
    let held_keys = Vec::from_iter((0..200).step_by(3));
    let _guard = other_locks.lock_all(&held_keys).await.unwrap();
    let attempts = join_all((0..200).map(|key| locks.try_lock(key).into_future())).await;
    assert_eq!(Vec::from_iter((0..200).filter(|&key| attempts[key].is_err())), held_keys);
}

#[tokio::test]
async fn holder_learns_of_a_deleted_node_without_a_renewal() {
    let fixture = Fixture::new();
    let guard = fixture.connect().await.lock("k").expire(LONG_LEASE).await.unwrap();
    sleep(OBSERVATION_PERIOD).await;
    let path = format!("{}/k/{}", fixture.chroot, fixture.list_entries("k")[0]);
    assert!(fixture.zookeeper.delete_nodes(&[path]));
    await_with_timeout(guard.lost()).await;
}

#[tokio::test]
async fn waiter_is_woken_by_the_release() {
    let fixture = Fixture::new();
    let (locks, other_locks) = (fixture.connect().await, fixture.connect().await);
    // Without a watch, no attempt could complete before the waiter's first recheck.
    wait_until_async("a waiter acquires before its recheck", async || {
        let guard = locks.lock("k").await.unwrap();
        let (start, waiter) = (Instant::now(), poll_and_spawn(other_locks.lock("k")));
        fixture.wait_until_queued("k").await;
        guard.release().await.unwrap();
        let successor = await_guard(waiter).await;
        let elapsed = start.elapsed();
        successor.release().await.unwrap();
        elapsed < RECHECK_INTERVAL
    })
    .await;
}

#[tokio::test]
async fn merged_entries_keep_their_permits() {
    const PERMIT_COUNT: u32 = 40;
    let fixture = Fixture::new();
    let (locks, other_locks) = (fixture.connect().await, fixture.connect().await);
    let mut guards = Vec::new();
    for _ in 0..PERMIT_COUNT {
        guards.push(locks.try_lock("k").permits(PERMIT_COUNT).await.unwrap());
    }
    let is_merged = async || fixture.list_entries("k").len() < PERMIT_COUNT as usize / 2;
    wait_until_async("entries are merged", is_merged).await;
    assert_busy(other_locks.lock("k").permits(PERMIT_COUNT)).await;

    guards.swap_remove(PERMIT_COUNT as usize / 2).release().await.unwrap();
    let _guard = other_locks.try_lock("k").permits(PERMIT_COUNT).await.unwrap();
    assert_busy(other_locks.lock("k").permits(PERMIT_COUNT)).await;
    assert_eq!(locks.release_many(guards).await.unwrap(), PERMIT_COUNT as usize - 1);
    assert_eq!(fixture.list_entries("k").len(), 1);
}

#[tokio::test]
async fn permits_are_never_exceeded_while_entries_change() {
    const PERMIT_COUNT: u32 = 12;
    let (fixture, tracker) = (Fixture::new(), ConcurrencyTracker::default());
    let clients = join_all((0..4).map(|_| fixture.connect())).await;
    let run_task = async |seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..10 {
            let request = clients[seed as usize % clients.len()].lock("k").permits(PERMIT_COUNT);
            request.run(tracker.run_for(ms(random.u64(..30)))).await.unwrap();
            sleep(ms(random.u64(..10))).await;
        }
    };
    join_all((0..40).map(run_task)).await;
    assert!(tracker.peak_concurrency() <= PERMIT_COUNT as usize, "{}", tracker.peak_concurrency());
    fixture.wait_until_empty().await;
}

/// With this key, one request can read only ten entries.
#[tokio::test]
async fn queue_that_needs_several_reads_admits_readers_while_it_changes() {
    let (fixture, key) = (Fixture::new_exclusive(), "\0".repeat(4096));
    let clients = join_all((0..16).map(|_| fixture.connect())).await;
    let (holding_clients, cycling_clients) = clients.split_at(12);
    let holders = holding_clients.iter().map(|locks| locks.lock(&key).shared().into_future());
    let _guards = try_join_all(holders).await.unwrap();
    let run_cycles = async |locks: &Locks| {
        for _ in 0..5 {
            locks.try_lock(&key).shared().run(async {}).await.unwrap();
        }
    };
    join_all(cycling_clients.iter().map(run_cycles)).await;
    assert_eq!(clients[0].inspect(&key).await.unwrap().unwrap().holders.len(), 12);
    assert_busy(clients[15].lock(&key)).await;
}
