//! An axum service that never oversells its stock, regardless of the number of replicas.
//!
//! Run two instances. They listen on ports 8888 and 8889 unless a PORT argument is passed:
//!
//! ```sh
//! REDIS_URL=redis://your-server cargo run --bin stock
//! curl -X POST localhost:8888/deduct-stock
//! ```
//!
//! The stock is in Redis. So is the lock, unless `LOCK_URL` names another server.

use std::env;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Router, routing::post};
use lock_core::{Builder, redis_lock};
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::{AsyncCommands, RedisError};
use tokio::net::TcpListener;

const STOCK_KEY: &str = "example:stock";

// After `max_wait_ms`, a busy lock maps to 409 and an unreachable server to 503. The timeout is this
// long only because the demo queues 10,000 concurrent orders.
#[redis_lock(key = "stock", max_wait_ms = 180_000)]
async fn deduct_stock(redis: State<ConnectionManager>) -> Result<String, StatusCode> {
    deduct_stock_unlocked(redis).await
}

// A read-modify-write. Without the lock, two requests can read the same count and both succeed.
async fn deduct_stock_unlocked(mut redis: State<ConnectionManager>) -> Result<String, StatusCode> {
    let left: u32 = redis.get(STOCK_KEY).await.map_err(to_internal_error)?;
    if left == 0 {
        return Err(StatusCode::GONE);
    }
    let () = redis.set(STOCK_KEY, left - 1).await.map_err(to_internal_error)?;
    Ok(format!("sold one, {} left\n", left - 1))
}

fn to_internal_error(error: RedisError) -> StatusCode {
    eprintln!("{error}");
    StatusCode::INTERNAL_SERVER_ERROR
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = env::var("REDIS_URL").context("set REDIS_URL")?;
    // Optional: connecting at startup detects an invalid URL before the first request.
    Builder::from_env()?.connect().await?.set_global()?;

    // The default timeout of 500 ms is too short for thousands of concurrent unlocked requests.
    let config = ConnectionManagerConfig::new().set_response_timeout(Some(Duration::from_secs(30)));
    let mut redis = redis::Client::open(url)?.get_connection_manager_with_config(config).await?;
    let () = redis.set_nx(STOCK_KEY, 1000).await?;

    let app = Router::new()
        .route("/deduct-stock", post(deduct_stock))
        .route("/deduct-stock-unlocked", post(deduct_stock_unlocked))
        .with_state(redis);

    let ports = match env::args().nth(1) {
        Some(port) => vec![port.parse().context("PORT must be an integer from 0 to 65535")?],
        None => vec![8888, 8889],
    };
    let addresses: Vec<SocketAddr> =
        ports.iter().map(|&port| ([127, 0, 0, 1], port).into()).collect();
    let listener = TcpListener::bind(&addresses[..]).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}
