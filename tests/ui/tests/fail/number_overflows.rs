#[lock_core::redis_lock(key = "job", max_wait_ms = 99999999999999999999)]
async fn job() {}

fn main() {
    let _ = job;
}
