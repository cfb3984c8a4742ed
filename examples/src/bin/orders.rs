//! The demo's load generator: 10,000 concurrent orders to `stock` servers, with and without the
//! lock.
//!
//! `REDIS_URL=redis://your-server cargo run --bin orders http://127.0.0.1:8888 http://127.0.0.1:8889`

use std::env;

use anyhow::{Context, bail, ensure};
use axum::body::Body;
use axum::http::{Request, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use redis::Commands;
use tokio::task::JoinSet;

const STOCK_KEY: &str = "example:stock";
const INITIAL_STOCK: u32 = 1_000;
const ORDER_COUNT: u32 = 10_000;
/// HTTP/2 multiplexing keeps all orders in flight without exceeding the open-file limit.
const ORDERS_PER_CONNECTION: u32 = 100;

/// Returns how many orders were accepted.
async fn place_orders(servers: &[String], path: &str) -> anyhow::Result<u32> {
    let mut orders = JoinSet::new();
    for (_, server) in (0..ORDER_COUNT / ORDERS_PER_CONNECTION).zip(servers.iter().cycle()) {
        let connection = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
        for _ in 0..ORDERS_PER_CONNECTION {
            let order = Request::post(format!("{server}{path}")).body(Body::empty())?;
            let response = connection.request(order);
            orders.spawn(async {
                let response = response.await?;
                let status = response.status();
                // Drain the body: dropping it resets the stream, and too many resets make the
                // server close the connection.
                axum::body::to_bytes(Body::new(response.into_body()), usize::MAX).await?;
                anyhow::Ok(status)
            });
        }
    }
    let mut sold = 0;
    while let Some(status) = orders.join_next().await {
        match status?? {
            StatusCode::OK => sold += 1,
            StatusCode::GONE => {}
            status => bail!("unexpected HTTP status {status} from {path}"),
        }
    }
    Ok(sold)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = env::var("REDIS_URL").context("set REDIS_URL")?;
    let servers: Vec<String> = env::args().skip(1).collect();
    ensure!(!servers.is_empty(), "pass the URL of each stock server as an argument");
    let mut redis = redis::Client::open(url)?.get_connection()?;

    println!(
        "{ORDER_COUNT} concurrent orders for {INITIAL_STOCK} items, over {} servers\n",
        servers.len()
    );
    println!("{:16} {:>6} {:>6} {:>9}", "", "sold", "left", "oversold");
    for (label, path) in
        [("with the lock", "/deduct-stock"), ("without the lock", "/deduct-stock-unlocked")]
    {
        let () = redis.set(STOCK_KEY, INITIAL_STOCK)?;
        let sold = place_orders(&servers, path).await?;
        let left: u32 = redis.get(STOCK_KEY)?;
        let oversold = sold.saturating_sub(INITIAL_STOCK);
        println!("{label:16} {sold:>6} {left:>6} {oversold:>9}");
    }
    Ok(())
}
