//! The `tracing` events.

use std::io::{self, Write};
use std::sync::{Mutex, Once};

use tracing::Level;

use fixtures::*;

/// All tests share the subscriber, so it collects only events for keys with this prefix.
const TRACED_KEY_PREFIX: &str = "traced-";

static EVENTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Collector;

impl Write for Collector {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        if text.contains(TRACED_KEY_PREFIX) {
            EVENTS.lock().unwrap().push(text.into());
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns a key whose events are collected. The subscriber is global, because the library's
/// background thread emits some events.
fn create_traced_key(name: &str) -> String {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| {
        let subscriber = tracing_subscriber::fmt().with_max_level(Level::DEBUG);
        subscriber.with_writer(|| Collector).init();
    });
    format!("{TRACED_KEY_PREFIX}{name}")
}

fn count_events(level: Level, message: &str, key: &str) -> usize {
    let parts = [level.as_str(), "lock_core", message, key];
    let matches = |event: &&String| parts.iter().all(|part| event.contains(part));
    EVENTS.lock().unwrap().iter().filter(matches).count()
}

#[apply(on_memory_backend)]
async fn acquire_and_busy_log_at_debug_and_release_logs_no_warning(fixture: BackendFixture) {
    let key = create_traced_key("ordinary");
    let guard = fixture.client.try_lock(&key).await.unwrap();
    assert_fails(fixture.client.try_lock(&key).await, Busy);
    guard.release().await.unwrap();
    assert_eq!(count_events(Level::DEBUG, "lock acquired", &key), 1);
    assert_eq!(count_events(Level::DEBUG, "lock busy", &key), 1);
    assert_eq!(count_events(Level::WARN, "", &key), 0);
}

#[apply(on_memory_backend)]
async fn loss_with_on_lost_finish_logs_one_warning(fixture: BackendFixture) {
    let key = create_traced_key("finishing");
    let body = async {
        fixture.force_release(&key).await;
        lock_core::current().unwrap().lost().await;
    };
    let request = fixture.client.lock(&key).on_lost(OnLost::Finish);
    request.run(body).await.unwrap();
    wait_until("the warning is logged", || count_events(Level::WARN, "lock lost", &key) > 0);
    assert_eq!(count_events(Level::WARN, "lock lost", &key), 1);
}

#[apply(with_proxy)]
async fn renewal_failure_and_loss_log_warnings(fixture: ProxyFixture) {
    let key = create_traced_key("disconnected");
    let guard = fixture.client.lock(&key).expire(SHORT_LEASE).await.unwrap();
    fixture.proxy.refuse_connections();
    await_with_timeout(guard.lost()).await;
    drop(guard);
    for message in ["lock renewal failed", "lock lost"] {
        wait_until(message, || count_events(Level::WARN, message, &key) > 0);
    }
}

#[apply(with_proxy)]
async fn waiting_through_outage_logs_one_warning(fixture: ProxyFixture) {
    let key = create_traced_key("waiting");
    let count_warnings = || count_events(Level::WARN, "waiting for Redis", &key);
    fixture.proxy.refuse_connections();
    let waiter = poll_and_spawn(fixture.client.lock(&key));
    wait_until("the warning is logged", || count_warnings() > 0);
    sleep(3 * OBSERVATION_PERIOD).await;
    fixture.proxy.restore();
    let _guard = await_guard(waiter).await;
    assert_eq!(count_warnings(), 1);
}

#[apply(with_proxy)]
async fn repeated_renewal_failure_logs_one_warning(fixture: ProxyFixture) {
    let key = create_traced_key("rejected");
    let guard = fixture.client.lock(&key).expire(SHORT_LEASE).await.unwrap();
    fixture.execute(&["ACL", "SETUSER", "default", "-pexpire"]);
    await_with_timeout(guard.lost()).await;
    assert_eq!(count_events(Level::WARN, "lock renewal failed", &key), 1);
}

#[apply(with_proxy)]
async fn denied_release_logs_a_warning(fixture: ProxyFixture) {
    let key = create_traced_key("unreleased");
    let guard = fixture.client.lock(&key).await.unwrap();
    fixture.execute(&["ACL", "SETUSER", "default", "-del"]);
    guard.release().await.unwrap();
    assert_eq!(count_events(Level::WARN, "lock release failed", &key), 1);
}

#[test]
fn invalid_key_response_logs_no_error() {
    use axum::response::IntoResponse;
    let key = create_traced_key(&"x".repeat(5000));
    let error = assert_fails(Locks::in_memory().lock(&key).acquire_blocking(), Invalid);
    let truncated_key = error.key().to_owned();
    assert_eq!(error.into_response().status(), 400);
    assert_eq!(count_events(Level::ERROR, "", &truncated_key), 0);
}
