type Later = std::future::Ready<u32>;

#[lock_core::redis_lock(key = "job", fallback = |_| std::future::ready(0))]
fn job() -> Later {
    std::future::ready(1)
}

fn main() {}
