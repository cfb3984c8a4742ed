//! The arguments of `run`, and the lock request that they describe.

use std::ffi::OsString;
use std::time::Duration;

use clap::ValueEnum;
use lock_core::{Guard, LockError, Locks, OnLost, Request};

use super::values::{
    parse_count, parse_duration, parse_loss_policy, parse_max_wait, parse_max_wait_millis,
    parse_millis, parse_seconds, parse_tick,
};

const INTEGER_DURATIONS: &str = "Durations as integers";

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    /// The lock key; multiple keys are acquired all or nothing
    #[arg(required = true, value_name = "KEY")]
    pub(crate) keys: Vec<String>,
    /// Run at most once in each period of this length, such as "1h" or "1d"
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, group = "schedule")]
    once_per: Option<Duration>,
    /// Run only if N is greater than the last recorded tick
    #[arg(long, value_name = "N", value_parser = parse_tick, group = "schedule")]
    #[arg(allow_negative_numbers = true)]
    tick: Option<u64>,
    /// Run again if the last run of this period or tick failed or was abandoned
    #[arg(long, requires = "schedule")]
    retry_failed: bool,
    /// Maximum time to wait for the lock, or "forever" [default: 0, which tries once]
    #[arg(long, value_name = "DURATION", value_parser = parse_max_wait)]
    max_wait: Option<Duration>,
    /// Lease duration, renewed automatically; bounds recovery from a crash [default: 30s, or
    /// --once-per if that is shorter]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, group = "lease")]
    expire: Option<Duration>,
    /// Minimum time to hold the lock, even if the command exits earlier
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    min_hold: Option<Duration>,
    /// Maximum time to hold the lock, after which it is treated as lost
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_hold: Option<Duration>,
    /// If the lock is lost: "cancel" kills the command, "finish" runs it to completion
    #[arg(long, value_name = "POLICY", default_value = "cancel", value_parser = parse_loss_policy)]
    pub(crate) on_lost: LossPolicy,
    /// If the lock is lost, delay between SIGTERM and SIGKILL, during which the command runs
    /// without the lock
    #[arg(long, value_name = "MS", default_value_t = 0, value_parser = parse_count)]
    pub(crate) grace_ms: u32,
    /// Acquire a shared (read) lock
    #[arg(long, conflicts_with = "permits")]
    shared: bool,
    /// Acquire one permit of a semaphore with N permits
    #[arg(long, value_name = "N", value_parser = parse_count)]
    permits: Option<u32>,
    /// If the lock is busy or the job has already run, print nothing and exit with 0
    #[arg(long)]
    pub(crate) skip_if_busy: bool,
    /// --max-wait in milliseconds
    #[arg(long, value_name = "MS", value_parser = parse_max_wait_millis)]
    #[arg(conflicts_with = "max_wait", help_heading = INTEGER_DURATIONS)]
    max_wait_ms: Option<Duration>,
    /// --expire in seconds
    #[arg(long, value_name = "S", value_parser = parse_seconds)]
    #[arg(group = "lease", help_heading = INTEGER_DURATIONS)]
    expire_s: Option<Duration>,
    /// --expire in milliseconds
    #[arg(long, value_name = "MS", value_parser = parse_millis)]
    #[arg(group = "lease", help_heading = INTEGER_DURATIONS)]
    expire_ms: Option<Duration>,
    /// --min-hold in seconds
    #[arg(long, value_name = "S", value_parser = parse_seconds)]
    #[arg(conflicts_with = "min_hold", help_heading = INTEGER_DURATIONS)]
    min_hold_s: Option<Duration>,
    /// --max-hold in seconds
    #[arg(long, value_name = "S", value_parser = parse_seconds)]
    #[arg(conflicts_with = "max_hold", help_heading = INTEGER_DURATIONS)]
    max_hold_s: Option<Duration>,
    /// The program and its arguments, executed without a shell
    #[arg(last = true, required = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(ValueEnum, Clone, Copy, PartialEq)]
pub(crate) enum LossPolicy {
    Cancel,
    Finish,
}

impl RunArgs {
    pub(crate) fn get_max_wait(&self) -> Duration {
        self.max_wait.or(self.max_wait_ms).unwrap_or_default()
    }

    pub(crate) fn get_max_hold(&self) -> Option<Duration> {
        self.max_hold.or(self.max_hold_s)
    }

    fn get_expire(&self) -> Option<Duration> {
        self.expire.or(self.expire_s).or(self.expire_ms)
    }

    /// Returns the lease if it was given, else the period, which caps the default lease.
    pub(crate) fn get_lease_limit(&self) -> Option<Duration> {
        self.get_expire().or(self.once_per)
    }

    pub(crate) async fn acquire_lock(&self, locks: &Locks) -> Result<Guard, LockError> {
        let request = self.build_request(locks);
        let job = match (self.once_per, self.tick) {
            (Some(period), _) => request.once_per(period),
            (None, Some(tick)) => request.tick(tick),
            (None, None) => return request.await,
        };
        if self.retry_failed { job.retry_failed().await } else { job.await }
    }

    fn build_request(&self, locks: &Locks) -> Request {
        let mut request = locks.lock_all(&self.keys).max_wait(self.get_max_wait());
        if let Some(lease) = self.get_expire() {
            request = request.expire(lease);
        }
        if let Some(min_hold) = self.min_hold.or(self.min_hold_s) {
            request = request.min_hold(min_hold);
        }
        if let Some(max_hold) = self.get_max_hold() {
            request = request.max_hold(max_hold);
        }
        if let Some(permits) = self.permits {
            request = request.permits(permits);
        }
        if self.shared {
            request = request.shared();
        }
        if self.on_lost == LossPolicy::Finish {
            request = request.on_lost(OnLost::Finish);
        }
        request
    }
}

#[derive(clap::Args)]
pub(crate) struct SuperviseArgs {
    #[arg(long)]
    pub(crate) grace_ms: u32,
    #[arg(last = true, required = true)]
    pub(crate) command: Vec<OsString>,
}
