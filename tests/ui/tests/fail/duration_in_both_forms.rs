#[lock_core::redis_lock(key = "job", max_wait = "1s", max_wait_ms = 500)]
async fn job() {}

fn main() {
    let _ = job;
}
