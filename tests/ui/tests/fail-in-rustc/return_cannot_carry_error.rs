#[lock_core::redis_lock(key = "job")]
async fn count() -> Option<u32> {
    Some(1)
}

fn main() {}
