//! Shared locks: many readers or one writer, without starvation.

use fixtures::*;

#[apply(on_queue_backends)]
async fn readers_share_lock_until_last_release(fixture: BackendFixture) {
    let mut readers = Vec::new();
    for locks in [&fixture.client, &fixture.client, &fixture.other_client] {
        readers.push(locks.try_lock("k").shared().await.unwrap());
    }
    for reader in readers {
        fixture.assert_held("k").await;
        reader.release().await.unwrap();
    }
    fixture.assert_free("k").await;
}

#[apply(on_queue_backends)]
async fn writer_blocks_readers_then_admits_all(fixture: BackendFixture) {
    let writer = fixture.client.lock("k").await.unwrap();
    let clients = [&fixture.client, &fixture.client, &fixture.other_client, &fixture.other_client];
    for locks in clients {
        assert_busy(locks.lock("k").shared()).await;
    }
    let readers = clients.map(|locks| poll_and_spawn(locks.lock("k").shared()));
    writer.release().await.unwrap();
    let guards = join_all(readers.map(await_guard)).await;
    assert!(guards.iter().all(|guard| !guard.is_lost()));
}

#[apply(on_queue_backends)]
async fn new_readers_queue_behind_waiting_writer(fixture: BackendFixture) {
    let reader = fixture.client.lock("k").shared().await.unwrap();
    let writer = poll_and_spawn(fixture.other_client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    for locks in [&fixture.client, &fixture.other_client, &fixture.create_client()] {
        assert_busy(locks.lock("k").shared()).await;
    }

    let late_reader = poll_and_spawn(fixture.client.lock("k").shared());
    reader.release().await.unwrap();
    let writer = await_guard(writer).await;
    sleep(ms(50)).await;
    assert!(!late_reader.is_finished());
    writer.release().await.unwrap();
    let _guard = await_guard(late_reader).await;
}

#[apply(on_queue_backends)]
async fn readers_acquire_when_preceding_writer_is_cancelled(fixture: BackendFixture) {
    let _reader = fixture.client.lock("k").shared().await.unwrap();
    let writer = poll_and_spawn(fixture.other_client.lock("k"));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    let readers = [&fixture.client, &fixture.other_client]
        .map(|locks| poll_and_spawn(locks.lock("k").shared()));
    writer.abort();
    join_all(readers.map(await_guard)).await;
}

#[apply(on_queue_backends)]
async fn writers_never_overlap_other_holders_under_load(fixture: BackendFixture) {
    let (readers, writers) = (ConcurrencyTracker::default(), ConcurrencyTracker::default());
    let run_worker = async |locks: &Locks, is_writer: bool| {
        for _ in 0..8 {
            let (request, own_tracker, opposite_tracker) = match is_writer {
                true => (locks.lock("k"), &writers, &readers),
                false => (locks.lock("k").shared(), &readers, &writers),
            };
            let body = async {
                assert_eq!(opposite_tracker.active_count(), 0);
                own_tracker.run_briefly().await;
                assert_eq!(opposite_tracker.active_count(), 0);
            };
            request.run(body).await.unwrap();
        }
    };
    let clients = [&fixture.client, &fixture.other_client];
    join_all((0..12).map(|n| run_worker(clients[n % 2], n % 3 == 0))).await;
    assert_eq!((readers.entry_count(), writers.entry_count()), (64, 32));
    assert_eq!(writers.peak_concurrency(), 1);
    fixture.wait_until_empty().await;
}

#[apply(on_queue_backends)]
async fn readers_with_different_leases_are_all_renewed(fixture: BackendFixture) {
    let reader = |locks: &Locks, lease| locks.try_lock("k").shared().expire(lease);
    let short = reader(&fixture.client, MEDIUM_LEASE).await.unwrap();
    let long = reader(&fixture.client, LONG_LEASE).await.unwrap();
    let other = reader(&fixture.other_client, MEDIUM_LEASE).await.unwrap();
    sleep(MEDIUM_LEASE + OBSERVATION_PERIOD).await;
    let info = fixture.other_client.inspect("k").await.unwrap().unwrap();
    assert!(info.time_left.unwrap() > LONG_LEASE / 2);
    for guard in [long, short, other] {
        guard.release().await.unwrap();
    }
    fixture.assert_free("k").await;
}

#[apply(on_queue_backends)]
async fn max_hold_affects_only_its_own_reader(fixture: BackendFixture) {
    let unlimited = fixture.client.lock("k").shared().await.unwrap();
    let hung = fixture.client.lock("k").shared().max_hold(OBSERVATION_PERIOD);
    assert_fails(await_with_timeout(hung.run(pending::<()>())).await, Lost);
    fixture.assert_held("k").await;
    unlimited.release().await.unwrap();
    fixture.wait_until_empty().await;
}

#[apply(on_queue_backends)]
async fn reader_min_hold_blocks_only_writers(fixture: BackendFixture) {
    let reader = fixture.client.lock("k").shared().min_hold(LONG_LEASE);
    reader.run(async {}).await.unwrap();
    let other = fixture.other_client.try_lock("k").shared();
    other.run(async {}).await.unwrap();
    fixture.assert_held("k").await;
}
