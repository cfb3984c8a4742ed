#[lock_core::redis_lock(key = "a", keys = 1..3)]
async fn job() {}

fn main() {
    let _ = job;
}
