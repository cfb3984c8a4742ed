//! TCP port allocation that is safe across concurrent test processes.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;
use std::sync::Mutex;

/// Below the ephemeral range, so no outgoing connection takes the port of a restarting server.
const PORT_RANGE: Range<u16> = 10_000..20_000;
/// Offset of a cluster node's bus port from its client port.
const CLUSTER_BUS_OFFSET: u16 = 10_000;

/// No port is used twice in a process. A dropped client retries its releases until their leases
/// expire, so it would connect to the next test's server.
static USED_PORTS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

/// A TCP port reservation. Binding the UDP port with the same number excludes other test processes,
/// and the kernel releases it when this process exits.
#[derive(Debug)]
pub(crate) struct ReservedPort {
    pub(crate) number: u16,
    _reservation: UdpSocket,
}

impl ReservedPort {
    pub(crate) fn reserve() -> Self {
        let random = RandomState::new();
        (0..1_000)
            .map(|attempt| {
                PORT_RANGE.start + (random.hash_one(attempt) % PORT_RANGE.len() as u64) as u16
            })
            .filter(|&number| USED_PORTS.lock().expect("poisoned").insert(number))
            .find_map(|number| {
                let _reservation = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                (is_port_free(number) && is_port_free(number + CLUSTER_BUS_OFFSET))
                    .then_some(Self { number, _reservation })
            })
            .expect("no free loopback port")
    }
}

fn is_port_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
}

/// Reserves a loopback port with no listener for the lifetime of this process.
pub fn reserve_unused_port() -> u16 {
    Box::leak(Box::new(ReservedPort::reserve())).number
}
