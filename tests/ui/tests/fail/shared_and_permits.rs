#[lock_core::redis_lock(key = "job", shared, permits = 2)]
async fn job() {}

fn main() {
    let _ = job;
}
