//! Table and JSON output on stdout.

mod locks;
mod runs;

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;
use tabwriter::TabWriter;

use crate::escape::escape_json;
pub(crate) use locks::{LockJson, format_locks};
pub(crate) use runs::format_runs;

/// The table cell for an absent value.
const EMPTY_CELL: &str = "-";

/// Returns `false` if the reader has closed the pipe, as `head` does when it exits early.
pub(crate) fn write_stdout(text: &str) -> io::Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true),
    }
}

pub(crate) fn print_text(text: &str) -> io::Result<()> {
    write_stdout(text).map(drop)
}

pub(crate) fn print_line(line: &str) -> io::Result<()> {
    print_text(&format!("{line}\n"))
}

pub(crate) fn print_json(value: &impl Serialize) -> io::Result<()> {
    print_text(&format_json(value)?)
}

fn format_json(value: &impl Serialize) -> io::Result<String> {
    Ok(escape_json(&serde_json::to_string(value)?) + "\n")
}

/// Aligns the columns. The cells must already be escaped.
fn format_table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<String> {
    let mut bytes = Vec::new();
    let mut table = TabWriter::new(&mut bytes);
    writeln!(table, "{}", header.join("\t"))?;
    for row in rows {
        writeln!(table, "{}", row.join("\t"))?;
    }
    table.flush()?;
    String::from_utf8(bytes).map_err(io::Error::other)
}

fn format_optional(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| EMPTY_CELL.to_owned())
}

fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}
