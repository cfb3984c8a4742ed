//! The clock of an application's tokio runtime, which a test can pause, readable from any thread.

use std::sync::Mutex;

use tokio::runtime::Handle;
use tokio::time::Instant;

use super::read_clock;
use crate::model::Timestamp;

pub(super) struct TokioClock {
    /// One moment on both time scales.
    origin: (Instant, Timestamp),
    state: Mutex<State>,
}

struct State {
    source: Source,
    last_reading: Timestamp,
}

enum Source {
    Runtime(Handle),
    /// The runtime has ended, when this clock and the system's had these readings.
    System {
        own_reading: Timestamp,
        system_reading: Timestamp,
    },
}

impl TokioClock {
    /// `handle` must be the current runtime.
    pub(super) fn new(handle: Handle) -> TokioClock {
        let origin = (Instant::now(), read_clock());
        let state = State { source: Source::Runtime(handle), last_reading: origin.1 };
        TokioClock { origin, state: Mutex::new(state) }
    }

    /// Returns the time, and whether it differs from the previous reading.
    pub(super) fn read(&self) -> (Timestamp, bool) {
        let mut state = self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let previous_reading = state.last_reading;
        let reading = self.update_reading(&mut state);
        (reading, reading != previous_reading)
    }

    /// Continues from the current reading at the rate of the system's clock.
    pub(super) fn detach(&self) {
        let mut state = self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let own_reading = self.update_reading(&mut state);
        state.source = Source::System { own_reading, system_reading: read_clock() };
    }

    pub(super) fn to_instant(&self, timestamp: Timestamp) -> Instant {
        self.origin.0 + (timestamp - self.origin.1)
    }

    fn update_reading(&self, state: &mut State) -> Timestamp {
        match &state.source {
            // A guard in a thread-local can outlive tokio's context, and then `enter` would panic.
            Source::Runtime(_)
                if Handle::try_current().is_err_and(|error| error.is_thread_local_destroyed()) => {}
            Source::Runtime(handle) => {
                let _context = handle.enter();
                state.last_reading = self.origin.1 + (Instant::now() - self.origin.0);
            }
            Source::System { own_reading, system_reading } => {
                state.last_reading = *own_reading + (read_clock() - *system_reading);
            }
        }
        state.last_reading
    }
}

/// Whether the current runtime's clock is paused. tokio has no API for that, so this checks whether
/// it advances during one tick of the system's clock.
pub(super) fn is_current_clock_paused() -> bool {
    let (before, system_before) = (Instant::now(), std::time::Instant::now());
    while std::time::Instant::now() == system_before {
        std::hint::spin_loop();
    }
    Instant::now() == before
}
