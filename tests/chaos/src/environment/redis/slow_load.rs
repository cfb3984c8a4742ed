//! Keeps a replica loading a snapshot while its primary lists it as online.

use std::iter::repeat_with;

use lock_test_support::{Server, wait_until};

/// Together, these keys overflow the 1 MiB replication backlog, and take 16 s to load.
const FILLER_KEY_COUNT: usize = 1_600;
const FILLER_VALUE_LENGTH: usize = 1_500;
const KEY_LOAD_DELAY_MICROS: &str = "10000";

pub(crate) struct SlowLoad<'a> {
    primary: &'a Server,
    replica: &'a Server,
    filler_keys: Vec<String>,
}

impl<'a> SlowLoad<'a> {
    /// Forces a full resynchronization of `replica`. `primary` must own the slot of `hash_tag`.
    pub(crate) fn start(
        primary: &'a Server,
        replica: &'a Server,
        replica_count: usize,
        hash_tag: &str,
    ) -> Self {
        replica.query::<()>(&["CONFIG", "SET", "key-load-delay", KEY_LOAD_DELAY_MICROS]);
        // Makes the replica respond to commands while it loads.
        replica.query::<()>(&["CONFIG", "SET", "loading-process-events-interval-bytes", "1024"]);
        replica.send_signal("STOP");
        primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"]);
        primary.wait_for_replicas(replica_count - 1);

        let filler_keys: Vec<_> =
            (0..FILLER_KEY_COUNT).map(|index| format!("filler:{{{hash_tag}}}:{index}")).collect();
        // Random, so that the snapshot does not compress it.
        let value: String = repeat_with(fastrand::alphanumeric).take(FILLER_VALUE_LENGTH).collect();
        for keys in filler_keys.chunks(100) {
            let pairs = keys.iter().flat_map(|key| [key.as_str(), &value]);
            primary.query::<()>(&["MSET"].into_iter().chain(pairs).collect::<Vec<_>>());
        }
        replica.send_signal("CONT");
        wait_until("the replica is loading", || {
            replica.query::<String>(&["INFO", "persistence"]).contains("\nloading:1")
        });
        Self { primary, replica, filler_keys }
    }

    pub(crate) fn finish(self) {
        self.replica.query::<()>(&["CONFIG", "SET", "key-load-delay", "0"]);
        let keys = self.filler_keys.iter().map(String::as_str);
        self.primary.query::<()>(&["DEL"].into_iter().chain(keys).collect::<Vec<_>>());
    }
}
