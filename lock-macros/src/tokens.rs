//! Helpers that inspect and format tokens without parsing them.

use std::collections::HashSet;

use proc_macro2::{Delimiter, Ident, TokenStream, TokenTree};
use quote::ToTokens;
use syn::Expr;
use syn::ext::IdentExt;

/// The identifiers that a token stream may reference. An over-approximation: it includes field
/// names.
#[derive(Default)]
pub(crate) struct ReferencedIdentifiers(HashSet<String>);

impl ReferencedIdentifiers {
    pub(crate) fn from_tokens(tokens: TokenStream) -> Self {
        let mut identifiers = Self::default();
        identifiers.add(tokens);
        identifiers
    }

    pub(crate) fn add(&mut self, tokens: TokenStream) {
        for token in tokens {
            match token {
                TokenTree::Ident(name) => {
                    self.0.insert(name.unraw().to_string());
                }
                TokenTree::Group(group) => self.add(group.stream()),
                TokenTree::Literal(literal) => self.add_placeholders(&literal.to_string()),
                TokenTree::Punct(_) => {}
            }
        }
    }

    /// Templates and format strings also reference variables: `"{id}"`, `"{id:width$}"`.
    fn add_placeholders(&mut self, text: &str) {
        let words = text
            .split('{')
            .skip(1)
            .filter_map(|rest| rest.split('}').next())
            .flat_map(|contents| contents.split(|c: char| !c.is_alphanumeric() && c != '_'));
        self.0.extend(words.map(str::to_owned));
    }

    pub(crate) fn contains(&self, name: &Ident) -> bool {
        self.0.contains(&name.unraw().to_string())
    }
}

/// Strips parentheses, and the invisible groups around `macro_rules` fragments.
pub(crate) fn strip_groups(expr: &Expr) -> &Expr {
    match expr {
        Expr::Group(group) => strip_groups(&group.expr),
        Expr::Paren(paren) => strip_groups(&paren.expr),
        other => other,
    }
}

/// Formats `code` with conventional spacing: `Job::Nightly`, where `to_string` returns `Job ::
/// Nightly`.
pub(crate) fn format_source(code: &impl ToTokens) -> String {
    let is_word = |c: char| c.is_alphanumeric() || matches!(c, '_' | '"');
    let mut text = String::new();
    for token in code.to_token_stream() {
        let token_text = match token {
            TokenTree::Group(group) => {
                let contents = format_source(&group.stream());
                match group.delimiter() {
                    Delimiter::Parenthesis => format!("({contents})"),
                    Delimiter::Bracket => format!("[{contents}]"),
                    Delimiter::Brace => format!("{{{contents}}}"),
                    Delimiter::None => contents,
                }
            }
            other => other.to_string(),
        };
        if text.ends_with(',') || (text.ends_with(is_word) && token_text.starts_with(is_word)) {
            text.push(' ');
        }
        text.push_str(&token_text);
    }
    text
}

/// Returns the candidate most similar to `word`, if it is close enough to suggest.
pub(crate) fn find_closest_match<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, candidate), candidate))
        .filter(|(similarity, _)| *similarity > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Formats `words` as `` `a`, `b`, `c` ``.
pub(crate) fn format_quoted_list<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let quoted: Vec<_> = words.into_iter().map(|word| format!("`{word}`")).collect();
    quoted.join(", ")
}
