#[lock_core::redis_lock(key = "job")]
async fn count() -> std::io::Result<u32> {
    "one"
}

fn main() {}
