//! Numeric options and their valid ranges.

use proc_macro2::{Literal, TokenStream};
use quote::{ToTokens, quote};
use syn::{Error, Expr, ExprLit, Lit, Result, UnOp};

use crate::tokens::{format_source, strip_groups};

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;

/// The runtime enforces the same limits on values that are not literals.
pub(crate) struct NumberOption {
    pub(crate) name: &'static str,
    min_value: u64,
    max_value: u64,
    /// The unit and the range, for diagnostics.
    expected: &'static str,
    pub(crate) example: &'static str,
}

pub(crate) const NUMBER_OPTIONS: [NumberOption; 7] = [
    NumberOption {
        name: "max_wait_ms",
        min_value: 0,
        max_value: u64::MAX,
        expected: "milliseconds, from 0 (try once) to `u64::MAX` (wait indefinitely)",
        example: "500",
    },
    NumberOption {
        name: "expire_s",
        min_value: 1,
        max_value: SECONDS_PER_DAY,
        expected: "seconds, from 1 to 86400 (use `expire_ms` for a shorter lease)",
        example: "30",
    },
    NumberOption {
        name: "expire_ms",
        min_value: 100,
        max_value: SECONDS_PER_DAY * 1000,
        expected: "milliseconds, from 100 to 86400000 (24 hours)",
        example: "1500",
    },
    NumberOption {
        name: "min_hold_s",
        min_value: 0,
        max_value: 366 * SECONDS_PER_DAY,
        expected: "seconds, up to 31622400 (366 days)",
        example: "300",
    },
    NumberOption {
        name: "max_hold_s",
        min_value: 1,
        max_value: u64::MAX,
        expected: "seconds, at least 1 (omit it for no limit)",
        example: "600",
    },
    NumberOption {
        name: "permits",
        min_value: 1,
        max_value: 10_000,
        expected: "holders, from 1 to 10000",
        example: "3",
    },
    NumberOption {
        name: "tick",
        min_value: 0,
        max_value: u64::MAX,
        expected: "ticks, from 0",
        example: "fire_time.timestamp()",
    },
];

impl NumberOption {
    /// Validates `value` if it is a literal, and returns the expression to pass at run time.
    pub(crate) fn validate(&self, value: &Expr) -> Result<TokenStream> {
        match strip_groups(value) {
            Expr::Lit(ExprLit { lit: Lit::Int(int), .. }) if self.accepts_suffix(int.suffix()) => {
                match int.base10_parse() {
                    Ok(number) if (self.min_value..=self.max_value).contains(&number) => {
                        Ok(Literal::u64_suffixed(number).into_token_stream())
                    }
                    _ => Err(self.build_error(value)),
                }
            }
            Expr::Lit(_) => Err(self.build_error(value)),
            Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)) => Err(self.build_error(value)),
            // Without a type, `30 * 86_400_000` would default to `i32` and overflow.
            _ if is_untyped_arithmetic(value) => {
                Ok(quote!(::core::convert::identity::<u64>(#value)))
            }
            _ => Ok(value.to_token_stream()),
        }
    }

    fn accepts_suffix(&self, suffix: &str) -> bool {
        matches!(suffix, "" | "u8" | "u16" | "u32" | "u64" | "usize")
            || (self.name == "tick"
                && matches!(suffix, "u128" | "i8" | "i16" | "i32" | "i64" | "i128" | "isize"))
    }

    fn build_error(&self, value: &Expr) -> Error {
        let Self { name, expected, example, .. } = self;
        let message = format!(
            "invalid value `{}` for `{name}`: expected an integer number of {expected}; \
             for example, `{name} = {example}`",
            format_source(value)
        );
        Error::new_spanned(value, message)
    }
}

/// Whether `expr` consists only of binary operators and unsuffixed integer literals.
fn is_untyped_arithmetic(expr: &Expr) -> bool {
    match strip_groups(expr) {
        Expr::Binary(binary) => {
            is_untyped_arithmetic(&binary.left) && is_untyped_arithmetic(&binary.right)
        }
        Expr::Lit(literal) => matches!(&literal.lit, Lit::Int(int) if int.suffix().is_empty()),
        _ => false,
    }
}
