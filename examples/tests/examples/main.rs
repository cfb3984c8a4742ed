//! Runs every example, and the demo, as a user would.

mod backends;
mod demo;
#[path = "../../../lock-cli/tests/lockctl/dispositions.rs"]
mod dispositions;
mod process;
mod programs;
mod web;
