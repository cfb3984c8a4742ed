//! The `metrics` feature.

use std::collections::BTreeMap;

use metrics_util::debugging::{DebugValue, DebuggingRecorder};

use fixtures::*;

const TEMPLATE: &str = "metered:{customer}";
const BODY_TIME: Duration = ms(50);

#[redis_lock(key = "metered:{customer}", max_wait_ms = 50)]
async fn serve_customer(customer: &str, loses_lock: bool) -> Result<(), LockError> {
    sleep(BODY_TIME).await;
    if loses_lock {
        let key = lock_core::current().unwrap().key().to_owned();
        Locks::ambient()?.force_release(key).await?;
        pending::<()>().await;
    }
    Ok(())
}

#[apply(on_memory_backend)]
async fn metrics_are_labelled_by_key_template(fixture: BackendFixture) {
    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install().unwrap();

    let calls = async {
        serve_customer("alice", false).await.unwrap();
        assert_fails(serve_customer("alice", true).await, Lost);
        let _guard = fixture.client.lock("metered:alice").await.unwrap();
        assert_fails(serve_customer("alice", false).await, Busy);
    };
    fixture.client.scope(calls).await;

    let (mut outcomes, mut histograms) = (BTreeMap::new(), BTreeMap::new());
    for (key, _, _, value) in snapshots.snapshot().into_vec() {
        let key = key.key();
        assert!(!format!("{key:?}").contains("alice"), "{key:?}");
        let label = |name| key.labels().find(|label| label.key() == name);
        if label("lock").unwrap().value() != TEMPLATE {
            continue;
        }
        match value {
            DebugValue::Counter(count) => {
                assert_eq!(key.name(), "lock_outcomes_total");
                outcomes.insert(label("outcome").unwrap().value().to_owned(), count);
            }
            DebugValue::Histogram(seconds) => {
                drop(histograms.insert(key.name().to_owned(), seconds))
            }
            DebugValue::Gauge(_) => panic!("{key:?}"),
        }
    }
    let expected = [("acquired", 2), ("busy", 1), ("lost", 1)];
    assert_eq!(outcomes, expected.map(|(name, count)| (name.to_owned(), count)).into());
    let is_long = |seconds: &&_| f64::from(**seconds) >= BODY_TIME.as_secs_f64();
    assert_eq!(histograms["lock_hold_seconds"].iter().filter(is_long).count(), 2);
    assert!(histograms["lock_wait_seconds"].len() >= 2);
}

#[test]
fn job_runs_and_last_success_are_recorded() {
    let (locks, recorder) = (Locks::in_memory(), DebuggingRecorder::new());
    let start_s = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    metrics::with_local_recorder(&recorder, || {
        for (tick, result) in [(1, Ok(())), (1, Ok(())), (2, Err(())), (3, Err(()))] {
            drop(locks.try_lock("job").label("job").tick(tick).run_blocking(|| result));
        }
    });

    let (mut run_counts, mut last_success_s) = (BTreeMap::new(), 0.0);
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        let last_label = key.key().labels().last().unwrap().value().to_owned();
        match (key.key().name(), value) {
            ("lock_job_runs_total", DebugValue::Counter(count)) => {
                run_counts.insert(last_label, count);
            }
            ("lock_job_last_success_timestamp_seconds", DebugValue::Gauge(seconds)) => {
                last_success_s = seconds.into();
            }
            _ => {}
        }
    }
    assert_eq!(run_counts, [("failed".into(), 2), ("succeeded".into(), 1)].into());
    assert!(start_s <= last_success_s, "{last_success_s}");
}
