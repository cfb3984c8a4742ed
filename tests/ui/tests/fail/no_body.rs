trait Job {
    #[lock_core::redis_lock(key = "job")]
    async fn run(&self);
}

fn main() {}
