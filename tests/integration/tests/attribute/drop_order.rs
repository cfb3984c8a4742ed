//! Everything that a body owns is dropped under the lock, in the same order as without the
//! attribute. This file is compiled in editions 2021 and 2024, which drop temporaries differently.

#![expect(clippy::too_many_arguments, reason = "the tests check their drop order")]

use std::cell::{Cell, RefCell};
use std::future::{Future, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Poll;
use std::time::Duration;

use lock_core::{LockError, Locks, redis_lock};
use lock_test_support::{Server, wait_until};

struct DropLog {
    server: Server,
    locks: Locks,
    /// The name of each dropped value, and whether Redis stored the lock at that time.
    drops: RefCell<Vec<(&'static str, bool)>>,
    is_parked: Cell<bool>,
}

struct DropProbe<'a>(&'static str, &'a DropLog);

impl Drop for DropProbe<'_> {
    fn drop(&mut self) {
        // Lets a premature release reach the server.
        std::thread::sleep(Duration::from_millis(3));
        self.1.drops.borrow_mut().push((self.0, self.1.has_lock()));
    }
}

struct Pair<'a> {
    bound: DropProbe<'a>,
    _unbound: DropProbe<'a>,
}

#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Value,
    Error,
    Panic,
    Cancel,
}

impl DropLog {
    fn new() -> Self {
        let server = Server::start();
        Self {
            locks: Locks::builder(server.url()).connect_blocking().unwrap(),
            server,
            drops: RefCell::default(),
            is_parked: Cell::new(false),
        }
    }

    fn has_lock(&self) -> bool {
        self.server.has_key("lock:k")
    }

    fn exit_with(&self, exit: Exit) -> Result<(), LockError> {
        match exit {
            Exit::Error => Err(LockError::new(lock_core::ErrorKind::Invalid, "", "body error")),
            Exit::Panic => std::panic::resume_unwind(Box::new(())),
            _ => Ok(()),
        }
    }

    async fn park_if(&self, exit: Exit) {
        if exit == Exit::Cancel {
            self.is_parked.set(true);
            std::future::pending::<()>().await;
        }
    }

    /// Polls `call` until it completes, panics or parks, then drops it.
    async fn poll_to_exit(&self, call: impl Future) {
        let mut call = Box::pin(call);
        poll_fn(|context| match catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(context))) {
            Ok(Poll::Pending) if !self.is_parked.take() => Poll::Pending,
            _ => Poll::Ready(()),
        })
        .await;
    }

    fn assert_same_order_under_lock(&self, plain: Vec<(&'static str, bool)>) {
        assert!(plain.len() >= 4);
        let expected: Vec<_> = plain.iter().map(|(name, _)| (*name, true)).collect();
        assert_eq!(self.drops.take(), expected);
        wait_until("the lock is free", || !self.has_lock());
    }
}

/// Defines four variants of a method (async or sync, locked or not) and a test that compares them.
macro_rules! compare_drop_order {
    ($test:ident, |$probe:ident| ($($argument:expr),*), ($($parameters:tt)*) $body:block) => {
        mod $test {
            use super::*;

            struct Receiver<'a>(DropProbe<'a>);

            impl<'a> Receiver<'a> {
                compare_drop_order!(@methods ($($parameters)*) $body);
            }

            #[tokio::test]
            async fn drop_order_is_unchanged_and_precedes_release() {
                let log = DropLog::new();
                let $probe = |name| DropProbe(name, &log);
                let receiver = || Receiver($probe("self"));
                for exit in [Exit::Value, Exit::Error, Exit::Panic, Exit::Cancel] {
                    log.poll_to_exit(receiver().plain(&log, exit, $($argument),*)).await;
                    let plain = log.drops.take();
                    log.poll_to_exit(receiver().locked(&log, exit, $($argument),*)).await;
                    log.assert_same_order_under_lock(plain);

                    log.poll_to_exit(async { receiver().plain_fn(&log, exit, $($argument),*) }).await;
                    let plain = log.drops.take();
                    log.poll_to_exit(async { receiver().locked_fn(&log, exit, $($argument),*) }).await;
                    log.assert_same_order_under_lock(plain);
                }
            }
        }
    };
    (@methods $parameters:tt $body:block) => {
        compare_drop_order!(@method [async] [.await] [] plain $parameters $body);
        compare_drop_order!(@method [async] [.await] [locks] locked $parameters $body);
        compare_drop_order!(@method [] [] [] plain_fn $parameters $body);
        compare_drop_order!(@method [] [] [locks] locked_fn $parameters $body);
    };
    (@method [$($async:tt)?] [$(. $await:tt)?] [$($locks:ident)?] $name:ident ($($parameters:tt)*) $body:block) => {
        $(#[redis_lock(key = "k", client = log.$locks)])?
        $($async)? fn $name(self, log: &'a DropLog, exit: Exit, $($parameters)*) -> Result<usize, LockError> {
            let _local = DropProbe("local", log);
            $body
            $(log.park_if(exit).$await;)?
            log.exit_with(exit)?;
            Ok(DropProbe("temporary", log).0.len() + self.0 .0.len())
        }
    };
}

compare_drop_order!(
    named_and_wildcard_arguments,
    |probe| (probe("a"), probe("_"), probe("_c"), probe("d")),
    (a: DropProbe<'a>, _: DropProbe<'a>, _c: DropProbe<'a>, d: DropProbe<'a>) { assert_ne!(a.0, d.0) }
);

compare_drop_order!(
    destructured_arguments,
    |probe| (probe("a"), (probe("b"), probe("c")), probe("d")),
    (_a: DropProbe<'a>, (b, _c): (DropProbe<'a>, DropProbe<'a>), _d: DropProbe<'a>) { assert_eq!(b.0, "b") }
);

compare_drop_order!(
    partly_bound_arguments,
    |probe| (
        probe("a"),
        (probe("unbound"), probe("b")),
        Pair { bound: probe("field"), _unbound: probe("rest") },
        probe("_"),
        (probe("by reference"),),
        probe("last")
    ),
    (
        _a: DropProbe<'a>,
        (_, b): (DropProbe<'a>, DropProbe<'a>),
        Pair { bound, .. }: Pair<'a>,
        _: DropProbe<'a>,
        (ref borrowed,): (DropProbe<'a>,),
        mut last: DropProbe<'a>
    ) {
        last.0 = "changed";
        assert_ne!(b.0, bound.0);
        assert_ne!(borrowed.0, last.0);
    }
);

compare_drop_order!(
    partly_moved_arguments,
    |probe| (Pair { bound: probe("moved"), _unbound: probe("left") }, probe("last")),
    (pair: Pair<'a>, _last: DropProbe<'a>) { drop(pair.bound) }
);

#[tokio::test]
async fn unpolled_call_acquires_no_lock_and_owns_its_arguments() {
    #[redis_lock(key = "k", client = argument.1.locks)]
    async fn run(argument: DropProbe<'_>) {}
    let log = DropLog::new();
    let call = run(DropProbe("argument", &log));
    assert!(log.drops.borrow().is_empty());
    drop(call);
    assert_eq!(log.drops.take(), [("argument", false)]);
}
