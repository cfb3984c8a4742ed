//! What is specific to the ZooKeeper backend. The conformance suite covers the rest.

mod cleanup;
mod curator;
mod ensemble;
mod faults;
mod fixture;
mod paths;
mod queue;
mod settings;
