#[lock_core::redis_lock(key = "job", fallback = lock_core::skip_if_busy)]
async fn count() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {}
