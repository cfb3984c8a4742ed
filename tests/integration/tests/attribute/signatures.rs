//! Receivers, generics and patterns.

use std::fmt::Display;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use lock_core::{ErrorKind, Locks, redis_lock};

use crate::support::{
    LockResult, assert_fails, assert_send, get_held_key, run_in_memory, run_while_held,
};

#[derive(Clone)]
struct Shelf<T> {
    id: u8,
    items: Vec<T>,
    locks: Locks,
}

fn create_shelf() -> Shelf<u8> {
    Shelf { id: 7, items: vec![1], locks: Locks::in_memory() }
}

impl<T: Default> Shelf<T> {
    const KIND: &str = "shelf";

    #[redis_lock(key = "{self.id}", client = self.locks)]
    async fn shared(&self) -> LockResult<String> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = "{self.id}", client = self.locks)]
    async fn owned(self) -> LockResult<String> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = "{self.id}", client = self.locks)]
    async fn boxed(self: Box<Self>) -> LockResult<String> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = "{self.id}", client = self.locks)]
    async fn counted(self: Arc<Self>) -> LockResult<String> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = "{self.id}", client = self.locks)]
    async fn pinned(self: Pin<&mut Self>) -> LockResult<String> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = "{self.id}", client = self.locks)]
    async fn typed(self: &Arc<Self>) -> LockResult<String> {
        Ok(get_held_key().await)
    }

    #[redis_lock(key = Self::KIND, client = self.locks)]
    async fn grown(mut self) -> LockResult<Self> {
        assert_eq!(get_held_key().await, Self::KIND);
        self.items.push(T::default());
        Ok(Self { id: 8, ..self })
    }

    #[redis_lock(key = "{self.id}", client = self.locks)]
    async fn first_mut(&mut self) -> LockResult<&mut T> {
        assert_eq!(get_held_key().await, "7");
        Ok(&mut self.items[0])
    }
}

#[tokio::test]
async fn every_receiver_type_is_supported() {
    let keys = [
        assert_send(create_shelf().shared()).await,
        assert_send(create_shelf().owned()).await,
        assert_send(Box::new(create_shelf()).boxed()).await,
        assert_send(Arc::new(create_shelf()).counted()).await,
        assert_send(Pin::new(&mut create_shelf()).pinned()).await,
        assert_send(Arc::new(create_shelf()).typed()).await,
    ];
    assert_eq!(keys.map(Result::unwrap), ["7"; 6]);
}

#[tokio::test]
async fn method_can_mutate_self_and_return_borrow() {
    let mut shelf = create_shelf().grown().await.unwrap();
    shelf.id -= 1;
    *shelf.first_mut().await.unwrap() += 1;
    assert_eq!(shelf.items, [2, 0]);
}

#[tokio::test]
async fn generics_need_no_extra_bounds() {
    #[redis_lock(key = "{N}:{tag}")]
    async fn pick<'a, T, E, const N: usize>(
        items: &'a [T; N],
        _other: &T,
        tag: impl Display,
    ) -> Result<(&'a T, String), E>
    where
        E: From<lock_core::LockError>,
    {
        Ok((&items[N - 1], get_held_key().await))
    }
    let local = String::from("b");
    let items = [Rc::new("a"), Rc::new(local.as_str())];
    let picked: LockResult<_> = run_in_memory(pick(&items, &items[0], 'x')).await;
    assert_eq!(picked.unwrap(), (&items[1], "2:x".to_owned()));
}

#[tokio::test]
async fn non_send_body_runs_on_calling_task() {
    tokio::task_local!(static CALLER: u8);
    #[redis_lock(key = "k")]
    async fn run() -> LockResult<u8> {
        let local = Rc::new(CALLER.get());
        get_held_key().await;
        Ok(*local)
    }
    assert_eq!(CALLER.scope(7, run_in_memory(run())).await.unwrap(), 7);
}

#[tokio::test]
async fn send_but_not_sync_argument_keeps_future_send() {
    #[redis_lock(key = "{first:?}:{second:?}")]
    async fn run(first: std::cell::Cell<u8>, (second, _): (std::cell::Cell<u8>, u8)) -> LockResult {
        get_held_key().await;
        Ok(())
    }
    let call = assert_send(run(1.into(), (2.into(), 3)));
    run_in_memory(call).await.unwrap();
}

#[tokio::test]
async fn destructured_arguments_are_visible_to_options_and_body() {
    struct Admin;
    struct Path<T>(T);
    struct Order {
        id: u8,
        notes: Vec<u8>,
        wait_ms: u32,
        _rest: String,
    }
    #[redis_lock(key = "{shop}:{id}:{first}:{copied}:{inner}", max_wait_ms = wait_ms)]
    async fn run(
        Admin: Admin,
        Path((shop, mut count)): Path<(String, u8)>,
        Order { id, mut notes, wait_ms, .. }: Order,
        [first, ..]: [u8; 3],
        &copied: &u8,
        (ref inner, &nested, _): (String, &u8, u8),
    ) -> LockResult<(String, Vec<u8>)> {
        count += 1;
        notes.extend([count, id, nested, inner.len() as u8]);
        Ok((get_held_key().await, notes))
    }
    let order = Order { id: 2, notes: vec![], wait_ms: 0, _rest: String::new() };
    let path = Path(("s".into(), 0));
    let call = run(Admin, path, order, [3; 3], &4, ("in".into(), &5, 0));
    let expected = ("s:2:3:4:in".to_owned(), vec![1, 2, 5, 2]);
    assert_eq!(run_in_memory(call).await.unwrap(), expected);
}

#[tokio::test]
async fn parameter_can_be_removed_by_cfg() {
    #[redis_lock(key = "{id}")]
    async fn run(
        #[cfg(not(test))] absent: Missing,
        #[cfg(not(test))] (id, _): (Missing, Missing),
        #[cfg(test)] (id, _): (u8, String),
        #[cfg(not(test))] last: Missing,
    ) -> LockResult<String> {
        Ok(get_held_key().await)
    }
    assert_eq!(run_in_memory(run((7, String::new()))).await.unwrap(), "7");
}

#[tokio::test]
#[deny(unused_variables, unfulfilled_lint_expectations)]
async fn parameter_keeps_cfg_attr_attributes() {
    #[redis_lock(key = "k")]
    async fn run(
        #[cfg_attr(test, cfg(not(test)))] absent: Missing,
        #[cfg_attr(test, allow(unused_variables))] allowed: String,
        #[cfg_attr(true, cfg_attr(test, expect(unused_variables), cfg(test)))] expected: String,
    ) -> LockResult<String> {
        Ok(get_held_key().await)
    }
    assert_eq!(run_in_memory(run(String::new(), String::new())).await.unwrap(), "k");
}

#[tokio::test]
async fn trait_method_override_does_not_inherit_lock() {
    trait Report {
        #[redis_lock(key = "k")]
        async fn by_default(&self) -> LockResult<bool> {
            Ok(lock_core::holds("k"))
        }
        fn required(&self) -> impl Future<Output = LockResult<String>> + Send;
    }
    struct Overrides<const YES: bool>;
    impl Report for Overrides<false> {
        #[redis_lock(key = "k")]
        async fn required(&self) -> LockResult<String> {
            Ok(get_held_key().await)
        }
    }
    impl Report for Overrides<true> {
        async fn by_default(&self) -> LockResult<bool> {
            Ok(lock_core::holds("k"))
        }
        async fn required(&self) -> LockResult<String> {
            Ok(String::new())
        }
    }
    assert!(run_in_memory(Overrides::<false>.by_default()).await.unwrap());
    assert!(!run_in_memory(Overrides::<true>.by_default()).await.unwrap());
    assert_eq!(run_in_memory(Overrides::<false>.required()).await.unwrap(), "k");
    let result = run_while_held("k", Overrides::<false>.required()).await;
    assert_fails(result, ErrorKind::Busy);
}

#[tokio::test]
async fn boxed_recursion_is_reentrant() {
    #[redis_lock(key = "k", max_wait_ms = 30_000)]
    async fn fences(depth: u8) -> LockResult<Vec<u64>> {
        let mut all = match depth {
            0 => Vec::new(),
            _ => Box::pin(fences(depth - 1)).await?,
        };
        all.push(lock_core::current().unwrap().fence());
        Ok(all)
    }
    let all = run_in_memory(assert_send(fences(3))).await.unwrap();
    assert_eq!(all, [all[0]; 4]);
}
