#[lock_core::redis_lock(key = "job", once_per = "500ms")]
async fn job() {}

fn main() {
    let _ = job;
}
