//! One replica of a service with a job: `lock-test-replica URL OFFSET_MS LEASE_MS RETRY_FAILED`.
//!
//! Its timer fires `OFFSET_MS` after each second and calls a job with a period of 1 s. It
//! communicates with the test through these Redis keys, and all times are Redis's, in ms:
//!
//! - `calls`: receives `<pid> <start> <end> <result> <period>` for each call.
//! - `block`: the run that deletes it writes `<pid> <start> <period>` to `blocked`, and never ends.
//! - `stop:<pid>`: makes the process exit between two calls.

use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{env, process, thread};

use lock_core::{ErrorKind, Guard, Locks, RunOutcome, RunSchedule};
use redis::{Connection, TypedCommands};

const PERIOD: Duration = Duration::from_secs(1);

fn main() {
    let [url, offset_ms, lease_ms, retry_failed] = &env::args().skip(1).collect::<Vec<_>>()[..]
    else {
        panic!("expected URL OFFSET_MS LEASE_MS RETRY_FAILED");
    };
    let [offset, lease] =
        [offset_ms, lease_ms].map(|ms| Duration::from_millis(ms.parse().unwrap()));
    let locks = Locks::builder(url).connect_lazy().unwrap();
    let mut connection = redis::Client::open(&**url).unwrap().get_connection().unwrap();
    let pid = process::id();
    while !connection.exists(format!("stop:{pid}")).unwrap() {
        let phase = (UNIX_EPOCH.elapsed().unwrap() - offset).subsec_nanos();
        thread::sleep(PERIOD - Duration::new(0, phase));

        let mut request = locks.try_lock("job").expire(lease).once_per(PERIOD);
        if retry_failed.parse().unwrap() {
            request = request.retry_failed();
        }
        let start_ms = read_server_time_ms(&mut connection);
        let (result, period) = match request.acquire_blocking() {
            Ok(guard) => run_job(&locks, guard, &mut connection, start_ms),
            Err(error) if error.is_already_run() => ("skipped", 0),
            Err(error) if error.kind() == ErrorKind::Busy => ("busy", 0),
            Err(error) => {
                assert_ne!(error.kind(), ErrorKind::Invalid, "{error}");
                ("indeterminate", 0)
            }
        };
        let end_ms = read_server_time_ms(&mut connection);
        connection.rpush("calls", format!("{pid} {start_ms} {end_ms} {result} {period}")).unwrap();
    }
}

/// Returns the result and the claimed period, in seconds since the epoch.
fn run_job(
    locks: &Locks,
    guard: Guard,
    connection: &mut Connection,
    start_ms: u64,
) -> (&'static str, u64) {
    let run = pollster::block_on(locks.fetch_last_run("job")).ok().flatten();
    // After a stall longer than the lease, the record may describe another run.
    let own_run = run.filter(|run| run.pid == process::id() && run.outcome == RunOutcome::Running);
    let Some(RunSchedule::Period { start, .. }) = own_run.map(|run| run.schedule) else {
        return ("indeterminate", 0);
    };
    let period = start.duration_since(UNIX_EPOCH).unwrap().as_secs();
    if connection.del("block").unwrap() == 1 {
        connection.set("blocked", format!("{} {start_ms} {period}", process::id())).unwrap();
        loop {
            thread::park();
        }
    }
    // A release that is confirmed within the lease has recorded the success.
    let lease_deadline = Instant::now() + guard.lease().time_left();
    let is_recorded = guard.release_blocking().is_ok() && Instant::now() < lease_deadline;
    (if is_recorded { "succeeded" } else { "lost" }, period)
}

fn read_server_time_ms(connection: &mut Connection) -> u64 {
    let (seconds, micros): (u64, u64) = redis::cmd("TIME").query(connection).unwrap();
    seconds * 1000 + micros / 1000
}
