#[lock_core::redis_lock(key = "{pair.2}")]
async fn job(pair: (u8, u8)) {}

fn main() {
    let _ = job;
}
