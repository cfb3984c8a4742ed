//! Macro hygiene: generated identifiers and user identifiers do not collide.

use lock_core::redis_lock;

use crate::support::{LockResult, get_held_key, run_in_memory};

#[tokio::test]
async fn distributed_lock_is_the_same_attribute() {
    #[lock_core::distributed_lock(key = "order:{id}")]
    async fn get_key(id: u8) -> LockResult<String> {
        Ok(get_held_key().await)
    }
    assert_eq!(run_in_memory(get_key(7)).await.unwrap(), "order:7");
}

#[tokio::test]
async fn macro_rules_function_resolves_arguments() {
    struct Shop(u8);
    macro_rules! key_from_outside {
        ($name:ident, $key:literal, $wait:expr, $output:ty, $body:block) => {
            #[redis_lock(key = $key, max_wait_ms = $wait)]
            async fn $name(&self, id: u8) -> $output $body
        };
    }
    macro_rules! arguments_from_outside {
        ($vis:vis $name:ident(&$this:ident, $pattern:pat)) => {
            #[redis_lock(key = "{self.0}:{id}")]
            $vis async fn $name(&$this, $pattern: (u8, u8)) -> LockResult<String> {
                Ok(get_held_key().await)
            }
        };
    }
    macro_rules! item_from_outside {
        ($key:expr, $item:item) => {
            #[redis_lock(key = $key)]
            $item
        };
    }
    impl Shop {
        key_from_outside!(first, "{self.0}:{id}", 1 + 1, LockResult<String>, {
            Ok(get_held_key().await)
        });
        arguments_from_outside!(second(&self, (id, _)));
    }
    item_from_outside!(
        "1:{id}",
        async fn third(id: u8) -> LockResult<String> {
            Ok(get_held_key().await)
        }
    );
    assert_eq!(run_in_memory(Shop(1).first(2)).await.unwrap(), "1:2");
    assert_eq!(run_in_memory(Shop(1).second((2, 0))).await.unwrap(), "1:2");
    assert_eq!(run_in_memory(third(2)).await.unwrap(), "1:2");
}

#[tokio::test]
async fn macro_rules_expression_keeps_precedence() {
    macro_rules! doubling {
        ($sum:expr) => {
            #[redis_lock(key = $sum * 2)]
            async fn in_the_key() -> LockResult<String> {
                Ok(get_held_key().await)
            }
            #[redis_lock(key = "k")]
            fn in_a_future() -> impl Future<Output = LockResult<String>> {
                async move { Ok(format!("{}", $sum * 2)) }
            }
            #[redis_lock(key = "k")]
            async fn below_an_inner_attribute() -> LockResult<String> {
                #![allow(unused)]
                Ok(($sum * 2).to_string())
            }
            #[redis_lock(key = "inner")]
            #[redis_lock(key = "outer")]
            async fn stacked(_: String) -> LockResult<String> {
                let product = $sum * 2;
                Ok(product.to_string())
            }
        };
    }
    doubling!(1 + 1);
    assert_eq!(run_in_memory(in_the_key()).await.unwrap(), "4");
    assert_eq!(run_in_memory(in_a_future()).await.unwrap(), "4");
    assert_eq!(run_in_memory(below_an_inner_attribute()).await.unwrap(), "4");
    assert_eq!(run_in_memory(stacked(String::new())).await.unwrap(), "4");
}

#[tokio::test]
async fn arguments_can_share_names_with_generated_locals() {
    #[redis_lock(key = "{__call}", fallback = move |_| __body)]
    async fn run(__call: u8, __body: u8, __fallback: u8) -> u8 {
        __call + __body + __fallback
    }
    assert_eq!(run_in_memory(run(1, 2, 4)).await, 7);
}

#[no_implicit_prelude]
#[expect(dead_code, unused_macros, reason = "they only shadow other names")]
mod shadowed {
    mod core {}
    mod std {}
    mod lock_core {}
    struct Box;
    struct Option;
    struct Some;
    struct Ok;
    struct Err;
    struct Result;
    macro_rules! format_args {
        () => {};
    }
    macro_rules! pin {
        () => {};
    }

    use crate::support::LockResult;

    #[::lock_core::redis_lock(key = ["{id}", id], max_wait_ms = 1 + 1)]
    pub(super) async fn run(id: u8) -> LockResult<bool> {
        // Items declared in the body must not be visible to the generated statements.
        use ::std::fmt::Result as LockResult;
        fn id() {}
        let _: LockResult = ::core::result::Result::Ok(());
        ::core::result::Result::Ok(::lock_core::holds(7))
    }
}

#[tokio::test]
async fn expansion_works_with_missing_or_shadowed_prelude() {
    assert!(run_in_memory(shadowed::run(7)).await.unwrap());
}
