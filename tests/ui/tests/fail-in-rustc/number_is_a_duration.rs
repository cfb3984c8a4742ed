#[lock_core::redis_lock(key = "job", max_wait_ms = wait)]
async fn job(wait: std::time::Duration) {}

fn main() {
    let _ = job;
}
