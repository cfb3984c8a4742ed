#[lock_core::redis_lock(key = "job")]
fn job() -> std::pin::Pin<Box<dyn Future<Output = ()>>> {
    println!("this would run unlocked");
    Box::pin(async {})
}

fn main() {}
