//! The public types.

mod admin;
mod builder;
mod guard;
mod job;
mod leader;
mod lease;
mod locks;
mod request;
mod scope;
mod skip;
#[cfg(any(feature = "actix-web", feature = "axum"))]
mod web;

pub use builder::Builder;
pub use guard::{Guard, OnLost};
pub(crate) use job::record_output;
pub use job::{Job, JobOutput, Plain};
pub use leader::{LeaderElection, LeaderHandle, LeaderOutput, Leadership, LeadershipChanges};
pub use lease::Lease;
pub use locks::Locks;
pub use request::Request;
pub use scope::{current, holds};
pub use skip::skip_if_busy;
