//! A predefined fallback for work that only one replica needs to do.

use crate::{ErrorKind, LockError};

/// A `fallback` for [`redis_lock`](crate::redis_lock) that treats a busy lock as success.
///
/// [`Busy`](ErrorKind::Busy) becomes `Ok(())` or `Ok(None)`, whichever the function returns.
///
/// ```
/// use lock_core::{LockError, Locks, redis_lock, skip_if_busy};
///
/// #[redis_lock(key = "sweep", client = locks, fallback = skip_if_busy)]
/// fn sweep(locks: &Locks) -> Result<Option<u32>, LockError> {
///     Ok(Some(12))
/// }
///
/// let locks = Locks::in_memory();
/// assert_eq!(sweep(&locks)?, Some(12));
/// let _held = locks.lock("sweep").acquire_blocking()?;
/// assert_eq!(sweep(&locks)?, None);
/// # Ok::<(), LockError>(())
/// ```
///
/// # Errors
///
/// Every other kind of error is returned, so an outage is never mistaken for a run on another replica.
pub fn skip_if_busy<T: Skippable, E: From<LockError>>(error: LockError) -> Result<T, E> {
    match error.kind() {
        ErrorKind::Busy => Ok(T::SKIPPED),
        _ => Err(error.into()),
    }
}

/// A type with a value that represents a skipped call.
#[diagnostic::on_unimplemented(
    message = "`skip_if_busy` has no `{Self}` to return for a skipped call",
    label = "return `Result<(), E>` or `Result<Option<{Self}>, E>`, or write your own fallback"
)]
pub trait Skippable {
    const SKIPPED: Self;
}

#[diagnostic::do_not_recommend]
impl Skippable for () {
    const SKIPPED: Self = ();
}

#[diagnostic::do_not_recommend]
impl<T> Skippable for Option<T> {
    const SKIPPED: Self = None;
}
