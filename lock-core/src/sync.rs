//! The synchronization primitives that the client and the engine share between threads.
//!
//! `tests/interleavings.rs` compiles those modules against shuttle's primitives instead.

use std::sync::PoisonError;
pub(crate) use std::sync::atomic::{AtomicU64, AtomicUsize};
pub(crate) use std::sync::{Mutex, MutexGuard};

/// Ignores poisoning: guards are dropped while a panic unwinds, and must still release.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
