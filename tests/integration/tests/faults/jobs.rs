//! A `once_per` job on three processes with shifted timers, through restarts and a crash.
//!
//! A loaded machine can stall every process for a whole period. So the processes log each call in
//! Redis's clock, and a period may lack a run only if the log shows that no call could have run.

use std::collections::BTreeSet;
use std::ops::Range;

use fixtures::*;
use lock_test_support::Process;

const PERIOD_COUNT: usize = 25;
const PERIOD_MS: u64 = 1000;
/// Short enough to expire within the period of a killed run.
const LEASE_MS: u64 = 300;
/// The first timer fires just before a boundary, and so waits for the next period.
const TIMER_OFFSETS_MS: [u64; 3] = [970, 400, 750];
const SCENARIO_TIMEOUT: Duration = Duration::from_mins(3);

#[derive(Clone, Copy, Debug, PartialEq)]
enum CallResult {
    Succeeded,
    Lost,
    Killed,
    Skipped,
    LockHeld,
    /// The call may have claimed a period.
    Indeterminate,
}

#[derive(Debug)]
struct Call {
    pid: u32,
    start_ms: u64,
    end_ms: u64,
    result: CallResult,
    /// Seconds since the epoch. `None` unless the call started a run.
    period: Option<u64>,
}

impl Call {
    fn parse(line: &str) -> Self {
        let [pid, start_ms, end_ms, result, period] = line.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("expected 5 fields in {line:?}");
        };
        let result = match result {
            "succeeded" => CallResult::Succeeded,
            "lost" => CallResult::Lost,
            "killed" => CallResult::Killed,
            "skipped" => CallResult::Skipped,
            "busy" => CallResult::LockHeld,
            "indeterminate" => CallResult::Indeterminate,
            _ => panic!("unknown result in {line:?}"),
        };
        Self {
            pid: pid.parse().unwrap(),
            start_ms: start_ms.parse().unwrap(),
            end_ms: end_ms.parse().unwrap(),
            result,
            period: Some(period.parse().unwrap()).filter(|&period| period != 0),
        }
    }

    fn is_within(&self, period: u64) -> bool {
        self.start_ms / PERIOD_MS == period && self.end_ms / PERIOD_MS == period
    }

    /// Whether this call may have held the lock at any time in `interval_ms`.
    fn may_hold_lock(&self, interval_ms: Range<u64>) -> bool {
        let delay_ms = match self.result {
            CallResult::Skipped | CallResult::LockHeld => return false,
            CallResult::Succeeded => 0,
            CallResult::Lost | CallResult::Killed => LEASE_MS,
            CallResult::Indeterminate => LEASE_MS + RESPONSE_TIMEOUT.as_millis() as u64,
        };
        self.start_ms <= interval_ms.end && interval_ms.start <= self.end_ms + delay_ms + 1
    }
}

/// Returns the calls within `period` that started no run although the lock was certainly free.
fn find_rejected_calls(calls: &[Call], period: u64) -> impl Iterator<Item = &Call> {
    calls.iter().filter(move |call| {
        call.is_within(period)
            && matches!(call.result, CallResult::Skipped | CallResult::LockHeld)
            && !calls.iter().any(|other| match other.result {
                CallResult::Indeterminate => other.may_hold_lock(period * PERIOD_MS..call.end_ms),
                _ => other.may_hold_lock(call.start_ms..call.end_ms),
            })
    })
}

fn find_runs(calls: &[Call], period: u64) -> Vec<&Call> {
    calls.iter().filter(|call| call.period == Some(period)).collect()
}

struct Service {
    replicas: Vec<Process>,
    server: Server,
    retry_failed: bool,
    started_at: Instant,
}

impl Service {
    fn start(retry_failed: bool) -> Self {
        let (server, started_at) = (Server::start(), Instant::now());
        let mut service = Self { replicas: Vec::new(), server, retry_failed, started_at };
        service.replicas = (0..3).map(|index| service.spawn_replica(index)).collect();
        service
    }

    fn spawn_replica(&self, index: usize) -> Process {
        Process::spawn(create_command("lock-test-replica", &[]).args([
            self.server.url(),
            TIMER_OFFSETS_MS[index].to_string(),
            LEASE_MS.to_string(),
            self.retry_failed.to_string(),
        ]))
    }

    fn stop_replica(&mut self, index: usize) {
        let replica = &mut self.replicas[index];
        self.server.query::<()>(&["SET", &format!("stop:{}", replica.pid()), ""]);
        wait_until("the replica exits", || replica.try_wait().is_some());
        assert!(replica.try_wait().unwrap().success());
    }

    /// Sends SIGKILL to the next run, replaces its process, and returns its period.
    fn kill_next_run(&mut self) -> u64 {
        self.server.query::<()>(&["SET", "block", ""]);
        wait_until("a run is blocked", || self.server.has_key("blocked"));
        let blocked: String = self.server.query(&["GET", "blocked"]);
        let fields: Vec<u64> = blocked.split(' ').map(|field| field.parse().unwrap()).collect();
        let [pid, start_ms, period] = fields[..] else { panic!("{blocked:?}") };
        let index = self.replicas.iter().position(|it| u64::from(it.pid()) == pid).unwrap();
        self.replicas[index].kill();

        let (seconds, micros): (u64, u64) = self.server.query(&["TIME"]);
        let call = format!("{pid} {start_ms} {} killed {period}", seconds * 1000 + micros / 1000);
        self.server.query::<()>(&["RPUSH", "calls", &call]);
        self.server.query::<()>(&["DEL", "blocked"]);
        self.replicas[index] = self.spawn_replica(index);
        period
    }

    fn read_calls(&self) -> Vec<Call> {
        let lines: Vec<String> = self.server.query(&["LRANGE", "calls", "0", "-1"]);
        let mut calls: Vec<Call> = lines.iter().map(|line| Call::parse(line)).collect();
        calls.sort_by_key(|call| call.start_ms);
        calls
    }

    fn list_run_periods(&self) -> BTreeSet<u64> {
        self.read_calls().iter().filter_map(|call| call.period).collect()
    }

    /// Waits until `count` more periods have a run.
    fn wait_for_runs(&self, count: usize) {
        let expected = self.list_run_periods().len() + count;
        while self.list_run_periods().len() < expected {
            assert!(self.started_at.elapsed() < SCENARIO_TIMEOUT, "{:#?}", self.read_calls());
            std::thread::sleep(ms(100));
        }
    }
}

/// Kills runs until `is_conclusive` accepts the period of one, and returns the log and that period.
fn run_scenario(retry_failed: bool, is_conclusive: fn(&[Call], u64) -> bool) -> (Vec<Call>, u64) {
    let mut service = Service::start(retry_failed);
    service.wait_for_runs(3);
    for index in 0..3 {
        service.stop_replica(index);
        service.wait_for_runs(2);
        service.replicas[index] = service.spawn_replica(index);
        service.wait_for_runs(1);
    }
    let killed_period = loop {
        let period = service.kill_next_run();
        service.wait_for_runs(2);
        if is_conclusive(&service.read_calls(), period) {
            break period;
        }
    };
    service.wait_for_runs(PERIOD_COUNT.saturating_sub(service.list_run_periods().len()));
    (0..3).for_each(|index| service.stop_replica(index));

    let calls = service.read_calls();
    assert_one_run_per_period(&calls, retry_failed);
    (calls, killed_period)
}

fn assert_one_run_per_period(calls: &[Call], retry_failed: bool) {
    let consumes_period = |run: &Call| !retry_failed || run.result == CallResult::Succeeded;
    let last_end_ms = calls.iter().map(|call| call.end_ms).max().unwrap();
    for period in calls[0].start_ms / PERIOD_MS..=last_end_ms / PERIOD_MS {
        let runs = find_runs(calls, period);
        let consuming_runs: Vec<_> = runs.iter().filter(|run| consumes_period(run)).collect();
        assert!(consuming_runs.len() <= 1, "period {period} ran twice: {runs:#?}");
        // A lost run may have recorded its success.
        if consuming_runs.is_empty() && runs.iter().all(|run| run.result != CallResult::Lost) {
            let rejected: Vec<_> = find_rejected_calls(calls, period).collect();
            assert!(rejected.is_empty(), "period {period} was missed: {rejected:#?}");
        }
    }
    for (call, period) in calls.iter().filter_map(|call| Some((call, call.period?))) {
        let call_periods = call.start_ms / PERIOD_MS..=call.end_ms / PERIOD_MS;
        assert!(call_periods.contains(&period), "ran outside its period: {call:?}");
    }
}

#[test]
fn job_runs_once_in_each_period_through_restarts_and_a_kill() {
    let (calls, killed_period) = run_scenario(false, |calls, period| {
        find_runs(calls, period).len() > 1 || find_rejected_calls(calls, period).next().is_some()
    });
    let runs = find_runs(&calls, killed_period);
    assert_matches!(runs[..], [Call { result: CallResult::Killed, .. }]);
}

#[test]
fn retry_failed_repeats_the_period_of_a_killed_run() {
    let (calls, killed_period) = run_scenario(true, |calls, period| {
        find_runs(calls, period).iter().any(|run| run.result == CallResult::Succeeded)
    });
    let runs = find_runs(&calls, killed_period);
    let find_pid = |result| runs.iter().find(|run| run.result == result).unwrap().pid;
    assert_ne!(find_pid(CallResult::Killed), find_pid(CallResult::Succeeded));
}
