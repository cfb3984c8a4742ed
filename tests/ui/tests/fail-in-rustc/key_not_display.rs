#[lock_core::redis_lock(key = ids)]
async fn job(ids: Vec<u8>) {}

fn main() {
    let _ = job;
}
