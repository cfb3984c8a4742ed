//! Statistics over the critical sections of one contended run. Times are in microseconds.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::measurement::{Sample, compute_quantile};

#[derive(Clone, Copy, Debug)]
struct CriticalSection {
    /// The process index, and the client's index in that process.
    client_id: (usize, u64),
    requested_at: u64,
    started_at: u64,
    ended_at: u64,
}

#[derive(Debug)]
pub(crate) struct CriticalSections {
    sections: Vec<CriticalSection>,
    /// Whether any call never acquired the lock.
    stalled: bool,
}

impl CriticalSections {
    /// Parses each process's reply to a `Contended` job. Fails if `counter` shows a lost update.
    pub(crate) fn from_replies(replies: &[Vec<u64>], counter: usize) -> Result<Self> {
        let mut sections = Vec::new();
        let mut stalled = false;
        for (process_index, reply) in replies.iter().enumerate() {
            let (stalled_call_count, times) = reply.split_first().context("empty driver reply")?;
            stalled |= *stalled_call_count > 0;
            let (records, _) = times.as_chunks();
            sections.extend(records.iter().map(
                |&[client_index, requested_at, started_at, ended_at]| {
                    let client_id = (process_index, client_index);
                    CriticalSection { client_id, requested_at, started_at, ended_at }
                },
            ));
        }
        let count = sections.len();
        ensure!(
            counter == count,
            "mutual exclusion violated: counter is {counter} after {count} critical sections"
        );
        sections.sort_by_key(|section| section.started_at);
        Ok(Self { sections, stalled })
    }

    pub(crate) fn len(&self) -> usize {
        self.sections.len()
    }

    pub(crate) fn to_sample(&self, value: Option<f64>) -> Sample {
        let stalled = self.stalled;
        Sample { value, stalled }
    }

    /// Critical sections per second during the `window` after `warm_up`.
    pub(crate) fn compute_throughput(&self, warm_up: Duration, window: Duration) -> f64 {
        let in_window =
            self.iter_after_warm_up(warm_up).filter(|&(offset, _)| offset < warm_up + window);
        in_window.count() as f64 / window.as_secs_f64()
    }

    /// The longest wait that ended after `warm_up`, or `None` if any call stalled.
    pub(crate) fn compute_max_wait(&self, warm_up: Duration) -> Option<f64> {
        let waits = (self.iter_after_warm_up(warm_up))
            .map(|(_, section)| section.started_at.saturating_sub(section.requested_at) as f64);
        waits.reduce(f64::max).filter(|_| !self.stalled)
    }

    /// The median time from the end of one critical section to the start of the next, where the
    /// next was already waiting in another client.
    pub(crate) fn compute_median_handoff(&self) -> Option<f64> {
        let gaps = (self.sections.iter().zip(self.sections.iter().skip(1)))
            .filter(|(previous, next)| {
                previous.client_id != next.client_id && next.requested_at < previous.ended_at
            })
            .map(|(previous, next)| next.started_at.saturating_sub(previous.ended_at) as f64);
        compute_quantile(gaps.collect(), 0.5)
    }

    /// The sections that started after `warm_up`, each with its offset from the first request.
    fn iter_after_warm_up(
        &self,
        warm_up: Duration,
    ) -> impl Iterator<Item = (Duration, &CriticalSection)> {
        let first_request_at =
            self.sections.iter().map(|section| section.requested_at).min().unwrap_or(0);
        (self.sections.iter())
            .map(move |section| {
                (
                    Duration::from_micros(section.started_at.saturating_sub(first_request_at)),
                    section,
                )
            })
            .filter(move |&(offset, _)| offset >= warm_up)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WARM_UP: Duration = Duration::from_micros(100);

    #[test]
    fn lost_update_fails_the_run() {
        let error =
            CriticalSections::from_replies(&[vec![0, 0, 1, 2, 5, 0, 1, 3, 6]], 1).unwrap_err();
        assert!(error.to_string().contains("counter is 1 after 2 critical sections"));
    }

    #[test]
    fn throughput_excludes_warm_up_and_drain_but_max_wait_includes_drain() {
        let reply = vec![0, 0, 0, 50, 60, 0, 60, 150, 160, 0, 0, 5000, 5010];
        let sections = CriticalSections::from_replies(&[reply], 3).unwrap();
        assert_eq!(sections.compute_throughput(WARM_UP, Duration::from_millis(1)), 1000.0);
        assert_eq!(sections.compute_max_wait(WARM_UP), Some(5000.0));
    }

    #[test]
    fn stalled_run_has_no_max_wait() {
        let sections = CriticalSections::from_replies(&[vec![1, 0, 0, 200, 210]], 1).unwrap();
        assert!(sections.stalled);
        assert_eq!(sections.compute_max_wait(WARM_UP), None);
    }

    #[test]
    fn handoff_requires_a_waiter_in_another_client() {
        let first = vec![0, 0, 0, 1, 10, 0, 500, 600, 610, 0, 605, 700, 710];
        let second = vec![0, 0, 5, 17, 30];
        let sections = CriticalSections::from_replies(&[first, second], 4).unwrap();
        assert_eq!(sections.compute_median_handoff(), Some(7.0));
    }
}
