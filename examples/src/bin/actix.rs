//! An actix-web handler that responds to a concurrent duplicate payment with 409 Conflict.
//!
//! ```sh
//! LOCK_URL=redis://your-server cargo run --bin actix [PORT]
//! curl -X POST localhost:8890/orders/7/pay & curl -i -X POST localhost:8890/orders/7/pay
//! ```

use std::env;
use std::time::Duration;

use actix_web::{App, HttpServer, post, web};
use anyhow::Context;
use lock_core::{Builder, Locks, redis_lock};

// The lock prevents concurrent payments. A production handler must also check, while holding the
// lock, that the order is still unpaid.
#[post("/orders/{id}/pay")]
#[redis_lock(key = "order:{id}", client = locks)]
async fn pay(id: web::Path<u64>, locks: web::Data<Locks>) -> actix_web::Result<String> {
    tokio::time::sleep(Duration::from_secs(2)).await; // simulates the payment provider
    Ok(format!("order {id} is paid\n"))
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    let locks = web::Data::new(Builder::from_env()?.connect().await?);
    let port = env::args().nth(1).map_or(Ok(8890), |port| port.parse());

    let server = HttpServer::new(move || App::new().app_data(locks.clone()).service(pay))
        .bind(("127.0.0.1", port.context("PORT must be an integer from 0 to 65535")?))?;
    println!("listening on http://{}", server.addrs()[0]);
    Ok(server.run().await?)
}
