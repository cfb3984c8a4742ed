//! Verifies that a client of one test cannot reach the server of a later one.

use std::collections::HashSet;

use lock_test_support::{Proxy, reserve_unused_port};

#[test]
fn released_port_is_not_reused() {
    // This many random ports contain a duplicate with a probability above 99.9%.
    const PORT_COUNT: usize = 400;
    let target_port = reserve_unused_port();
    let ports: HashSet<_> = (0..PORT_COUNT).map(|_| Proxy::start(target_port).port()).collect();
    assert_eq!(ports.len(), PORT_COUNT);
}
