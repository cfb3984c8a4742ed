//! Expansion snapshots for each kind of function, and fuzzing with invalid input.
//!
//! To accept changed snapshots, run these with `INSTA_UPDATE=always`, and read the diff.

use proc_macro2::TokenStream;
use quote::quote;

use crate::expand::redis_lock;

/// Snapshots the input function followed by its expansion.
macro_rules! snapshot {
    ($name:ident: #[redis_lock($($options:tt)*)] $($item:tt)*) => {
        #[test]
        fn $name() {
            let (options, item) = (quote!($($options)*), quote!($($item)*));
            let input = pretty_print(quote!(#[redis_lock(#options)] #item));
            let expanded = pretty_print(redis_lock(options, item));
            insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
                insta::assert_snapshot!(format!("{input}\n// becomes\n\n{expanded}"));
            });
        }
    };
}

fn pretty_print(tokens: TokenStream) -> String {
    prettyplease::unparse(&syn::parse2(tokens).unwrap())
}

snapshot! { async_fn:
    #[redis_lock(key = "stock:{sku}", max_wait_ms = 500, expire_s = 30)]
    /// Sells one.
    pub async fn deduct(sku: &str, count: u32) -> Result<u32, ShopError> { sell(sku, count).await }
}

snapshot! { unit_return_with_expression_key:
    #[redis_lock(key = Job::Nightly, min_hold_s = 5 * 60, on_lost = "finish")]
    async fn nightly() { report().await; }
}

snapshot! { method_with_multiple_keys:
    #[redis_lock(key = ["{self.bank}:{from}", "{self.bank}:{to}"], client = self.locks, shared)]
    async fn compare(&self, from: u64, to: u64) -> Result<impl Display> { Ok(self.gap(from, to)) }
}

snapshot! { blocking_fn_with_fallback:
    #[redis_lock(keys = cart.iter().map(|item| item.sku), permits = 3, fallback = |_| 0)]
    fn total(cart: Cart) -> u32 { cart.total() }
}

snapshot! { partial_patterns:
    #[redis_lock(key = "order:{id}")]
    async fn ship(_: Auth, Order { id, .. }: Order, mut tx: Transaction) { tx.ship(id).await }
}

snapshot! { boxed_future:
    #[redis_lock(key = "sku:{sku}", crate = locking)]
    fn count(sku: String) -> Pin<Box<dyn Future<Output = Result<u32>> + Send>> {
        Box::pin(async move { look_up(sku).await })
    }
}

snapshot! { job_with_durations:
    #[redis_lock(key = "invoices", once_per = "1h 30m", max_hold = limit, retry_failed)]
    async fn send_invoices(limit: Duration) -> anyhow::Result<()> { send().await }
}

snapshot! { unknown_option:
    #[redis_lock(key = "job", ttl = 30)]
    async fn job() { work().await; }
}

#[test]
fn incomplete_body_expands() {
    for item in [quote!(async fn job() { order. }), quote!(fn job() { let = ; })] {
        let expanded = redis_lock(quote!(key = "job"), item).to_string();
        assert!(expanded.contains("__private") && !expanded.contains("compile_error"));
    }
}

fn is_rejected_as_handler(options: &str, item: &str) -> bool {
    let expanded = redis_lock(options.parse().unwrap(), item.parse().unwrap()).to_string();
    expanded.contains("a web handler")
}

#[test]
fn handler_that_returns_unit_requires_a_fallback() {
    for item in [
        "#[post(\"/\")] async fn f() {}",
        "#[actix_web::get(\"/\")] async fn f() -> () {}",
        "#[axum::debug_handler] async fn f(body: String) {}",
        "async fn f(State(pool): State<Pool>) {}",
        "async fn f(body: String, id: web::Path<u64>) {}",
        "async fn f(order: Option<axum::Json<Order>>) {}",
        "async fn f(request: HttpRequest) {}",
        "fn f(id: Path<u64>) -> impl Future<Output = ()> { async move {} }",
    ] {
        assert!(is_rejected_as_handler("key = K", item), "{item}");
        assert!(!is_rejected_as_handler("key = K, fallback = drop", item), "{item}");
    }
}

#[test]
fn literals_are_accepted_only_within_their_range() {
    let is_accepted = |options: &str| {
        let options = format!("key = K, {options}").parse().unwrap();
        !redis_lock(
            options,
            quote!(
                async fn f() {}
            ),
        )
        .to_string()
        .contains("compile_error")
    };
    for (accepted, rejected) in [
        (r#"max_wait = "0s""#, r#"max_wait = "-1s""#),
        (r#"expire = "100ms""#, r#"expire = "99ms""#),
        (r#"expire = "1d""#, r#"expire = "1d 1ms""#),
        (r#"min_hold = "366d""#, r#"min_hold = "366d 1s""#),
        (r#"max_hold = "1ms""#, r#"max_hold = "0s""#),
        (r#"once_per = "1s""#, r#"once_per = "999ms""#),
        (r#"once_per = "366d""#, r#"once_per = "367d""#),
        (r#"once_per = "1s 1ms""#, r#"once_per = "1s 1us""#),
        ("tick = 0i64", "tick = -1"),
        ("tick = 1, shared = false", "tick = 1, shared = true"),
        ("tick = 1, shared = is_reader", "tick = 1, permits = count"),
        ("tick = 1, retry_failed", "tick = 1, once_per = period"),
        ("max_wait = wait", "max_wait = wait, max_wait_ms = 1"),
        ("expire = lease", "expire_s = 1, expire = lease"),
        ("expire = lease", "expire_ms = 100, expire = lease"),
        ("min_hold = hold", "min_hold = hold, min_hold_s = 1"),
        ("max_hold = hold", "max_hold = hold, max_hold_s = 1"),
    ] {
        assert!(is_accepted(accepted), "{accepted}");
        assert!(!is_accepted(rejected), "{rejected}");
    }
}

#[test]
fn job_is_not_mistaken_for_a_handler() {
    for item in [
        "async fn f(path: &Path) {}",
        "async fn f(path: Box<std::path::Path>, other: Option<PathBuf>) {}",
        "async fn f(state: State, query: Query, data: Data) {}",
        "async fn f(row: sqlx::types::Json<Row>, state: crate::State<Idle>) {}",
        "async fn f(state: State<'_, Pool>) {}",
        "async fn f(state: State<Idle>, name: &str) {}",
        "async fn f(self, state: State<Idle>) {}",
        "fn f(query: Query<Position>) {}",
        "#[post(\"/\")] async fn f(id: Path<u64>) -> Result<(), LockError> { Ok(()) }",
    ] {
        assert!(!is_rejected_as_handler("key = K", item), "{item}");
    }
}

const OPTION_NAMES: &str = "\
    key keys max_wait_ms expire_s expire_ms min_hold_s max_hold_s on_lost shared permits client \
    fallback crate max_wait expire min_hold max_hold once_per tick retry_failed ttl r#key self 7";
const OPTION_VALUES: &str = "\
    0 1 100 -1 1.5 1u8 1i8 0xff 99999999999999999999999 u64::MAX 5*60 true id self.id &ids a::b \
    ::a <a>::b a::<b> |_|0 [] [id,\"{id}\"] [[id]] () {} 'c' b\"x\" \"\" \"finish\" \"a::b\" \
    \"(\" \"1h\" \"1.5\" \"99999999999999999999y\" m!() = , #";
const TEMPLATE_FRAGMENTS: &str = "\
    { } {{ }} {id} {id} {self.0} {A} id self Self crate _ r# type gen . . : :: ? 0 4294967296 + $ \
    * ( \" \\ / é 🔒 ² \u{0} \u{301}";
const ITEMS: [&str; 10] = [
    "async fn f(&self, id: u8) {}",
    "fn f(self, (id, _): (u8, u8), mut ids: V) -> Result<u8> { #![allow(x)] Ok(1) }",
    "#[instrument] async fn f(S { ref id, .. }: S, m!(): u8, a @ (1 | 2): u8) -> ! { loop {} }",
    "fn f(__arg0: T) -> BoxFuture<> { Box::pin(async { let (id,) = __arg0; }) }",
    "fn f(id: u8) -> impl Future { Box::pin() }",
    "async fn f(id: u8) -> impl Sized {}",
    "const fn f() {}",
    "fn f();",
    "struct S;",
    "",
];

fn choose_word(rng: &mut fastrand::Rng, words: &'static str) -> &'static str {
    rng.choice(words.split(' ').collect::<Vec<_>>()).unwrap()
}

fn generate_options(rng: &mut fastrand::Rng) -> String {
    let template: String =
        (0..rng.usize(..6)).map(|_| choose_word(rng, TEMPLATE_FRAGMENTS)).collect();
    let mut options = vec![format!("key = {template:?}")];
    for _ in 0..rng.usize(..3) {
        let name = choose_word(rng, OPTION_NAMES);
        let equals = if rng.u8(..10) == 0 { " " } else { " = " };
        options.push(format!("{name}{equals}{}", choose_word(rng, OPTION_VALUES)));
    }
    rng.shuffle(&mut options);
    options.truncate(rng.usize(..12));
    options.join(if rng.u8(..10) == 0 { " " } else { ", " })
}

#[test]
fn random_input_expands_or_emits_one_error_and_the_original_item() {
    let mut rng = fastrand::Rng::with_seed(7);
    let (mut expanded_count, mut rejected_count) = (0, 0);
    for _ in 0..8000 {
        let (options, item) = (generate_options(&mut rng), rng.choice(ITEMS).unwrap());
        let case = format!("#[redis_lock({options})] {item}");
        let expand = || redis_lock(options.parse().unwrap(), item.parse().unwrap()).to_string();
        let expanded = std::panic::catch_unwind(expand).expect(&case);
        if expanded.contains("compile_error") {
            let original = item.parse::<TokenStream>().unwrap().to_string();
            assert_eq!(expanded.matches("compile_error").count(), 1, "{case}");
            assert!(expanded.ends_with(&original), "{case}");
            rejected_count += 1;
        } else {
            assert!(expanded.contains("__call . run") || expanded.contains("redis_lock"), "{case}");
            syn::parse_str::<syn::ItemFn>(&expanded).expect(&case);
            expanded_count += 1;
        }
    }
    assert!(
        expanded_count > 200 && rejected_count > 200,
        "{expanded_count} expanded, {rejected_count} rejected"
    );
}
