//! The `key` and `keys` options.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::{Error, Expr, ExprLit, Lit, Result};

use crate::invisible_groups::parse_macro_arguments;
use crate::return_type::path_ends_with_any;
use crate::template::Template;
use crate::tokens::{ReferencedIdentifiers, format_source, strip_groups};

const MAX_KEY_COUNT: usize = 1000;

pub(crate) enum Keys {
    /// A single key, or an array literal of keys.
    Fixed(Vec<Key>),
    /// An iterator expression, evaluated at run time.
    Dynamic(Box<Expr>),
}

pub(crate) enum Key {
    Template(Template),
    Expression(Box<Expr>),
}

impl Keys {
    pub(crate) fn parse_key_option(value: &Expr) -> Result<Self> {
        let Expr::Array(array) = strip_groups(value) else {
            return Ok(Self::Fixed(vec![Key::parse(value)?]));
        };
        if !(1..=MAX_KEY_COUNT).contains(&array.elems.len()) {
            let message = format!(
                "a key array must have 1 to {MAX_KEY_COUNT} elements, found {}; \
                 for example, `key = [\"a:{{from}}\", \"a:{{to}}\"]`",
                array.elems.len()
            );
            return Err(Error::new_spanned(value, message));
        }
        let keys = array.elems.iter().map(Key::parse);
        keys.collect::<Result<_>>().map(Self::Fixed)
    }

    pub(crate) fn parse_keys_option(value: Expr) -> Result<Self> {
        match strip_groups(&value) {
            // As an iterator, `keys = ["a:{id}"]` would lock the literal `a:{id}` for every id.
            Expr::Array(_) => Self::parse_key_option(&value),
            Expr::Reference(borrow) if matches!(strip_groups(&borrow.expr), Expr::Array(_)) => {
                Self::parse_key_option(&borrow.expr)
            }
            Expr::Lit(_) => {
                let message = format!(
                    "`keys` must be an iterator, such as `keys = &ids`, found the literal `{}`; \
                     for a single lock, use `key = ..`",
                    format_source(&value)
                );
                Err(Error::new_spanned(value, message))
            }
            _ => Ok(Self::Dynamic(Box::new(value))),
        }
    }

    /// Generates the method call on `__private::Client` that sets the keys and the metrics label.
    pub(crate) fn expand_method_call(&self, arguments: &[Ident]) -> Result<TokenStream> {
        let keys = match self {
            Self::Fixed(keys) => keys,
            Self::Dynamic(iterator) => {
                reject_nested_template(iterator, arguments)?;
                let label = format_source(iterator);
                return Ok(quote!(.keys(#iterator, #label)));
            }
        };
        let label = keys.iter().map(Key::to_label).collect::<Vec<_>>().join(", ");
        let expanded = keys.iter().map(|key| key.expand(arguments));
        Ok(match expanded.collect::<Result<Vec<_>>>()?.as_slice() {
            [key] => quote!(.key(#key, #label)),
            keys => quote!(.keys([#(#keys),*], #label)),
        })
    }

    /// The variable that `keys = ids` or `keys = ids.into_iter()..` moves.
    pub(crate) fn consumed_identifier(&self) -> Option<&Ident> {
        let Self::Dynamic(iterator) = self else {
            return None;
        };
        let mut expr = strip_groups(iterator);
        let mut by_value = true;
        while let Expr::MethodCall(call) = expr {
            by_value = call.method == "into_iter" || call.method == "map";
            expr = strip_groups(&call.receiver);
        }
        match expr {
            Expr::Path(variable) if by_value => variable.path.get_ident(),
            _ => None,
        }
    }
}

impl Key {
    fn parse(value: &Expr) -> Result<Self> {
        match strip_groups(value) {
            Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => {
                Template::parse(text).map(Self::Template)
            }
            _ => Ok(Self::Expression(Box::new(value.clone()))),
        }
    }

    fn to_label(&self) -> String {
        match self {
            Self::Template(template) => template.source(),
            Self::Expression(expr) => format_source(expr),
        }
    }

    fn expand(&self, arguments: &[Ident]) -> Result<TokenStream> {
        match self {
            Self::Template(template) => template.expand(arguments),
            Self::Expression(expr) => {
                reject_nested_template(expr, arguments)?;
                Ok(quote!(::core::format_args!("{}", #expr)))
            }
        }
    }
}

/// In `vec!["a:{id}"]` or `"a:{id}".to_string()`, the placeholder would not be substituted.
fn reject_nested_template(expr: &Expr, arguments: &[Ident]) -> Result<()> {
    let check = |inner: &Expr| reject_nested_template(inner, arguments);
    match strip_groups(expr) {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => {
            let identifiers = ReferencedIdentifiers::from_tokens(text.to_token_stream());
            if arguments.iter().any(|name| identifiers.contains(name)) {
                let message = format!(
                    "placeholders in `{}` are not substituted inside an expression; use the \
                     literal as the whole key, as in `key = \"a:{{id}}\"` or \
                     `key = [\"a:{{from}}\", \"a:{{to}}\"]`, or use `format!`",
                    text.token()
                );
                return Err(Error::new_spanned(text, message));
            }
            Ok(())
        }
        Expr::Reference(borrow) => check(&borrow.expr),
        Expr::Array(array) => array.elems.iter().try_for_each(check),
        Expr::MethodCall(call) if call.args.is_empty() => check(&call.receiver),
        Expr::Macro(call) if path_ends_with_any(&call.mac.path, &["vec", "concat"]) => {
            parse_macro_arguments(&call.mac).iter().flatten().try_for_each(check)
        }
        _ => Ok(()),
    }
}
