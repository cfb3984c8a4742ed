#[lock_core::redis_lock(key = "{self.id}")]
async fn job() {}

fn main() {
    let _ = job;
}
