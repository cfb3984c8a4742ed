//! The benchmarked implementations and their APIs.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, anyhow, bail};
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, ValueEnum)]
pub(crate) enum Implementation {
    /// This library
    LockCore,
    /// This library with `release = "background"`
    LockCoreBackground,
    /// The set-nx loop, with an acquire script that also allocates a fencing token
    Fenced,
    /// SET NX PX with a 1 ms retry delay, and a compare-and-delete script
    SetNx,
    /// rslock with its default retry delay of up to 200 ms
    Rslock,
    /// rslock with a mean retry delay of 1 ms
    RslockEager,
    /// Redisson's plain lock (needs Java and Maven)
    Redisson,
    /// Redisson's fair lock
    RedissonFair,
    /// rueidislock (needs Go)
    Rueidis,
    /// distributed-lock-redis
    DistributedLock,
    /// ShedLock's JdbcTemplate provider on PostgreSQL (needs Java and Maven)
    Shedlock,
    /// cirello.io/pglock (needs Go)
    Pglock,
    /// PostgreSQL's session advisory locks, which are not durable (needs Go)
    Advisory,
    /// Apache Curator's InterProcessMutex (needs Java and Maven)
    Curator,
    /// One task without a lock: the upper bound for any lock
    Unlocked,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Language {
    Rust,
    Java,
    Go,
}

impl Implementation {
    /// The implementation whose driver processes run this one. Variants share a warm JVM.
    pub(crate) fn get_driver_owner(self) -> Self {
        match self {
            Self::RedissonFair => Self::Redisson,
            other => other,
        }
    }

    pub(crate) fn get_language(self) -> Language {
        match self {
            Self::Redisson | Self::RedissonFair | Self::Shedlock | Self::Curator => Language::Java,
            Self::Rueidis | Self::Pglock | Self::Advisory => Language::Go,
            _ => Language::Rust,
        }
    }

    pub(crate) fn with_api(self, api: LockApi) -> LockVariant {
        LockVariant { implementation: self, api }
    }
}

impl fmt::Display for Implementation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LockApi {
    /// One exclusive lock. This library acquires it through the attribute.
    Exclusive,
    Run,
    Guard,
    Blocking,
    Background,
    Shared,
    SharedMinHold,
    Permits,
    Keys(usize),
}

/// Formatted as `lock-core`, `lock-core/Shared` or, for three keys, `lock-core/3`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LockVariant {
    pub(crate) implementation: Implementation,
    pub(crate) api: LockApi,
}

impl From<Implementation> for LockVariant {
    fn from(implementation: Implementation) -> Self {
        implementation.with_api(LockApi::Exclusive)
    }
}

impl fmt::Display for LockVariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.implementation)?;
        match self.api {
            LockApi::Exclusive => Ok(()),
            LockApi::Keys(count) => write!(f, "/{count}"),
            api => write!(f, "/{api:?}"),
        }
    }
}

impl FromStr for LockVariant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (implementation, api) = text.split_once('/').unwrap_or((text, ""));
        let implementation =
            Implementation::from_str(implementation, false).map_err(|error| anyhow!(error))?;
        Ok(implementation.with_api(match api {
            "" => LockApi::Exclusive,
            "Run" => LockApi::Run,
            "Guard" => LockApi::Guard,
            "Blocking" => LockApi::Blocking,
            "Background" => LockApi::Background,
            "SharedMinHold" => LockApi::SharedMinHold,
            "Shared" => LockApi::Shared,
            "Permits" => LockApi::Permits,
            _ => match api.parse() {
                Ok(count) => LockApi::Keys(count),
                Err(_) => bail!("unknown lock API {api:?}"),
            },
        }))
    }
}
