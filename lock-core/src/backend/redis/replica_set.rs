//! Decides, from observations and time alone, whether a primary may have been replaced.
//!
//! From a former primary, a promotion looks like a replica that has disconnected or stopped
//! acknowledging. Such a replica is a *suspect*, and no write counts while there is one. A suspicion
//! ends when the replica returns, when the sentinels or the cluster confirm the primary or, without
//! such an authority, after a timeout. Nothing waits for a replica that is still loading, or that
//! stayed silent throughout its suspicion. Its disconnection is suspect too: it may have caught up and
//! been promoted.

use std::time::Duration;

use crate::model::Timestamp;

/// Without an authority: how long an endpoint has to move to the new primary after a promotion.
pub(crate) const REPLICA_LOSS_TIMEOUT: Duration = Duration::from_secs(10);

/// The minimum suspicion for a replica that is lost while another is already a suspect. A full
/// timeout for each would chain the pauses of a rolling restart until leases expire.
pub(crate) const MIN_SUSPICION_TIME: Duration = Duration::from_secs(3);

/// Replicas acknowledge once a second, and `INFO` reports the lag in whole seconds.
const MAX_HEALTHY_LAG: Duration = Duration::from_secs(1);

/// After a partial resynchronization, a replica's offset is zero until its next acknowledgement.
const FIRST_ACK_TIMEOUT: Duration = Duration::from_millis(1200);

/// How long a replica must not have delayed a write before its offset alone shows it to be healthy.
const RECOVERY_TIME: Duration = Duration::from_secs(3);

/// In a longer gap between observations, a replica may have returned and been promoted unobserved.
const MAX_OBSERVATION_GAP: Duration = Duration::from_secs(3);

/// What a primary reports about its replication.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReplicationReport {
    pub(crate) primary_offset: u64,
    pub(crate) replicas: Vec<ReplicaReport>,
}

#[derive(Clone, Debug)]
pub(crate) struct ReplicaReport {
    /// Unique within a report.
    pub(crate) address: String,
    pub(crate) is_online: bool,
    /// The last acknowledged offset.
    pub(crate) offset: u64,
    /// The time since the last acknowledgement.
    pub(crate) lag: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ReplicaState {
    Loading,
    /// Every write waits for it.
    Required,
    /// Required, but has reconnected and not acknowledged since.
    Resuming {
        since: Timestamp,
    },
    /// A suspect that is connected.
    Silent {
        since: Timestamp,
        last_shortfall_at: Timestamp,
    },
    /// A suspect that is disconnected.
    Missing {
        since: Timestamp,
    },
    /// Was silent, and writes continue without it until it catches up.
    Excluded {
        since: Timestamp,
    },
}

#[derive(Debug)]
struct Replica {
    /// Empty for one that only the authority lists.
    address: String,
    state: ReplicaState,
    offset: u64,
}

/// Why writes do not count at present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Suspicion {
    /// When the most recent suspect was lost.
    pub(crate) since: Timestamp,
    /// A suspect is still connected, as in a network partition.
    pub(crate) has_silent_replica: bool,
    pub(crate) expected_count: usize,
    pub(crate) healthy_count: usize,
}

#[derive(Debug, Default)]
pub(crate) struct ReplicaSet {
    replicas: Vec<Replica>,
    /// The time and the primary's offset.
    last_observation: Option<(Timestamp, u64)>,
    /// How many replicas the authority lists, or `None` without an authority.
    listed_count: Option<usize>,
    has_unobserved_listing: bool,
    /// Since when there has been a suspect without interruption.
    paused_since: Option<Timestamp>,
}

impl ReplicaSet {
    pub(crate) fn record_listed_count(&mut self, listed_count: Option<usize>) {
        self.has_unobserved_listing |= listed_count.unwrap_or(0) > self.listed_count.unwrap_or(0);
        self.listed_count = listed_count;
    }

    pub(crate) fn record_report(&mut self, report: &ReplicationReport, now: Timestamp) {
        use ReplicaState::Missing;
        let previous = self.last_observation.replace((now, report.primary_offset));
        let has_gap =
            previous.is_none_or(|(observed_at, _)| now - observed_at > MAX_OBSERVATION_GAP);
        if has_gap {
            self.paused_since = None;
        }
        let previous_offset = previous.map_or(0, |(_, offset)| offset);
        for replica in &mut self.replicas {
            let reported = report.replicas.iter().find(|it| it.address == replica.address);
            replica.offset = reported.map_or(0, |reported| reported.offset);
            replica.state = match (reported, replica.state) {
                (Some(reported), state) => {
                    state.advance(reported, report.primary_offset, previous_offset, now)
                }
                (None, state @ Missing { .. }) if !has_gap => state,
                (None, _) => Missing { since: now },
            };
        }
        for reported in &report.replicas {
            if self.replicas.iter().all(|replica| replica.address != reported.address) {
                // A restarted replica may have a new address. The longest absent one is replaced.
                let missing = self
                    .replicas
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| matches!(it.state, Missing { .. }));
                if let Some((index, _)) =
                    missing.min_by_key(|(_, it)| it.state.get_suspected_since())
                {
                    self.replicas.remove(index);
                }
                let state = ReplicaState::Loading.advance(
                    reported,
                    report.primary_offset,
                    previous_offset,
                    now,
                );
                self.replicas.push(Replica {
                    address: reported.address.clone(),
                    state,
                    offset: reported.offset,
                });
            }
        }
        if std::mem::take(&mut self.has_unobserved_listing) || has_gap {
            let create_listed =
                || Replica { address: String::new(), state: Missing { since: now }, offset: 0 };
            let count = self.replicas.len().max(self.listed_count.unwrap_or(0));
            self.replicas.resize_with(count, create_listed);
        }
        self.update_pause();
    }

    /// Takes the result of a `WAIT` for `requested_count` replicas. After a shortfall, it needs a
    /// report from after that `WAIT`, whose offsets show which replicas are behind.
    pub(crate) fn record_acks(&mut self, requested_count: usize, ack_count: usize, now: Timestamp) {
        let awaited_count = self.count_awaited();
        let mut awaited: Vec<_> =
            self.replicas.iter_mut().filter(|it| it.state.is_awaited()).collect();
        awaited.sort_by_key(|replica| replica.offset);
        let shortfall = requested_count.min(awaited_count).saturating_sub(ack_count);
        for (index, replica) in awaited.into_iter().enumerate() {
            replica.state = match replica.state {
                ReplicaState::Silent { .. } if awaited_count <= ack_count => ReplicaState::Required,
                state @ (ReplicaState::Required | ReplicaState::Silent { .. })
                    if index < shortfall =>
                {
                    ReplicaState::Silent {
                        since: state.get_suspected_since().unwrap_or(now),
                        last_shortfall_at: now,
                    }
                }
                state => state,
            };
        }
        self.update_pause();
    }

    /// The count to pass to `WAIT`. It includes silent replicas, so that their recovery is noticed.
    pub(crate) fn count_awaited(&self) -> usize {
        self.replicas.iter().filter(|replica| replica.state.is_awaited()).count()
    }

    /// How many acknowledgements a write needs, besides the absence of a suspicion.
    pub(crate) fn count_required(&self) -> usize {
        let is_required = |replica: &&Replica| {
            replica.state.is_awaited() && replica.state.get_suspected_since().is_none()
        };
        self.replicas.iter().filter(is_required).count()
    }

    /// Whether a write is safe without any acknowledgement.
    pub(crate) fn is_unreplicated(&self) -> bool {
        self.count_awaited() == 0
            && self.get_suspicion().is_none()
            && !self.has_unobserved_listing
            && !self.has_unawaited_replica()
    }

    /// Whether a replica is connected that no write waits for.
    pub(crate) fn has_unawaited_replica(&self) -> bool {
        use ReplicaState::{Excluded, Loading};
        self.replicas.iter().any(|replica| matches!(replica.state, Loading | Excluded { .. }))
    }

    pub(crate) fn has_authority(&self) -> bool {
        self.listed_count.is_some()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.replicas.is_empty()
    }

    pub(crate) fn get_suspicion(&self) -> Option<Suspicion> {
        let suspects =
            || self.replicas.iter().filter_map(|replica| replica.state.get_suspected_since());
        let expected_count = self.replicas.len();
        let has_silent_replica =
            self.replicas.iter().any(|it| matches!(it.state, ReplicaState::Silent { .. }));
        Some(Suspicion {
            since: suspects().max()?,
            has_silent_replica,
            expected_count,
            healthy_count: expected_count - suspects().count(),
        })
    }

    /// The authority has confirmed the primary, in response to `suspicion`. Returns whether that
    /// ends the current suspicion: it does not cover a replica that has been lost since.
    pub(crate) fn confirm_primary(&mut self, suspicion: Suspicion, now: Timestamp) -> bool {
        let is_covered = |current: Suspicion| {
            current.since <= suspicion.since && suspicion.healthy_count <= current.healthy_count
        };
        let is_covered = self.get_suspicion().is_some_and(is_covered);
        if is_covered {
            self.dismiss_suspects(now);
        }
        is_covered
    }

    /// Without an authority, ends a suspicion that has timed out, and returns it.
    pub(crate) fn expire_suspicion(&mut self, now: Timestamp) -> Option<Suspicion> {
        let suspicion = self.get_suspicion().filter(|_| !self.has_authority())?;
        let deadline =
            (self.paused_since? + REPLICA_LOSS_TIMEOUT).max(suspicion.since + MIN_SUSPICION_TIME);
        (deadline <= now).then(|| {
            self.dismiss_suspects(now);
            suspicion
        })
    }

    fn dismiss_suspects(&mut self, now: Timestamp) {
        self.replicas.retain_mut(|replica| {
            if let ReplicaState::Silent { .. } = replica.state {
                replica.state = ReplicaState::Excluded { since: now };
            }
            !matches!(replica.state, ReplicaState::Missing { .. })
        });
        self.paused_since = None;
    }

    fn update_pause(&mut self) {
        // The latest start, so that a replica that has long been silent shortens no other's suspicion.
        let since = self.get_suspicion().map(|suspicion| suspicion.since);
        self.paused_since = since.and(self.paused_since.or(since));
    }
}

impl ReplicaState {
    fn is_awaited(self) -> bool {
        matches!(
            self,
            ReplicaState::Required | ReplicaState::Resuming { .. } | ReplicaState::Silent { .. }
        )
    }

    fn get_suspected_since(self) -> Option<Timestamp> {
        match self {
            ReplicaState::Silent { since, .. } | ReplicaState::Missing { since } => Some(since),
            _ => None,
        }
    }

    /// For a replica that is connected. `previous_offset` is the primary's in the previous report.
    fn advance(
        self,
        reported: &ReplicaReport,
        primary_offset: u64,
        previous_offset: u64,
        now: Timestamp,
    ) -> ReplicaState {
        use ReplicaState::{Excluded, Loading, Missing, Required, Resuming, Silent};
        let is_responsive = reported.lag <= MAX_HEALTHY_LAG;
        let has_recovered = |since| {
            is_responsive && previous_offset <= reported.offset && now - since >= RECOVERY_TIME
        };
        match self {
            _ if !reported.is_online => Loading,
            // On a primary that has never written, a zero offset is an acknowledgement too.
            Loading if reported.offset == 0 && primary_offset > 0 => Loading,
            Missing { .. } if reported.offset == 0 => Resuming { since: now },
            Resuming { since } if reported.offset == 0 && now - since >= FIRST_ACK_TIMEOUT => {
                Loading
            }
            Resuming { .. } if reported.offset == 0 => self,
            Excluded { since } | Silent { last_shortfall_at: since, .. }
                if !has_recovered(since) =>
            {
                self
            }
            _ if is_responsive => Required,
            // The lag may be up to a second too high, and the replica healthy for a second after that.
            _ => Silent {
                since: now - (reported.lag.saturating_sub(2 * MAX_HEALTHY_LAG)),
                last_shortfall_at: Timestamp::MIN,
            },
        }
    }
}
