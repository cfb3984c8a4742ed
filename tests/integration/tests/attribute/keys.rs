//! `key` and `keys`.

use std::fmt;

use lock_core::{ErrorKind, holds, redis_lock};

use crate::support::{
    LockResult, assert_fails, get_held_key, has_lock, run_in_memory, run_while_held, start_redis,
};

#[tokio::test]
async fn template_resolves_fields_constants_and_raw_identifiers() {
    const REGION: &str = "eu";
    struct Request {
        user: (u8, (u32, u32)),
        r#ref: &'static str,
    }
    #[redis_lock(key = "{REGION}:{request.user.1.0}:{ request.ref }:{type}:{r#type}:{größe}")]
    async fn run(request: Request, r#type: &str, größe: u8) -> LockResult<String> {
        Ok(get_held_key().await)
    }
    let request = Request { user: (0, (42, 0)), r#ref: "main" };
    let key = run_in_memory(run(request, "gift", 3)).await.unwrap();
    assert_eq!(key, "eu:42:main:gift:gift:3");
}

#[tokio::test]
async fn template_supports_format_specs_and_escaped_braces() {
    #[redis_lock(key = "{{{id}}}:{id:04}:{id:#x}:{id:>width$}:{tag:?}:{{tag}}")]
    async fn run(id: u32, width: usize, tag: Option<u8>) -> LockResult<String> {
        Ok(get_held_key().await)
    }
    let key = run_in_memory(run(26, 3, None)).await.unwrap();
    assert_eq!(key, "{26}:0026:0x1a: 26:None:{tag}");
}

#[tokio::test]
async fn key_expression_is_not_interpolated() {
    const BRACED: &str = "{id}";
    enum Job {
        Nightly,
    }
    impl fmt::Display for Job {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("nightly")
        }
    }
    #[redis_lock(key = [BRACED, Job::Nightly, name, name.to_uppercase(), 7])]
    async fn run(name: String) -> LockResult<bool> {
        Ok(["{id}", "nightly", &name, "ANN", "7"].iter().all(holds))
    }
    assert!(run_in_memory(run("ann".into())).await.unwrap());
}

#[tokio::test]
async fn key_is_rendered_once_at_first_poll() {
    #[redis_lock(key = calls.replace(calls.get() + 1))]
    async fn run(calls: &std::cell::Cell<u32>) -> LockResult<String> {
        Ok(get_held_key().await)
    }
    let calls = std::cell::Cell::new(0);
    let future = run(&calls);
    assert_eq!(calls.get(), 0);
    assert_eq!(run_in_memory(future).await.unwrap(), "0");
    assert_eq!(calls.get(), 1);
}

#[tokio::test]
async fn key_array_acquires_all_or_none() {
    #[redis_lock(key = ["account:{from}", "account:{to}"])]
    async fn transfer(from: u8, to: u8, body: impl FnOnce()) -> LockResult<String> {
        body();
        Ok(get_held_key().await)
    }
    let (server, locks) = start_redis().await;
    let both = || assert!(has_lock(&server, "account:2") && has_lock(&server, "account:1"));
    let first_named = locks.scope(transfer(2, 1, both)).await.unwrap();
    assert_eq!(first_named, "account:2");
    assert!(!has_lock(&server, "account:1") && !has_lock(&server, "account:2"));

    let _held = locks.try_lock("account:2").await.unwrap();
    let result = locks.scope(transfer(1, 2, || panic!("ran"))).await;
    assert_fails(result, ErrorKind::Busy);
    lock_test_support::wait_until("the free key is released", || !has_lock(&server, "account:1"));
}

#[tokio::test]
async fn keys_accepts_any_iterator() {
    #[redis_lock(keys = &ids)]
    async fn borrowed(ids: Vec<u8>) -> LockResult<bool> {
        Ok(ids.iter().all(holds))
    }
    #[redis_lock(keys = ids.iter().map(|id| format!("item:{id}")))]
    async fn mapped(ids: &[u8]) -> LockResult<bool> {
        Ok(holds("item:1") && holds("item:2"))
    }
    #[redis_lock(keys = ids)]
    async fn consumed(ids: impl Iterator<Item = u8>) -> LockResult<bool> {
        Ok(holds(1) && holds(2))
    }
    #[redis_lock(keys = ids.into_iter().map(|id| id + 1))]
    async fn converted(ids: Vec<u8>) -> LockResult<bool> {
        Ok(holds(2) && holds(3))
    }
    #[redis_lock(keys = ["item:{id}", "all"])]
    async fn templates(id: u8) -> LockResult<bool> {
        Ok(holds("item:1") && holds("all"))
    }
    assert!(run_in_memory(borrowed(vec![2, 1, 2])).await.unwrap());
    assert!(run_in_memory(mapped(&[1, 2])).await.unwrap());
    assert!(run_in_memory(consumed(1..3)).await.unwrap());
    assert!(run_in_memory(converted(vec![1, 2])).await.unwrap());
    assert!(run_in_memory(templates(1)).await.unwrap());
    let result = run_while_held("item:2", mapped(&[1, 2])).await;
    assert_fails(result, ErrorKind::Busy);
    assert_fails(run_in_memory(mapped(&[])).await, ErrorKind::Invalid);
}
