//! Filters attributes by name, including those nested in `cfg_attr`.

use proc_macro2::{TokenStream, TokenTree};
use quote::quote;
use syn::{Attribute, Meta, MetaList, Path};

use crate::return_type::path_ends_with_any;

pub(crate) fn select_by_name(attributes: &[Attribute], names: &[&str]) -> Vec<Attribute> {
    filter_attributes(attributes, &|path| path_ends_with_any(path, names))
}

pub(crate) fn exclude_by_name(attributes: &[Attribute], name: &str) -> Vec<Attribute> {
    filter_attributes(attributes, &|path| !path.is_ident(name))
}

fn filter_attributes(
    attributes: &[Attribute],
    predicate: &impl Fn(&Path) -> bool,
) -> Vec<Attribute> {
    let filter_attribute = |attribute: &Attribute| {
        Some(Attribute { meta: filter_meta(&attribute.meta, predicate)?, ..attribute.clone() })
    };
    attributes.iter().filter_map(filter_attribute).collect()
}

fn filter_meta(meta: &Meta, predicate: &impl Fn(&Path) -> bool) -> Option<Meta> {
    let list = match meta {
        Meta::List(list) if list.path.is_ident("cfg_attr") => list,
        _ => return predicate(meta.path()).then(|| meta.clone()),
    };
    let tokens: Vec<_> = list.tokens.clone().into_iter().collect();
    let mut parts = tokens
        .split(|token| matches!(token, TokenTree::Punct(punct) if punct.as_char() == ','))
        .map(|part| part.iter().cloned().collect::<TokenStream>());
    let condition = parts.next()?;
    let retained: Vec<_> =
        parts.filter_map(|part| filter_meta(&syn::parse2(part).ok()?, predicate)).collect();
    let tokens = quote!(#condition, #(#retained),*);
    (!retained.is_empty()).then(|| MetaList { tokens, ..list.clone() }.into())
}
