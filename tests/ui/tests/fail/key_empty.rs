#[lock_core::redis_lock(key = "")]
async fn job() {}

fn main() {
    let _ = job;
}
