//! `list --watch`: repeats the listing.

use std::io::{self, IsTerminal};
use std::time::Duration;

use lock_core::{LockError, Locks};

use crate::args::OutputFormat;
use crate::error::{CliError, print_warning};
use crate::output::{format_locks, write_stdout};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Returns when stdout is closed. Only the first listing's error is fatal, because it usually
/// indicates a configuration error and later ones an outage.
pub(crate) async fn watch_locks(
    locks: &Locks,
    prefix: &str,
    interval: Duration,
    format: OutputFormat,
) -> Result<u8, CliError> {
    let should_redraw = !format.json && io::stdout().is_terminal();
    let preamble = if should_redraw { CLEAR_SCREEN } else { "" };
    let separator = if should_redraw || format.json { "" } else { "\n" };
    let mut listing: Result<_, LockError> = Ok(locks.list(prefix).await?);
    loop {
        let text = match &listing {
            Ok(held) => format!("{preamble}{}{separator}", format_locks(held, format)?),
            Err(_) => preamble.to_owned(),
        };
        if !write_stdout(&text)? {
            return Ok(0);
        }
        if let Err(error) = &listing {
            print_warning(&format!("{error}; retrying"));
        }
        tokio::time::sleep(interval).await;
        listing = locks.list(prefix).await;
    }
}
