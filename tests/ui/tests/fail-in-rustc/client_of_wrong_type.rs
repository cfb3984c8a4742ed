#[lock_core::redis_lock(key = "job", client = url)]
async fn job(url: String) {}

fn main() {
    let _ = job;
}
