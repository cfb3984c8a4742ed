//! A value that this library did not write counts as a held lock and is never modified.

use fixtures::*;

#[apply(on_redis_backends)]
async fn third_party_locks_and_other_types_are_foreign(fixture: BackendFixture) {
    let writes: [(_, &[_]); _] = [
        ("SET", &["foreign-token", "PX", "600000"]),
        ("SET", &["no-ttl"]),
        ("SET", &[""]),
        ("HSET", &["owner", "1"]),
        ("RPUSH", &["item"]),
    ];
    assert_foreign(&fixture, &writes).await;
}

#[apply(on_redis_backends)]
async fn malformed_or_newer_record_is_foreign(fixture: BackendFixture) {
    let writes: [(_, &[_]); _] = [
        ("SET", &["redis-lock/2\nfrom a later version"]),
        ("SET", &["redis-lock/1\nnot a record"]),
        ("SET", &["redis-lock/1\n"]),
    ];
    assert_foreign(&fixture, &writes).await;
}

/// Asserts that the value written by each command is `Busy` and unchanged by every operation.
async fn assert_foreign(fixture: &BackendFixture, writes: &[(&str, &[&str])]) {
    for (index, (command, args)) in writes.iter().enumerate() {
        let key = &index.to_string();
        fixture.query_key::<()>(command, key, args);
        let read_state = || {
            let ttls = fixture.query_key::<i64>("PTTL", key, &[]).into_iter();
            let minutes_left: Vec<_> = ttls.map(|ttl| ttl.div_euclid(60_001)).collect();
            (fixture.query_key::<Vec<u8>>("DUMP", key, &[]), minutes_left)
        };
        let before = read_state();

        assert_fails(fixture.client.try_lock(key).await, Busy);
        assert_fails(fixture.client.lock(key).max_wait(ms(30)).await, Busy);
        assert!(!fixture.client.force_release(key).await.unwrap());
        assert_eq!(fixture.client.force_release_all("").await.unwrap(), 0);
        assert!(fixture.client.list("").await.unwrap().is_empty());

        let info = fixture.client.inspect(key).await.unwrap().unwrap();
        assert_eq!((info.mode, info.holders.len()), (Mode::Foreign, 0));
        assert_eq!(info.time_left.is_some(), args.contains(&"PX"));
        assert_eq!(read_state(), before, "{command} {args:?}");
    }
}

#[apply(on_redis_queue_backends)]
async fn foreign_value_blocks_shared_locks_and_permits(fixture: BackendFixture) {
    fixture.query_key::<()>("HSET", "k", &["owner", "1"]);
    assert_busy(fixture.client.lock("k").shared()).await;
    assert_busy(fixture.client.lock("k").permits(5)).await;
}

#[apply(on_redis_backends)]
async fn waiter_acquires_after_foreign_value_is_deleted(fixture: BackendFixture) {
    fixture.query_key::<()>("SET", "k", &["foreign-token"]);
    let waiter = poll_and_spawn(fixture.client.lock("k"));
    sleep(OBSERVATION_PERIOD).await;
    assert!(!waiter.is_finished());
    fixture.delete_lock("k");
    let _guard = await_guard(waiter).await;
}

#[apply(on_redis_backends)]
async fn renewal_and_release_preserve_foreign_value(fixture: BackendFixture) {
    let renewed = fixture.client.lock("renewed").expire(SHORT_LEASE).await.unwrap();
    let released = fixture.client.lock("released").await.unwrap();
    for key in ["renewed", "released"] {
        fixture.query_key::<()>("SET", key, &["foreign-token"]);
    }
    assert_fails(released.release().await, Lost);
    await_with_timeout(renewed.lost()).await;
    assert_fails(renewed.release().await, Lost);
    for key in ["renewed", "released"] {
        assert!(fixture.query_key::<i64>("PTTL", key, &[]).iter().all(|&ttl| ttl == -1));
        assert_eq!(fixture.query_key::<String>("GET", key, &[])[0], "foreign-token");
    }
}

#[apply(on_redis_backends)]
async fn foreign_value_fails_only_its_own_call_in_batch(fixture: BackendFixture) {
    fixture.query_key::<()>("HSET", "7", &["owner", "1"]);
    let attempts = join_all((0..20).map(|n| fixture.client.try_lock(n).into_future())).await;
    let failed = (0..20).filter(|&n| attempts[n].is_err());
    assert_eq!(Vec::from_iter(failed), [7]);
}

#[apply(with_proxy)]
async fn unprefixed_lock_and_set_nx_are_mutually_exclusive(fixture: ProxyFixture) {
    let set_nx = || (fixture.server).query::<bool>(&["SET", "k", "token", "NX", "PX", "600000"]);
    let locks = Locks::builder(fixture.server.url()).prefix("");
    let locks = locks.connect().await.unwrap();

    let guard = locks.try_lock("k").await.unwrap();
    assert!(!set_nx());
    guard.release().await.unwrap();
    assert!(set_nx());
    assert_fails(locks.try_lock("k").await, Busy);
}
