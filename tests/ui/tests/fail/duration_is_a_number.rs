#[lock_core::redis_lock(key = "job", expire = 30)]
async fn job() {}

fn main() {
    let _ = job;
}
