//! Network faults on one server, and holders and waiters that are killed or suspended.

mod callbacks;
mod callers;
mod crashes;
mod fencing;
mod handoff;
mod jobs;
mod leader;
mod leases;
mod outages;
mod process_lifecycle;
mod reordering;
mod stored_format;
mod traffic;
#[cfg(target_os = "linux")]
mod wall_clock;
