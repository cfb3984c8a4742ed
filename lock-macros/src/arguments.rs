//! Moves every argument into the locked body, so that arguments drop before the lock is released
//! and in the same order as in an unannotated function.
//!
//! A `move` block captures only the variables that it uses, and drops them in order of first use.
//! The block therefore starts with a use of each argument, in reverse order. A pattern that binds
//! only part of its value leaves the rest unnamed, so that parameter gets a generated name and is
//! destructured inside the block. Locals drop before captures, so all later parameters are rebound
//! as locals too.
//!
//! ```text
//! fn f(a: A, (b, _): (B, C), d: D)      fn f(a: A, (__arg1): (B, C), d: D)
//!
//!                                       let _ = &d; let _ = &__arg1; let _ = &a;
//!                                       let mut __arg1 = __arg1; let (b, _) = __arg1;
//!                                       let d = d;
//! ```

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Block, Expr, FnArg, Pat, PatType, ReceiverKind, Signature, Stmt, Type, parse_quote,
};

use crate::attributes;
use crate::function::{Function, FunctionKind};
use crate::invisible_groups::remove_invisible_groups_in_block;
use crate::options::Options;
use crate::pattern::{self, Bindings};
use crate::tokens::ReferencedIdentifiers;

/// Prefix of generated parameter names. `async_trait` uses the same one.
const GENERATED_NAME_PREFIX: &str = "__arg";

#[derive(Default)]
pub(crate) struct Arguments {
    /// The variables that a key template may reference.
    pub(crate) names: Vec<Ident>,
    /// Statements that bind, by reference, the variables of renamed parameters for the options.
    option_bindings: TokenStream,
    /// Statements to insert at the start of the body.
    pub(crate) capture_statements: TokenStream,
}

impl Arguments {
    /// Generates the capture statements, and rewrites the parameters of `function` as required.
    pub(crate) fn capture(function: &mut Function, options: &Options) -> Self {
        let returns_future = matches!(function.kind, FunctionKind::Future(_));
        let destructured = find_destructured_parameters(function, &options.referenced_identifiers);
        let mut analyzer = CaptureAnalyzer {
            arguments: Self::default(),
            option_identifiers: &options.referenced_identifiers,
            body_identifiers: ReferencedIdentifiers::from_tokens(function.body.clone()),
            consumed_identifiers: options.consumed_identifiers(),
            returns_future,
            use_statements: Vec::new(),
            local_bindings: TokenStream::new(),
        };
        for (index, input) in function.signature.inputs.iter_mut().enumerate() {
            match input {
                FnArg::Receiver(receiver) => {
                    let is_borrowed = matches!(receiver.kind, ReceiverKind::Reference(..));
                    analyzer.analyze_receiver(
                        Ident::new("self", receiver.self_token.span),
                        is_borrowed,
                    );
                }
                FnArg::Typed(parameter) => {
                    analyzer.analyze_parameter(index, parameter, &destructured)
                }
            }
        }
        let mut arguments = analyzer.arguments;
        arguments.capture_statements.extend(analyzer.use_statements.into_iter().rev());
        arguments.capture_statements.extend(analyzer.local_bindings);
        arguments
    }

    /// Wraps `expr` in a block where all of `names` are in scope.
    pub(crate) fn wrap_with_bindings(&self, expr: TokenStream) -> TokenStream {
        let option_bindings = &self.option_bindings;
        if option_bindings.is_empty() {
            return expr;
        }
        quote!({ #option_bindings #expr })
    }
}

/// Whether [`Arguments::capture`] would remove a variable binding from the signature.
pub(crate) fn removes_signature_bindings(signature: &Signature) -> bool {
    iter_typed_parameters(signature).any(|parameter| {
        let bindings = Bindings::from_pattern(&parameter.pat);
        bindings.is_partial && !bindings.variables.is_empty() && !is_reference(&parameter.ty)
    })
}

struct CaptureAnalyzer<'a> {
    arguments: Arguments,
    option_identifiers: &'a ReferencedIdentifiers,
    body_identifiers: ReferencedIdentifiers,
    consumed_identifiers: Vec<&'a Ident>,
    /// An explicit async block must not capture additional arguments: it may have to be `Send` or
    /// `'static` when they are not.
    returns_future: bool,
    use_statements: Vec<TokenStream>,
    local_bindings: TokenStream,
}

impl CaptureAnalyzer<'_> {
    fn analyze_receiver(&mut self, name: Ident, is_borrowed: bool) {
        if !is_borrowed {
            self.capture_variable(&name, &[]);
        }
        self.arguments.names.push(name);
    }

    fn analyze_parameter(
        &mut self,
        index: usize,
        parameter: &mut PatType,
        destructured: &[(Ident, Pat)],
    ) {
        let cfg = attributes::select_by_name(&parameter.attrs, &["cfg"]);
        let bindings = Bindings::from_pattern(&parameter.pat);
        for name in bindings.names() {
            match destructured.iter().find(|(generated_name, _)| generated_name == name) {
                Some((_, pattern)) => self.expose_destructured_bindings(name, pattern, &cfg),
                None if is_generated_name(name) => {}
                None => self.arguments.names.push(name.clone()),
            }
        }
        if is_reference(&parameter.ty) {
            return;
        }
        if bindings.is_partial && !self.returns_future {
            return self.destructure_in_body(index, parameter, &bindings);
        }
        for name in bindings.names() {
            self.capture_variable(name, &cfg);
        }
        // A capture counts as a use, so an unused argument is rebound to preserve its warning.
        let is_unused = |name: &Ident| {
            !name.to_string().starts_with('_')
                && !self.body_identifiers.contains(name)
                && !self.option_identifiers.contains(name)
        };
        if !self.returns_future
            && (!self.local_bindings.is_empty() || bindings.names().any(is_unused))
        {
            self.rebind_as_local(parameter, &bindings);
        }
    }

    fn capture_variable(&mut self, name: &Ident, cfg: &[Attribute]) {
        let should_capture = !self.returns_future || self.option_identifiers.contains(name);
        if should_capture && !self.is_consumed(name) {
            self.use_statements.push(emit_use(name, cfg));
        }
    }

    fn is_consumed(&self, name: &Ident) -> bool {
        self.consumed_identifiers.contains(&name) && !self.body_identifiers.contains(name)
    }

    fn rebind_as_local(&mut self, parameter: &mut PatType, bindings: &Bindings) {
        let attributes = take_binding_attributes(parameter);
        let cfg = attributes::select_by_name(&parameter.attrs, &["cfg"]);
        pattern::remove_mut(&mut parameter.pat);
        for variable in &bindings.variables {
            let name = &variable.ident;
            if !self.is_consumed(name) {
                let uses = emit_option_uses([name], self.option_identifiers, &cfg);
                self.local_bindings.extend(quote! {
                    #(#attributes)*
                    #[allow(
                        clippy::no_effect_underscore_binding,
                        clippy::shadow_same,
                        clippy::used_underscore_binding
                    )]
                    let #variable = #name;
                    #uses
                });
            }
        }
    }

    fn destructure_in_body(&mut self, index: usize, parameter: &mut PatType, bindings: &Bindings) {
        let generated_name =
            format_ident!("{GENERATED_NAME_PREFIX}{index}", span = Span::mixed_site());
        let attributes = take_binding_attributes(parameter);
        let cfg = attributes::select_by_name(&parameter.attrs, &["cfg"]);
        // The parentheses stop `#[instrument]` from recording the generated name as a field.
        let pattern = std::mem::replace(&mut *parameter.pat, parse_quote!((#generated_name)));
        self.use_statements.push(emit_use(&generated_name, &cfg));
        if matches!(pattern, Pat::Wild(_)) && self.local_bindings.is_empty() {
            return;
        }
        self.bind_for_options(&generated_name, &pattern, &cfg);
        let uses = emit_option_uses(bindings.names(), self.option_identifiers, &cfg);
        self.local_bindings.extend(quote! {
            #(#cfg)* let mut #generated_name = #generated_name;
            #(#attributes)* let #pattern = #generated_name;
            #uses
        });
    }

    /// Makes the variables of a pattern available to the options after an earlier attribute has
    /// moved that pattern into the body.
    fn expose_destructured_bindings(
        &mut self,
        generated_name: &Ident,
        pattern: &Pat,
        cfg: &[Attribute],
    ) {
        let bindings = Bindings::from_pattern(pattern);
        self.arguments.names.extend(bindings.names().cloned());
        self.bind_for_options(generated_name, pattern, cfg);
    }

    fn bind_for_options(&mut self, generated_name: &Ident, pattern: &Pat, cfg: &[Attribute]) {
        let bindings = Bindings::from_pattern(pattern);
        if bindings.names().any(|name| self.option_identifiers.contains(name)) {
            let pattern = pattern::to_borrowing_pattern(pattern);
            let uses = bindings.names().map(|name| emit_use(name, cfg));
            self.arguments
                .option_bindings
                .extend(quote!(#(#cfg)* let #pattern = &#generated_name; #(#uses)*));
        }
    }
}

/// Finds the parameter rebindings that `async_trait` or an earlier `#[redis_lock]` inserted into
/// the body, and returns each generated name with its original pattern. Marks rebound variables
/// that the options reference as used.
fn find_destructured_parameters(
    function: &mut Function,
    option_identifiers: &ReferencedIdentifiers,
) -> Vec<(Ident, Pat)> {
    struct RebindingVisitor<'a> {
        option_identifiers: &'a ReferencedIdentifiers,
        destructured: Vec<(Ident, Pat)>,
    }

    impl VisitMut for RebindingVisitor<'_> {
        fn visit_block_mut(&mut self, block: &mut Block) {
            visit_mut::visit_block_mut(self, block);
            for statement in std::mem::take(&mut block.stmts) {
                let uses = self.analyze_statement(&statement);
                block.stmts.push(statement);
                block.stmts.extend(uses.map(|uses| Stmt::Item(syn::Item::Verbatim(uses))));
            }
        }
    }

    impl RebindingVisitor<'_> {
        fn analyze_statement(&mut self, statement: &Stmt) -> Option<TokenStream> {
            let Stmt::Local(local) = statement else {
                return None;
            };
            let source = get_moved_variable(&local.init.as_ref()?.expr)?;
            if !matches!(&local.pat, Pat::Ident(variable) if variable.ident == *source) {
                is_generated_name(source).then_some(())?;
                self.destructured.push((source.clone(), local.pat.clone()));
            }
            let cfg = attributes::select_by_name(&local.attrs, &["cfg"]);
            let bindings = Bindings::from_pattern(&local.pat);
            Some(emit_option_uses(bindings.names(), self.option_identifiers, &cfg))
        }
    }

    let mut visitor = RebindingVisitor { option_identifiers, destructured: Vec::new() };
    let may_rebind = matches!(function.kind, FunctionKind::Future(_))
        || iter_typed_parameters(&function.signature)
            .any(|parameter| Bindings::from_pattern(&parameter.pat).names().any(is_generated_name));
    if may_rebind
        && let Ok(mut body) =
            syn::parse2::<Block>(remove_invisible_groups_in_block(function.body.clone()))
    {
        visitor.visit_block_mut(&mut body);
        function.body = body.into_token_stream();
    }
    visitor.destructured
}

/// Returns `x` if `expr` is `x` or `{ ..; x }`.
fn get_moved_variable(expr: &Expr) -> Option<&Ident> {
    match expr {
        Expr::Path(variable) => variable.path.get_ident(),
        Expr::Block(block) => match block.block.stmts.last()? {
            Stmt::Expr(tail, None) => get_moved_variable(tail),
            _ => None,
        },
        _ => None,
    }
}

fn emit_use(name: &Ident, cfg: &[Attribute]) -> TokenStream {
    // The name needs the user's span to resolve, so clippy attributes this use of `_x` to the user.
    let allow = (name.to_string().starts_with('_') && !is_generated_name(name))
        .then(|| quote!(#[allow(clippy::used_underscore_binding)]));
    quote!(#(#cfg)* #allow let _ = &#name;)
}

/// Suppresses `unused_variables` for the variables that only the options reference.
fn emit_option_uses<'a>(
    names: impl IntoIterator<Item = &'a Ident>,
    option_identifiers: &ReferencedIdentifiers,
    cfg: &[Attribute],
) -> TokenStream {
    let uses = names.into_iter().filter(|name| option_identifiers.contains(name));
    uses.map(|name| emit_use(name, cfg)).collect()
}

/// Returns the attributes for a `let` that rebinds `parameter`. `#[expect]` is moved, not copied,
/// because its lint now fires on the `let`.
fn take_binding_attributes(parameter: &mut PatType) -> Vec<Attribute> {
    let binding_attributes =
        attributes::select_by_name(&parameter.attrs, &["cfg", "allow", "expect", "warn", "deny"]);
    parameter.attrs = attributes::exclude_by_name(&parameter.attrs, "expect");
    binding_attributes
}

fn iter_typed_parameters(signature: &Signature) -> impl Iterator<Item = &PatType> {
    signature.inputs.iter().filter_map(|input| match input {
        FnArg::Typed(parameter) => Some(parameter),
        FnArg::Receiver(_) => None,
    })
}

fn is_generated_name(name: &Ident) -> bool {
    name.to_string().starts_with(GENERATED_NAME_PREFIX)
}

/// References have no destructor, so they need no capture.
fn is_reference(ty: &Type) -> bool {
    matches!(crate::return_type::strip_groups(ty), Type::Reference(_))
}
