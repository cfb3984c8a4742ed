#[lock_core::redis_lock(key = "order:{order_di}")]
#[allow(unused_variables)]
async fn job(_user: u8, order_id: u8) {}

fn main() {
    let _ = job;
}
