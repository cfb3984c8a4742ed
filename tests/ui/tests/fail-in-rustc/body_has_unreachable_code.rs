#![deny(unreachable_code)]

#[lock_core::redis_lock(key = "job")]
async fn job() {
    return;
    let _late = 1;
}

fn main() {}
