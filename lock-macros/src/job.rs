//! The rules for combining `once_per`, `tick` and `retry_failed` with other options.

use proc_macro2::Ident;
use syn::{Error, Expr, ExprLit, Lit, Result};

use crate::key::Keys;
use crate::tokens::strip_groups;

/// Returns whether the options make the function a job. The runtime rejects the combinations that
/// depend on the value of an expression.
pub(crate) fn validate_job_options(pairs: &[(Ident, Expr)], keys: &Keys) -> Result<bool> {
    let find_option = |option: &str| pairs.iter().find(|(name, _)| name == option);
    let Some((schedule, _)) = find_option("once_per").or_else(|| find_option("tick")) else {
        let message = "`retry_failed` requires `once_per` or `tick`; for example, \
                       `once_per = \"1h\", retry_failed`";
        return find_option("retry_failed")
            .map_or(Ok(false), |(name, _)| Err(Error::new(name.span(), message)));
    };
    let shared = find_option("shared").filter(|(_, value)| {
        matches!(strip_groups(value), Expr::Lit(ExprLit { lit: Lit::Bool(flag), .. }) if flag.value)
    });
    if let Some((name, _)) = shared.or_else(|| find_option("permits")) {
        let message = format!("`{schedule}` requires an exclusive lock; remove `{name}`");
        return Err(Error::new(name.span(), message));
    }
    if let Keys::Fixed(keys) = keys
        && keys.len() > 1
    {
        let message = format!("`{schedule}` requires a single key, found {}", keys.len());
        return Err(Error::new(schedule.span(), message));
    }
    Ok(true)
}
