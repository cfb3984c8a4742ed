//! `once_per`, `tick`, `retry_failed` and the run record.

use std::thread;

use fixtures::*;
use lock_core::{RunInfo, RunOutcome, RunSchedule};

/// The next boundary of this period is months away for nearly every test run.
const LONG_PERIOD: Duration = Duration::from_hours(366 * 24);

#[track_caller]
fn assert_already_run<T>(result: Result<T, LockError>) {
    let error = assert_fails(result, Busy);
    assert!(error.is_already_run(), "{error}");
}

async fn fetch_run(fixture: &BackendFixture, key: &str) -> RunInfo {
    fixture.other_client.fetch_last_run(key).await.unwrap().unwrap()
}

async fn wait_for_outcome(fixture: &BackendFixture, key: &str, expected: RunOutcome) {
    wait_until_async("the outcome is recorded", async || {
        fetch_run(fixture, key).await.outcome == expected
    })
    .await;
}

#[apply(on_queue_backends)]
async fn concurrent_calls_run_once_per_period(fixture: BackendFixture) {
    let tracker = ConcurrencyTracker::default();
    let calls = [&fixture.client, &fixture.other_client].repeat(8).into_iter().map(|locks| {
        tokio::spawn(locks.lock("k").once_per(LONG_PERIOD).run(tracker.run_briefly()))
    });
    let results = try_join_all(calls).await.unwrap();
    assert_eq!(tracker.entry_count(), 1);
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 1);
    results.into_iter().filter(Result::is_err).for_each(assert_already_run);
    fixture.wait_until_empty().await;

    let run = fetch_run(&fixture, "k").await;
    assert_eq!((run.outcome, run.pid), (RunOutcome::Succeeded, std::process::id()));
    assert!(matches!(run.schedule, RunSchedule::Period { length: LONG_PERIOD, .. }));
    assert!(Some(run.started_at) <= run.ended_at && run.ended_at == run.last_success_at);
    assert!(!run.is_overdue);
}

#[apply(on_queue_backends)]
async fn job_is_overdue_after_a_missed_period_and_runs_again(fixture: BackendFixture) {
    let request = || fixture.client.try_lock("k").once_per(secs(1));
    request().run(async {}).await.unwrap();
    wait_until_async("the job is overdue", async || fetch_run(&fixture, "k").await.is_overdue)
        .await;
    request().run(async {}).await.unwrap();
}

#[apply(on_queue_backends)]
async fn only_a_higher_tick_runs(fixture: BackendFixture) {
    let run_tick = |tick| fixture.client.try_lock("k").tick(tick).run(async {});
    for (tick, is_new) in [(5, true), (5, false), (4, false), (40, true), (9, false)] {
        match run_tick(tick).await {
            result if is_new => result.unwrap(),
            result => assert_already_run(result),
        }
    }
    run_tick(u64::MAX - 1).await.unwrap();
    run_tick(u64::MAX).await.unwrap();
    assert_eq!(fetch_run(&fixture, "k").await.schedule, RunSchedule::Tick(u64::MAX));
}

#[apply(on_queue_backends)]
async fn failed_run_is_repeated_only_with_retry_failed(fixture: BackendFixture) {
    let request = |tick| fixture.client.try_lock("k").tick(tick);
    request(1).run(async {}).await.unwrap();
    let last_success_at = fetch_run(&fixture, "k").await.last_success_at;
    assert_eq!(request(2).run(async { Err::<(), _>(7) }).await.unwrap(), Err(7));
    let run = fetch_run(&fixture, "k").await;
    assert_eq!((run.outcome, run.last_success_at), (RunOutcome::Failed, last_success_at));

    assert_already_run(request(2).run(fail_if_run()).await);
    request(2).retry_failed().run(async {}).await.unwrap();
    assert_already_run(request(2).retry_failed().run(fail_if_run()).await);
}

#[apply(on_queue_backends)]
async fn panic_fails_a_run_and_cancellation_abandons_it(fixture: BackendFixture) {
    let request = |key| fixture.client.try_lock(key).tick(1);
    let panics = async { std::panic::resume_unwind(Box::new(())) as () };
    assert!(tokio::spawn(request("panicked").run(panics)).await.is_err());
    wait_for_outcome(&fixture, "panicked", RunOutcome::Failed).await;

    let tracker = ConcurrencyTracker::default();
    let cancelled = tokio::spawn(request("cancelled").run(tracker.run_for(LONG_LEASE)));
    tracker.wait_for_entry().await;
    assert_eq!(fetch_run(&fixture, "cancelled").await.outcome, RunOutcome::Running);
    let retry = fixture.other_client.try_lock("cancelled").tick(1).retry_failed();
    assert_fails(retry.run(fail_if_run()).await, Busy);
    cancelled.abort();
    wait_for_outcome(&fixture, "cancelled", RunOutcome::Abandoned).await;
    assert_already_run(request("cancelled").run(fail_if_run()).await);
}

#[apply(on_queue_backends)]
async fn job_and_plain_lock_exclude_each_other(fixture: BackendFixture) {
    let guard = fixture.other_client.lock("k").await.unwrap();
    let skipped = fixture.client.try_lock("k").tick(1).run(fail_if_run()).await;
    assert!(!assert_fails(skipped, Busy).is_already_run());
    assert_eq!(fixture.client.fetch_last_run("k").await.unwrap(), None);

    let tracker = ConcurrencyTracker::default();
    let job = poll_and_spawn(fixture.client.lock("k").tick(1).run(tracker.run_for(LONG_LEASE)));
    wait_for_waiters(&fixture.other_client, "k", 1).await;
    guard.release().await.unwrap();
    tracker.wait_for_entry().await;
    fixture.assert_held("k").await;
    assert_eq!(fetch_run(&fixture, "k").await.outcome, RunOutcome::Running);
    job.abort();
}

#[apply(on_queue_backends)]
async fn runs_are_listed_and_reset(fixture: BackendFixture) {
    let run_job = |key| fixture.client.try_lock(key).tick(1).run(async {});
    for key in ["a:{x}", "a:*", "a:}\n", "b"] {
        run_job(key).await.unwrap();
    }
    let list_keys = async |prefix| {
        Vec::from_iter(fixture.client.list_runs(prefix).await.unwrap().into_iter().map(|it| it.key))
    };
    assert_eq!(list_keys("a:").await, ["a:*", "a:{x}", "a:}\n"]);
    assert_eq!(list_keys("a:*").await, ["a:*"]);
    assert!(fixture.client.list("").await.unwrap().is_empty());

    assert!(fixture.other_client.reset_run("b").await.unwrap());
    assert!(!fixture.other_client.reset_run("b").await.unwrap());
    run_job("b").await.unwrap();
}

#[apply(on_queue_backends)]
async fn blocking_job_runs_once(fixture: BackendFixture) {
    let run_job = move || fixture.client.try_lock("k").tick(1).run_blocking(|| 7);
    let (first, second) =
        tokio::task::spawn_blocking(move || (run_job(), run_job())).await.unwrap();
    assert_eq!(first.unwrap(), 7);
    assert_already_run(second);
}

#[apply(on_queue_backends)]
async fn invalid_job_records_nothing(fixture: BackendFixture) {
    let locks = &fixture.client;
    let requests = [
        (locks.try_lock("k").once_per(Duration::from_millis(999)), "999ms"),
        (locks.try_lock("k").once_per(Duration::MAX), "once_per"),
        (locks.try_lock("k").shared().tick(1), "exclusive"),
        (locks.lock_all(["k", "other"]).tick(1), "one key"),
        (locks.try_lock("k").identity("x".repeat(5000)).tick(1), "identity"),
    ];
    for (request, cause) in requests {
        assert_contains(assert_fails(request.run(fail_if_run()).await, Invalid), cause);
    }
    assert_eq!(locks.list_runs("").await.unwrap(), []);
    assert!(fixture.list_stored_keys().is_empty());
}

#[apply(on_queueless_backends)]
async fn quorum_rejects_jobs(fixture: BackendFixture) {
    let result = fixture.client.try_lock("k").tick(1).run(fail_if_run()).await;
    assert_contains(assert_fails(result, Invalid), "a quorum does not support once_per");
    assert_fails(fixture.client.list_runs("").await, Invalid);
}

#[test]
fn run_record_has_the_documented_format_and_a_skipped_call_is_one_request() {
    let server = Server::start();
    let locks = Locks::builder(server.url()).connect_blocking().unwrap();
    let run_job = || locks.try_lock("k").tick(7).run_blocking(|| ());
    run_job().unwrap();
    let mut connection = server.connect().unwrap();
    let run_keys: Vec<Vec<u8>> = server.query(&["KEYS", "lock:?run{*}k"]);
    assert!(run_keys.len() == 1 && run_keys[0].starts_with(b"lock:\xffrun"), "{run_keys:?}");
    let mut query = |command| redis::cmd(command).arg(&run_keys[0]).query(&mut connection).unwrap();
    let record: String = redis::from_redis_value(query("GET")).unwrap();
    let fields: Vec<_> = record.split(['\n', ' ']).collect();
    assert_eq!(
        [fields[0], fields[2], fields[3], fields[6], fields[8]],
        ["redis-lock-run/1", "S", "T00000000000000000007", "-", &std::process::id().to_string()]
    );
    let ttl_s: u64 = redis::from_redis_value(query("TTL")).unwrap();
    assert_eq!(ttl_s.div_ceil(86_400), 400);

    let count_script_calls = || server.count_calls("evalsha") + server.count_calls("eval");
    let initial_count = count_script_calls();
    assert_already_run(run_job());
    thread::sleep(OBSERVATION_PERIOD);
    assert_eq!(count_script_calls(), initial_count + 1);
}
