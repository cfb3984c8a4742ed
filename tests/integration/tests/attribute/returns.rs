//! Return types, and the conversion of a `LockError` into each.

use std::error::Error;
use std::fmt::{Debug, Display};
use std::io;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use lock_core::{ErrorKind, LockError, Locks, redis_lock, skip_if_busy};
use lock_test_support::wait_until;

use crate::support::{
    LockResult, assert_fails, has_lock, run_in_memory, run_while_held, start_redis,
};

/// Generates a test that a function returning `$ty` runs only when the lock is free, and that its
/// result satisfies `$busy` when the lock is held.
macro_rules! test_return_type {
    ($test:ident: $ty:ty = $value:expr, $(fallback = $fallback:expr,)? |$result:pat_param| $busy:expr) => {
        #[tokio::test]
        async fn $test() {
            #[redis_lock(key = "k", max_wait_ms = 10 $(, fallback = $fallback)?)]
            async fn run(run_count: &mut u32) -> $ty {
                *run_count += 1;
                $value
            }
            let mut run_count = 0;
            let _ = run_in_memory(run(&mut run_count)).await;
            let $result = run_while_held("k", run(&mut run_count)).await;
            assert!($busy);
            assert_eq!(run_count, 1);
        }
    };
}

#[derive(Debug, PartialEq)]
struct ShopError(ErrorKind);

impl From<LockError> for ShopError {
    fn from(error: LockError) -> Self {
        Self(error.kind())
    }
}

type Shop<T> = Result<T, ShopError>;
type UnitAlias = ();

const BUSY: ShopError = ShopError(ErrorKind::Busy);

test_return_type!(result_alias_converts_error: Shop<u8> = Ok(1), |result| result == Err(BUSY));
test_return_type!(anyhow_converts_error: anyhow::Result<u8> = Ok("1".parse()?),
    |result| result.unwrap_err().is::<LockError>());
test_return_type!(boxed_error_converts_error: Result<u8, Box<dyn Error>> = Ok("1".parse()?),
    |result| result.unwrap_err().is::<LockError>());
test_return_type!(io_error_converts_error: io::Result<()> = Ok(()),
    |result| result.unwrap_err().kind() == io::ErrorKind::ResourceBusy);
test_return_type!(trait_object_is_coerced: Shop<Box<dyn Debug>> = Ok(Box::new(1)),
    |result| result.unwrap_err() == BUSY);
test_return_type!(impl_trait_nests_in_result: Shop<(impl Display + use<>, Vec<impl Debug + use<>>)> = Ok((1, vec!["a"])),
    |result| result.err() == Some(BUSY));
test_return_type!(unit_alias_skips_body: UnitAlias = {}, |()| true);
test_return_type!(fallback_supports_any_type: Option<ErrorKind> = None,
    fallback = |error| Some(error.kind()), |result| result == Some(ErrorKind::Busy));
test_return_type!(fallback_supports_bare_impl_trait: impl Display + use<> = "ran",
    fallback = |_| "skipped", |result| result.to_string() == "skipped");
test_return_type!(fallback_result_is_coerced: Box<dyn Display> = Box::new(1),
    fallback = |error| Box::new(error.key().to_owned()), |result| result.to_string() == "k");
test_return_type!(fallback_overrides_conversion: Shop<u8> = Ok(1),
    fallback = |_| Ok(0), |result| result == Ok(0));
test_return_type!(skip_if_busy_returns_unit: Shop<()> = Err(BUSY), fallback = skip_if_busy, |result| result == Ok(()));
test_return_type!(skip_if_busy_returns_none: Shop<Option<u8>> = Ok(Some(1)),
    fallback = skip_if_busy, |result| result == Ok(None));

#[test]
fn skip_if_busy_propagates_other_errors() {
    for kind in [ErrorKind::Unavailable, ErrorKind::Invalid, ErrorKind::Lost] {
        let result: Shop<()> = skip_if_busy(LockError::new(kind, "k", "cause"));
        assert_eq!(result, Err(ShopError(kind)));
    }
}

#[tokio::test]
async fn fallback_can_capture_arguments() {
    #[redis_lock(key = "k", fallback = move |_| format!("{name} {id}"))]
    async fn copied(name: &str, id: u8) -> String {
        name.repeat(id.into())
    }
    #[redis_lock(key = "k", fallback = { let name = name.clone(); move |_| name })]
    async fn cloned(name: String) -> String {
        name + "!"
    }
    #[redis_lock(key = "k", fallback = on_error)]
    async fn given(on_error: impl FnOnce(LockError) -> u8) -> u8 {
        1
    }
    assert_eq!(run_while_held("k", given(|_| 2)).await, 2);
    assert_eq!(run_while_held("k", copied("ann", 2)).await, "ann 2");
    assert_eq!(run_while_held("k", cloned("ann".into())).await, "ann");
    assert_eq!(run_in_memory(cloned("ann".into())).await, "ann!");
}

#[tokio::test]
async fn diverging_function_accepts_diverging_fallback() {
    fn panic_with_kind(error: LockError) -> ! {
        std::panic::panic_any(error.kind())
    }
    #[redis_lock(key = "k", fallback = panic_with_kind)]
    async fn lead() -> ! {
        std::future::pending().await
    }
    let call = AssertUnwindSafe(run_while_held("k", async { lead().await }));
    let Err(panic): Result<(), _> = call.catch_unwind().await else {
        panic!("it returned");
    };
    assert_eq!(panic.downcast_ref(), Some(&ErrorKind::Busy));
}

#[tokio::test]
async fn every_exit_path_preserves_result_and_releases_lock() {
    #[redis_lock(key = "k", client = locks)]
    async fn exit_by(locks: &Locks, exit_path: &str) -> LockResult<u8> {
        match exit_path {
            "return" => return Ok(1),
            "?" => Err(LockError::new(ErrorKind::Invalid, "", "body failure"))?,
            _ => {}
        }
        panic!("body failure")
    }
    let (server, locks) = start_redis().await;
    assert_eq!(exit_by(&locks, "return").await.unwrap(), 1);
    assert!(!has_lock(&server, "k"));
    assert_fails(exit_by(&locks, "?").await, ErrorKind::Invalid);
    assert!(!has_lock(&server, "k"));
    let panic = AssertUnwindSafe(exit_by(&locks, "panic")).catch_unwind().await;
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"body failure"));
    wait_until("the lock is free", || !has_lock(&server, "k"));
}
