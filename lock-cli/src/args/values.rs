//! Parsers for option values. All ignore surrounding whitespace.

use std::time::Duration;

use clap::ValueEnum;

use super::LossPolicy;

pub(super) fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text.trim())
        .or(Err("expected a duration with a unit, such as \"500ms\", \"5m\" or \"1h 30m\""))
}

pub(super) fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    // Each listing scans the whole database.
    const MIN_INTERVAL: Duration = Duration::from_millis(100);
    let interval = parse_duration(text)?;
    if interval < MIN_INTERVAL { Err("expected at least 100ms") } else { Ok(interval) }
}

pub(super) fn parse_tick(text: &str) -> Result<u64, &'static str> {
    text.trim().parse().or(Err("expected a non-negative integer"))
}

pub(super) fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().or(Err("expected an integer number of seconds"))?;
    Ok(Duration::from_secs(seconds))
}

pub(super) fn parse_millis(text: &str) -> Result<Duration, &'static str> {
    let millis = text.trim().parse().or(Err("expected an integer number of milliseconds"))?;
    Ok(Duration::from_millis(millis))
}

pub(super) fn parse_count(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().or(Err("expected a non-negative integer"))
}

pub(super) fn parse_loss_policy(text: &str) -> Result<LossPolicy, &'static str> {
    LossPolicy::from_str(text.trim(), true).or(Err("expected \"cancel\" or \"finish\""))
}

pub(super) fn parse_max_wait(text: &str) -> Result<Duration, String> {
    parse_or_forever(text, parse_duration)
}

pub(super) fn parse_max_wait_millis(text: &str) -> Result<Duration, String> {
    parse_or_forever(text, parse_millis)
}

fn parse_or_forever(
    text: &str,
    parse: fn(&str) -> Result<Duration, &'static str>,
) -> Result<Duration, String> {
    if text.trim().eq_ignore_ascii_case("forever") {
        return Ok(Duration::MAX);
    }
    parse(text).map_err(|message| format!("{message}, or \"forever\""))
}
