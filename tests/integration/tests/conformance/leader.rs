//! Leader election.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use fixtures::*;
use lock_core::{LeaderHandle, Leadership, LeadershipChanges};

/// A candidate whose task never returns.
struct Candidate {
    handle: LeaderHandle,
    changes: LeadershipChanges,
    running_task_count: Arc<AtomicU32>,
}

impl Candidate {
    async fn spawn(locks: &Locks, identity: &str) -> Candidate {
        let running_task_count = Arc::new(AtomicU32::new(0));
        let count = Arc::clone(&running_task_count);
        let handle = locks.leader_election("k").identity(identity).spawn(move || {
            let count = Arc::clone(&count);
            async move {
                assert!(lock_core::holds("k"));
                count.fetch_add(1, SeqCst);
                let _decrement = OnDrop(|| _ = count.fetch_sub(1, SeqCst));
                pending::<()>().await;
            }
        });
        let mut changes = handle.subscribe();
        assert_eq!(changes.recv().await, Some(Leadership::Follower));
        Candidate { handle, changes, running_task_count }
    }

    /// Returns the fencing token of the term.
    async fn expect_election(&mut self) -> u64 {
        let change = await_with_timeout(self.changes.recv()).await;
        let Some(Leadership::Leader { fence }) = change else { panic!("received {change:?}") };
        assert!(self.handle.is_leader());
        assert_eq!(self.running_task_count.load(SeqCst), 1);
        fence
    }

    #[track_caller]
    fn assert_follower(&self) {
        assert!(!self.handle.is_leader());
        assert_eq!(self.running_task_count.load(SeqCst), 0);
    }

    async fn fetch_leader_identity(&self) -> Option<String> {
        self.handle.fetch_leader().await.unwrap().map(|leader| leader.identity.unwrap())
    }
}

#[apply(on_all_backends)]
async fn follower_takes_over_when_the_leader_resigns(fixture: BackendFixture) {
    let mut first = Candidate::spawn(&fixture.client, "pod 1").await;
    let first_fence = first.expect_election().await;
    let mut second = Candidate::spawn(&fixture.other_client, "pod 2").await;
    sleep(OBSERVATION_PERIOD).await;
    second.assert_follower();
    assert_eq!(second.fetch_leader_identity().await.unwrap(), "pod 1");

    first.handle.resign().await;
    first.assert_follower();
    assert_eq!(first.changes.recv().await, Some(Leadership::Follower));
    assert_eq!(first.changes.recv().await, None);
    first.handle.join().await.unwrap();
    assert!(second.expect_election().await > first_fence);
    assert_eq!(first.fetch_leader_identity().await.unwrap(), "pod 2");

    second.handle.resign().await;
    fixture.assert_free("k").await;
    sleep(2 * OBSERVATION_PERIOD).await;
    assert_eq!(first.fetch_leader_identity().await, None);
}

#[apply(on_all_backends)]
async fn loss_cancels_the_task_and_the_candidate_campaigns_again(fixture: BackendFixture) {
    let mut candidate = Candidate::spawn(&fixture.client, "pod").await;
    let mut fence = candidate.expect_election().await;
    for _ in 0..2 {
        fixture.wait_until_stored_on_all_servers("k");
        fixture.force_release("k").await;
        assert_eq!(await_with_timeout(candidate.changes.recv()).await, Some(Leadership::Follower));
        let next_fence = candidate.expect_election().await;
        assert!(next_fence > std::mem::replace(&mut fence, next_fence));
    }
}

#[apply(on_all_backends)]
async fn dropping_the_handle_resigns(fixture: BackendFixture) {
    let mut candidate = Candidate::spawn(&fixture.client, "pod").await;
    candidate.expect_election().await;
    drop(candidate.handle);
    assert_eq!(await_with_timeout(candidate.changes.recv()).await, Some(Leadership::Follower));
    assert_eq!(await_with_timeout(candidate.changes.recv()).await, None);
    assert_eq!(candidate.running_task_count.load(SeqCst), 0);
    fixture.assert_free("k").await;
}

#[apply(on_all_backends)]
async fn follower_that_resigns_is_never_elected(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let mut candidate = Candidate::spawn(&fixture.client, "pod").await;
    sleep(OBSERVATION_PERIOD).await;
    await_with_timeout(candidate.handle.resign()).await;
    guard.release().await.unwrap();
    assert_eq!(candidate.changes.recv().await, None);
    fixture.wait_until_empty().await;
}

#[apply(on_all_backends)]
async fn task_restarts_after_it_returns_fails_or_panics(fixture: BackendFixture) {
    let (sender, mut fences) = tokio::sync::mpsc::unbounded_channel();
    let mut term_count = 0;
    let _handle = fixture.client.leader_election("k").spawn(move || {
        sender.send(lock_core::current().unwrap().fence()).unwrap();
        term_count += 1;
        assert_ne!(term_count, 1, "a panic before the future exists");
        async move {
            match term_count {
                2 => panic!("a panic in the future"),
                3 => Err("an error"),
                _ => Ok(()),
            }
        }
    });
    let mut fence = 0;
    for _ in 0..5 {
        let next_fence = await_with_timeout(fences.recv()).await.unwrap();
        assert!(next_fence > std::mem::replace(&mut fence, next_fence));
    }
}

#[apply(on_all_backends)]
async fn shutdown_stops_leaders_and_followers(fixture: BackendFixture) {
    let mut leader = Candidate::spawn(&fixture.client, "leader").await;
    leader.expect_election().await;
    let follower = Candidate::spawn(&fixture.client, "follower").await;
    sleep(OBSERVATION_PERIOD).await;
    fixture.client.shutdown().await;
    for candidate in [leader, follower] {
        let error = assert_fails(await_with_timeout(candidate.handle.join()).await, Unavailable);
        assert_contains(error, "shut down");
        candidate.assert_follower();
    }
}

#[apply(on_all_backends)]
async fn invalid_option_stops_the_candidate_and_stores_nothing(fixture: BackendFixture) {
    let election = fixture.client.leader_election("k");
    for (election, value) in
        [(election.clone().identity("a\nb"), r"a\nb"), (election.expire(ms(7)), "7ms")]
    {
        let handle = election.spawn(fail_if_run);
        assert_contains(assert_fails(await_with_timeout(handle.join()).await, Invalid), value);
        assert_fails(handle.fetch_leader().await, Invalid);
        assert!(fixture.list_stored_keys().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn backoff_grows_to_five_seconds() {
    let (sender, mut starts) = tokio::sync::mpsc::unbounded_channel();
    let _handle = Locks::in_memory()
        .leader_election("k")
        .spawn(move || std::future::ready(sender.send(tokio::time::Instant::now())));
    let mut previous_start = starts.recv().await.unwrap();
    for min_delay in [100, 200, 400, 800, 1600, 2500, 2500, 2500].map(ms) {
        let start = starts.recv().await.unwrap();
        let delay = start - std::mem::replace(&mut previous_start, start);
        assert!((min_delay..=2 * min_delay + ms(2)).contains(&delay), "{delay:?}, {min_delay:?}");
    }
}

#[test]
fn task_that_blocks_its_own_thread_keeps_the_lease() {
    let (sender, receiver) = std::sync::mpsc::channel();
    let handle = Locks::in_memory().leader_election("k").expire(SHORT_LEASE).spawn(move || {
        let sender = sender.clone();
        async move {
            std::thread::sleep(SHORT_LEASE + OBSERVATION_PERIOD);
            sender.send(lock_core::holds("k")).unwrap();
            loop {
                pending::<()>().await;
            }
        }
    });
    assert!(receiver.recv_timeout(TEST_TIMEOUT).unwrap());
    pollster::block_on(handle.resign());
    assert!(pollster::block_on(handle.fetch_leader()).unwrap().is_none());
}

#[test]
fn is_leader_is_false_after_a_loss_that_the_task_has_not_observed() {
    let (locks, runtime) = (Locks::in_memory(), create_runtime());
    let mut candidate = runtime.block_on(Candidate::spawn(&locks, "pod"));
    runtime.block_on(candidate.expect_election());
    assert!(pollster::block_on(locks.force_release("k")).unwrap());
    assert!(!candidate.handle.is_leader());
}

#[test]
fn candidate_releases_when_its_runtime_ends() {
    let locks = Locks::in_memory();
    let candidate = block_on(async {
        let mut candidate = Candidate::spawn(&locks, "pod").await;
        candidate.expect_election().await;
        candidate
    });
    candidate.assert_follower();
    assert_contains(assert_fails(block_on(candidate.handle.join()), Unavailable), "runtime");
    locks.try_lock("k").run_blocking(|| ()).unwrap();
}
