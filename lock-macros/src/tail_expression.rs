//! Keeps `clippy::needless_question_mark` working on the last expression of the body.
//!
//! The lint checks the operand of a `return` and the tail of a function, but not the tail of a
//! nested block, which the locked body is. Clippy does not report a generated `return` as needless.
//!
//! ```text
//! { ..; Ok(value?) }      { ..; return Ok(value?) }
//! ```

use proc_macro2::{Delimiter, Ident, Span, TokenStream, TokenTree};
use quote::ToTokens;

use crate::function::{Function, FunctionKind, wrap_in_braces};
use crate::invisible_groups::remove_invisible_groups_in_block;

/// Returns the body, with `return` before a tail of the form `Ok(..?)` or `Some(..?)`.
pub(crate) fn expose_question_mark(function: &Function) -> TokenStream {
    insert_return(function).unwrap_or_else(|| function.body.clone())
}

fn insert_return(function: &Function) -> Option<TokenStream> {
    let TokenTree::Group(block) = function.body.clone().into_iter().next()? else {
        return None;
    };
    let mut tokens: Vec<_> = block.stream().into_iter().collect();
    let [statements @ .., TokenTree::Ident(variant), TokenTree::Group(operand)] = &*tokens else {
        return None;
    };
    // After other statements, clippy checks the tail only in an `async fn`.
    let is_checked_tail = statements.last().is_none_or(|previous| {
        matches!(function.kind, FunctionKind::Async) && ends_statement(previous)
    });
    let is_wrapped_question_mark = (variant == "Ok" || variant == "Some")
        && operand.delimiter() == Delimiter::Parenthesis
        && operand.stream().into_iter().last().is_some_and(|last| is_punct(&last, '?'));
    if !is_checked_tail || !is_wrapped_question_mark {
        return None;
    }
    let (index, span) = (statements.len(), Span::mixed_site().located_at(variant.span()));
    tokens.insert(index, Ident::new("return", span).into());
    let block = wrap_in_braces(tokens.into_iter().collect(), block.span());
    Some(remove_invisible_groups_in_block(block.into_token_stream()))
}

fn ends_statement(token: &TokenTree) -> bool {
    is_punct(token, ';')
        || matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace)
}

fn is_punct(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == character)
}
