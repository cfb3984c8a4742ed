#[lock_core::redis_lock(keys = "job")]
async fn job() {}

fn main() {
    let _ = job;
}
