#[lock_core::redis_lock(key = "job" expire_s = 30)]
async fn job() {}

fn main() {
    let _ = job;
}
