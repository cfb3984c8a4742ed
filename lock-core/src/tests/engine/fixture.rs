//! Drives an engine by hand, on one key and a manual clock.

use super::*;

pub(super) struct EngineFixture {
    pub(super) engine: Engine,
    pub(super) now: Timestamp,
    pub(super) key: String,
    pub(super) next_id: u64,
}

impl EngineFixture {
    pub(super) fn new() -> EngineFixture {
        EngineFixture::with_watch_support(false)
    }

    pub(super) fn with_watch_support(supports_watch: bool) -> EngineFixture {
        let process = build_identity(0).process;
        let config = EngineConfig {
            response_timeout: RESPONSE_TIMEOUT,
            waiter_ttl: Some(WAITER_TTL),
            supports_watch,
            process,
        };
        let mut fixture = EngineFixture {
            engine: Engine::new(config),
            now: Timestamp::MIN,
            key: "k".into(),
            next_id: 0,
        };
        fixture.advance_time(1);
        fixture
    }

    pub(super) fn with_holder(lease_ms: u32) -> (EngineFixture, Arc<Acquisition>) {
        let mut fixture = EngineFixture::new();
        let holder = fixture.add_holder(Mode::Exclusive, lease_ms);
        (fixture, holder)
    }

    pub(super) fn add_holder(&mut self, mode: Mode, lease_ms: u32) -> Arc<Acquisition> {
        let holder = self.request_as(mode, lease_ms, NO_DEADLINE);
        self.exchange(Response::Granted(GRANT));
        assert_eq!(self.try_start(&holder), Ok(true));
        holder
    }

    pub(super) fn advance_time(&mut self, millis: u64) {
        self.now = self.now + ms(millis);
        self.engine.set_time(self.now);
    }

    pub(super) fn request(&mut self, lease_ms: u32, wait_deadline: Timestamp) -> Arc<Acquisition> {
        self.request_as(Mode::Exclusive, lease_ms, wait_deadline)
    }

    pub(super) fn request_as(
        &mut self,
        mode: Mode,
        lease_ms: u32,
        wait_deadline: Timestamp,
    ) -> Arc<Acquisition> {
        let options =
            LockOptions { mode, lease_ms, requires_dedicated_entry: false, extension: None };
        self.request_with(options, wait_deadline)
    }

    pub(super) fn request_job(&mut self) -> Arc<Acquisition> {
        let claim =
            RunOperation::Claim { schedule: JobSchedule::Period(ms(1000)), retry_failed: false };
        let options = LockOptions {
            mode: Mode::Exclusive,
            lease_ms: 1000,
            requires_dedicated_entry: true,
            extension: Some(Arc::new(Extension { identity: None, run: Some(claim) })),
        };
        self.request_with(options, NO_WAIT)
    }

    fn request_with(&mut self, options: LockOptions, wait_deadline: Timestamp) -> Arc<Acquisition> {
        self.next_id += 1;
        let acquisition = Acquisition::new(AcquisitionRequest {
            id: self.next_id,
            key: self.key.as_str().into(),
            options,
            wait_deadline,
            response_deadline: wait_deadline.max(self.now + RESPONSE_TIMEOUT),
            missed_grant_count: 0,
            parent: None,
        });
        self.engine.handle_command(Command::Acquire(acquisition.clone()));
        acquisition
    }

    pub(super) fn take_operations(&mut self) -> Vec<Operation> {
        let mut operations = Vec::new();
        self.engine.poll_operations(&mut operations);
        operations
    }

    pub(super) fn respond(&mut self, batch: &[Operation], response: Response) {
        self.engine.handle_responses(batch, vec![response; batch.len()]);
    }

    /// Expects exactly one operation, and responds to it.
    pub(super) fn exchange(&mut self, response: Response) -> Operation {
        let mut batch = self.take_operations();
        assert_eq!(batch.len(), 1, "{batch:?}");
        self.respond(&batch, response);
        batch.remove(0)
    }

    pub(super) fn hand_off(&mut self, Operation { key, entry_id, .. }: &Operation, grant: Grant) {
        self.engine.handle_event(BackendEvent::Handoff {
            key: key.clone(),
            entry_id: *entry_id,
            grant: Some(grant),
        });
    }

    pub(super) fn try_start(&mut self, acquisition: &Acquisition) -> Result<bool, ErrorKind> {
        match acquisition.poll_grant(Waker::noop(), self.now) {
            Poll::Ready(GrantStatus::Failed(error)) => Err(error.kind()),
            _ => Ok(acquisition.start(self.now, NO_DEADLINE)),
        }
    }

    pub(super) fn release(&mut self, acquisition: &Arc<Acquisition>, reason: ReleaseReason) {
        let acquisition = acquisition.clone();
        self.engine.handle_command(Command::Release {
            acquisition,
            reason,
            response_deadline: NO_DEADLINE,
        });
    }

    pub(super) fn release_with_responses<const N: usize>(
        &mut self,
        holder: &Arc<Acquisition>,
        responses: [Response; N],
    ) -> Poll<Result<(), LossReason>> {
        self.release(holder, ReleaseReason::Completed);
        for response in responses {
            assert_eq!(holder.poll_release(Waker::noop()), Poll::Pending);
            self.exchange(response);
        }
        holder.poll_release(Waker::noop())
    }

    pub(super) fn reserve_min_hold(&mut self, acquisition: &Arc<Acquisition>, until: Timestamp) {
        let acquisition = acquisition.clone();
        self.engine.handle_command(Command::ReserveMinHold {
            acquisition,
            until,
            response_deadline: NO_DEADLINE,
        });
    }

    pub(super) fn start_min_hold(&mut self, acquisition: &Arc<Acquisition>, until: Timestamp) {
        let (acquisition, min_hold_deadline) = (acquisition.clone(), Some(until));
        self.engine.handle_command(Command::StartHoldTimers { acquisition, min_hold_deadline });
    }

    /// Four readers with separate entries, acquired 50 ms apart. Returns the renewal that merges two.
    pub(super) fn start_merge(&mut self) -> ([Arc<Acquisition>; 4], Operation) {
        let readers = [(); 4].map(|()| {
            self.advance_time(50);
            self.add_holder(Mode::Shared, 2000)
        });
        let deadlines = readers.each_ref().map(|reader| reader.get_deadline());
        self.request_as(Mode::Shared, 2000, NO_DEADLINE);
        let merge = self.take_operations().remove(0);
        assert_matches!(merge.kind, OperationKind::Renew { merge: Some(merge), .. } if merge.permit_count == 2);
        assert_eq!(readers.each_ref().map(|reader| reader.get_deadline()), deadlines);
        (readers, merge)
    }
}
