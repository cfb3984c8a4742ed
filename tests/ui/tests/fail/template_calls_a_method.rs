#[lock_core::redis_lock(key = "{name.len()}")]
async fn job() {}

fn main() {
    let _ = job;
}
