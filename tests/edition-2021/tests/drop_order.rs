//! The drop-order tests, compiled under edition 2021.

extern crate locking as lock_core;

#[rustfmt::skip] // Formatted in the edition of its own package.
#[path = "../../integration/tests/attribute/drop_order.rs"]
mod drop_order;
