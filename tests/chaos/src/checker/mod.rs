//! Checks the sections for mutual exclusion, increasing fences and leases lost without a cause.

mod jobs;

use std::collections::BTreeMap;
use std::time::Duration;

use crate::fault::FaultLog;
use crate::history::{CallOutcome, Section, Version};
use crate::workload::{LONG_LEASE, PERMIT_COUNT, Workload};
pub(crate) use jobs::find_repeated_runs;

/// A holder is stopped this soon after its key is deleted, or else by [`MAX_UNNOTIFIED_AGE`].
const NOTIFICATION_DELAY: Duration = Duration::from_millis(100);
const MAX_UNNOTIFIED_AGE: Duration = Duration::from_millis(350);

/// Added to those limits for a loaded machine. The sum stays far below the renewal interval of
/// [`LONG_LEASE`], so a holder that is not notified is still reported.
const SCHEDULING_DELAY: Duration = Duration::from_millis(400);

/// A section, with its fence for one key.
type Acquisition<'a> = (&'a Section, u64);

/// Returns one message per overlap, non-increasing fence and unexplained loss.
pub(crate) fn find_violations(sections: &[Section], faults: &FaultLog) -> Vec<String> {
    let mut by_key = BTreeMap::<&str, Vec<Acquisition>>::new();
    for section in sections {
        for (key, fence) in &section.fences {
            by_key.entry(key).or_default().push((section, *fence));
        }
    }
    let mut violations = Vec::new();
    for (key, mut acquisitions) in by_key {
        acquisitions.sort_by_key(|(section, _)| section.start);
        let mut running: Vec<Acquisition> = Vec::new();
        let mut highest_fence = 0;
        for (section, fence) in acquisitions {
            running.retain(|(earlier, _)| earlier.end > section.start);
            if is_overlap((section, fence), &running, faults) {
                violations.push(format!("overlap on {key}: {section:?} began inside {running:?}"));
            }
            // Otherwise the worker may have been stopped between the lease check and `start`.
            let has_reliable_start = section.start <= section.end;
            if section.workload.is_exclusive()
                && fence <= highest_fence
                && has_reliable_start
                && !is_awaiting_notification(section, section.start, faults)
            {
                violations
                    .push(format!("fence on {key} is not above {highest_fence}: {section:?}"));
            }
            running.push((section, fence));
            highest_fence = highest_fence.max(fence);
        }
    }
    let losses = sections.iter().filter(|section| is_unexplained_loss(section, faults));
    violations.extend(losses.map(|section| format!("loss without a cause: {section:?}")));
    violations
}

fn is_overlap(acquisition: Acquisition, running: &[Acquisition], faults: &FaultLog) -> bool {
    let (section, _) = acquisition;
    let mut holders: Vec<_> =
        running.iter().copied().filter(|(earlier, _)| earlier.start <= section.end).collect();
    holders.push(acquisition);
    // The holder with the highest fence came after any deletion that the others preceded.
    let newest_fence = holders.iter().map(|(_, fence)| *fence).max();
    holders.retain(|&(holder, fence)| {
        Some(fence) == newest_fence || !is_awaiting_notification(holder, section.start, faults)
    });
    let Some((first, _)) = holders.first() else { return false };
    let capacity = match first.workload {
        Workload::Reader => usize::MAX,
        Workload::Permit => PERMIT_COUNT as usize,
        _ => 1,
    };
    holders.len() > capacity || holders.iter().any(|(other, _)| other.workload != first.workload)
}

/// Whether the keys were deleted before `time`, and `holder` stopped as soon after that as it must.
fn is_awaiting_notification(holder: &Section, time: Duration, faults: &FaultLog) -> bool {
    faults.deletions.iter().any(|deletion| {
        let deadline = match holder.worker.version {
            Version::Current if !faults.has_silent_deletions => (deletion.end + NOTIFICATION_DELAY)
                .max(holder.start.min(deletion.end) + MAX_UNNOTIFIED_AGE),
            // It is not notified, and detects the loss at its next renewal.
            _ => deletion.end + holder.workload.lease() / 3,
        };
        deletion.start <= time && holder.end <= deadline + SCHEDULING_DELAY
    })
}

/// Short leases are exempt because most faults outlast them. The released version is exempt because
/// it starts a body after a handoff with less than its lease.
fn is_unexplained_loss(section: &Section, faults: &FaultLog) -> bool {
    section.outcome == CallOutcome::Lost
        && section.workload.lease() == LONG_LEASE
        && section.worker.version == Version::Current
        && !faults.lease_ending_faults.iter().any(|fault| {
            fault.start <= section.returned_at && section.start <= fault.end + SCHEDULING_DELAY
        })
}

#[cfg(test)]
mod tests;
