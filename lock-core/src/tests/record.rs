//! The rules for delayed and repeated operations, on both the script and the reference.

use std::assert_matches;

use super::differential::ComparedServers;
use super::{build_identity, ms};
use crate::model::{BackendEvent, EntryMerge, Mode, Operation, OperationKind, Response};

impl ComparedServers {
    fn run_numbered(
        &mut self,
        sequence_number: u64,
        client_index: usize,
        kind: OperationKind,
    ) -> Response {
        self.elapsed_micros += 1000;
        let mut operation = Operation::new("k".into(), 1, kind);
        operation.metadata.sequence_number = sequence_number;
        self.execute(client_index, &[operation]).remove(0)
    }

    fn run(&mut self, client_index: usize, kind: OperationKind) -> Response {
        self.run_numbered(1, client_index, kind)
    }

    /// Returns the fencing token, if the lock is granted.
    fn acquire(&mut self, client_index: usize, mode: Mode, permit_count: u32) -> Option<u64> {
        match self.run(
            client_index,
            OperationKind::Acquire { mode, permit_count, lease: ms(5000), is_waiting: true },
        ) {
            Response::Granted(grant) => Some(grant.first_fencing_token),
            _ => None,
        }
    }

    fn acquire_at(&mut self, elapsed_ms: u64, client_index: usize) -> bool {
        self.elapsed_micros = elapsed_ms * 1000;
        self.acquire(client_index, Mode::Exclusive, 1).is_some()
    }
}

fn build_renewal(fencing_token: u64, min_hold_ms: u64, merge: Option<EntryMerge>) -> OperationKind {
    let fencing_token = Some(fencing_token);
    OperationKind::Renew { fencing_token, lease: ms(1000), min_hold: ms(min_hold_ms), merge }
}

#[test]
fn delayed_resize_does_not_overwrite_a_later_merge() {
    let mut servers = ComparedServers::new();
    let fencing_token = servers.acquire(0, Mode::Permits(3), 3).unwrap();
    let merge = Some(EntryMerge { source_id: 7, permit_count: 3 });
    servers.run_numbered(9, 0, build_renewal(fencing_token, 0, merge));
    servers.run_numbered(5, 0, OperationKind::Resize { fencing_token, permit_count: 1 });
    assert_eq!(servers.acquire(1, Mode::Permits(3), 1), None);
}

#[test]
fn delayed_renewal_does_not_shorten_a_min_hold() {
    let mut servers = ComparedServers::new();
    let fencing_token = servers.acquire(0, Mode::Exclusive, 1).unwrap();
    servers.run(0, build_renewal(fencing_token, 8000, None));
    servers.run(0, build_renewal(fencing_token, 0, None));
    assert!(!servers.acquire_at(7900, 1));
    assert!(servers.acquire_at(8100, 1));
}

#[test]
fn delayed_renewal_does_not_extend_a_retained_entry() {
    let mut servers = ComparedServers::new();
    let fencing_token = servers.acquire(0, Mode::Exclusive, 1).unwrap();
    servers.run(0, OperationKind::Release { retention: ms(200), permit_count: 1 });
    assert_matches!(servers.run(0, build_renewal(fencing_token, 0, None)), Response::NotFound);
    assert!(!servers.acquire_at(150, 1));
    assert!(servers.acquire_at(250, 1));
}

#[test]
fn renewal_rejects_an_entry_that_a_delayed_acquire_recreated() {
    let mut servers = ComparedServers::new();
    let fencing_token = servers.acquire(0, Mode::Exclusive, 1).unwrap();
    servers.run(0, OperationKind::ForceRelease { client_id: build_identity(0).id });
    assert!(servers.acquire(0, Mode::Exclusive, 1).is_some());
    assert_matches!(servers.run(0, build_renewal(fencing_token, 0, None)), Response::NotFound);
}

#[test]
fn handoff_grants_the_full_lease_only_to_a_subscribed_waiter_that_rechecked_recently() {
    for (is_subscribed, released_at_ms, is_direct) in
        [(true, 900, true), (true, 1100, false), (false, 900, false)]
    {
        let mut servers = ComparedServers::new();
        assert!(servers.acquire_at(0, 0) && !servers.acquire_at(10, 1));
        (servers.elapsed_micros, servers.is_subscribed) = (released_at_ms * 1000, is_subscribed);
        servers.run(0, OperationKind::RELEASE_NOW);
        assert_matches!(&servers.last_events[..], [(_, BackendEvent::Handoff { grant, .. })] if grant.is_some() == is_direct);
        assert!(!servers.acquire_at(1900, 2));
        assert_eq!(servers.acquire_at(2100, 2), !is_direct);
    }
}

#[test]
fn transient_waiters_do_not_extend_a_dead_holder() {
    let mut servers = ComparedServers::new();
    assert!(servers.acquire_at(0, 0));
    for elapsed_ms in (2..4990).step_by(20) {
        assert!(!servers.acquire_at(elapsed_ms, 1));
        servers.run(1, OperationKind::RELEASE_NOW);
    }
    assert!(servers.acquire_at(5005, 1));
}

#[test]
fn merge_does_not_restore_lost_permits() {
    let mut servers = ComparedServers::new();
    let fencing_token = servers.acquire(0, Mode::Permits(3), 1).unwrap();
    servers.acquire(1, Mode::Permits(3), 2).unwrap();
    let build_merge = |permit_count| {
        build_renewal(fencing_token, 0, Some(EntryMerge { source_id: 7, permit_count }))
    };
    // As a retry finds the entry after the first attempt has merged it.
    assert_matches!(servers.run_numbered(2, 0, build_merge(1)), Response::Done);
    assert_matches!(servers.run_numbered(3, 0, build_merge(2)), Response::NotFound);
}
