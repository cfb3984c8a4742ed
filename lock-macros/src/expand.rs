//! Generates the locked function.
//!
//! ```text
//! #[redis_lock(key = "stock:{sku}", max_wait_ms = 500)]
//! async fn deduct(sku: String) -> R { BODY }
//!
//! async fn deduct(sku: String) -> R {
//!     let call = Client::ambient().key(format_args!("stock:{}", sku), LABEL).max_wait_ms(500);
//!     let body = async move {
//!         if false { return never::<R>(); }
//!         let _ = &sku;
//!         match () { () => { BODY } }
//!     };
//!     into_return::<R>(call.run(pin!(Some(body))).await)
//! }
//! ```

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Expr, Result, Type};

use crate::arguments::{self, Arguments};
use crate::function::{Function, FunctionKind, wrap_in_braces};
use crate::options::Options;
use crate::return_type::{self, path_ends_with_any};
use crate::tokens::format_source;
use crate::{handler, tail_expression, test_function};

pub(crate) fn redis_lock(options: TokenStream, item: TokenStream) -> TokenStream {
    try_expand(&options, &item).unwrap_or_else(|error| {
        // Emitting the original function prevents follow-on errors at its call sites.
        let error = error.into_compile_error();
        quote!(#error #item)
    })
}

fn try_expand(option_tokens: &TokenStream, item: &TokenStream) -> Result<TokenStream> {
    let mut function: Function = syn::parse2(item.clone())?;
    let options: Options = syn::parse2(option_tokens.clone())?;
    if options.fallback.is_none() {
        validate_return_type(&function.output)?;
        handler::reject_unit_handler(&function)?;
    }
    if let Some(reordered) = reorder_instrument_attribute(&function, &options, option_tokens, item)
    {
        return Ok(reordered);
    }
    let arguments = Arguments::capture(&mut function, &options);
    let statements = expand_body(&function, &options, &arguments)?;
    Ok(function.replace_body(statements))
}

/// Rejects `impl Trait` and `!`. Other types are checked by the trait bound on `into_return`, which
/// also resolves type aliases.
fn validate_return_type(output: &Type) -> Result<()> {
    if !matches!(output, Type::ImplTrait(_) | Type::Never(_)) {
        return Ok(());
    }
    let message = format!(
        "return type `{}` cannot represent a `LockError`; return `Result<T, E>` where \
         `E: From<LockError>`, return `()` to skip the call, or add `fallback = |error| ..`",
        format_source(output)
    );
    Err(Error::new_spanned(output, message))
}

/// `#[instrument]` records and skips variables by their names in the signature, so it must expand
/// first if this macro would remove any of them.
fn reorder_instrument_attribute(
    function: &Function,
    options: &Options,
    option_tokens: &TokenStream,
    item: &TokenStream,
) -> Option<TokenStream> {
    let (instruments, other_attributes): (Vec<_>, Vec<_>) = (function.attributes.iter())
        .partition(|attribute| path_ends_with_any(attribute.path(), &["instrument"]));
    if instruments.is_empty() || !arguments::removes_signature_bindings(&function.signature) {
        return None;
    }
    let skip_attributes = |input: syn::parse::ParseStream| {
        input.call(syn::Attribute::parse_outer)?;
        input.parse::<TokenStream>()
    };
    let item = syn::parse::Parser::parse2(skip_attributes, item.clone()).ok()?;
    let crate_path = &options.crate_path;
    Some(quote! {
        #(#instruments)*
        #[#crate_path::redis_lock(#option_tokens)]
        #(#other_attributes)*
        #item
    })
}

fn expand_body(
    function: &Function,
    options: &Options,
    arguments: &Arguments,
) -> Result<TokenStream> {
    let crate_path = &options.crate_path;
    let private = quote!(#crate_path::__private);
    let [call, fallback, body, outcome, value, error] =
        ["__call", "__fallback", "__body", "__outcome", "__value", "__error"]
            .map(|name| Ident::new(name, Span::mixed_site()));

    let body_type = return_type::erase_impl_trait(&function.output);
    // Only a function with a fallback can return `!`, possibly through an alias. Generated code
    // that follows a value of that type is unreachable.
    let allow_unreachable = options
        .fallback
        .is_some()
        .then(|| quote!(#[allow(unreachable_code, clippy::diverging_sub_expression)]));

    // A separate statement, so that the borrows and temporaries of the options end here.
    let request = expand_request(options, arguments, &private)?;
    let mut statements = quote!(let #call = #request;);

    let fallback = options.fallback.as_ref().map(|function| {
        if matches!(function, Expr::Path(_)) {
            // Wrapped in a closure, so that a mismatched generic function is reported only once.
            return quote_spanned!(make_generated_span(function)=> |#error| #function(#error));
        }
        // Evaluated before the arguments move into the body, so that it can copy or clone them.
        let typed_fallback =
            arguments.wrap_with_bindings(quote!(#private::fallback::<#body_type, _>(#function)));
        statements.extend(quote!(let #fallback = #typed_fallback;));
        fallback.to_token_stream()
    });

    // The unreachable `return` gives `?` and coercions their target type. The user's block keeps
    // its scope and span, and as a match arm it does not trigger `unused_braces`.
    let captures = &arguments.capture_statements;
    let block = tail_expression::expose_question_mark(function);
    let block = quote! {
        if false {
            #allow_unreachable
            return #private::never::<#body_type>();
        }
        #captures
        match () {
            () => #block
        }
    };
    // `clippy::needless_return` skips a closure or async block that has a generated span.
    let span = function.brace_span;
    let block = wrap_in_braces(block, span);

    let is_blocking = matches!(function.kind, FunctionKind::Blocking);
    // Written here, where the type is concrete, so that method lookup can tell a `Result` apart.
    let is_failure = quote!(|#value: &#body_type| #private::Returned(#value).is_failure());
    let run_call = if is_blocking {
        let closure = quote_spanned!(span=> move || #block);
        match options.is_job {
            true => quote!(#call.run_job_blocking(#closure, #is_failure)),
            false => quote!(#call.run_blocking(#closure)),
        }
    } else {
        let future = quote_spanned!(span=> async move #block);
        statements.extend(quote!(let #body = #future;));
        let pinned_body = quote!(::core::pin::pin!(::core::option::Option::Some(#body)));
        match options.is_job {
            true => quote!(#call.run_job(#pinned_body, #is_failure).await),
            false => quote!(#call.run(#pinned_body).await),
        }
    };

    statements.extend(match fallback {
        None => {
            let test_check = test_function::expand_test_check(function);
            quote!(#private::into_return::<#body_type>(#run_call #test_check))
        }
        // A fallback permits any return type, so an aliased future must be rejected explicitly.
        Some(fallback) if is_blocking => {
            let kind = Ident::new("__kind", make_generated_span(&function.output));
            quote! {
                let #outcome = #run_call;
                #allow_unreachable
                {
                    let #value: #body_type = #outcome.or_else(#fallback);
                    let #kind = #private::Returned(&#value).kind();
                    #private::refuse_future(#kind);
                    #value
                }
            }
        }
        Some(fallback) => quote!(#run_call.or_else(#fallback)),
    });
    Ok(statements)
}

/// Generates an expression of type `__private::Call`.
fn expand_request(
    options: &Options,
    arguments: &Arguments,
    private: &TokenStream,
) -> Result<TokenStream> {
    let keys = options.keys.expand_method_call(&arguments.names)?;
    let setter_calls = &options.setter_calls;
    Ok(arguments.wrap_with_bindings(match &options.client {
        None => quote!(#private::Client::ambient() #keys #setter_calls),
        Some(client) => {
            // Borrowed first and coerced later, or each branch of an `if` would have to be `Locks`.
            let locks = Ident::new("__locks", make_generated_span(client));
            quote!({
                let #locks = &(#client);
                #private::Client::given(#locks) #keys #setter_calls
            })
        }
    }))
}

/// Returns a span that reports errors at the user's `code` but that lints treat as generated.
fn make_generated_span(code: &impl Spanned) -> Span {
    Span::mixed_site().located_at(code.span())
}
