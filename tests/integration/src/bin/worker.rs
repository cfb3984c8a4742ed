//! A child process for tests to suspend and kill: `lock-test-worker TASK [NAME[=VALUE]]...`.
//!
//! It prints one line per step, then `ok` or the error. By default it uses the client that the
//! environment selects, and the key `k`.

use std::alloc::System;
use std::collections::HashMap;
use std::future::{pending, ready};
use std::panic::resume_unwind;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use std::{process, thread};

use cap::Cap;
use fork::Fork;
use futures_util::FutureExt;
use lock_core::{Guard, LockError, Locks, redis_lock};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tracing::Level;

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

type Options<'a> = HashMap<&'a str, &'a str>;

fn main() {
    let args: Vec<String> = std::env::args().collect();
    let options: Options =
        (args[2..].iter()).map(|arg| arg.split_once('=').unwrap_or((arg, ""))).collect();
    let result = match args[1].as_str() {
        "hold" => create_runtime().block_on(hold_lock(&options)),
        "select-client" => create_runtime().block_on(select_client(&options)),
        "cancel-waiters" => create_runtime().block_on(print_heap_sizes(cancel_waiter)),
        "abort-bodies" => create_runtime().block_on(print_heap_sizes(abort_body)),
        "no-drivers" => Builder::new_current_thread().build().unwrap().block_on(run_cycles()),
        "switch-runtimes" => use_across_runtimes(),
        "replace-waker" => replace_waker(),
        "call-from-subscriber" => call_from_subscriber(),
        "exit-after-panic" => create_runtime().block_on(exit_after_panic(&options)),
        "exit-after-cancel" => create_runtime().block_on(exit_after_cancel(&options)),
        "fork" => lock_in_forked_child(&options),
        "clock" => print_wall_clock(),
        task => panic!("unknown task: {task}"),
    };
    match result {
        Ok(()) => println!("ok"),
        Err(error) => println!("{:?}: {error}", error.kind()),
    }
}

fn create_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Acquires the lock and holds it for `body_time` milliseconds, or indefinitely.
async fn hold_lock(options: &Options<'_>) -> Result<(), LockError> {
    let get_number = |name| options.get(name).map(|text| text.parse::<u32>().unwrap());
    let get_duration = |name| get_number(name).map(|ms| Duration::from_millis(ms.into()));

    let mut request = Locks::ambient()?.lock("k");
    if options.contains_key("shared") {
        request = request.shared();
    }
    if let Some(permits) = get_number("permits") {
        request = request.permits(permits);
    }
    if let Some(max_wait) = get_duration("max_wait") {
        request = request.max_wait(max_wait);
    }
    if let Some(lease) = get_duration("expire") {
        request = request.expire(lease);
    }
    if let Some(min_hold) = get_duration("min_hold") {
        request = request.min_hold(min_hold);
    }
    let body = async {
        // Printed from another task, so the line implies that this poll has returned.
        tokio::spawn(async { println!("entered") });
        tokio::time::sleep(get_duration("body_time").unwrap_or(Duration::MAX)).await;
        println!("finished");
    };
    request.run(body).await
}

async fn run_cycles() -> Result<(), LockError> {
    for _ in 0..300 {
        Locks::ambient()?.try_lock("k").run(async {}).await?;
    }
    Ok(())
}

/// `min_hold` leaves a key whose prefix identifies the client that was used.
#[redis_lock(key = "k", min_hold_s = 600)]
async fn leave_marker() -> Result<(), LockError> {
    Ok(())
}

#[redis_lock(key = "k", min_hold_s = 600, client = locks)]
async fn leave_marker_with(locks: Locks) -> Result<(), LockError> {
    Ok(())
}

/// Calls a locked function with clients from the `global`, `scope` and `client` URL options.
async fn select_client(options: &Options<'_>) -> Result<(), LockError> {
    let client = |name| {
        let url = options.get(name);
        url.map(|url| Locks::builder(url).connect_lazy().unwrap())
    };
    for global in ["global", "second_global"].into_iter().filter_map(client) {
        global.set_global()?;
    }
    let call = async {
        match client("client") {
            Some(locks) => leave_marker_with(locks).await,
            None => leave_marker().await,
        }
    };
    match client("scope") {
        Some(locks) => locks.scope(call).await,
        None => call.await,
    }
}

#[redis_lock(key = "{name}")]
async fn lock_briefly(name: usize) -> Result<(), LockError> {
    Ok(())
}

/// Uses the global client while the runtime that created it is idle, and after it is dropped.
fn use_across_runtimes() -> Result<(), LockError> {
    let first = create_runtime();
    first.block_on(async {
        let locks = lock_core::Builder::from_env()?.connect().await?;
        locks.set_global()?;
        lock_briefly(1).await
    })?;
    create_runtime().block_on(lock_briefly(2))?;
    drop(first);
    create_runtime().block_on(lock_briefly(3))
}

/// Runs `operation` on 1,000 distinct keys per round, and prints the heap size after each round.
async fn print_heap_sizes(
    operation: impl AsyncFn(&Locks, &str, usize) -> Result<(), LockError>,
) -> Result<(), LockError> {
    let locks = Locks::ambient()?;
    for round in 0..3 {
        for index in 0..1_000 {
            operation(&locks, &format!("{round}:{index:0>500}"), index).await?;
        }
        // Completes after the releases that were started before it.
        locks.lock("barrier").run(async {}).await?;
        println!("{}", ALLOCATOR.allocated());
    }
    Ok(())
}

/// Holds `key`, cancels a waiter, then releases or drops the guard.
async fn cancel_waiter(locks: &Locks, key: &str, index: usize) -> Result<(), LockError> {
    let guard = locks.lock(key).await?;
    tokio::select! {
        biased;
        _ = locks.lock(key) => panic!("the lock has two holders"),
        () = async {} => {}
    }
    if index.is_multiple_of(2) {
        guard.release().await?;
    }
    Ok(())
}

/// Runs a body under `key` that returns, is cancelled or panics.
async fn abort_body(locks: &Locks, key: &str, index: usize) -> Result<(), LockError> {
    let guard = locks.lock(key).await?;
    match index % 3 {
        0 => guard.run(async {}).await?,
        1 => assert!(guard.run(pending::<()>()).now_or_never().is_none()),
        _ => {
            let call = guard.run(ready(()).map(|()| -> u8 { resume_unwind(Box::new(())) }));
            assert!(tokio::spawn(call).await.is_err_and(|error| error.is_panic()));
        }
    }
    Ok(())
}

/// Prints the wall clock, in seconds.
fn print_wall_clock() -> Result<(), LockError> {
    println!("{}", std::time::UNIX_EPOCH.elapsed().unwrap().as_secs());
    Ok(())
}

/// Polls a waiter with a waker that owns the awaited lock's guard, then with another waker.
fn replace_waker() -> Result<(), LockError> {
    struct GuardOwner {
        _guard: Mutex<Guard>,
    }
    #[expect(clippy::manual_noop_waker, reason = "the waker must own the guard")]
    impl Wake for GuardOwner {
        fn wake(self: Arc<Self>) {}
    }

    let locks = Locks::in_memory();
    let owner = GuardOwner { _guard: Mutex::new(locks.lock("k").acquire_blocking()?) };
    let mut waiter = pin!(locks.lock("k").into_future());
    let waker = Waker::from(Arc::new(owner));
    assert!(waiter.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    println!("replacing waker");
    pollster::block_on(waiter)?.release_blocking()
}

/// Causes a renewal failure, whose warning goes to a subscriber that calls into the same client.
fn call_from_subscriber() -> Result<(), LockError> {
    let locks = Locks::in_memory();
    let (sender, receiver) = mpsc::channel();
    let (subscriber_client, is_first_event) = (locks.clone(), AtomicBool::new(true));
    let create_writer = move || {
        if is_first_event.swap(false, Ordering::SeqCst) {
            println!("calling client");
            drop(subscriber_client.try_lock("other").into_future().now_or_never());
            sender.send(()).unwrap();
        }
        std::io::sink()
    };
    tracing_subscriber::fmt().with_max_level(Level::WARN).with_writer(create_writer).init();

    locks.lock("k").run_blocking(|| {
        locks.simulate_outage(true)?;
        // A `min_hold` longer than the lease needs an immediate renewal, started by this thread.
        let mut call = pin!(locks.lock("k").min_hold(Duration::from_mins(10)).into_future());
        assert!(call.as_mut().now_or_never().is_none());
        receiver.recv().unwrap();
        locks.simulate_outage(false)
    })?
}

/// Runs a body that panics, which unwinds through `main`.
async fn exit_after_panic(options: &Options<'_>) -> Result<(), LockError> {
    let body = async {
        println!("entered");
        resume_unwind(Box::new(()))
    };
    Locks::ambient()?.lock(options["key"]).run(body).await
}

/// Cancels a running body, and returns to `main`.
async fn exit_after_cancel(options: &Options<'_>) -> Result<(), LockError> {
    let entered = Notify::new();
    let body = async {
        println!("entered");
        entered.notify_one();
        pending().await
    };
    tokio::select! {
        result = Locks::ambient()?.lock(options["key"]).run(body) => result,
        () = entered.notified() => Ok(()),
    }
}

/// Forks while holding a lock. The child prints the result of one call on a new or the inherited
/// client, and then the parent releases its lock.
fn lock_in_forked_child(options: &Options<'_>) -> Result<(), LockError> {
    const CHILD_TIMEOUT: Duration = Duration::from_secs(10);
    let connect = || lock_core::Builder::from_env()?.connect_blocking();
    let inherited_client = connect()?;
    let guard = inherited_client.lock("parent").acquire_blocking()?;
    if let Fork::Parent(child_pid) = fork::fork().expect("fork failed") {
        fork::waitpid(child_pid).expect("waitpid failed");
        return guard.release_blocking();
    }

    // The test can kill only the parent, so a hung child must exit by itself.
    thread::spawn(|| {
        thread::sleep(CHILD_TIMEOUT);
        println!("child: timed out after {CHILD_TIMEOUT:?}");
        process::exit(1);
    });
    let client = if options.contains_key("new_client") { connect() } else { Ok(inherited_client) };
    match client.and_then(|locks| locks.lock("child").run_blocking(|| ())) {
        Ok(()) => println!("child: ok"),
        Err(error) => println!("child: {:?}: {error}", error.kind()),
    }
    process::exit(0)
}
