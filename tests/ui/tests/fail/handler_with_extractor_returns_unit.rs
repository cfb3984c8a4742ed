struct Path<T>(T);

#[lock_core::redis_lock(key = "order:{id}")]
async fn pay(Path(id): Path<u64>) {
    println!("order {id} is paid");
}

fn main() {}
