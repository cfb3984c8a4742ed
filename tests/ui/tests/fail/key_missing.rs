#[lock_core::redis_lock]
async fn job() {}

fn main() {
    let _ = job;
}
