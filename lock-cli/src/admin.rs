//! The administrative subcommands: `list`, `status`, `release`, `jobs`, `reset` and `health`.

use std::io::{self, BufRead, Write};
use std::slice;

use lock_core::{Locks, Mode};
use serde_json::json;

use crate::args::{OutputFormat, ReleaseArgs};
use crate::error::{CliError, exit_code};
use crate::escape::escape_name;
use crate::output::{self, LockJson};

pub(crate) async fn list_locks(
    locks: &Locks,
    prefix: &str,
    format: OutputFormat,
) -> Result<u8, CliError> {
    output::print_text(&output::format_locks(&locks.list(prefix).await?, format)?)?;
    Ok(0)
}

pub(crate) async fn show_status(
    locks: &Locks,
    key: &str,
    format: OutputFormat,
) -> Result<u8, CliError> {
    let held = locks.inspect(key).await?;
    match &held {
        _ if format.json => output::print_json(&held.as_ref().map(LockJson::from))?,
        Some(lock) => output::print_text(&output::format_locks(slice::from_ref(lock), format)?)?,
        None => output::print_line(&format!("{} is free", escape_name(key)))?,
    }
    Ok(if held.is_some() { 0 } else { exit_code::FAILURE })
}

pub(crate) async fn list_jobs(
    locks: &Locks,
    prefix: &str,
    format: OutputFormat,
) -> Result<u8, CliError> {
    output::print_text(&output::format_runs(&locks.list_runs(prefix).await?, format)?)?;
    Ok(0)
}

pub(crate) async fn reset_job(
    locks: &Locks,
    key: &str,
    format: OutputFormat,
) -> Result<u8, CliError> {
    let was_reset = locks.reset_run(key).await?;
    if format.json {
        output::print_json(&json!({ "reset": was_reset }))?;
    } else if was_reset {
        output::print_line(&format!("reset {}", escape_name(key)))?;
    }
    if !was_reset {
        return Err(CliError::new(exit_code::FAILURE, format!("{key:?} has no run record")));
    }
    Ok(0)
}

pub(crate) async fn check_health(locks: &Locks, format: OutputFormat) -> Result<u8, CliError> {
    let error = locks.check_health().await.err();
    if format.json {
        let message = error.as_ref().map(ToString::to_string);
        output::print_json(&json!({ "healthy": error.is_none(), "error": message }))?;
    } else if error.is_none() {
        output::print_line("healthy")?;
    }
    // One code for every cause: the library reports an evicting server as `Invalid`.
    error.map_or(Ok(0), |error| Err(CliError::new(exit_code::UNAVAILABLE, error)))
}

pub(crate) async fn release_locks(locks: &Locks, args: ReleaseArgs) -> Result<u8, CliError> {
    if args.all && args.key.as_deref() == Some("") {
        // Usually the expansion of an unset shell variable.
        let message = "PREFIX is empty; omit it to release every lock";
        return Err(CliError::new(exit_code::INVALID, message));
    }
    let key = args.key.unwrap_or_default();
    let released_count = if args.all {
        release_all(locks, &key, args.yes).await?
    } else {
        usize::from(locks.force_release(&key).await?)
    };
    let not_found = released_count == 0 && !args.all;
    if args.format.json {
        output::print_json(&json!({ "released": released_count }))?;
    } else if !not_found {
        output::print_line(&format!("released {}", format_lock_count(released_count)))?;
    }
    if not_found {
        let reason = match locks.inspect(&key).await? {
            Some(lock) if matches!(lock.mode, Mode::Foreign) => {
                "holds a value written by another program, and was not released"
            }
            _ => "was not held",
        };
        return Err(CliError::new(exit_code::FAILURE, format!("{key:?} {reason}")));
    }
    Ok(0)
}

async fn release_all(locks: &Locks, prefix: &str, confirmed: bool) -> Result<usize, CliError> {
    if !confirmed {
        let lock_count = match locks.list(prefix).await?.len() {
            0 => return Ok(0),
            count => format_lock_count(count),
        };
        let selection = match prefix {
            "" => "every lock".to_owned(),
            _ => format!("every lock whose key starts with {prefix:?}"),
        };
        if !prompt_for_confirmation(&format!("Release {selection} ({lock_count} now)?"))? {
            let message = "release not confirmed; answer \"y\", or pass --yes";
            return Err(CliError::new(exit_code::FAILURE, message));
        }
    }
    Ok(locks.force_release_all(prefix).await?)
}

fn prompt_for_confirmation(question: &str) -> io::Result<bool> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = Vec::new();
    io::stdin().lock().read_until(b'\n', &mut answer)?;
    answer.make_ascii_lowercase();
    Ok(matches!(answer.trim_ascii(), b"y" | b"yes"))
}

fn format_lock_count(count: usize) -> String {
    format!("{count} lock{}", if count == 1 { "" } else { "s" })
}
