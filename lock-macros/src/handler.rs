//! Rejects a web handler that returns `()`: it would respond with success when its body is skipped.
//!
//! A macro sees only names, so a parameter counts as an extractor if it is written like one.

use syn::{Error, FnArg, GenericArgument, PathArguments, Result, Type};

use crate::function::{Function, FunctionKind};
use crate::return_type::{is_unit, path_ends_with_any, strip_groups};
use crate::tokens::format_source;

const ROUTE_ATTRIBUTES: &[&str] = &[
    "connect",
    "debug_handler",
    "delete",
    "get",
    "handler",
    "head",
    "options",
    "patch",
    "post",
    "put",
    "route",
    "routes",
];

/// Extractors with one type argument, which distinguishes `Path<T>` from `std::path::Path`.
const GENERIC_EXTRACTORS: &[&str] = &[
    "ConnectInfo",
    "Data",
    "Extension",
    "Form",
    "Json",
    "Path",
    "Query",
    "ReqData",
    "State",
    "ThinData",
    "TypedHeader",
];

const PLAIN_EXTRACTORS: &[&str] =
    &["HttpRequest", "MatchedPath", "Multipart", "OriginalUri", "RawForm", "RawQuery"];

/// The first segment of a qualified extractor. Any other, as in `sqlx::types::Json`, rules one out.
const FRAMEWORK_MODULES: &[&str] = &["actix_web", "axum", "axum_extra", "extract", "web"];

pub(crate) fn reject_unit_handler(function: &Function) -> Result<()> {
    if !is_unit(&function.output) {
        return Ok(());
    }
    let message = |evidence: String| {
        format!(
            "{evidence} makes this function a web handler, and one that returns `()` responds \
             with success when the lock is busy and its body is skipped; return \
             `Result<(), LockError>`, or add `fallback = |error| ..` if skipping is intended"
        )
    };
    let mut paths = function.attributes.iter().map(|attribute| attribute.path());
    if let Some(path) = paths.find(|path| path_ends_with_any(path, ROUTE_ATTRIBUTES)) {
        return Err(Error::new_spanned(path, message(format!("`#[{}]`", format_source(path)))));
    }
    match find_extractor(function) {
        Some(ty) => {
            Err(Error::new_spanned(ty, message(format!("the extractor `{}`", format_source(ty)))))
        }
        None => Ok(()),
    }
}

/// Returns `None` for a function that no router accepts: one that blocks, or that takes `self` or a
/// reference.
fn find_extractor(function: &Function) -> Option<&Type> {
    if matches!(function.kind, FunctionKind::Blocking) {
        return None;
    }
    let types: Option<Vec<_>> = (function.signature.inputs.iter())
        .map(|input| match input {
            FnArg::Typed(parameter) => {
                Some(strip_groups(&parameter.ty)).filter(|ty| !matches!(ty, Type::Reference(_)))
            }
            FnArg::Receiver(_) => None,
        })
        .collect();
    types?.into_iter().find(|ty| is_extractor(ty))
}

fn is_extractor(ty: &Type) -> bool {
    let Type::Path(ty) = strip_groups(ty) else {
        return false;
    };
    let path = &ty.path;
    let arguments: Vec<_> = match path.segments.last().map(|last| &last.arguments) {
        Some(PathArguments::AngleBracketed(angled)) => angled.args.iter().collect(),
        _ => Vec::new(),
    };
    let may_be_from_framework = path.segments.len() == 1
        || FRAMEWORK_MODULES.iter().any(|module| path.segments[0].ident == module);
    match arguments.as_slice() {
        [GenericArgument::Type(inner), ..] if path_ends_with_any(path, &["Option", "Result"]) => {
            is_extractor(inner)
        }
        [GenericArgument::Type(_)] => {
            may_be_from_framework && path_ends_with_any(path, GENERIC_EXTRACTORS)
        }
        [] => may_be_from_framework && path_ends_with_any(path, PLAIN_EXTRACTORS),
        _ => false,
    }
}
