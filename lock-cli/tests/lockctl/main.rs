//! End-to-end tests of `lockctl`, with real servers and commands.

mod admin;
mod completions;
mod connection;
mod dispositions;
mod exclusion;
mod fixture;
mod health;
mod jobs;
mod postgres;
mod run;
mod signals;
mod terminal;
mod watch;
mod zookeeper;
