//! Visibility, `unsafe`, the ABI and other attributes all survive.
#![deny(warnings)]

mod jobs {
    use lock_core::{holds, redis_lock};

    #[redis_lock(key = "k", fallback = |_| false)]
    #[inline]
    pub(crate) unsafe extern "C" fn qualified() -> bool {
        holds("k")
    }

    #[redis_lock(key = "k")]
    #[deprecated]
    pub async unsafe fn old() {}
}

fn main() {
    let qualified: unsafe extern "C" fn() -> bool = jobs::qualified;
    assert!(lock_core::Locks::in_memory().scope_blocking(|| unsafe { qualified() }));
    #[expect(deprecated)]
    drop(unsafe { jobs::old() });
}
