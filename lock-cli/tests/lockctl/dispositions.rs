//! Makes signal tests independent of how the test run was started.

use std::process::Command;
use std::sync::Once;

use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

/// A test process started by `nohup` or `&` ignores some signals, and children inherit `SIG_IGN`. A
/// no-op handler has the same effect on this process, but `exec` resets it to the default.
pub(crate) fn reset_inherited_signal_dispositions() {
    static INIT: Once = Once::new();
    INIT.call_once(|| {
        let runtime = Builder::new_current_thread().enable_io().build().unwrap();
        let _entered = runtime.enter();
        for kind in [SignalKind::hangup(), SignalKind::interrupt()] {
            let probe = format!("kill -{} $$", kind.as_raw_value());
            let ignored = Command::new("sh").args(["-c", &probe]).status().unwrap().success();
            if ignored {
                drop(signal(kind).unwrap());
            }
        }
    });
}
