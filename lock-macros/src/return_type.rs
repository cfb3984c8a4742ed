//! Derives the type of the locked body from the function's return type.

use syn::visit_mut::{self, VisitMut};
use syn::{
    GenericArgument, Path, PathArguments, ReturnType, Type, parse_quote, parse_quote_spanned,
};

pub(crate) fn get_declared_type(output: &ReturnType) -> Type {
    match output {
        ReturnType::Default => parse_quote!(()),
        ReturnType::Type(_, ty) => strip_groups(ty).clone(),
    }
}

pub(crate) fn strip_groups(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => strip_groups(&group.elem),
        Type::Paren(paren) => strip_groups(&paren.elem),
        other => other,
    }
}

pub(crate) fn is_unit(ty: &Type) -> bool {
    matches!(strip_groups(ty), Type::Tuple(tuple) if tuple.elems.is_empty())
}

/// Makes `ty` valid inside a function body: `Result<impl Display, E>` becomes `Result<_, E>`.
pub(crate) fn erase_impl_trait(ty: &Type) -> Type {
    struct EraseImplTrait;

    impl VisitMut for EraseImplTrait {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            match ty {
                Type::ImplTrait(opaque) => *ty = parse_quote_spanned!(opaque.impl_token.span=> _),
                _ => visit_mut::visit_type_mut(self, ty),
            }
        }
    }

    let mut ty = ty.clone();
    EraseImplTrait.visit_type_mut(&mut ty);
    ty
}

/// Returns the output of the first future type in `ty`, such as `T` in `Pin<Box<dyn Future<Output =
/// T>>>`. Returns `_` for `BoxFuture<T>`, because an alias with that name may wrap its argument in
/// another type.
pub(crate) fn find_future_output(ty: &Type) -> Option<Type> {
    struct FutureOutputVisitor(Option<Type>);

    impl FutureOutputVisitor {
        fn record_output(&mut self, path: &Path) {
            let arguments = match path.segments.last().map(|last| &last.arguments) {
                Some(PathArguments::AngleBracketed(angled)) => angled.args.last(),
                _ => None,
            };
            self.0.get_or_insert_with(|| match arguments {
                Some(GenericArgument::AssocType(output)) if output.ident == "Output" => {
                    strip_groups(&output.ty).clone()
                }
                _ => parse_quote!(_),
            });
        }
    }

    impl VisitMut for FutureOutputVisitor {
        fn visit_trait_bound_mut(&mut self, bound: &mut syn::TraitBound) {
            if path_ends_with_any(&bound.path, &["Future", "IntoFuture", "TryFuture"]) {
                self.record_output(&bound.path);
            }
        }

        // A function pointer is not a future, even if it returns one.
        fn visit_type_fn_ptr_mut(&mut self, _: &mut syn::TypeFnPtr) {}

        fn visit_type_path_mut(&mut self, ty: &mut syn::TypePath) {
            if path_ends_with_any(&ty.path, &["BoxFuture", "LocalBoxFuture"]) {
                self.record_output(&ty.path);
            }
            visit_mut::visit_type_path_mut(self, ty);
        }
    }

    let mut visitor = FutureOutputVisitor(None);
    visitor.visit_type_mut(&mut ty.clone());
    visitor.0
}

pub(crate) fn path_ends_with_any(path: &Path, names: &[&str]) -> bool {
    let last = path.segments.last();
    last.is_some_and(|last| names.iter().any(|name| last.ident == name))
}
