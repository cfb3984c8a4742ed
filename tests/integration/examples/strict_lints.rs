//! Annotated functions of each kind, under strict lints. The attribute must neither add nor
//! suppress a warning: each `expect` fails the lint check if its lint stops firing.

#![forbid(unused_braces, unused_parens)]
#![deny(
    clippy::pedantic,
    clippy::absolute_paths,
    clippy::allow_attributes,
    clippy::allow_attributes_without_reason,
    clippy::as_conversions,
    clippy::default_numeric_fallback,
    clippy::expect_used,
    clippy::future_not_send,
    clippy::let_underscore_must_use,
    clippy::let_underscore_untyped,
    clippy::panic,
    clippy::semicolon_outside_block,
    clippy::shadow_reuse,
    clippy::shadow_same,
    clippy::shadow_unrelated,
    clippy::unreachable,
    clippy::unseparated_literal_suffix,
    clippy::unwrap_used,
    let_underscore_drop,
    missing_docs,
    trivial_casts,
    unfulfilled_lint_expectations,
    unused,
    unused_qualifications,
    unused_results
)]
#![expect(clippy::missing_errors_doc, reason = "every error is a LockError")]

use std::convert::Infallible;
use std::fmt::Display;
use std::future::ready;
use std::time::Duration;
use std::{io, process};

use lock_core::{LockError, Locks, redis_lock, skip_if_busy};

/// An argument to destructure.
pub struct Order {
    /// Used in key templates.
    pub id: u64,
    /// Left unbound.
    pub note: String,
}

/// An empty body.
#[redis_lock(key = "empty")]
pub async fn empty() {}

/// All options together, with a one-line body.
#[redis_lock(
    key = ["a:{id}", "b:{id:>04}", id],
    max_wait_ms = 5 * 1000,
    expire_s = 10,
    min_hold_s = 1,
    max_hold_s = id,
    on_lost = "finish",
    shared,
    client = locks,
    fallback = skip_if_busy,
)]
#[rustfmt::skip]
pub async fn options(locks: &Locks, id: u64) -> Result<Option<u8>, LockError> { Ok(None) }

/// Each kind of pattern.
#[redis_lock(key = "order:{id}:{left}")]
pub async fn patterns(
    _: String,
    _early: String,
    Order { id, .. }: Order,
    (left, mut right): (u8, String),
    _late: String,
) -> Result<String, LockError> {
    right.push('!');
    Ok(right)
}

/// An item and an import at the top of the body.
#[redis_lock(keys = &names, permits = 2)]
pub async fn items(names: Vec<String>) -> Result<impl Display, LockError> {
    use std::cmp::max;
    const MIN_COUNT: usize = 1;
    Ok(max(names.len(), MIN_COUNT))
}

/// A body that loops indefinitely.
#[redis_lock(key = "endless")]
pub async fn endless() -> Result<(), LockError> {
    loop {
        ready(()).await;
    }
}

/// A function that never returns.
#[redis_lock(key = "never", fallback = |_| process::abort())]
pub async fn never() -> ! {
    process::abort()
}

/// A synchronous function that diverges through an alias of `!`.
#[redis_lock(key = "never", fallback = |_| process::abort())]
#[must_use]
pub fn never_blocking() -> Infallible {
    process::abort()
}

/// A synchronous function.
#[redis_lock(key = "blocking:{id}", fallback = |_| 0)]
#[must_use]
pub fn blocking(id: u64) -> u64 {
    id + 1
}

/// A synchronous function that returns a future.
#[redis_lock(key = "future:{id}")]
pub fn future(id: u64) -> impl Future<Output = Result<u8, LockError>> + Send + 'static {
    Box::pin(async move { Ok(1) })
}

/// A trait with a locked default method.
#[async_trait::async_trait]
pub trait Store: Sync {
    /// Uses its arguments only in the key.
    #[redis_lock(key = "store:{sku}:{shelf}")]
    async fn count(&self, sku: String, (shelf, _): (u8, u8)) -> Result<u8, LockError> {
        Ok(0)
    }
}

#[expect(dead_code, reason = "nothing calls it")]
#[redis_lock(key = "dead")]
async fn dead() {}

/// An unused argument.
#[expect(unused_variables, reason = "neither the key nor the body names it")]
#[redis_lock(key = "unused")]
pub async fn unused_argument(unused: String) {}

/// The same, with the expectation on the parameter.
#[redis_lock(key = "unused")]
pub async fn expected_unused(#[expect(unused_variables, reason = "as above")] unused: u8) {}

/// An unnecessary `mut`.
#[expect(unused_mut, reason = "it is only read")]
#[redis_lock(key = "unused")]
pub async fn unused_mut(mut count: u8) -> Result<u8, LockError> {
    Ok(count)
}

/// A call that is never awaited, under an inner attribute.
#[redis_lock(key = "inner")]
pub async fn inner_attribute() {
    #![expect(unused_must_use, reason = "the future is dropped")]
    empty();
}

/// A needless `return`.
#[expect(clippy::needless_return, reason = "it is the last statement")]
#[redis_lock(key = "return")]
pub async fn needless_return(count: u8) -> Result<u8, LockError> {
    return Ok(count);
}

/// The same, in a synchronous function.
#[expect(clippy::needless_return, reason = "it is the last statement")]
#[redis_lock(key = "return")]
pub fn needless_return_blocking(count: u8) -> Result<u8, LockError> {
    return Ok(count);
}

/// A needless `?`, after another statement.
#[expect(clippy::needless_question_mark, reason = "the error is not converted")]
#[redis_lock(key = "question")]
pub async fn needless_question_mark() -> Result<u8, LockError> {
    empty().await;
    Ok(needless_return(1).await?)
}

/// The same, in a synchronous function.
#[expect(clippy::needless_question_mark, reason = "the error is not converted")]
#[redis_lock(key = "question")]
pub fn needless_question_mark_blocking() -> Result<u8, LockError> {
    Ok(needless_return_blocking(1)?)
}

/// A job, with a duration in each form.
#[redis_lock(key = "job", once_per = "1h", max_hold = limit, retry_failed)]
pub async fn periodic_job(limit: Duration) -> Result<u8, LockError> {
    needless_return(1).await
}

/// A synchronous job that returns `()`.
#[redis_lock(key = "job", tick = fire_time)]
pub fn ticked_job(fire_time: i64) {}

/// A `?` that converts the error.
#[redis_lock(key = "question")]
pub async fn converting_question_mark() -> Result<u8, io::Error> {
    Ok(needless_return(1).await?)
}
