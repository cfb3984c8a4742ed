#[lock_core::redis_lock(key = "job", retry_failed)]
async fn job() {}

fn main() {
    let _ = job;
}
