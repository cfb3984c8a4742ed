//! Key templates: format strings whose placeholders may access fields.
//!
//! `"order:{req.user.id:>08}"` becomes `format_args!("order:{:>08}", req.user.id)`.

use proc_macro2::{Ident, TokenStream};
use quote::quote;
use syn::ext::IdentExt;
use syn::{Error, Index, LitStr, Member, Result};
use unicode_ident::{is_xid_continue, is_xid_start};

use crate::tokens::{find_closest_match, format_quoted_list};

const MAX_KEY_BYTES: usize = 4096;

pub(crate) struct Template {
    literal: LitStr,
    /// The format string, with the argument names removed from its placeholders.
    format: String,
    placeholders: Vec<Placeholder>,
}

struct Placeholder {
    variable: String,
    fields: Vec<Member>,
}

impl Template {
    pub(crate) fn parse(literal: &LitStr) -> Result<Self> {
        let mut template =
            Self { literal: literal.clone(), format: String::new(), placeholders: Vec::new() };
        let text = literal.value();
        let mut rest = text.as_str();
        let mut fixed_bytes = 0;
        while let Some(index) = rest.find(['{', '}']) {
            let (fixed, from_brace) = rest.split_at(index);
            template.format.push_str(fixed);
            fixed_bytes += fixed.len();
            rest = if from_brace.starts_with("{{") || from_brace.starts_with("}}") {
                template.format.push_str(&from_brace[..2]);
                fixed_bytes += 1;
                &from_brace[2..]
            } else {
                template.consume_placeholder(from_brace)?
            };
        }
        template.format.push_str(rest);
        fixed_bytes += rest.len();
        if text.is_empty() || fixed_bytes > MAX_KEY_BYTES {
            return Err(template.build_error(format!(
                "a key must be 1 to {MAX_KEY_BYTES} bytes long, found {fixed_bytes}; \
                 for example, `key = \"order:{{id}}\"`"
            )));
        }
        Ok(template)
    }

    /// Parses the placeholder at the start of `text`, and returns the remaining text.
    fn consume_placeholder<'a>(&mut self, text: &'a str) -> Result<&'a str> {
        let Some(text) = text.strip_prefix('{') else {
            return Err(
                self.build_error("unmatched `}` in key template; use `}}` for a literal brace")
            );
        };
        let split = text.split_once('}');
        let Some((contents, rest)) = split.filter(|(contents, _)| !contents.contains('{')) else {
            return Err(self.build_error(
                "unmatched `{` in key template; close the placeholder, as in `{id}`, \
                 or use `{{` for a literal brace",
            ));
        };
        let (path, spec) = contents.split_at(contents.find(':').unwrap_or(contents.len()));
        if path.trim().is_empty() {
            return Err(self
                .build_error("empty placeholder in key template; name an argument, as in `{id}`"));
        }
        let placeholder = self.parse_placeholder(path).filter(|_| !spec.starts_with("::"));
        let placeholder = placeholder.ok_or_else(|| {
            self.build_error(format!(
                "invalid placeholder `{{{}}}`: expected an argument or a field, such as \
                 `{{order.id}}`; for other expressions, use `key = format!(\"..\", ..)`",
                contents.escape_debug()
            ))
        })?;
        self.placeholders.push(placeholder);
        self.format.extend(["{", spec, "}"]);
        Ok(rest)
    }

    fn parse_placeholder(&self, path: &str) -> Option<Placeholder> {
        let mut parts = path.split('.').map(str::trim);
        let variable = match parts.next()? {
            "self" => "self".to_owned(),
            name => self.parse_identifier(name)?.unraw().to_string(),
        };
        let parse_field = |part: &str| match part.parse() {
            Ok(index) => Some(Member::Unnamed(Index { index, span: self.literal.span() })),
            Err(_) => self.parse_identifier(part).map(Member::Named),
        };
        let fields = parts.map(parse_field).collect::<Option<_>>()?;
        Some(Placeholder { variable, fields })
    }

    /// Parses `name` as an identifier, which is raw if `name` is a keyword.
    fn parse_identifier(&self, name: &str) -> Option<Ident> {
        let name = name.strip_prefix("r#").unwrap_or(name);
        // `Ident::new` panics on an invalid identifier.
        let mut characters = name.chars();
        let is_valid = characters.next().is_some_and(|c| c == '_' || is_xid_start(c))
            && characters.all(is_xid_continue)
            && !matches!(name, "_" | "self" | "Self" | "super" | "crate");
        let identifier = is_valid.then(|| Ident::new(name, self.literal.span()))?;
        let is_keyword = name == "gen" || syn::parse2::<Ident>(quote!(#identifier)).is_err();
        Some(if is_keyword { Ident::new_raw(name, identifier.span()) } else { identifier })
    }

    pub(crate) fn source(&self) -> String {
        self.literal.value()
    }

    pub(crate) fn expand(&self, arguments: &[Ident]) -> Result<TokenStream> {
        let format = LitStr::new(&self.format, self.literal.span());
        let mut values = Vec::new();
        for Placeholder { variable, fields } in &self.placeholders {
            let variable = self.resolve_variable(variable, arguments)?;
            values.push(quote!(#variable #(.#fields)*));
        }
        Ok(quote!(::core::format_args!(#format #(, #values)*)))
    }

    fn resolve_variable(&self, name: &str, arguments: &[Ident]) -> Result<Ident> {
        if let Some(argument) = arguments.iter().find(|argument| argument.unraw() == name) {
            // Under `macro_rules` only the argument's own span resolves to it.
            let mut variable = argument.clone();
            variable.set_span(argument.span().located_at(self.literal.span()));
            return Ok(variable);
        }
        let is_constant = name.contains(char::is_uppercase) && !name.contains(char::is_lowercase);
        if let Some(constant) = self.parse_identifier(name).filter(|_| is_constant) {
            return Ok(constant);
        }
        let names: Vec<_> = arguments.iter().map(|argument| argument.unraw().to_string()).collect();
        let names = || names.iter().map(String::as_str);
        let hint = match find_closest_match(name, names()) {
            _ if name == "self" => "`self` is available only in methods".to_owned(),
            Some(argument) => format!("did you mean `{{{argument}}}`?"),
            None if arguments.is_empty() => format!("use `{{{{{name}}}}}` for literal braces"),
            None => format!(
                "use one of {}, or `{{{{{name}}}}}` for literal braces",
                format_quoted_list(names())
            ),
        };
        Err(self.build_error(format!("unknown argument `{name}` in key template; {hint}")))
    }

    fn build_error(&self, message: impl std::fmt::Display) -> Error {
        Error::new(self.literal.span(), message)
    }
}
