//! Timers across a system suspend.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::model::Timestamp;
use crate::runtime::sleep_on_clock;

#[tokio::test(start_paused = true)]
async fn deadline_that_passes_during_a_suspend_fires_within_a_second() {
    let (clock, started_at) = (Cell::new(Timestamp::MIN), Instant::now());
    let suspend = async {
        sleep(Duration::from_millis(100)).await;
        clock.set(Timestamp::MIN + Duration::from_hours(2));
    };
    tokio::join!(sleep_on_clock(|| clock.get(), Timestamp::MIN + Duration::from_hours(1)), suspend);
    assert!(started_at.elapsed() <= Duration::from_secs(1));
}
