//! Makes a locked test that returns `()` fail on a lock error, instead of passing without its body.

use proc_macro2::TokenStream;
use quote::quote;

use crate::function::{Function, FunctionKind};
use crate::return_type::{is_unit, path_ends_with_any};

const TEST_ATTRIBUTES: &[&str] = &["test", "rstest", "test_case"];

/// Generates a method call on `__private::Outcome`, or nothing if `function` cannot be a test.
pub(crate) fn expand_test_check(function: &Function) -> Option<TokenStream> {
    let has_attribute = |names: &[&str]| {
        function.attributes.iter().any(|attribute| path_ends_with_any(attribute.path(), names))
    };
    // A `should_panic` test fails by returning, and a panic would make it pass.
    if !is_unit(&function.output) || has_attribute(&["should_panic"]) {
        return None;
    }
    if has_attribute(TEST_ATTRIBUTES) {
        return Some(quote!(.fail_test_on_error()));
    }
    // A `#[test]` above this attribute has already removed itself, so only the run time can tell.
    let name = function.signature.ident.to_string();
    (matches!(function.kind, FunctionKind::Blocking) && function.signature.inputs.is_empty())
        .then(|| quote!(.fail_on_error_if_test(::core::cfg!(test), ::core::module_path!(), #name)))
}
