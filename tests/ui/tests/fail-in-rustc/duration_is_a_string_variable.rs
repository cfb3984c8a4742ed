#[lock_core::redis_lock(key = "job", once_per = period)]
async fn job(period: &str) {}

fn main() {
    let _ = job;
}
