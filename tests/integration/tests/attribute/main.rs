//! Apart from locking, an annotated function behaves as it would without the attribute.

mod blocking;
mod drop_order;
mod durations;
mod futures;
mod hygiene;
mod jobs;
mod keys;
mod locked_tests;
mod options;
mod other_attributes;
mod returns;
mod schedules;
mod signatures;
mod size;
mod support;
mod web;
