//! An application's tokio runtime, on which a busy client sends requests without a thread switch.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use tokio::runtime::{Handle, Id};

use super::BackgroundRuntime;

/// Only a panic reveals that a runtime has no I/O driver. So there is no attempt where a panic aborts
/// the process, and none after the first has failed.
static IS_USABLE: AtomicBool = AtomicBool::new(cfg!(panic = "unwind"));

pub(crate) struct ApplicationRuntime {
    pub(crate) id: Id,
    handle: Handle,
    background: BackgroundRuntime,
}

impl ApplicationRuntime {
    pub(crate) fn find_current_handle() -> Option<Handle> {
        Handle::try_current().ok().filter(|_| IS_USABLE.load(Relaxed))
    }

    pub(crate) fn new(handle: Handle) -> ApplicationRuntime {
        ApplicationRuntime { id: handle.id(), handle, background: BackgroundRuntime::get() }
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.handle.spawn(task);
    }

    /// Runs `open`, which must use no timer, so that the socket that it opens belongs to this runtime.
    /// Returns `None` if the runtime has ended or has no I/O driver.
    pub(crate) async fn open_socket<T: Send + 'static>(
        &self,
        open: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        // Dropping the handle cancels `open`.
        let (task, result) = std::panic::AssertUnwindSafe(open).catch_unwind().remote_handle();
        self.handle.spawn(task).await.ok()?;
        result.await.inspect_err(|_| IS_USABLE.store(false, Relaxed)).ok()
    }

    /// The timers and tasks that `poll` creates belong to the background runtime, since this one may
    /// have no time driver, a paused clock or a shorter life.
    pub(crate) fn run_in_background_context<R>(&self, poll: impl FnOnce() -> R) -> R {
        let _context = self.background.0.enter();
        poll()
    }
}
