#[lock_core::redis_lock(key = ["a", "b"], once_per = "1h")]
async fn job() {}

fn main() {
    let _ = job;
}
