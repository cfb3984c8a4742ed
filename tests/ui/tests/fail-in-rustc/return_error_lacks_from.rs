struct ShopError;

#[lock_core::redis_lock(key = "job")]
async fn count() -> Result<u32, ShopError> {
    Ok(1)
}

fn main() {}
