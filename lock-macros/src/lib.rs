//! The `#[redis_lock]` attribute. Use it through `lock-core`, which documents it.
//!
//! `options` and `function` parse the input, `arguments` moves the arguments into the locked body,
//! and `expand` generates the output. This crate contains no locking logic: the generated code
//! calls `lock_core::__private`.

mod arguments;
mod attributes;
mod duration;
mod expand;
mod function;
mod handler;
mod invisible_groups;
mod job;
mod key;
mod number;
mod options;
mod pattern;
mod return_type;
mod tail_expression;
mod template;
mod test_function;
#[cfg(test)]
mod tests;
mod tokens;

use proc_macro::TokenStream;

// Rustdoc appends this to the documentation of the re-export, where the examples can be compiled.
/// The attribute is implemented in `lock-macros` and used through `lock-core`.
#[proc_macro_attribute]
pub fn redis_lock(options: TokenStream, item: TokenStream) -> TokenStream {
    expand::redis_lock(options.into(), item.into()).into()
}
