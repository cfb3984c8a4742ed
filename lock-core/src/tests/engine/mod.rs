//! Single interleavings of commands and responses. Each would break a guarantee without its rule.

mod fixture;

use std::assert_matches;
use std::sync::Arc;
use std::task::{Poll, Waker};

use futures_util::FutureExt;

use self::fixture::EngineFixture;
use super::{RESPONSE_TIMEOUT, build_identity, ms};
use crate::backend::record::WAITER_TTL;
use crate::engine::{
    Acquisition, AcquisitionRequest, Command, Engine, EngineConfig, GrantStatus, LockOptions,
    LossReason, ReleaseReason,
};
use crate::model::{
    BackendError, BackendErrorKind, BackendEvent, ErrorKind, Extension, Grant, JobSchedule, Mode,
    Operation, OperationKind, Response, RunEnd, RunOperation, Timestamp,
};

const GRANT: Grant = Grant { first_fencing_token: 10, last_fencing_token: 12, permit_count: 1 };
const NO_WAIT: Timestamp = Timestamp::MIN;
const NO_DEADLINE: Timestamp = Timestamp::MAX;

fn build_queued(fencing_token: u64) -> Response {
    Response::Queued { fencing_token, holder: None, recheck_after: ms(500) }
}

fn build_failure(kind: BackendErrorKind) -> Response {
    Response::Failed(BackendError::new(kind, "injected").into_indeterminate())
}

fn is_lost(acquisition: &Acquisition, now: Timestamp) -> bool {
    acquisition.get_loss(now).is_some()
}

#[test]
fn lease_counts_from_the_request_minus_a_drift_margin() {
    let mut fixture = EngineFixture::new();
    let holder = fixture.request(1000, NO_DEADLINE);
    let acquire = fixture.take_operations();
    fixture.advance_time(400);
    fixture.respond(&acquire, Response::Granted(GRANT));
    assert_eq!(fixture.try_start(&holder), Ok(true));
    assert!(!is_lost(&holder, fixture.now + ms(580)));
    assert!(is_lost(&holder, fixture.now + ms(590)));
}

#[test]
fn late_renewal_does_not_restore_an_expired_lease() {
    let (mut fixture, holder) = EngineFixture::with_holder(1000);
    fixture.advance_time(400);
    let renewal = fixture.take_operations();
    let _next = fixture.request(1000, NO_DEADLINE);
    fixture.advance_time(600);
    fixture.respond(&renewal, Response::Done);
    assert!(is_lost(&holder, fixture.now));
    assert!(fixture.take_operations().iter().any(|operation| operation.kind.is_acquire()));
}

#[test]
fn observed_loss_is_final() {
    let (mut fixture, holder) = EngineFixture::with_holder(1000);
    fixture.advance_time(400);
    let renewal = fixture.take_operations();
    // As on another thread, whose clock reading is later than the engine's.
    assert!(is_lost(&holder, fixture.now + ms(600)));
    let mut revoked = Box::pin(holder.watch_revocation().next().unwrap());
    fixture.respond(&renewal, Response::Done);
    assert!(is_lost(&holder, fixture.now));
    fixture.engine.poll_wakeups().deliver();
    assert!((&mut revoked).now_or_never().is_some());
}

#[test]
fn unanswered_renewal_is_repeated_every_twelfth_of_the_lease() {
    let (mut fixture, _holder) = EngineFixture::with_holder(1200);
    fixture.advance_time(400);
    for _ in 0..5 {
        assert!(fixture.take_operations()[0].kind.is_renewal());
        fixture.advance_time(100);
    }
}

#[test]
fn handoff_requires_the_fencing_token_last_seen_in_the_queue() {
    let mut fixture = EngineFixture::new();
    let waiter = fixture.request(30_000, NO_DEADLINE);
    let acquire = fixture.exchange(build_queued(20));
    fixture.hand_off(&acquire, GRANT);
    assert_eq!(fixture.try_start(&waiter), Ok(false));
    fixture.exchange(build_queued(10));
    fixture.hand_off(&acquire, GRANT);
    assert_eq!(fixture.try_start(&waiter), Ok(true));
}

#[test]
fn handoff_lease_counts_from_the_last_recheck() {
    let mut fixture = EngineFixture::new();
    let waiter = fixture.request(30_000, NO_DEADLINE);
    let acquire = fixture.exchange(build_queued(10));
    fixture.advance_time(450);
    fixture.hand_off(&acquire, GRANT);
    assert_eq!(fixture.try_start(&waiter), Ok(true));
    assert!(!is_lost(&waiter, fixture.now + ms(29_200)));
    assert!(is_lost(&waiter, fixture.now + ms(29_300)));
}

#[test]
fn handoff_long_after_the_last_recheck_is_confirmed_first() {
    for (lease_ms, delay_ms) in [(1000, 450), (30_000, 2000)] {
        let mut fixture = EngineFixture::new();
        let waiter = fixture.request(lease_ms, NO_DEADLINE);
        let acquire = fixture.exchange(build_queued(10));
        fixture.advance_time(delay_ms);
        fixture.hand_off(&acquire, GRANT);
        assert_eq!(fixture.try_start(&waiter), Ok(false));
        fixture.exchange(Response::Granted(GRANT));
        assert_eq!(fixture.try_start(&waiter), Ok(true));
    }
}

#[test]
fn expired_grant_cannot_start() {
    let mut fixture = EngineFixture::new();
    let waiter = fixture.request(100, NO_DEADLINE);
    fixture.exchange(Response::Granted(GRANT));
    fixture.advance_time(100);
    assert_eq!(fixture.try_start(&waiter), Ok(false));
}

#[test]
fn busy_response_applies_only_to_calls_that_arrived_before_its_request() {
    let mut fixture = EngineFixture::new();
    let early = fixture.request(1000, NO_WAIT);
    let acquire = fixture.take_operations();
    let late = fixture.request(1000, NO_WAIT);
    fixture.respond(&acquire, Response::Busy { holder: None });
    assert_ne!(fixture.exchange(Response::Granted(GRANT)).entry_id, acquire[0].entry_id);
    assert_eq!(
        (fixture.try_start(&early), fixture.try_start(&late)),
        (Err(ErrorKind::Busy), Ok(true))
    );
}

#[test]
fn wait_that_ends_without_a_response_is_unavailable() {
    let mut fixture = EngineFixture::new();
    let waiter = fixture.request(1000, fixture.now + ms(2000));
    fixture.exchange(build_queued(10));
    for _ in 0..4 {
        fixture.advance_time(500);
        fixture.try_start(&waiter).unwrap();
        fixture.take_operations();
    }
    assert_eq!(fixture.try_start(&waiter), Err(ErrorKind::Unavailable));
}

#[test]
fn time_slice_ends_with_its_fencing_tokens() {
    let (mut fixture, mut holder) = EngineFixture::with_holder(1000);
    for fencing_token in [11, 12, 0] {
        let next = fixture.request(1000, NO_DEADLINE);
        fixture.release(&holder, ReleaseReason::Completed);
        assert_eq!(
            (fixture.try_start(&next), next.get_fencing_token()),
            (Ok(fencing_token != 0), fencing_token)
        );
        holder = next;
    }
}

#[test]
fn abort_or_different_lease_ends_the_time_slice() {
    for (reason, lease_ms) in [(ReleaseReason::Aborted, 1000), (ReleaseReason::Completed, 2000)] {
        let (mut fixture, holder) = EngineFixture::with_holder(1000);
        let next = fixture.request(lease_ms, NO_DEADLINE);
        fixture.release(&holder, reason);
        assert_eq!(fixture.try_start(&next), Ok(false));
        assert_matches!(
            &fixture.take_operations()[..],
            [release @ Operation { kind: OperationKind::Release { .. }, .. }, acquire] if release.entry_id != acquire.entry_id
        );
    }
}

#[test]
fn not_found_is_a_loss_only_on_the_first_release_attempt() {
    let (mut fixture, holder) = EngineFixture::with_holder(1000);
    assert_eq!(
        fixture.release_with_responses(&holder, [Response::NotFound]),
        Poll::Ready(Err(LossReason::EntryMissing))
    );
    let (mut fixture, holder) = EngineFixture::with_holder(1000);
    let responses = [build_failure(BackendErrorKind::Interrupted), Response::NotFound];
    assert_eq!(fixture.release_with_responses(&holder, responses), Poll::Ready(Ok(())));
}

#[test]
fn loss_reported_just_before_the_release_is_its_result() {
    let (mut fixture, holder) = EngineFixture::with_holder(1000);
    fixture.advance_time(400);
    fixture.exchange(Response::NotFound);
    assert_eq!(
        fixture.release_with_responses(&holder, []),
        Poll::Ready(Err(LossReason::EntryMissing))
    );

    let (mut fixture, holder) = EngineFixture::with_holder(1000);
    fixture.engine.handle_event(BackendEvent::ForceReleased { key: "k".into(), entry_id: 1 });
    assert_eq!(
        fixture.release_with_responses(&holder, []),
        Poll::Ready(Err(LossReason::ForceReleased))
    );
}

#[test]
fn renewal_that_the_release_overtook_is_ignored() {
    let (mut fixture, holder) = EngineFixture::with_holder(1000);
    fixture.advance_time(400);
    let renewal = fixture.take_operations();
    fixture.release(&holder, ReleaseReason::Completed);
    let release = fixture.take_operations();
    fixture.respond(&renewal, Response::NotFound);
    fixture.respond(&release, Response::Done);
    assert_eq!(holder.poll_release(Waker::noop()), Poll::Ready(Ok(())));
}

#[test]
fn indeterminate_acquire_is_released_again_after_its_deadline() {
    let mut fixture = EngineFixture::new();
    let waiter = fixture.request(30_000, NO_DEADLINE);
    let acquire = fixture.exchange(build_failure(BackendErrorKind::Interrupted));
    fixture.release(&waiter, ReleaseReason::Aborted);
    assert_eq!(fixture.exchange(Response::NotFound).entry_id, acquire.entry_id);
    fixture.advance_time(2000);
    assert!(fixture.take_operations().is_empty());
    fixture.advance_time(200);
    assert_eq!(fixture.exchange(Response::Done).entry_id, acquire.entry_id);
    assert!(fixture.engine.is_empty());
}

#[test]
fn unsent_acquire_needs_no_release() {
    let mut fixture = EngineFixture::new();
    let waiter = fixture.request(30_000, NO_WAIT);
    fixture
        .exchange(Response::Failed(BackendError::new(BackendErrorKind::Unreachable, "injected")));
    assert!(fixture.take_operations().is_empty() && fixture.engine.is_empty());
    assert_eq!(fixture.try_start(&waiter), Err(ErrorKind::Unavailable));
}

#[test]
fn unusable_grant_is_withdrawn_before_a_delayed_retry() {
    let mut fixture = EngineFixture::new();
    let _waiter = fixture.request(30_000, NO_DEADLINE);
    let acquire = fixture.exchange(build_failure(BackendErrorKind::Rejected));
    let release = fixture.exchange(Response::Done);
    assert_eq!((release.entry_id, release.kind), (acquire.entry_id, OperationKind::RELEASE_NOW));
    fixture.advance_time(99);
    assert!(fixture.take_operations().is_empty());
    fixture.advance_time(101);
    assert_ne!(fixture.exchange(Response::Granted(GRANT)).entry_id, acquire.entry_id);
}

#[test]
fn watch_starts_after_a_delay_and_a_missing_entry_is_confirmed_by_a_renewal() {
    let mut fixture = EngineFixture::with_watch_support(true);
    let holder = fixture.add_holder(Mode::Exclusive, 30_000);
    fixture.advance_time(149);
    assert!(fixture.take_operations().is_empty());
    fixture.advance_time(1);
    assert_eq!(
        fixture.exchange(Response::Watching { min_interval: ms(0) }).kind,
        OperationKind::Watch
    );

    fixture.engine.handle_event(BackendEvent::Changed { key: "k".into() });
    assert!(fixture.take_operations().is_empty());
    fixture.advance_time(40);
    assert_eq!(fixture.exchange(Response::NotFound).kind, OperationKind::Watch);
    assert!(!is_lost(&holder, fixture.now));
    assert!(fixture.exchange(Response::NotFound).kind.is_renewal());
    assert!(is_lost(&holder, fixture.now));
}

#[test]
fn try_lock_waits_for_a_starting_server_beyond_its_response_deadline() {
    let mut fixture = EngineFixture::new();
    let waiter = fixture.request(100, NO_WAIT);
    let acquire = fixture.take_operations();
    fixture.advance_time(1900);
    fixture.respond(
        &acquire,
        Response::Failed(BackendError::new(BackendErrorKind::Starting(ms(1200)), "injected")),
    );
    for _ in 0..2 {
        assert!(fixture.take_operations().is_empty());
        assert_eq!(fixture.try_start(&waiter), Ok(false));
        fixture.advance_time(600);
    }
    fixture.exchange(Response::Granted(GRANT));
    assert_eq!(fixture.try_start(&waiter), Ok(true));
}

#[test]
fn min_hold_is_confirmed_only_by_a_renewal_that_carried_it() {
    let mut fixture = EngineFixture::new();
    let waiter = fixture.request(1000, NO_DEADLINE);
    fixture.exchange(Response::Granted(GRANT));
    fixture.advance_time(400);
    let earlier_renewal = fixture.take_operations();
    fixture.reserve_min_hold(&waiter, fixture.now + ms(5000));
    let reservation = fixture.take_operations();
    fixture.respond(&earlier_renewal, Response::Done);
    assert_eq!(fixture.try_start(&waiter), Ok(false));
    fixture.respond(&reservation, Response::Done);
    assert_eq!(fixture.try_start(&waiter), Ok(true));
}

#[test]
fn min_hold_is_retained_only_if_the_body_started() {
    for has_started in [false, true] {
        let (mut fixture, holder) = EngineFixture::with_holder(1000);
        fixture.reserve_min_hold(&holder, fixture.now + ms(5000));
        fixture.exchange(Response::Done);
        if has_started {
            fixture.start_min_hold(&holder, fixture.now + ms(5000));
        }
        fixture.release(&holder, ReleaseReason::Aborted);
        let retention = ms(if has_started { 5000 } else { 0 });
        assert_eq!(
            fixture.take_operations()[0].kind,
            OperationKind::Release { retention, permit_count: has_started.into() }
        );
    }
}

#[test]
fn reader_that_arrived_after_the_entry_does_not_share_its_grant() {
    let mut fixture = EngineFixture::new();
    let early = fixture.request_as(Mode::Shared, 1000, NO_DEADLINE);
    let acquire = fixture.exchange(build_queued(10));
    let late = fixture.request_as(Mode::Shared, 1000, NO_DEADLINE);
    fixture.hand_off(&acquire, GRANT);
    assert_eq!((fixture.try_start(&early), fixture.try_start(&late)), (Ok(true), Ok(false)));
}

#[test]
fn job_that_arrived_after_the_entry_does_not_inherit_its_claim() {
    for is_claim_repeated in [false, true] {
        let mut fixture = EngineFixture::new();
        let early = fixture.request_job();
        let mut claim = fixture.take_operations();
        fixture.release(&early, ReleaseReason::Aborted);
        let late = fixture.request_job();
        if is_claim_repeated {
            fixture.respond(&claim, build_failure(BackendErrorKind::Interrupted));
            claim = fixture.take_operations();
        }
        fixture.respond(&claim, Response::Granted(GRANT));
        assert_eq!(fixture.try_start(&late), Ok(false));

        let batch = fixture.take_operations();
        let [rollback, new_claim] = &batch[..] else { panic!("{batch:?}") };
        assert_eq!(rollback.entry_id, claim[0].entry_id);
        assert_eq!(rollback.get_run_operation(), Some(RunOperation::Finish(RunEnd::default())));
        assert_ne!(new_claim.entry_id, claim[0].entry_id);
        fixture.engine.handle_responses(&batch, vec![Response::Done, Response::Granted(GRANT)]);
        assert_eq!(fixture.try_start(&late), Ok(true));
    }
}

#[test]
fn unanswered_merge_is_repeated_with_each_renewal() {
    let mut fixture = EngineFixture::new();
    let (readers, _unanswered) = fixture.start_merge();
    fixture.advance_time(900);
    let renewals = fixture.take_operations();
    fixture.respond(&renewals, Response::Done);
    assert!(readers.iter().all(|reader| !is_lost(reader, fixture.now + ms(1900))));
}

#[test]
fn renewal_without_the_merge_does_not_extend_merged_holders() {
    let mut fixture = EngineFixture::new();
    let (readers, mut renewal) = fixture.start_merge();
    let deadline = readers[0].get_deadline();
    if let OperationKind::Renew { merge, .. } = &mut renewal.kind {
        *merge = None;
    }
    fixture.respond(&[renewal], Response::Done);
    assert_eq!(readers[0].get_deadline(), deadline);
}

#[test]
fn expired_merge_source_revokes_only_its_own_holders() {
    let mut fixture = EngineFixture::new();
    let (readers, merge) = fixture.start_merge();
    fixture.advance_time(1850);
    fixture.respond(&[merge], Response::Done);
    assert!(is_lost(&readers[0], fixture.now) && !is_lost(&readers[3], fixture.now));
}

#[test]
fn merged_readers_that_have_left_do_not_raise_the_permit_count_without_limit() {
    let (mut fixture, mut max_permit_count) = (EngineFixture::new(), 0);
    let mut readers = Vec::new();
    for _ in 0..500 {
        fixture.advance_time(1);
        let reader = fixture.request_as(Mode::Shared, 30_000, NO_DEADLINE);
        for operation in fixture.take_operations() {
            if let OperationKind::Renew { merge: Some(merge), .. } = operation.kind {
                max_permit_count = merge.permit_count.max(max_permit_count);
            }
            let is_acquire = operation.kind.is_acquire();
            let response = if is_acquire { Response::Granted(GRANT) } else { Response::Done };
            fixture.respond(&[operation], response);
        }
        assert_eq!(fixture.try_start(&reader), Ok(true));
        readers.push(reader);
        // The first three stay, so the fourth has just been merged.
        if readers.len() > 4 {
            fixture.release(&readers.remove(3), ReleaseReason::Completed);
        }
    }
    assert!((2..100).contains(&max_permit_count), "{max_permit_count}");
}

#[test]
fn acquire_waits_for_a_resize_that_a_merge_has_deferred() {
    let (mut fixture, mode) = (EngineFixture::new(), Mode::Permits(5));
    let holders = [(); 4].map(|()| {
        fixture.advance_time(10);
        fixture.add_holder(mode, 30_000)
    });
    fixture.advance_time(10);
    fixture.request_as(mode, 30_000, NO_DEADLINE);
    let operations = fixture.take_operations();
    let (merge, acquire) = operations.split_at(1);
    fixture.respond(acquire, Response::Granted(GRANT));
    fixture.release(&holders[0], ReleaseReason::Aborted);
    fixture.advance_time(10);
    fixture.request_as(mode, 30_000, NO_WAIT);
    assert!(fixture.take_operations().iter().all(|operation| operation.kind.is_renewal()));
    fixture.respond(merge, Response::Done);
    let mut operations = fixture.take_operations().into_iter().map(|operation| operation.kind);
    assert!(operations.any(|kind| matches!(kind, OperationKind::Resize { .. })));
    assert!(operations.any(|kind| kind.is_acquire()));
}

#[test]
fn try_lock_behind_an_unanswered_release_is_unavailable() {
    let (mut fixture, holder) = EngineFixture::with_holder(30_000);
    fixture.release(&holder, ReleaseReason::Aborted);
    let release = fixture.take_operations();
    fixture.advance_time(500);
    let next = fixture.request(30_000, NO_WAIT);
    fixture.advance_time(1500);
    fixture.respond(&release, build_failure(BackendErrorKind::Unreachable));
    for _ in 0..5 {
        fixture.try_start(&next).unwrap();
        fixture.advance_time(100);
        fixture.take_operations();
    }
    assert_eq!(fixture.try_start(&next), Err(ErrorKind::Unavailable));
}

#[test]
fn permit_with_a_min_hold_stays_taken_in_a_shared_entry() {
    let mut fixture = EngineFixture::new();
    let [retaining, _other] =
        [(); 2].map(|()| fixture.request_as(Mode::Permits(2), 30_000, NO_DEADLINE));
    fixture.exchange(Response::Granted(Grant { permit_count: 2, ..GRANT }));
    assert_eq!(fixture.try_start(&retaining), Ok(true));
    fixture.start_min_hold(&retaining, fixture.now + ms(500));
    fixture.release(&retaining, ReleaseReason::Completed);
    assert!(fixture.take_operations().is_empty());
    fixture.advance_time(500);
    assert_matches!(
        fixture.take_operations()[0].kind,
        OperationKind::Resize { permit_count: 1, .. }
    );
}

#[test]
fn empty_engine_frees_its_memory() {
    let mut fixture = EngineFixture::new();
    let request_key = |index: usize| {
        fixture.key = index.to_string();
        fixture.request(1000, NO_DEADLINE)
    };
    let waiters: Vec<_> = (0..10_000).map(request_key).collect();
    waiters.iter().for_each(|waiter| fixture.release(waiter, ReleaseReason::Aborted));
    assert_eq!(fixture.engine.get_capacity(), 0);
    assert!(fixture.take_operations().is_empty());
}

#[test]
fn stalled_grant_leaves_its_lease_before_it_can_be_requeued() {
    let mut fixture = EngineFixture::new();
    let [stalled, running] =
        [(); 2].map(|()| fixture.request_as(Mode::Shared, 30_000, NO_DEADLINE));
    fixture.exchange(Response::Granted(GRANT));
    assert_eq!(fixture.try_start(&running), Ok(true));
    fixture.advance_time(1000);
    assert!(fixture.take_operations().is_empty());
    for _ in 0..2 {
        fixture.engine.handle_command(Command::Requeue(stalled.clone()));
    }
    assert_eq!(fixture.engine.count_waiters("k"), 1);
    fixture.exchange(Response::Granted(GRANT));
    [stalled, running].iter().for_each(|reader| fixture.release(reader, ReleaseReason::Completed));
    let releases = fixture.take_operations();
    fixture.respond(&releases, Response::Done);
    assert!(fixture.engine.is_empty());
}

#[test]
fn acquire_never_requests_the_lease_of_a_waiter_with_other_options() {
    let mut fixture = EngineFixture::new();
    let request = |fixture: &mut EngineFixture, lease_ms| {
        fixture.request_as(Mode::Permits(3), lease_ms, NO_DEADLINE)
    };
    let _unpolled = [(); 2].map(|()| request(&mut fixture, 30_000));
    let first = fixture.exchange(build_queued(10));
    // They miss this liveness check, so their grants are withdrawn early in the time slice.
    fixture.advance_time(1000);
    fixture.exchange(build_queued(10));
    fixture.advance_time(999);
    fixture.hand_off(&first, Grant { permit_count: 2, ..GRANT });
    let (long_lease, _short_lease) = (request(&mut fixture, 30_000), request(&mut fixture, 1000));
    let second = fixture.exchange(build_queued(20));
    fixture.advance_time(1);
    let operations = fixture.take_operations();
    assert_eq!(fixture.try_start(&long_lease), Ok(true));
    let acquire = operations.iter().find(|operation| operation.kind.is_acquire()).unwrap();
    assert_matches!(acquire.kind, OperationKind::Acquire { lease, .. } if lease == ms(1000));
    assert_ne!(acquire.entry_id, second.entry_id);
}
