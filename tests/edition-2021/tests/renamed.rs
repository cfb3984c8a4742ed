//! The `crate` option, in a crate that renames lock-core to `locking`.

use locking::{holds, redis_lock, LockError, Locks};

mod facade {
    pub(crate) use locking as inner;
}

#[tokio::test]
async fn crate_option_resolves_renamed_dependency() {
    #[redis_lock(key = "{gen}", crate = ::locking, fallback = locking::skip_if_busy)]
    async fn absolute(gen: u8) -> Result<Option<bool>, LockError> {
        Ok(Some(holds(7)))
    }
    #[redis_lock(key = "k", crate = "locking")]
    async fn quoted() -> Result<bool, LockError> {
        Ok(holds("k"))
    }
    macro_rules! through_a_facade {
        () => {
            #[redis_lock(key = "k", crate = $crate::facade::inner)]
            fn re_exported() -> Result<bool, LockError> {
                Ok(holds("k"))
            }
        };
    }
    through_a_facade!();
    let locks = Locks::in_memory();
    assert_eq!(locks.scope(absolute(7)).await.unwrap(), Some(true));
    assert!(locks.scope(quoted()).await.unwrap());
    assert!(locks.scope_blocking(re_exported).unwrap());
}
