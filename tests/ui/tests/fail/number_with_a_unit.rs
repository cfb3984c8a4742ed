#[lock_core::redis_lock(key = "job", max_wait_ms = 500us)]
async fn job() {}

fn main() {
    let _ = job;
}
