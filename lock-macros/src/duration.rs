//! Options that take a duration, and their valid ranges.

use std::time::Duration;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Error, Expr, ExprLit, Lit, Result};

use crate::tokens::{format_source, strip_groups};

const DAY: Duration = Duration::from_hours(24);
const LEAP_YEAR: Duration = Duration::from_hours(366 * 24);

/// The runtime enforces the same limits on values that are not literals.
pub(crate) struct DurationOption {
    pub(crate) name: &'static str,
    min_value: Duration,
    max_value: Duration,
    /// The range, for diagnostics.
    expected: &'static str,
    pub(crate) example: &'static str,
}

pub(crate) const DURATION_OPTIONS: [DurationOption; 5] = [
    DurationOption {
        name: "max_wait",
        min_value: Duration::ZERO,
        max_value: Duration::MAX,
        expected: "any duration (`Duration::MAX` waits indefinitely)",
        example: "\"500ms\"",
    },
    DurationOption {
        name: "expire",
        min_value: Duration::from_millis(100),
        max_value: DAY,
        expected: "a duration from 100 ms to 24 hours",
        example: "\"30s\"",
    },
    DurationOption {
        name: "min_hold",
        min_value: Duration::ZERO,
        max_value: LEAP_YEAR,
        expected: "a duration up to 366 days",
        example: "\"5m\"",
    },
    DurationOption {
        name: "max_hold",
        min_value: Duration::from_nanos(1),
        max_value: Duration::MAX,
        expected: "a duration above zero (omit it for no limit)",
        example: "\"1h 30m\"",
    },
    DurationOption {
        name: "once_per",
        min_value: Duration::from_secs(1),
        max_value: LEAP_YEAR,
        expected: "a duration from 1 second to 366 days",
        example: "\"1h\"",
    },
];

impl DurationOption {
    /// Parses and validates `value` if it is a literal, and returns the expression to pass at run time.
    pub(crate) fn validate(&self, value: &Expr) -> Result<TokenStream> {
        let text = match strip_groups(value) {
            Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => text.value(),
            Expr::Lit(_) => {
                let cause = "expected a string with a unit, or a `Duration` expression";
                return Err(self.build_error(value, cause));
            }
            _ => return Ok(value.to_token_stream()),
        };
        let duration = humantime::parse_duration(&text)
            .map_err(|error| self.build_error(value, &error.to_string()))?;
        if !(self.min_value..=self.max_value).contains(&duration) {
            return Err(self.build_error(value, &format!("expected {}", self.expected)));
        }
        if self.name == "once_per" && duration.subsec_nanos() % 1_000_000 != 0 {
            return Err(self.build_error(value, "expected a whole number of milliseconds"));
        }
        let (seconds, nanos) = (duration.as_secs(), duration.subsec_nanos());
        Ok(quote!(::core::time::Duration::new(#seconds, #nanos)))
    }

    fn build_error(&self, value: &Expr, cause: &str) -> Error {
        let Self { name, example, .. } = self;
        let message = format!(
            "invalid value `{}` for `{name}`: {cause}; for example, `{name} = {example}`",
            format_source(value)
        );
        Error::new_spanned(value, message)
    }
}
