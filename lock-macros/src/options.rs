//! Parses and validates the attribute's options.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, ExprLit, Lit, Path, Result, Token, parse_quote};

use crate::duration::DURATION_OPTIONS;
use crate::key::Keys;
use crate::number::NUMBER_OPTIONS;
use crate::tokens::{
    ReferencedIdentifiers, find_closest_match, format_quoted_list, format_source, strip_groups,
};
use crate::{invisible_groups, job};

/// Each option with an example value, for diagnostics.
const NON_NUMERIC_OPTIONS: [(&str, &str); 9] = [
    ("key", "\"order:{id}\""),
    ("keys", "&ids"),
    ("on_lost", "\"finish\""),
    ("release", "\"background\""),
    ("shared", "true"),
    ("retry_failed", "true"),
    ("client", "self.locks"),
    ("fallback", "lock_core::skip_if_busy"),
    ("crate", "::lock_core"),
];

/// Option names from other lock libraries, each with the equivalent to suggest.
const SYNONYMS: [(&str, &str); 9] = [
    ("name", "key"),
    ("ttl", "expire"),
    ("lease", "expire"),
    ("timeout", "max_wait"),
    ("wait", "max_wait"),
    ("every", "once_per"),
    ("period", "once_per"),
    ("interval", "once_per"),
    ("read", "shared"),
];

/// Mutually exclusive options, each pair with a hint for the diagnostic.
const CONFLICTS: [(&str, &str, &str); 9] = [
    ("key", "keys", "use `key` for a fixed set of locks, or `keys` for an iterator"),
    ("expire_s", "expire_ms", "both set the lease duration"),
    ("expire", "expire_s", "both set the lease duration"),
    ("expire", "expire_ms", "both set the lease duration"),
    ("max_wait", "max_wait_ms", "both set the maximum wait"),
    ("min_hold", "min_hold_s", "both set the minimum hold time"),
    ("max_hold", "max_hold_s", "both set the maximum hold time"),
    (
        "once_per",
        "tick",
        "use `once_per` for a fixed period, or `tick` for a scheduler's fire time",
    ),
    ("shared", "permits", "use `shared` for a read lock, or `permits` for a semaphore"),
];

pub(crate) struct Options {
    pub(crate) keys: Keys,
    /// Method calls on `__private::Call`, such as `.max_wait_ms(500)`, in the order written.
    pub(crate) setter_calls: TokenStream,
    /// Whether the outcome of the body is recorded.
    pub(crate) is_job: bool,
    pub(crate) client: Option<Expr>,
    pub(crate) fallback: Option<Expr>,
    pub(crate) crate_path: Path,
    pub(crate) referenced_identifiers: ReferencedIdentifiers,
}

impl Parse for Options {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut keys = None;
        let mut setter_calls = TokenStream::new();
        let mut client = None;
        let mut fallback = None;
        let mut crate_path = parse_quote!(::lock_core);
        let mut referenced_identifiers = ReferencedIdentifiers::default();
        let pairs = parse_pairs(input)?;
        for (name, value) in pairs.iter().cloned() {
            referenced_identifiers.add(value.to_token_stream());
            match name.to_string().as_str() {
                "key" => keys = Some(Keys::parse_key_option(&value)?),
                "keys" => keys = Some(Keys::parse_keys_option(value)?),
                "client" => client = Some(reject_literal(&name, value)?),
                "fallback" => fallback = Some(reject_literal(&name, value)?),
                "crate" => crate_path = parse_crate_path(&value)?,
                _ => setter_calls.extend(expand_setter_call(&name, &value)?),
            }
        }
        let keys = keys.ok_or_else(|| {
            let message =
                "missing option `key`; for example, `#[redis_lock(key = \"order:{id}\")]`";
            Error::new(Span::call_site(), message)
        })?;
        let is_job = job::validate_job_options(&pairs, &keys)?;
        Ok(Self {
            keys,
            setter_calls,
            is_job,
            client,
            fallback,
            crate_path,
            referenced_identifiers,
        })
    }
}

impl Options {
    /// The variables that `keys` and `fallback` take by value.
    pub(crate) fn consumed_identifiers(&self) -> Vec<&Ident> {
        let fallback = match self.fallback.as_ref().map(strip_groups) {
            Some(Expr::Path(function)) => function.path.get_ident(),
            _ => None,
        };
        self.keys.consumed_identifier().into_iter().chain(fallback).collect()
    }
}

fn parse_pairs(input: ParseStream) -> Result<Vec<(Ident, Expr)>> {
    let mut pairs: Vec<(Ident, Expr)> = Vec::new();
    while !input.is_empty() {
        let name = input.call(Ident::parse_any).map_err(|error| {
            let message = "expected an option name; for example, `key = \"order:{id}\"`";
            Error::new(error.span(), message)
        })?;
        validate_name(&name)?;
        for (previous, _) in &pairs {
            check_conflicts(previous, &name)?;
        }
        let value = parse_value(input, &name)?;
        if !input.is_empty() && input.parse::<Token![,]>().is_err() {
            return Err(input.error(format!("expected `,` after the value of `{name}`")));
        }
        pairs.push((name, value));
    }
    Ok(pairs)
}

fn parse_value(input: ParseStream, name: &Ident) -> Result<Expr> {
    let is_at_end = || input.is_empty() || input.peek(Token![,]);
    if is_flag(name) && is_at_end() {
        return Ok(parse_quote!(true));
    }
    if input.parse::<Token![=]>().is_err() || is_at_end() {
        let message = format!("`{name}` requires a value; for example, {}", format_example(name));
        return Err(Error::new(name.span(), message));
    }
    let mut value = input.parse()?;
    invisible_groups::remove_invisible_groups(&mut value);
    Ok(value)
}

fn is_flag(name: &Ident) -> bool {
    name == "shared" || name == "retry_failed"
}

fn iter_options() -> impl Iterator<Item = (&'static str, &'static str)> {
    let numbers = NUMBER_OPTIONS.map(|option| (option.name, option.example));
    let durations = DURATION_OPTIONS.map(|option| (option.name, option.example));
    NON_NUMERIC_OPTIONS.into_iter().chain(durations).chain(numbers)
}

fn format_example(name: &Ident) -> String {
    let value = iter_options().find(|(known, _)| name == known);
    format!("`{name} = {}`", value.map_or("..", |(_, value)| value))
}

fn validate_name(name: &Ident) -> Result<()> {
    let names = || iter_options().map(|(name, _)| name);
    let actual = name.to_string();
    if names().any(|known| known == actual) {
        return Ok(());
    }
    let suggestion = SYNONYMS
        .into_iter()
        .find_map(|(synonym, option)| actual.starts_with(synonym).then_some(option))
        .or_else(|| find_closest_match(&actual, names()))
        .map(|known| format!("; did you mean `{known}`?"))
        .unwrap_or_default();
    let message = format!(
        "unknown option `{name}`{suggestion}\nvalid options are {}",
        format_quoted_list(names())
    );
    Err(Error::new(name.span(), message))
}

fn check_conflicts(previous: &Ident, name: &Ident) -> Result<()> {
    let conflict = CONFLICTS
        .iter()
        .find(|(a, b, _)| (previous == a && name == b) || (previous == b && name == a));
    let message = match conflict {
        Some((a, b, hint)) => format!("`{a}` and `{b}` are mutually exclusive; {hint}"),
        None if previous != name => return Ok(()),
        None if name == "key" => {
            "duplicate option `key`; to acquire multiple locks, use `key = [\"a\", \"b\"]`"
                .to_owned()
        }
        None => format!("duplicate option `{name}`"),
    };
    Err(Error::new(name.span(), message))
}

fn expand_setter_call(name: &Ident, value: &Expr) -> Result<TokenStream> {
    let method = Ident::new(&name.to_string(), Span::call_site());
    if let Some(option) = NUMBER_OPTIONS.iter().find(|option| name == option.name) {
        let number = option.validate(value)?;
        return Ok(quote!(.#method(#number)));
    }
    if let Some(option) = DURATION_OPTIONS.iter().find(|option| name == option.name) {
        let duration = option.validate(value)?;
        return Ok(quote!(.#method(#duration)));
    }
    if is_flag(name) {
        return Ok(quote!(.#method(#value)));
    }
    let text = parse_string_literal(value).map(|text| text.trim().to_lowercase());
    let expected = match (name.to_string().as_str(), text.as_deref()) {
        ("on_lost", Some("cancel")) | ("release", Some("confirmed")) => {
            return Ok(TokenStream::new());
        }
        ("on_lost", Some("finish")) => return Ok(quote!(.finish_on_lost())),
        ("release", Some("background")) => return Ok(quote!(.release_in_background())),
        ("on_lost", _) => {
            "`\"cancel\"` to cancel the body when the lease is lost, or `\"finish\"` to run it to \
             completion"
        }
        _ => "`\"confirmed\"` to wait for the release, or `\"background\"` to return before it",
    };
    let message =
        format!("invalid value `{}` for `{name}`: expected {expected}", format_source(value));
    Err(Error::new_spanned(value, message))
}

fn parse_string_literal(value: &Expr) -> Option<String> {
    match strip_groups(value) {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
        _ => None,
    }
}

fn reject_literal(name: &Ident, value: Expr) -> Result<Expr> {
    if !matches!(strip_groups(&value), Expr::Lit(_)) {
        return Ok(value);
    }
    let expected = if name == "client" {
        "an expression that derefs to `Locks`"
    } else {
        "a function or closure from `LockError` to the return type"
    };
    // The value is not repeated: a literal `client` is usually a URL, which may contain a password.
    let message = format!(
        "`{name}` must be {expected}, not a literal; for example, {}",
        format_example(name)
    );
    Err(Error::new_spanned(value, message))
}

/// Accepts a bare path, or a string literal as serde and tokio do.
fn parse_crate_path(value: &Expr) -> Result<Path> {
    match strip_groups(value) {
        Expr::Path(path) if path.qself.is_none() => Some(path.path.clone()),
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => {
            text.parse_with(Path::parse_mod_style).ok()
        }
        _ => None,
    }
    .filter(|path| path.segments.iter().all(|segment| segment.arguments.is_none()))
    .ok_or_else(|| {
        let message = format!(
            "invalid value `{}` for `crate`: expected the path of lock-core; \
             for example, `crate = ::my_locks`",
            format_source(value)
        );
        Error::new_spanned(value, message)
    })
}
