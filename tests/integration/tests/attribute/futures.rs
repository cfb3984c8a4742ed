//! A synchronous `fn` that returns a future acquires the lock inside that future.

use std::pin::Pin;
use std::rc::Rc;

use async_recursion::async_recursion;
use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lock_core::{ErrorKind, Locks, redis_lock};

use crate::support::{
    LockResult, assert_fails, assert_send, get_held_key, run_in_memory, run_while_held,
};

async fn assert_locked<F>(key: &str, call: impl Fn() -> F)
where
    F: Future<Output = LockResult<String>>,
{
    assert_eq!(run_in_memory(call()).await.unwrap(), key);
    assert_fails(run_while_held(key, call()).await, ErrorKind::Busy);
}

#[tokio::test]
async fn manual_futures_acquire_lock_when_polled() {
    type Aliased<'a> = Pin<Box<dyn Future<Output = LockResult<String>> + 'a>>;
    #[redis_lock(key = "{id}")]
    #[expect(clippy::manual_async_fn, reason = "this signature is under test")]
    fn opaque(id: u8, _unused: Rc<u8>) -> impl Future<Output = LockResult<String>> + Send {
        async { Ok(get_held_key().await) }
    }
    #[redis_lock(key = "{id}")]
    fn aliased(id: &u8) -> Aliased<'_> {
        std::boxed::Box::pin(async move { Ok(get_held_key().await) })
    }
    #[redis_lock(key = "{id}", fallback = Err)]
    fn boxed((id, _): (u8, u8)) -> BoxFuture<'static, LockResult<String>> {
        async move { Ok(get_held_key().await) }.boxed()
    }
    assert_locked("7", || opaque(7, Rc::new(0))).await;
    assert_locked("7", || aliased(&7)).await;
    assert_locked("7", || boxed((7, 0))).await;
}

struct Warehouse {
    name: String,
    locks: Locks,
    visits: u8,
}

fn create_warehouse() -> Warehouse {
    Warehouse { name: "north".into(), locks: Locks::in_memory(), visits: 0 }
}

#[async_trait]
trait Stock: Send + Sync {
    #[redis_lock(key = "default:{sku}")]
    async fn by_default(&self, sku: &str) -> LockResult<String> {
        Ok(get_held_key().await)
    }
    async fn unpacked(&self, sku: String, location: (u8, String)) -> LockResult<String>;
    async fn name_mut(&mut self) -> LockResult<&mut String>;
    async fn visit(&mut self);
    async fn traced(self: Box<Self>, location: (u8, u8)) -> LockResult<String>;
}

#[async_trait]
impl Stock for Warehouse {
    #[redis_lock(key = "{self.name}:{sku}:{row}", max_wait_ms = self.visits)]
    async fn unpacked(&self, sku: String, (row, _): (u8, String)) -> LockResult<String> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = self.name, client = self.locks)]
    async fn name_mut(&mut self) -> LockResult<&mut String> {
        assert_eq!(get_held_key().await, self.name);
        Ok(&mut self.name)
    }

    #[redis_lock(key = "visit")]
    async fn visit(&mut self) {
        self.visits += 1;
    }

    #[tracing::instrument(skip_all)]
    #[redis_lock(key = "{self.name}:{row}")]
    #[redis_lock(key = "outer:{bay}")]
    async fn traced(self: Box<Self>, (row, bay): (u8, u8)) -> LockResult<String> {
        assert!(lock_core::holds("outer:2"));
        Ok(get_held_key().await)
    }
}

#[tokio::test]
async fn async_trait_methods_acquire_lock_when_polled() {
    let stock: &dyn Stock = &create_warehouse();
    assert_locked("default:tea", || stock.by_default("tea")).await;
    let unpacked = || stock.unpacked("tea".into(), (3, String::new()));
    assert_locked("north:tea:3", unpacked).await;
    assert_locked("north:1", || Box::new(create_warehouse()).traced((1, 2))).await;
}

#[tokio::test]
async fn async_trait_methods_can_borrow_self_mutably() {
    let mut warehouse = create_warehouse();
    warehouse.name_mut().await.unwrap().push('!');
    run_in_memory(warehouse.visit()).await;
    run_while_held("visit", warehouse.visit()).await;
    assert_eq!((warehouse.name.as_str(), warehouse.visits), ("north!", 1));
}

#[tokio::test]
async fn async_trait_supports_non_send_futures() {
    #[async_trait(?Send)]
    trait Local {
        #[redis_lock(key = "{id}")]
        async fn run(&self, id: Rc<u8>) -> LockResult<String> {
            Ok(get_held_key().await)
        }
    }
    impl Local for () {}
    assert_locked("7", || ().run(Rc::new(7))).await;
}

#[tokio::test]
async fn async_recursion_works_in_either_attribute_order() {
    #[async_recursion]
    #[redis_lock(key = "{name}")]
    async fn above(name: &str, depth: u8) -> LockResult<String> {
        match depth {
            0 => Ok(get_held_key().await),
            _ => below(name, depth - 1).await,
        }
    }
    #[redis_lock(key = "{name}")]
    #[async_recursion]
    async fn below(name: &str, depth: u8) -> LockResult<String> {
        above(name, depth).await
    }
    assert_locked("k", || assert_send(above("k", 0))).await;
    assert_locked("k", || assert_send(below("k", 3))).await;
}
