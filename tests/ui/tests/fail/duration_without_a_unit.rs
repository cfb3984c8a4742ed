#[lock_core::redis_lock(key = "job", max_wait = "500")]
async fn job() {}

fn main() {
    let _ = job;
}
