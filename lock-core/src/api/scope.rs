//! The locked bodies and client scopes that enclose the running code.
//!
//! A frame is on the stack only while its future is being polled. So siblings in one task do not
//! see each other's frames, as they would with a task-local.

use std::cell::RefCell;
use std::fmt::Display;
use std::sync::Arc;

use tokio::task;

use crate::client::Client;
use crate::engine::Acquisition;
use crate::{Lease, Locks};

pub(crate) enum Frame {
    Client(Locks),
    Body(Lease),
}

thread_local! {
    static FRAMES: RefCell<Vec<(Option<task::Id>, Frame)>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn enter_frame<R>(frame: Frame, run: impl FnOnce() -> R) -> R {
    struct PopOnDrop;
    impl Drop for PopOnDrop {
        fn drop(&mut self) {
            drop(FRAMES.with_borrow_mut(Vec::pop));
        }
    }
    // A body may be dropped with the other thread-locals of an exiting thread.
    let entered = FRAMES.try_with(|frames| frames.borrow_mut().push((task::try_id(), frame)));
    let _pop_on_drop = entered.map(|()| PopOnDrop);
    run()
}

/// Searches from the innermost frame outwards.
fn find_in_frames<R>(select: impl Fn(&Frame) -> Option<R>) -> Option<R> {
    let search = |frames: &RefCell<Vec<(_, Frame)>>| {
        let frames = frames.borrow();
        // A body can run other tasks inside its own poll, with `block_on` or a `LocalSet`.
        let own_frames = frames.iter().rev().take_while(|(task, _)| *task == task::try_id());
        own_frames.map(|(_, frame)| frame).find_map(select)
    };
    FRAMES.try_with(search).ok()?
}

fn find_in_bodies<R>(select: impl Fn(&Lease) -> Option<R>) -> Option<R> {
    find_in_frames(|frame| match frame {
        Frame::Body(lease) => select(lease),
        Frame::Client(_) => None,
    })
}

pub(crate) fn find_client() -> Option<Locks> {
    find_in_frames(|frame| match frame {
        Frame::Client(locks) => Some(locks.clone()),
        Frame::Body(lease) => Some(lease.get_locks().clone()),
    })
}

pub(crate) fn find_parent(client: &Client, key: &str) -> Option<Arc<Acquisition>> {
    find_in_bodies(|lease| {
        let is_same_client = std::ptr::eq(lease.get_locks().get_client(), client);
        lease.find_acquisition(key).filter(|_| is_same_client).cloned()
    })
}

/// The lease of the innermost locked body, or `None` outside one. A spawned task is outside.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
/// # let locks = lock_core::Locks::in_memory();
/// let fence = locks.lock("ledger").run(async { lock_core::current().map(|lease| lease.fence()) });
/// assert!(fence.await?.is_some());
/// assert!(lock_core::current().is_none());
/// # Ok(()) }
/// ```
pub fn current() -> Option<Lease> {
    find_in_bodies(|lease| Some(lease.clone()))
}

/// Whether some enclosing body holds `key` and has not lost it: for asserting that code runs
/// under the lock that it needs.
///
/// ```
/// # let locks = lock_core::Locks::in_memory();
/// locks.lock("ledger").run_blocking(|| assert!(lock_core::holds("ledger")))?;
/// # Ok::<(), lock_core::LockError>(())
/// ```
pub fn holds(key: impl Display) -> bool {
    let key = key.to_string();
    find_in_bodies(|lease| lease.find_acquisition(&key).filter(|_| !lease.is_lost()).map(drop))
        .is_some()
}
