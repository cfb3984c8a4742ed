use super::*;
use crate::fault::FaultWindow;
use Workload::{Long, LongBlocking, Permit, Reader, Run, Writer};

/// The workload, start in ms, end in ms and fence of a section on one key.
type Row = (Workload, u64, u64, u64);

fn build_sections(rows: &[Row]) -> Vec<Section> {
    let build_section = |&(workload, start, end, fence): &Row| Section {
        workload,
        outcome: CallOutcome::Success,
        start: Duration::from_millis(start),
        end: Duration::from_millis(end),
        returned_at: Duration::from_millis(start.max(end)),
        fences: vec![("k".to_owned(), fence)],
        worker: Default::default(),
    };
    rows.iter().map(build_section).collect()
}

fn build_window(time_ms: u64) -> Vec<FaultWindow> {
    let time = Duration::from_millis(time_ms);
    vec![FaultWindow { start: time, end: time }]
}

/// Returns the first word of each violation.
fn classify_sections(sections: &[Section], faults: &FaultLog) -> Vec<String> {
    let get_first_word = |line: String| line.chars().take_while(|c| *c != ' ').collect();
    find_violations(sections, faults).into_iter().map(get_first_word).collect()
}

fn classify_violations(rows: &[Row]) -> Vec<String> {
    classify_sections(&build_sections(rows), &FaultLog::default())
}

/// The keys are deleted at 1,000 ms, and the first row has `version`.
fn classify_with_deletion(version: Version, rows: &[Row]) -> Vec<String> {
    let mut sections = build_sections(rows);
    sections[0].worker.version = version;
    classify_sections(&sections, &FaultLog { deletions: build_window(1000), ..FaultLog::default() })
}

#[test]
fn sequential_sections_pass_in_any_report_order() {
    assert!(classify_violations(&[(Run, 5, 9, 2), (Run, 0, 5, 1)]).is_empty());
}

#[test]
fn each_section_nested_in_another_is_an_overlap() {
    let rows = [(Run, 0, 9, 1), (Run, 1, 2, 2), (Run, 3, 4, 3)];
    assert_eq!(classify_violations(&rows), ["overlap", "overlap"]);
}

#[test]
fn readers_may_overlap_readers_but_not_writers() {
    assert!(classify_violations(&[(Reader, 0, 5, 2), (Reader, 1, 6, 1)]).is_empty());
    assert_eq!(classify_violations(&[(Reader, 0, 5, 1), (Writer, 1, 6, 2)]), ["overlap"]);
    assert_eq!(classify_violations(&[(Writer, 0, 5, 1), (Reader, 1, 6, 2)]), ["overlap"]);
}

#[test]
fn exceeding_permit_count_is_an_overlap() {
    let rows: Vec<_> = (0..=PERMIT_COUNT.into()).map(|n| (Permit, n, 9, n)).collect();
    assert!(classify_violations(&rows[1..]).is_empty());
    assert_eq!(classify_violations(&rows), ["overlap"]);
}

#[test]
fn repeated_or_decreasing_fence_is_a_violation() {
    let rows = [(Run, 0, 1, 5), (Run, 2, 3, 5), (Run, 4, 5, 4)];
    assert_eq!(classify_violations(&rows), ["fence", "fence"]);
}

#[test]
fn last_poll_of_lost_call_must_precede_next_start() {
    for (last_poll_ms, expected) in [(5, &[][..]), (6, &["overlap"])] {
        let mut sections = build_sections(&[(Run, 0, last_poll_ms, 1), (Run, 5, 9, 2)]);
        sections[0].outcome = CallOutcome::Lost;
        assert_eq!(classify_sections(&sections, &FaultLog::default()), expected);
    }
}

#[test]
fn single_poll_overlaps_only_if_it_began_inside_another_section() {
    assert!(classify_violations(&[(Run, 7, 2, 1), (Run, 5, 9, 2)]).is_empty());
    assert_eq!(classify_violations(&[(Run, 7, 6, 1), (Run, 5, 9, 2)]), ["overlap"]);
}

#[test]
fn deletion_excuses_overlap_until_the_notification_deadline() {
    for (version, start, deadline) in
        [(Version::Current, 0, 1500), (Version::Current, 990, 1740), (Version::Released, 0, 4066)]
    {
        let classify_end =
            |end| classify_with_deletion(version, &[(Long, start, end, 1), (Long, 1010, 1020, 2)]);
        assert!(classify_end(deadline).is_empty());
        assert_eq!(classify_end(deadline + 1), ["overlap"]);
    }
}

#[test]
fn silent_deletion_excuses_overlap_until_the_next_renewal() {
    let deletions = build_window(1000);
    let faults = FaultLog { deletions, has_silent_deletions: true, ..FaultLog::default() };
    for (end, expected) in [(4066, &[][..]), (4067, &["overlap"])] {
        let sections = build_sections(&[(Long, 0, end, 1), (Long, 1010, 1020, 2)]);
        assert_eq!(classify_sections(&sections, &faults), expected);
    }
}

#[test]
fn deletion_does_not_excuse_an_earlier_overlap() {
    let rows = [(Run, 0, 1010, 1), (Run, 999, 1020, 2)];
    assert_eq!(classify_with_deletion(Version::Current, &rows), ["overlap"]);
}

#[test]
fn long_lease_may_be_lost_only_to_a_concurrent_fault() {
    let mut sections = build_sections(&[(LongBlocking, 1000, 2000, 1)]);
    sections[0].outcome = CallOutcome::Lost;
    for (fault_ms, expected) in [(100, &["loss"][..]), (1500, &[]), (2001, &["loss"])] {
        let faults =
            FaultLog { lease_ending_faults: build_window(fault_ms), ..FaultLog::default() };
        assert_eq!(classify_sections(&sections, &faults), expected);
    }
}
