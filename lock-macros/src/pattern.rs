//! Analyzes and rewrites parameter patterns.

use proc_macro2::Ident;
use syn::visit_mut::{self, VisitMut};
use syn::{Pat, PatIdent, PatStruct};

/// The variables that a pattern binds.
#[derive(Default)]
pub(crate) struct Bindings {
    /// In the order of declaration.
    pub(crate) variables: Vec<PatIdent>,
    /// Whether part of the value is not moved into a variable, as with `_`, `..` and `ref`.
    pub(crate) is_partial: bool,
}

impl Bindings {
    pub(crate) fn from_pattern(pattern: &Pat) -> Self {
        let mut bindings = Self::default();
        bindings.visit_pat_mut(&mut pattern.clone());
        bindings.is_partial |= bindings.variables.is_empty();
        bindings
    }

    pub(crate) fn names(&self) -> impl DoubleEndedIterator<Item = &Ident> {
        self.variables.iter().map(|variable| &variable.ident)
    }
}

impl VisitMut for Bindings {
    fn visit_pat_mut(&mut self, pattern: &mut Pat) {
        match pattern {
            Pat::Ident(variable) if !is_unit_struct(variable) => {
                self.is_partial |= variable.by_ref.is_some() || variable.subpat.is_some();
                self.variables.push(variable.clone());
            }
            Pat::Struct(PatStruct { rest: None, .. })
            | Pat::Paren(_)
            | Pat::Reference(_)
            | Pat::Slice(_)
            | Pat::Tuple(_)
            | Pat::TupleStruct(_) => {}
            _ => self.is_partial = true,
        }
        visit_mut::visit_pat_mut(self, pattern);
    }
}

/// Only capitalization distinguishes the unit struct in `Admin: Admin` from a variable.
fn is_unit_struct(variable: &PatIdent) -> bool {
    let name = variable.ident.to_string();
    name.starts_with(char::is_uppercase) && name.contains(char::is_lowercase)
}

/// Removes `mut`, `ref` and `&` from `pattern`, so that matching a reference binds references.
pub(crate) fn to_borrowing_pattern(pattern: &Pat) -> Pat {
    struct RemoveRefs;

    impl VisitMut for RemoveRefs {
        fn visit_pat_mut(&mut self, pattern: &mut Pat) {
            while let Pat::Reference(reference) = pattern {
                *pattern = (*reference.pat).clone();
            }
            if let Pat::Ident(variable) = pattern {
                variable.by_ref = None;
            }
            visit_mut::visit_pat_mut(self, pattern);
        }
    }

    let mut pattern = pattern.clone();
    RemoveRefs.visit_pat_mut(&mut pattern);
    remove_mut(&mut pattern);
    pattern
}

pub(crate) fn remove_mut(pattern: &mut Pat) {
    struct RemoveMut;

    impl VisitMut for RemoveMut {
        fn visit_pat_ident_mut(&mut self, variable: &mut PatIdent) {
            variable.mutability = None;
            visit_mut::visit_pat_ident_mut(self, variable);
        }
    }

    RemoveMut.visit_pat_mut(pattern);
}
