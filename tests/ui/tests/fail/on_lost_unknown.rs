#[lock_core::redis_lock(key = "job", on_lost = "ignore")]
async fn job() {}

fn main() {
    let _ = job;
}
