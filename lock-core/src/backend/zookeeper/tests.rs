//! Tests of the parts that need no server.

use std::collections::HashMap;
use std::time::Duration;

use super::format::{EntryData, is_contender};
use super::liveness::Liveness;
use super::paths::Layout;
use crate::model::{Mode, ProcessIdentity, Timestamp};

fn convert_ms(time_ms: u64) -> Timestamp {
    Timestamp::MIN + Duration::from_millis(time_ms)
}

/// The model is a follower that reports to the leader once in every `PING_INTERVAL_MS`, and a client
/// that pauses at random. A partition may follow any write, so only past reports count.
#[test]
fn earliest_expiry_never_exceeds_that_of_the_leader() {
    const PING_INTERVAL_MS: u64 = 1000;
    let timeout = Duration::from_secs(8);
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let report_delay = Duration::from_millis(PING_INTERVAL_MS);
        let mut liveness = Liveness::new(Timestamp::MIN, timeout, report_delay);
        let (mut now_ms, mut extended_ms, mut unreported_ms) = (0, 0, None::<u64>);
        for _ in 0..100 {
            let max_pause_ms = if random.u8(..8) == 0 { 5000 } else { 400 };
            now_ms += random.u64(1..max_pause_ms);
            let report_ms = unreported_ms.map(|at_ms| at_ms.next_multiple_of(PING_INTERVAL_MS));
            if let Some(report_ms) = report_ms.filter(|&at_ms| at_ms <= now_ms) {
                extended_ms = report_ms;
            }
            unreported_ms = Some(now_ms);
            match random.bool() {
                true => liveness.record_heartbeat(convert_ms(now_ms), convert_ms(now_ms)),
                false => liveness.record_commit(convert_ms(now_ms)),
            }
            assert!(liveness.get_earliest_expiry() <= convert_ms(extended_ms) + timeout, "{seed}");
        }
        assert!(liveness.get_earliest_expiry() > convert_ms(now_ms / 2), "{seed}");
    }
}

#[test]
fn heartbeats_without_a_commit_prove_nothing() {
    let mut liveness =
        Liveness::new(Timestamp::MIN, Duration::from_secs(8), Duration::from_secs(2));
    for time_ms in (500..=6000).step_by(500) {
        liveness.record_heartbeat(convert_ms(time_ms), convert_ms(time_ms + 1));
    }
    assert_eq!(liveness.get_earliest_expiry(), convert_ms(8000));
    liveness.record_commit(convert_ms(6100));
    assert_eq!(liveness.get_earliest_expiry(), convert_ms(4000 + 8000));
}

#[test]
fn random_keys_have_distinct_valid_paths() {
    let fragments = [
        "/",
        "/",
        ".",
        "%",
        "2F",
        "~",
        "a",
        "\0",
        "\u{85}",
        "é",
        "🔒",
        "lock-0000000001",
        "zookeeper",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for prefix in ["", "p:", "d/p"] {
        let (layout, mut keys_by_path) = (Layout::new("", prefix), HashMap::new());
        for _ in 0..20_000 {
            let length = if random.u8(..50) == 0 { 200 } else { random.usize(1..6) };
            let key: String = (0..length).map(|_| random.choice(fragments).unwrap()).collect();
            let path = layout.build_lock_path(&key);
            for segment in path[1..].split('/') {
                let is_reserved = matches!(segment, "" | "." | "..") || segment.starts_with('~');
                assert!(!is_reserved && !is_contender(segment), "{key:?} is at {path:?}");
            }
            assert!(!path.contains(['\0', '\u{85}', '🔒']) && path != "/zookeeper", "{path:?}");
            assert_eq!(layout.parse_lock_path(&path, key.len()).as_ref(), Some(&key));
            let key_prefix = &key[..key.floor_char_boundary(random.usize(..=key.len()))];
            let mut ancestors = std::iter::successors(Some(&*path), |it| layout.get_parent(it));
            assert!(
                ancestors.all(|it| layout.can_contain(it, key_prefix)),
                "{key:?} {key_prefix:?}"
            );

            let other_key = keys_by_path.entry(path).or_insert_with(|| key.clone());
            assert_eq!(*other_key, key);
        }
    }
}

#[test]
fn fencing_tokens_increase_through_the_last_epoch_with_blocks() {
    let zxids = [1, 2, (4096 << 32) - 1, 4096 << 32, (4096 << 32) + 1, (1 << 52) - 1];
    let grants = zxids.map(|zxid| {
        let data = EntryData {
            is_waiting: false,
            mode: Mode::Permits(3),
            permit_count: 2,
            duration_ms: 1000,
            granted_at_ms: 5,
            zxid,
            process: ProcessIdentity {
                host: "a b".into(),
                pid: 7,
                identity: Some("c\t\n d".into()),
            },
        };
        assert_eq!(EntryData::decode(&data.encode()).as_ref(), Some(&data));
        data.build_grant()
    });
    assert!(grants.is_sorted_by(|a, b| a.last_fencing_token < b.first_fencing_token));
    assert!(grants.iter().all(|grant| grant.last_fencing_token < 1 << 53));
}
