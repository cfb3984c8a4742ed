#[lock_core::redis_lock(key = "a", key = "b")]
async fn job() {}

fn main() {
    let _ = job;
}
