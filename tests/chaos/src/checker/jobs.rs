//! Checks that each period has at most one run of the job.

use std::collections::BTreeSet;

use crate::fault::FaultLog;
use crate::history::JobRun;
use crate::workload::JOB_PERIOD;

/// Returns one message for each run that has no period of its own.
pub(crate) fn find_repeated_runs(runs: &[JobRun], faults: &FaultLog) -> Vec<String> {
    let mut runs: Vec<_> = runs.iter().filter(|run| !may_be_forgotten(run, faults)).collect();
    // Assigning the earliest free period, in this order, succeeds whenever any assignment does.
    runs.sort_by_key(|run| run.periods.end());
    let mut used_periods = BTreeSet::new();
    runs.retain(|run| !run.periods.clone().any(|period| used_periods.insert(period)));
    runs.iter().map(|run| format!("repeated period: {run:?}")).collect()
}

/// Whether the server may have lost the record of `run` before its period ended.
fn may_be_forgotten(run: &JobRun, faults: &FaultLog) -> bool {
    (faults.data_losses.iter())
        .any(|loss| run.called_at <= loss.end && loss.start <= run.started_at + JOB_PERIOD)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::fault::FaultWindow;

    /// Each run is given as the times of its call and its start, in ms.
    fn count_violations(runs: &[(u64, u64)], data_loss_ms: Option<u64>) -> usize {
        let build_run = |&(called_ms, started_ms): &(u64, u64)| JobRun {
            called_at: Duration::from_millis(called_ms),
            started_at: Duration::from_millis(started_ms),
            periods: called_ms / 1000..=started_ms / 1000,
        };
        let loss = data_loss_ms.map(Duration::from_millis);
        let data_losses = Vec::from_iter(loss.map(|time| FaultWindow { start: time, end: time }));
        let faults = FaultLog { data_losses, ..FaultLog::default() };
        find_repeated_runs(&runs.iter().map(build_run).collect::<Vec<_>>(), &faults).len()
    }

    #[test]
    fn second_run_in_a_period_is_a_violation() {
        assert_eq!(count_violations(&[(100, 110), (1100, 1110)], None), 0);
        assert_eq!(count_violations(&[(100, 110), (800, 810)], None), 1);
    }

    #[test]
    fn call_across_a_boundary_may_have_claimed_either_period() {
        assert_eq!(count_violations(&[(950, 1010), (100, 110)], None), 0);
        assert_eq!(count_violations(&[(950, 1010), (1500, 1510)], None), 0);
        assert_eq!(count_violations(&[(100, 110), (950, 1010), (1500, 1510)], None), 1);
    }

    #[test]
    fn only_a_data_loss_after_the_first_run_permits_a_second() {
        let runs = [(100, 110), (800, 810)];
        assert_eq!(count_violations(&runs, Some(500)), 0);
        assert_eq!(count_violations(&runs, Some(50)), 1);
        assert_eq!(count_violations(&runs, Some(2000)), 1);
    }
}
