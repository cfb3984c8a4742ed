#[lock_core::redis_lock(key = "job", client = "redis://cache")]
async fn job() {}

fn main() {
    let _ = job;
}
