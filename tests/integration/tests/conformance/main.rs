//! The conformance suite. Each test runs on every backend that supports the behaviour.

mod admin;
mod attribute;
mod blocking;
mod exclusion;
mod external_deletion;
mod fencing;
mod foreign_values;
mod hold_times;
mod jobs;
mod leader;
mod lease_loss;
mod limits;
mod listing;
mod multi_key;
mod outage;
mod permits;
mod reentrancy;
mod release;
mod renewal;
mod shared;
mod waiting;
