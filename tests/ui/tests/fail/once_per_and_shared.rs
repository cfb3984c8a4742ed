#[lock_core::redis_lock(key = "job", once_per = "1h", shared)]
async fn job() {}

fn main() {
    let _ = job;
}
