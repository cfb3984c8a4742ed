#[lock_core::redis_lock(key = "job", once_per = "1h", tick = 1)]
async fn job() {}

fn main() {
    let _ = job;
}
