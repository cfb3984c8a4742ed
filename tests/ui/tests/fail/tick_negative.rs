#[lock_core::redis_lock(key = "job", tick = -1)]
async fn job() {}

fn main() {
    let _ = job;
}
