//! Creating clients and runtimes, and polling lock calls step by step.

use futures_util::future::BoxFuture;
use lock_core::Builder;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::*;

/// Returns a client builder for `deployment`, which is a quorum if it has several URLs.
pub fn create_builder(deployment: &Deployment) -> Builder {
    match deployment.urls().as_slice() {
        [url] => Locks::builder(url),
        urls => Builder::quorum(urls),
    }
}

pub fn create_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `future` on a new runtime, and panics if it does not complete.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let with_timeout = async { timeout(4 * TEST_TIMEOUT, future).await };
    create_runtime().block_on(with_timeout).expect("the test timed out")
}

/// Awaits `future`, and panics after [`TEST_TIMEOUT`].
pub async fn await_with_timeout<F: IntoFuture>(future: F) -> F::Output {
    timeout(TEST_TIMEOUT, future).await.expect("the future is still pending after TEST_TIMEOUT")
}

/// Polls `call` once, which enqueues it, and returns it. Panics unless it is pending.
#[track_caller]
pub fn poll_once<F>(call: F) -> BoxFuture<'static, F::Output>
where
    F: IntoFuture<IntoFuture: Send + 'static>,
{
    let mut call = call.into_future().boxed();
    assert!((&mut call).now_or_never().is_none(), "the call completed at its first poll");
    call
}

/// Polls `call` once, which fixes its queue position, and continues it in a new task.
#[track_caller]
pub fn poll_and_spawn<F>(call: F) -> JoinHandle<F::Output>
where
    F: IntoFuture<IntoFuture: Send + 'static, Output: Send + 'static>,
{
    tokio::spawn(poll_once(call))
}

/// Polls `call` until `condition` completes, and returns its output. Panics if `call` completes.
pub async fn poll_until<T>(
    call: &mut (impl Future<Output: std::fmt::Debug> + Unpin),
    condition: impl Future<Output = T>,
) -> T {
    tokio::select! {
        result = call => panic!("the call completed early: {result:?}"),
        output = condition => output,
    }
}

/// Returns the guard that a spawned request acquires.
pub async fn await_guard(waiter: JoinHandle<Result<Guard, LockError>>) -> Guard {
    await_with_timeout(waiter).await.unwrap().unwrap()
}

/// A body that returns its fencing token.
pub async fn get_current_fence() -> u64 {
    lock_core::current().unwrap().fence()
}

/// Runs a closure on drop.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
