//! Exit codes and the error type.

use std::fmt::Display;
use std::io::{self, Write};

use lock_core::{ErrorKind, LockError};

use crate::escape::escape_control_characters;

/// Values from `sysexits.h` and shell conventions, which rarely collide with a command's own codes.
pub(crate) mod exit_code {
    pub(crate) const FAILURE: u8 = 1;
    pub(crate) const INVALID: u8 = 64;
    pub(crate) const UNAVAILABLE: u8 = 69;
    pub(crate) const SYSTEM: u8 = 71;
    pub(crate) const BUSY: u8 = 75;
    pub(crate) const LOST: u8 = 76;
    pub(crate) const CANNOT_EXECUTE: u8 = 126;
    pub(crate) const NOT_FOUND: u8 = 127;

    pub(crate) const fn from_signal(number: i32) -> u8 {
        128 | number as u8
    }
}

pub(crate) struct CliError {
    pub(crate) code: u8,
    message: String,
}

impl CliError {
    pub(crate) fn new(code: u8, message: impl Display) -> Self {
        let message = message.to_string();
        Self { code, message }
    }

    /// Prints the message and returns the exit code.
    pub(crate) fn report(self) -> u8 {
        print_warning(&self.message);
        self.code
    }
}

/// Unlike `eprintln!`, does not panic if stderr is closed.
pub(crate) fn print_warning(message: &str) {
    let line = format!("lockctl: {}\n", escape_control_characters(message));
    let _ = io::stderr().write_all(line.as_bytes());
}

impl From<LockError> for CliError {
    fn from(error: LockError) -> Self {
        let code = match error.kind() {
            ErrorKind::Busy => exit_code::BUSY,
            ErrorKind::Invalid => exit_code::INVALID,
            ErrorKind::Lost => exit_code::LOST,
            _ => exit_code::UNAVAILABLE,
        };
        Self::new(code, error)
    }
}

impl From<io::Error> for CliError {
    fn from(error: io::Error) -> Self {
        Self::new(exit_code::SYSTEM, error)
    }
}
