struct Shop;

#[lock_core::redis_lock(key = "shop")]
impl Shop {}

fn main() {}
