#[lock_core::redis_lock(key = "job", max_wait_ms = -1)]
async fn job() {}

fn main() {
    let _ = job;
}
