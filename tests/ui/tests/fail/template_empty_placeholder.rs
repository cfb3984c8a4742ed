#[lock_core::redis_lock(key = "order:{}")]
async fn job() {}

fn main() {
    let _ = job;
}
