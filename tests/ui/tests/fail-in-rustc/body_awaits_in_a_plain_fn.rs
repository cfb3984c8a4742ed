#[lock_core::redis_lock(key = "job")]
fn job() {
    async {}.await;
}

fn main() {}
