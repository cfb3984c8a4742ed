//! Composition with other attributes, in both orders. `web` covers the route attributes.

use std::sync::Once;

use lock_core::{ErrorKind, Locks, holds, redis_lock};
use tracing::{Span, instrument};

use crate::support::{LockResult, run_in_memory, run_while_held};

/// The names of the current span's fields.
fn get_span_fields() -> Option<Vec<&'static str>> {
    let fields = Span::current().metadata()?.fields();
    Some(fields.iter().map(|field| field.name()).collect())
}

fn install_subscriber() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        tracing::subscriber::set_global_default(tracing_subscriber::registry()).unwrap();
    });
}

/// Not `Debug`, so recording it would not compile.
struct Secret;

#[tokio::test]
async fn instrument_keeps_fields_and_covers_wait_only_when_below() {
    #[instrument(skip(secret))]
    #[redis_lock(key = "{id}", fallback = |_| get_span_fields())]
    async fn above(id: u8, (secret,): (Secret,), _: Secret) -> Option<Vec<&'static str>> {
        let Secret = secret;
        get_span_fields().filter(|_| holds(7))
    }
    #[redis_lock(key = "{id}", fallback = |_| get_span_fields())]
    #[instrument(skip(secret))]
    async fn below(id: u8, (secret,): (Secret,), _: Secret) -> Option<Vec<&'static str>> {
        let Secret = secret;
        get_span_fields().filter(|_| holds(7))
    }
    install_subscriber();
    let id = Some(vec!["id"]);
    assert_eq!(run_in_memory(above(7, (Secret,), Secret)).await, id);
    assert_eq!(run_in_memory(below(7, (Secret,), Secret)).await, id);
    assert_eq!(run_while_held("7", above(7, (Secret,), Secret)).await, None);
    assert_eq!(run_while_held("7", below(7, (Secret,), Secret)).await, id);
}

#[tokio::test]
async fn instrument_below_records_partial_pattern_bindings() {
    #[redis_lock(key = "{id}")]
    #[tracing::instrument(skip(secret), err)]
    async fn run((id, secret, ..): (u8, Secret, Secret)) -> LockResult<Option<Vec<&'static str>>> {
        let Secret = secret;
        Ok(get_span_fields().filter(|_| holds(7)))
    }
    install_subscriber();
    let fields = run_in_memory(run((7, Secret, Secret))).await.unwrap();
    assert_eq!(fields, Some(vec!["id"]));
}

#[tokio::test]
async fn lower_of_stacked_locks_is_acquired_first() {
    #[redis_lock(key = "upper:{a}")]
    #[redis_lock(key = "lower:{b}:{c}")]
    async fn run((a, b, _): (u8, u8, String), c: String) -> LockResult<bool> {
        Ok(holds("upper:1") && holds("lower:2:3"))
    }
    let call = || run((1, 2, String::new()), "3".into());
    assert!(run_in_memory(call()).await.unwrap());

    let locks = Locks::in_memory();
    let _both = locks.lock_all(["upper:1", "lower:2:3"]).await.unwrap();
    let error = locks.scope(call()).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Busy, "lower:2:3"));
}

#[test]
fn tokio_main_works_in_either_attribute_order() {
    #[tokio::main(flavor = "current_thread")]
    #[redis_lock(key = "k", client = locks)]
    async fn above(locks: &Locks) -> LockResult<bool> {
        tokio::task::yield_now().await;
        Ok(holds("k"))
    }
    #[redis_lock(key = "k", client = locks)]
    #[tokio::main(flavor = "current_thread")]
    async fn below(locks: &Locks) -> LockResult<bool> {
        tokio::task::yield_now().await;
        Ok(holds("k"))
    }
    assert!(above(&Locks::in_memory()).unwrap());
    assert!(below(&Locks::in_memory()).unwrap());
}

#[tokio::test]
#[redis_lock(key = "k", client = Locks::in_memory())]
async fn tokio_test_works_above() -> LockResult {
    tokio::task::yield_now().await;
    assert!(holds("k"));
    Ok(())
}

#[redis_lock(key = "k", client = Locks::in_memory())]
#[tokio::test]
async fn tokio_test_works_below() -> LockResult {
    tokio::task::yield_now().await;
    assert!(holds("k"));
    Ok(())
}
