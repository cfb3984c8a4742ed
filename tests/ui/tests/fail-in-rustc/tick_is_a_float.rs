#[lock_core::redis_lock(key = "job", tick = time)]
async fn job(time: f64) {}

fn main() {
    let _ = job;
}
