//! Until when a session certainly lives, as a pure function of its requests.
//!
//! Only the leader expires sessions. A follower reports a client's requests to it in the response to
//! its next ping, so no single reply proves that the leader has extended the session: not even the
//! reply to a write. But a follower's messages reach the leader in order. A committed write therefore
//! proves that the leader knows of each heartbeat that was acknowledged a `report_delay` earlier.

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::Timestamp;

pub(super) struct Liveness {
    timeout: Duration,
    report_delay: Duration,
    /// The leader restarted the session's timeout at this time or later.
    extended_at: Timestamp,
    /// When each heartbeat that is not yet known to have been reported was sent and acknowledged.
    heartbeats: VecDeque<(Timestamp, Timestamp)>,
}

impl Liveness {
    /// The leader itself creates a session, no earlier than `requested_at`.
    pub(super) fn new(
        requested_at: Timestamp,
        timeout: Duration,
        report_delay: Duration,
    ) -> Liveness {
        Liveness { timeout, report_delay, extended_at: requested_at, heartbeats: VecDeque::new() }
    }

    pub(super) fn record_heartbeat(&mut self, sent_at: Timestamp, acknowledged_at: Timestamp) {
        // Of those that the next write would prove, only the latest matters.
        let is_reported = |(_, at): &(_, Timestamp)| *at + self.report_delay <= acknowledged_at;
        while self.heartbeats.get(1).is_some_and(is_reported) {
            self.heartbeats.pop_front();
        }
        self.heartbeats.push_back((sent_at, acknowledged_at));
    }

    pub(super) fn record_commit(&mut self, sent_at: Timestamp) {
        while let Some((heartbeat_sent_at, _)) =
            self.heartbeats.pop_front_if(|(_, at)| *at + self.report_delay <= sent_at)
        {
            self.extended_at = heartbeat_sent_at;
        }
    }

    pub(super) fn get_earliest_expiry(&self) -> Timestamp {
        self.extended_at + self.timeout
    }
}
