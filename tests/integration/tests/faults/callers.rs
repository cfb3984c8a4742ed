//! Callers that stop polling, block their thread or exit must not stall other calls or leak locks.

use std::any::Any;
use std::cell::RefCell;
use std::thread;

use tokio::runtime::Builder;
use tokio::task::coop::consume_budget;

use fixtures::*;

/// Waits for the client's start-up timers, which could otherwise mask a missed wakeup.
async fn wait_for_startup_timers() {
    sleep(secs(3)).await;
}

#[apply(with_proxy)]
async fn unpolled_reader_does_not_block_other_readers(fixture: ProxyFixture) {
    let writer = fixture.client.lock("k").await.unwrap();
    // The readers queue while the release is in flight, so they share one acquire request.
    let release = fixture.start_with_stalled_reply(writer.release()).await;
    let _unpolled_reader = poll_once(fixture.client.lock("k").shared());
    let readers = [(); 5].map(|()| poll_and_spawn(fixture.client.lock("k").shared()));
    sleep(OBSERVATION_PERIOD).await;
    fixture.proxy.resume();
    let _guards = join_all(readers.map(await_guard)).await;
    release.await.unwrap();
}

#[apply(with_proxy)]
async fn release_completes_after_task_exhausts_coop_budget_and_blocks(fixture: ProxyFixture) {
    let locks = Locks::builder(fixture.server.url()).response_timeout(secs(60));
    let guard = locks.connect().await.unwrap().lock("k").expire(LONG_LEASE).await.unwrap();
    wait_for_startup_timers().await;
    while consume_budget().now_or_never().is_some() {}
    guard.release().now_or_never();
    wait_until("k is removed", || !fixture.has_lock());
}

#[apply(with_proxy)]
async fn thread_local_destructor_can_release_guard(fixture: ProxyFixture) {
    thread_local! {
        static AT_EXIT: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
    }
    let request = fixture.client.lock("k");
    let store_in_thread_local = |at_exit: &mut Option<Box<dyn Any>>| {
        let mut guard = Some(request.acquire_blocking().unwrap());
        let release = move || guard.take().unwrap().release_blocking().unwrap();
        *at_exit = Some(Box::new(OnDrop(release)));
    };
    // Initialized before the library's thread-locals, so that it is destroyed after them.
    thread::spawn(|| AT_EXIT.with_borrow_mut(store_in_thread_local)).join().unwrap();
    fixture.wait_until_removed().await;
}

#[apply(with_proxy)]
async fn thread_local_destructor_can_drop_running_body(fixture: ProxyFixture) {
    thread_local! {
        static AT_EXIT: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
    }
    let guard = fixture.client.lock("k").await.unwrap();
    let store_in_thread_local = |at_exit: &mut Option<Box<dyn Any>>| {
        let rollback = OnDrop(|| drop(lock_core::current()));
        let body = pending::<()>().map(|()| drop(rollback));
        *at_exit = Some(Box::new(poll_once(guard.run(body))));
    };
    thread::spawn(|| AT_EXIT.with_borrow_mut(store_in_thread_local)).join().unwrap();
    fixture.wait_until_removed().await;
}

#[apply(with_proxy)]
async fn guard_moved_to_stopped_runtime_is_released(fixture: ProxyFixture) {
    let stopped_runtime = thread::spawn(|| create_runtime().handle().clone()).join().unwrap();
    let guard = fixture.client.lock("k").expire(LONG_LEASE).await.unwrap();
    wait_for_startup_timers().await;
    let _entered = stopped_runtime.enter();
    drop(tokio::spawn(async move { drop(guard) }));
    wait_until("k is removed", || !fixture.has_lock());
}

#[apply(with_proxy)]
async fn blocking_reader_does_not_delay_other_readers(fixture: ProxyFixture) {
    const READER_COUNT: usize = 3;
    let workers = Builder::new_multi_thread().worker_threads(2 * READER_COUNT).build().unwrap();
    let tracker = ConcurrencyTracker::default();
    let writer = fixture.client.lock("k").await.unwrap();
    let release = fixture.start_with_stalled_reply(writer.release()).await;
    let readers = [(); READER_COUNT].map(|()| {
        let tracker = tracker.clone();
        workers.spawn(poll_once(fixture.client.lock("k").shared().run(async move {
            let _active = tracker.enter();
            wait_until("all readers have started", || tracker.entry_count() == READER_COUNT);
        })))
    });
    sleep(OBSERVATION_PERIOD).await;
    fixture.proxy.resume();
    let results = join_all(readers).await;
    workers.shutdown_background();
    assert!(results.iter().all(|result| matches!(result, Ok(Ok(())))), "{results:?}");
    release.await.unwrap();
}

#[apply(with_proxy)]
async fn dequeued_waiters_requeue_exactly_once(fixture: ProxyFixture) {
    let keys: Vec<_> = (0..50).map(|n| n.to_string()).collect();
    let holder = fixture.other_client.lock_all(&keys).await.unwrap();
    let unpolled_waiters: Vec<_> =
        keys.iter().map(|key| poll_once(fixture.client.lock(key))).collect();
    for key in &keys {
        wait_for_waiters(&fixture.client, key, 0).await;
    }
    let polled_waiters: Vec<_> = unpolled_waiters.into_iter().map(poll_and_spawn).collect();
    for key in &keys {
        assert_eq!(fixture.client.inspect(key).await.unwrap().unwrap().waiters, 1);
    }
    holder.release().await.unwrap();
    for guard in join_all(polled_waiters.into_iter().map(await_guard)).await {
        await_with_timeout(guard.release()).await.unwrap();
    }
}

#[apply(with_proxy)]
async fn unpolled_release_completes_and_does_not_block_other_releases(fixture: ProxyFixture) {
    let locks = &fixture.other_client;
    // Enough rounds that periodic timers cannot mask a missed wakeup.
    for round in 0..200 {
        let acquire = |key| locks.lock(format!("{round}:{key}")).expire(LONG_LEASE).into_future();
        let mut guards = try_join_all((0..4).map(acquire)).await.unwrap();
        let mut unpolled_call = guards.remove(0).release().boxed();
        (&mut unpolled_call).now_or_never();
        assert_eq!(await_with_timeout(locks.release_many(guards)).await.unwrap(), 3);
        assert!(!has_lock(&fixture.server, &format!("{round}:0")));
    }
}

#[apply(with_proxy)]
async fn nested_executor_completes_concurrent_calls_inside_tokio_task(fixture: ProxyFixture) {
    let locks = fixture.other_client.clone();
    let task = tokio::spawn(async move {
        let run_cycles = async |key| {
            for _ in 0..50 {
                locks.lock(key).run(async {}).await.unwrap();
            }
        };
        pollster::block_on(tokio::task::unconstrained(join_all((0..4).map(run_cycles))));
    });
    task.await.unwrap();
}

#[apply(with_proxy)]
async fn multi_key_call_unpolled_before_last_key_releases_other_keys(fixture: ProxyFixture) {
    let held = fixture.other_client.lock("b").await.unwrap();
    let mut unpolled_call = poll_once(fixture.client.lock_all(["a", "b", "last"]));
    let is_stored = |key| has_lock(&fixture.server, key);
    let handoff = async {
        wait_for_waiters(&fixture.other_client, "b", 1).await;
        wait_until_async("the last key is released", async || !is_stored("last")).await;
        let request = fixture.proxy.intercept_request("lock:last");
        held.release().await.unwrap();
        wait_until_triggered(&request).await;
        request
    };
    poll_until(&mut unpolled_call, handoff).await.deliver();
    wait_until("its keys are free", || !is_stored("a") && !is_stored("b"));
}

#[apply(with_proxy)]
async fn extended_poll_timeout_applies_to_last_key(fixture: ProxyFixture) {
    let held = fixture.other_client.lock("a").await.unwrap();
    let mut slow_call = poll_once(fixture.client.lock_all(["a", "last"]));
    let is_stored = |key| has_lock(&fixture.server, key);
    let is_waiting = async {
        wait_for_waiters(&fixture.other_client, "a", 1).await;
        wait_until_async("the last key is released", async || !is_stored("last")).await;
    };
    poll_until(&mut slow_call, is_waiting).await;
    held.release().await.unwrap();
    wait_until("the first grant expires", || !is_stored("a"));
    fixture.proxy.delay_replies(OBSERVATION_PERIOD);
    assert!((&mut slow_call).now_or_never().is_none());
    wait_until("the call reacquires the first key", || is_stored("a"));
    wait_until("the second grant expires", || !is_stored("a"));

    let request = fixture.proxy.intercept_request("lock:last");
    poll_until(&mut slow_call, wait_until_triggered(&request)).await;
    request.deliver();
    // Twice the initial poll timeout, and half of the timeout after two missed grants.
    sleep(secs(2)).await;
    assert!(is_stored("a") && is_stored("last"));
    await_with_timeout(slow_call).await.unwrap().release().await.unwrap();
}

/// Asserts that `other_client` acquires `k` within the bound for unpolled calls.
async fn assert_released_within_stall_delay(fixture: &ProxyFixture) {
    let start = Instant::now();
    let guard = fixture.other_client.lock("k").max_wait(secs(8)).await.unwrap();
    assert_within_bound(start.elapsed(), MAX_STALL_DELAY);
    guard.release().await.unwrap();
}

#[apply(with_proxy)]
async fn call_unpolled_while_reserving_min_hold_releases_lock(fixture: ProxyFixture) {
    // Leaves time to stop polling between the reservation and its reply.
    fixture.proxy.delay_replies(ms(500));
    let request = fixture.client.lock("k").expire(MEDIUM_LEASE).max_hold(MAX_STALL_DELAY);
    let mut unpolled_call = poll_once(request.min_hold(LONG_LEASE).run(fail_if_run()));
    let is_reserved = async || fixture.server.get_ttl_ms("lock:k") > 60_000;
    poll_until(&mut unpolled_call, wait_until_async("min_hold is reserved", is_reserved)).await;
    fixture.proxy.delay_replies(Duration::ZERO);
    assert_released_within_stall_delay(&fixture).await;
}

#[apply(with_proxy)]
async fn unpolled_reentrant_waiter_does_not_retain_lock(fixture: ProxyFixture) {
    let request = || fixture.client.lock("k").max_hold(MAX_STALL_DELAY);
    let body = async {
        // The sibling makes the second re-entrant call wait.
        let _sibling = request().await.unwrap();
        Some(poll_once(request()))
    };
    let _unpolled_waiter = request().run(body).await.unwrap();
    assert_released_within_stall_delay(&fixture).await;
}
