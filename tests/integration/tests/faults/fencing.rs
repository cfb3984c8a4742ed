//! Fencing tokens keep increasing after the server loses its data.

use fixtures::*;

async fn acquire_next_fence(locks: &Locks) -> u64 {
    let guard = await_with_timeout(locks.lock("k")).await.unwrap();
    let fence = guard.fence();
    guard.release().await.unwrap();
    fence
}

/// Returns the highest fence among calls that hand the lock over within one client.
async fn run_local_queue(locks: &Locks) -> u64 {
    let calls = (0..20).map(|_| locks.lock("k").run(get_current_fence()));
    let fences = try_join_all(calls).await.unwrap();
    fences.into_iter().max().unwrap()
}

#[apply(with_proxy)]
async fn fences_increase_after_flush_despite_high_allocation_rate(fixture: ProxyFixture) {
    for _ in 0..5 {
        let guards = join_all((0..200).map(|n| fixture.other_client.lock(n).into_future())).await;
        let highest = guards.iter().flatten().map(Guard::fence).max().unwrap();
        fixture.other_client.release_many(guards.into_iter().flatten()).await.unwrap();
        let mut last = highest;
        for _ in 0..50 {
            last = acquire_next_fence(&fixture.other_client).await;
        }
        fixture.execute(&["FLUSHALL"]);
        assert!(acquire_next_fence(&fixture.client).await > last.max(highest));
    }
}

#[apply(with_proxy)]
async fn fence_after_flush_exceeds_locally_issued_fences(fixture: ProxyFixture) {
    for _ in 0..10 {
        let highest = run_local_queue(&fixture.other_client).await;
        fixture.execute(&["FLUSHALL"]);
        assert!(acquire_next_fence(&fixture.other_client).await > highest);
    }
}

#[apply(with_proxy)]
async fn fences_increase_after_restart(fixture: ProxyFixture) {
    let before = acquire_next_fence(&fixture.client).await;
    fixture.server.restart();
    assert!(acquire_next_fence(&fixture.client).await > before);
}

#[apply(with_proxy)]
async fn fence_counter_never_exceeds_server_clock(fixture: ProxyFixture) {
    for _ in 0..100 {
        acquire_next_fence(&fixture.other_client).await;
    }
    let counter: String = fixture.server.query(&["GET", "lock:"]);
    let counter: u64 = counter.rsplit(' ').next().unwrap().parse().unwrap();
    let (seconds, micros): (u64, u64) = fixture.server.query(&["TIME"]);
    assert!(counter <= seconds * 1_000_000 + micros);
}

#[apply(with_proxy)]
async fn time_slice_ends_when_fence_block_is_exhausted(fixture: ProxyFixture) {
    // With the counter ahead of the clock, each allocation yields one token.
    fixture.execute(&["SET", "lock:", "redis-lock-fence/1 8000000000000000"]);
    let highest = run_local_queue(&fixture.client).await;
    assert!(acquire_next_fence(&fixture.other_client).await > highest);
}
