#[lock_core::redis_lock(key = "job", expire_s = 1, expire_ms = 500)]
async fn job() {}

fn main() {
    let _ = job;
}
