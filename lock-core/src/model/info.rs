//! Descriptions of locks and their holders.

use std::fmt;
use std::time::Duration;

use uuid::Uuid;

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// By one holder.
    Exclusive,
    /// By any number of readers.
    Shared,
    /// By at most this many holders.
    Permits(u32),
    /// By a value that this library did not write.
    Foreign,
}

impl Mode {
    pub(crate) fn get_capacity(self) -> u32 {
        match self {
            Mode::Exclusive | Mode::Foreign => 1,
            Mode::Shared => u32::MAX,
            Mode::Permits(permits) => permits,
        }
    }
}

/// A snapshot of a lock, from [`inspect`](crate::Locks::inspect).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LockInfo {
    /// The lock's name, without the prefix.
    pub key: String,
    /// The mode in which it is held.
    pub mode: Mode,
    /// Its holders, oldest first. Empty for a [foreign](Mode::Foreign) value.
    pub holders: Vec<Holder>,
    /// The age of its oldest holder.
    pub age: Duration,
    /// The time until it expires if no holder renews it. `None` for a foreign value with no TTL.
    pub time_left: Option<Duration>,
    /// The number of waiting calls. Calls that are queued behind a holder of their own client are
    /// visible only to that client.
    pub waiters: usize,
}

impl LockInfo {
    pub(crate) fn new(key: &str, mode: Mode, holders: Vec<Holder>, waiters: usize) -> LockInfo {
        let age = holders.iter().map(|holder| holder.age).max().unwrap_or_default();
        let time_left = holders.iter().map(|holder| holder.time_left).max();
        LockInfo { key: key.into(), mode, holders, age, time_left, waiters }
    }
}

/// A process that holds a lock.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// Its host name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// The value given to [`Request::identity`](crate::Request::identity), such as a leader's name.
    pub identity: Option<String>,
    /// Whether its call has ended, so that only its `min_hold` retains the lock.
    pub is_released: bool,
    /// The first fencing token of its grant. Later holders in that process use the following tokens.
    pub fence: u64,
    /// The number of permits or shared holds that it was granted.
    pub count: u32,
    /// The time since it acquired the lock.
    pub age: Duration,
    /// The time until its lease expires if it is not renewed.
    pub time_left: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ProcessIdentity {
    pub(crate) host: String,
    pub(crate) pid: u32,
    /// Set for an entry whose request had one.
    pub(crate) identity: Option<String>,
}

impl fmt::Display for ProcessIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(identity) = &self.identity {
            write!(f, "{identity:?} on ")?;
        }
        write!(f, "{} (pid {})", self.host.escape_debug(), self.pid)
    }
}

/// How records name a client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ClientIdentity {
    pub(crate) id: Uuid,
    pub(crate) process: ProcessIdentity,
}

impl ClientIdentity {
    pub(crate) fn generate() -> ClientIdentity {
        // A stored entry is one line, so the host name must not contain a newline or tab.
        let host = gethostname::gethostname().to_string_lossy().replace(char::is_control, "?");
        let process = ProcessIdentity { host, pid: std::process::id(), identity: None };
        ClientIdentity { id: Uuid::new_v4(), process }
    }
}
