//! Faults triggered by a byte pattern in the traffic.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use super::{Direction, Shared};

/// Bounds the stream history needed to match a pattern that spans two reads.
pub(super) const MAX_PATTERN_LENGTH: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FaultAction {
    Count,
    DropReplies,
    Intercept,
}

/// The state that the proxy shares with a [`FaultHandle`].
pub(super) struct FaultRule {
    direction: Direction,
    pattern: Vec<u8>,
    pub(super) action: FaultAction,
    match_count: AtomicUsize,
    is_delivered: AtomicBool,
}

impl FaultRule {
    pub(super) fn new(direction: Direction, pattern: &str, action: FaultAction) -> Self {
        assert!(
            (1..=MAX_PATTERN_LENGTH).contains(&pattern.len()),
            "pattern {pattern:?} must be 1 to {MAX_PATTERN_LENGTH} bytes long"
        );
        Self {
            direction,
            pattern: pattern.into(),
            action,
            match_count: AtomicUsize::new(0),
            is_delivered: AtomicBool::new(false),
        }
    }

    /// Counts the matches that end after the first `scanned_length` bytes. Returns whether they
    /// include this rule's first match.
    pub(super) fn record_matches(
        &self,
        direction: Direction,
        bytes: &[u8],
        scanned_length: usize,
    ) -> bool {
        if direction != self.direction {
            return false;
        }
        let matches = bytes[scanned_length.saturating_sub(self.pattern.len() - 1)..]
            .windows(self.pattern.len())
            .filter(|window| *window == self.pattern)
            .count();
        matches > 0 && self.match_count.fetch_add(matches, SeqCst) == 0
    }

    pub(super) fn is_intercepting(&self) -> bool {
        self.action == FaultAction::Intercept && !self.is_delivered.load(SeqCst)
    }
}

/// Handle to a fault rule. The fault is injected once, at the first match of its pattern.
pub struct FaultHandle {
    rule: Arc<FaultRule>,
    shared: Arc<Shared>,
}

impl FaultHandle {
    pub(super) fn new(rule: Arc<FaultRule>, shared: Arc<Shared>) -> Self {
        Self { rule, shared }
    }

    /// The number of matches so far.
    pub fn match_count(&self) -> usize {
        self.rule.match_count.load(SeqCst)
    }

    /// Whether the pattern has matched.
    pub fn is_triggered(&self) -> bool {
        self.match_count() > 0
    }

    /// Forwards the intercepted data.
    pub fn deliver(&self) {
        (self.shared).update(|_| self.rule.is_delivered.store(true, SeqCst));
    }
}
