#[lock_core::redis_lock(key = "job", fallback = |_| "none")]
async fn count() -> u32 {
    1
}

fn main() {}
