#[lock_core::redis_lock("job")]
async fn job() {}

fn main() {
    let _ = job;
}
