//! Where lock records are stored. [`Backend`] documents the contract of an implementation.

mod activity;
mod contract;
mod credentials;
pub(crate) mod memory;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
pub(crate) mod quorum;
pub(crate) mod record;
pub(crate) mod redis;
mod run_record;
mod settings;
mod url;
#[cfg(feature = "zookeeper")]
pub(crate) mod zookeeper;

pub(crate) use self::activity::Activity;
pub(crate) use self::contract::{Backend, BackendContext, Capabilities, DEFAULT_RESPONSE_TIMEOUT};
pub(crate) use self::credentials::fetch_credentials;
pub(crate) use self::settings::Settings;
pub(crate) use self::url::BackendUrl;
#[cfg(not(all(feature = "postgres", feature = "zookeeper")))]
pub(crate) use self::url::describe_missing_feature;
