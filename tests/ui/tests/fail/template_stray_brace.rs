#[lock_core::redis_lock(key = "order:id}")]
async fn job() {}

fn main() {
    let _ = job;
}
