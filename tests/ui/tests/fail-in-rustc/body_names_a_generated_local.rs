#[lock_core::redis_lock(key = "job")]
async fn job() {
    drop(__call);
}

fn main() {}
