#[lock_core::redis_lock(key = "job")]
const fn job() {}

fn main() {}
