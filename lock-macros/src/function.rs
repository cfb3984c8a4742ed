//! Parses the annotated function and finds the code that must run under the lock.
//!
//! The body is kept as unparsed tokens where possible, so that incomplete code still expands in an
//! IDE.

use proc_macro2::{Delimiter, Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream, Parser};
use syn::{
    Attribute, Block, Error, Expr, ExprAsync, Result, Signature, Stmt, Token, Type, Visibility,
    parse_quote,
};

use crate::{invisible_groups, return_type};

pub(crate) struct Function {
    pub(crate) attributes: Vec<Attribute>,
    visibility: Visibility,
    pub(crate) signature: Signature,
    pub(crate) brace_span: Span,
    inner_attributes: Vec<Attribute>,
    pub(crate) kind: FunctionKind,
    /// The block that runs under the lock, with its braces.
    pub(crate) body: TokenStream,
    /// The type of that block.
    pub(crate) output: Type,
}

pub(crate) enum FunctionKind {
    Async,
    Blocking,
    /// A non-async `fn` whose body is a single, possibly boxed, async block, as `async_trait`
    /// generates. Holds that whole expression.
    Future(Box<Expr>),
}

impl Parse for Function {
    fn parse(input: ParseStream) -> Result<Self> {
        let attributes = input.call(Attribute::parse_outer)?;
        let visibility = input.parse()?;
        let start = input.span();
        let signature: Signature = input.parse().map_err(|_| {
            let message = "`#[redis_lock]` applies only to functions; add it to each `fn` to lock";
            Error::new(start, message)
        })?;
        if let Some(constness) = signature.constness {
            let message = "a `const fn` cannot acquire a lock; remove `const`";
            return Err(Error::new(constness.span, message));
        }
        let block = extract_body_group(input.parse()?)?;
        let (inner_attributes, body) = split_inner_attributes(&block)?;
        let mut function = Self {
            attributes,
            visibility,
            output: return_type::get_declared_type(&signature.output),
            signature,
            brace_span: block.span(),
            inner_attributes,
            kind: FunctionKind::Async,
            body,
        };
        if function.signature.asyncness.is_none() {
            function.kind = function.classify_non_async()?;
        }
        Ok(function)
    }
}

impl Function {
    /// If the function returns a future, narrows `body` and `output` to its async block: locking
    /// only the construction of the future would leave its execution unprotected.
    fn classify_non_async(&mut self) -> Result<FunctionKind> {
        let future_output = return_type::find_future_output(&self.output);
        if let Ok(mut outer_expr) = syn::parse2::<Expr>(
            invisible_groups::remove_invisible_groups_in_block(self.body.clone()),
        ) && let Some(future) = find_async_block(&mut outer_expr)
        {
            self.body = future.block.to_token_stream();
            self.output = future_output.unwrap_or_else(|| parse_quote!(_));
            if let Expr::Block(outer) = &mut outer_expr
                && let Some(Stmt::Expr(expr, _)) = outer.block.stmts.pop()
            {
                outer_expr = expr;
            }
            return Ok(FunctionKind::Future(Box::new(outer_expr)));
        }
        if future_output.is_some() {
            return Err(Error::new_spanned(
                &self.output,
                "the returned future would run after the lock is released; use an \
                 `async fn`, or make the whole body one `async move { .. }` or \
                 `Box::pin(async move { .. })`",
            ));
        }
        Ok(FunctionKind::Blocking)
    }

    /// Emits the function with `statements` as the contents of its body.
    pub(crate) fn replace_body(self, mut statements: TokenStream) -> TokenStream {
        if let FunctionKind::Future(mut outer_expr) = self.kind {
            if let Some(future) = find_async_block(&mut outer_expr) {
                future.capture.get_or_insert_default();
                future.block.stmts = vec![Stmt::Expr(Expr::Verbatim(statements), None)];
            }
            statements = outer_expr.into_token_stream();
        }
        let Self { attributes, visibility, signature, inner_attributes, .. } = self;
        let block = wrap_in_braces(quote!(#(#inner_attributes)* #statements), self.brace_span);
        quote!(#(#attributes)* #visibility #signature #block)
    }
}

/// Returns the async block that `expr` consists of, possibly boxed. Returns `None` if there are
/// other statements, because they would run without the lock.
fn find_async_block(expr: &mut Expr) -> Option<&mut ExprAsync> {
    let inner = match expr {
        Expr::Async(block) => return Some(block),
        Expr::Group(group) => &mut group.expr,
        Expr::Paren(paren) => &mut paren.expr,
        Expr::Block(block) => get_sole_expression(&mut block.block)?,
        Expr::Call(call) if is_box_pin(&call.func) => call.args.first_mut()?,
        Expr::MethodCall(call) if call.method == "boxed" || call.method == "boxed_local" => {
            &mut call.receiver
        }
        _ => return None,
    };
    find_async_block(inner)
}

fn get_sole_expression(block: &mut Block) -> Option<&mut Expr> {
    match block.stmts.as_mut_slice() {
        [Stmt::Expr(expr, None)] => Some(expr),
        _ => None,
    }
}

fn is_box_pin(function: &Expr) -> bool {
    let Expr::Path(function) = function else {
        return false;
    };
    let mut names = function.path.segments.iter().rev().map(|segment| &segment.ident);
    names.next().is_some_and(|name| name == "pin") && names.next().is_some_and(|name| name == "Box")
}

/// Returns the body's brace group, which `macro_rules` may have wrapped in invisible groups.
fn extract_body_group(token: TokenTree) -> Result<Group> {
    match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => Ok(group),
        TokenTree::Group(group) if group.delimiter() == Delimiter::None => {
            extract_body_group(syn::parse2(group.stream())?)
        }
        other => Err(Error::new(
            other.span(),
            "`#[redis_lock]` requires a function body; add it to each implementation",
        )),
    }
}

/// Inner attributes apply to the function, so they must stay first in it.
fn split_inner_attributes(block: &Group) -> Result<(Vec<Attribute>, TokenStream)> {
    let split = |input: ParseStream| {
        let has_inner_attributes = input.peek(Token![#]) && input.peek2(Token![!]);
        let attributes = input.call(Attribute::parse_inner)?;
        let statements = input.parse()?;
        let body = if has_inner_attributes {
            invisible_groups::remove_invisible_groups_in_block(
                wrap_in_braces(statements, block.span()).into_token_stream(),
            )
        } else {
            block.to_token_stream()
        };
        Ok((attributes, body))
    };
    split.parse2(block.stream())
}

pub(crate) fn wrap_in_braces(statements: TokenStream, span: Span) -> Group {
    let mut group = Group::new(Delimiter::Brace, statements);
    group.set_span(span);
    group
}
