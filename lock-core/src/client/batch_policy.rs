//! Batching policy: sends due operations immediately, or buffers them until the minimum batch size is
//! reached or `MAX_BATCH_DELAY` elapses.
//!
//! With a nearby server, a request costs more in CPU time than in latency. So while operations are in
//! flight, new ones wait for a response or until they are as many. Callers then form a few groups,
//! and the server processes one group while the client processes another.

use std::time::Duration;

use crate::model::Timestamp;

/// At this round-trip time or more, waiting for a response costs more than a request does.
const MAX_BATCHING_RTT: Duration = Duration::from_micros(400);

const MAX_BATCH_DELAY: Duration = Duration::from_millis(1);

/// The bounds of the size at which a batch is sent regardless of what is in flight.
const MIN_TARGET_SIZE: usize = 16;
const MAX_TARGET_SIZE: usize = 128;

#[derive(Default)]
pub(super) struct BatchPolicy {
    in_flight_count: usize,
    /// A decaying maximum of `in_flight_count`.
    peak_in_flight_count: usize,
    last_sent_at: Timestamp,
}

impl BatchPolicy {
    pub(super) fn record_send(&mut self, operation_count: usize, now: Timestamp) {
        if operation_count > 0 {
            self.in_flight_count += operation_count;
            self.last_sent_at = now;
        }
    }

    pub(super) fn record_response(&mut self, operation_count: usize) {
        let decayed_peak = self.peak_in_flight_count - self.peak_in_flight_count.div_ceil(16);
        self.peak_in_flight_count = self.in_flight_count.max(decayed_peak);
        self.in_flight_count -= operation_count;
    }

    /// The earliest time at which to send the operations of `ready_count` keys.
    pub(super) fn get_flush_time(&self, ready_count: usize, rtt: Duration) -> Timestamp {
        let target_size =
            self.peak_in_flight_count.div_ceil(2).clamp(MIN_TARGET_SIZE, MAX_TARGET_SIZE);
        if rtt < MAX_BATCHING_RTT && ready_count < self.in_flight_count.min(target_size) {
            self.last_sent_at + MAX_BATCH_DELAY
        } else {
            Timestamp::MIN
        }
    }
}
