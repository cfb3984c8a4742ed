#[lock_core::redis_lock(key = "job")]
async fn count() -> impl Sized {}

fn main() {}
