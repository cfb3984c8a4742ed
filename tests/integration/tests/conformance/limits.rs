//! Out-of-range requests are rejected immediately, and any string is a valid key.

use fixtures::*;

const DAY: Duration = Duration::from_hours(24);

#[apply(on_all_backends)]
async fn out_of_range_request_is_invalid_and_names_limit(fixture: BackendFixture) {
    // The lock is held, so a request that waited before validation would time out.
    let guard = fixture.other_client.lock("k").await.unwrap();
    let locks = &fixture.client;
    let invalid_requests = [
        (locks.lock(""), "key"),
        (locks.lock("x".repeat(4_097)), "key"),
        (locks.lock("é".repeat(2_049)), "bytes"),
        (locks.lock_all(["k", ""]), "key"),
        (locks.lock_all(0..0), "key"),
        (locks.lock_all(0..1_001), "keys"),
        (locks.lock("k").expire(Duration::ZERO), "100 ms"),
        (locks.lock("k").expire(ms(99)), "100 ms"),
        (locks.lock("k").expire(DAY + ms(1)), "24 h"),
        (locks.lock("k").expire(Duration::MAX), "24 h"),
        (locks.lock("k").min_hold(366 * DAY + ms(1)), "min_hold"),
        (locks.lock("k").min_hold(Duration::MAX), "min_hold"),
        (locks.lock("k").permits(0), "permits"),
        (locks.lock("k").permits(10_001), "permits"),
    ];
    for (request, expected_text) in invalid_requests {
        let error = assert_fails(await_with_timeout(request.run(fail_if_run())).await, Invalid);
        assert_contains(error, expected_text);
    }
    guard.release().await.unwrap();
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn request_at_limit_is_granted(fixture: BackendFixture) {
    let locks = &fixture.client;
    for request in [
        locks.try_lock("x"),
        locks.try_lock("x".repeat(4_096)),
        locks.try_lock("day").expire(DAY),
        locks.try_lock("endless").max_hold(Duration::MAX),
        locks.try_lock("year").min_hold(366 * DAY),
    ] {
        request.run(async {}).await.unwrap();
    }
    let year = locks.inspect("year").await.unwrap().unwrap();
    assert!(year.time_left.unwrap() > 365 * DAY);
}

#[apply(on_memory_backend)]
async fn minimum_lease_is_accepted(fixture: BackendFixture) {
    let guard = await_with_timeout(fixture.client.lock("k").expire(ms(100))).await;
    assert_eq!(guard.unwrap().key(), "k");
}

#[apply(on_queue_backends)]
async fn minimum_and_maximum_permit_counts_are_accepted(fixture: BackendFixture) {
    for permits in [1, 10_000] {
        let _guard = fixture.client.lock(permits).permits(permits).await.unwrap();
        let info = fixture.other_client.inspect(permits).await.unwrap().unwrap();
        assert_eq!(info.mode, Mode::Permits(permits));
    }
}

#[apply(on_queueless_backends)]
async fn shared_locks_and_permits_are_invalid_without_queue(fixture: BackendFixture) {
    for request in [fixture.client.lock("k").shared(), fixture.client.lock("k").permits(2)] {
        assert_contains(assert_fails(request.await, Invalid), "quorum");
    }
}

#[apply(on_all_backends)]
async fn arbitrary_strings_are_distinct_keys(fixture: BackendFixture) {
    let mut keys = [
        "a",
        "{a}",
        "a{b}c",
        "{}",
        "a{",
        "}a",
        "*",
        "?",
        "[a]",
        "\\",
        " ",
        "a b",
        "a\nb",
        "\r\n",
        "\0",
        "%s%d",
        "'\"",
        "锁",
        "قفل",
        "🔒",
        "ÿ",
        "inbox:",
        "redis-lock/1\n",
    ];
    keys.sort_unstable();
    let guards = join_all(keys.map(|key| fixture.client.try_lock(key).into_future())).await;
    assert_eq!(Vec::from_iter(fixture.list_stored_keys()), keys);
    let listed = fixture.other_client.list("").await.unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|info| &info.key)), keys);

    let waiters = keys.map(|key| poll_and_spawn(fixture.other_client.lock(key)));
    sleep(ms(50)).await;
    for (guard, waiter) in guards.into_iter().zip(waiters) {
        assert!(!waiter.is_finished());
        guard.unwrap().release().await.unwrap();
        await_guard(waiter).await.release().await.unwrap();
    }
    fixture.wait_until_empty().await;
}
