#[lock_core::redis_lock(key = "job", max_wait_ms)]
async fn job() {}

fn main() {
    let _ = job;
}
