use lock_core::redis_lock;

#[redis_lock(keys = vec!["account:{from}", "account:{to}"])]
async fn transfer(from: u64, to: u64) {
    let _ = (from, to);
}

fn main() {}
