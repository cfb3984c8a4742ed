//! Construction and formatting of `LockError`, and the auto traits of the public types.

use std::io;

use lock_core::Lease;

use fixtures::*;

#[test]
fn constructed_error_round_trips_through_io_error() {
    let error = LockError::new(Busy, "order:7", "held by a test");
    assert_eq!((error.kind(), error.key()), (Busy, "order:7"));
    assert_contains(&error, "order:7");
    assert_contains(&error, "held by a test");

    let recovered: LockError = io::Error::from(error.clone()).downcast().unwrap();
    assert_eq!(recovered.to_string(), error.to_string());
}

#[test]
fn display_escapes_control_characters_in_key() {
    let key = "a\nb\x1b[2J";
    let locks = Locks::in_memory();
    let _guard = locks.try_lock(key).acquire_blocking().unwrap();
    let error = assert_fails(locks.try_lock(key).acquire_blocking(), Busy);
    assert_eq!(error.key(), key);
    assert!(!error.to_string().contains(char::is_control), "{error:?}");
}

const _: fn() = || {
    fn assert_clone_send_sync<T: Clone + Send + Sync + std::fmt::Debug + 'static>() {}
    fn assert_send<T: Send + 'static>() {}
    assert_clone_send_sync::<(Locks, Lease, LockError)>();
    assert_send::<(Request, Guard)>();
};

#[test]
fn source_is_the_underlying_io_error_without_the_password() {
    use std::error::Error;
    let server = Server::start_with(&["--requirepass", "correct"]);
    for (port, expected) in [
        (lock_test_support::reserve_unused_port(), io::ErrorKind::ConnectionRefused),
        (server.port(), io::ErrorKind::PermissionDenied),
    ] {
        let builder = Locks::builder(format!("redis://:hunter2@127.0.0.1:{port}"));
        let error = assert_fails(builder.connect_blocking(), Unavailable);
        let source: &io::Error = error.source().unwrap().downcast_ref().unwrap();
        assert_eq!(source.kind(), expected);
        assert!(!format!("{source} {source:?}").contains("hunter2"));
    }
}

#[test]
fn only_errors_in_the_keys_are_invalid_keys() {
    let locks = Locks::in_memory();
    let is_invalid_key =
        |request: Request| assert_fails(request.acquire_blocking(), Invalid).is_invalid_key();
    let requests = [
        locks.lock(""),
        locks.lock("x".repeat(5000)),
        locks.lock_all(0..0),
        locks.lock_all(0..1001),
    ];
    assert!(requests.into_iter().all(is_invalid_key));
    assert!(!is_invalid_key(locks.lock("k").permits(0)));
}
