//! Tracks how many bodies run concurrently.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::*;

#[derive(Clone, Default)]
pub struct ConcurrencyTracker(Arc<Counts>);

#[derive(Default)]
struct Counts {
    active_count: AtomicUsize,
    peak_concurrency: AtomicUsize,
    entry_count: AtomicUsize,
}

impl ConcurrencyTracker {
    /// Counts the caller as active until the returned value is dropped.
    pub fn enter(&self) -> impl Send + use<> {
        let counts = self.0.clone();
        let active_count = counts.active_count.fetch_add(1, SeqCst) + 1;
        counts.peak_concurrency.fetch_max(active_count, SeqCst);
        counts.entry_count.fetch_add(1, SeqCst);
        OnDrop(move || {
            counts.active_count.fetch_sub(1, SeqCst);
        })
    }

    /// Returns a body that is active for `duration`.
    pub fn run_for(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<> {
        let tracker = self.clone();
        async move {
            let _active = tracker.enter();
            sleep(duration).await;
        }
    }

    /// Returns a body that is active just long enough to expose an overlap.
    pub fn run_briefly(&self) -> impl Future<Output = ()> + Send + use<> {
        self.run_for(ms(1))
    }

    pub async fn wait_for_entry(&self) {
        wait_until_async("a body starts", async || self.entry_count() > 0).await;
    }

    pub fn active_count(&self) -> usize {
        self.0.active_count.load(SeqCst)
    }

    pub fn peak_concurrency(&self) -> usize {
        self.0.peak_concurrency.load(SeqCst)
    }

    pub fn entry_count(&self) -> usize {
        self.0.entry_count.load(SeqCst)
    }
}
