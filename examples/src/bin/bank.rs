//! Each transfer locks both accounts, so the total is conserved and opposite transfers cannot
//! deadlock.
//!
//! Run multiple instances: `REDIS_URL=redis://your-server cargo run --bin bank`
//!
//! The balances are in Redis. So are the locks, unless `LOCK_URL` names another server.

use std::env;
use std::time::Duration;

use anyhow::{Context, ensure};
use lock_core::redis_lock;
use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, AsyncConnectionConfig};
use tokio::task::JoinSet;

const ACCOUNTS: [&str; 3] = ["example:rent", "example:savings", "example:travel"];

/// Returns whether `from` had sufficient funds.
#[redis_lock(key = ["account:{from}", "account:{to}"], max_wait_ms = 30_000)]
async fn transfer(
    mut redis: MultiplexedConnection,
    from: &str,
    to: &str,
    amount: u64,
) -> anyhow::Result<bool> {
    ensure!(from != to, "`from` and `to` must differ, but both are {from:?}");
    let (source, target): (u64, u64) = redis.mget(&[from, to]).await?;
    if source < amount {
        return Ok(false);
    }
    // A single atomic write, so that a crash or a lost lease cannot leave a partial transfer.
    let () = redis.mset(&[(from, source - amount), (to, target + amount)]).await?;
    Ok(true)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = env::var("REDIS_URL").context("set REDIS_URL")?;
    // The default timeout of 500 ms could expire for a write that the server still applies.
    let config = AsyncConnectionConfig::new().set_response_timeout(Some(Duration::from_secs(30)));
    let mut redis =
        redis::Client::open(url)?.get_multiplexed_async_connection_with_config(&config).await?;
    let () = redis.mset_nx(&ACCOUNTS.map(|account| (account, 1000))).await?;

    let mut transfers = JoinSet::new();
    for amount in 1..=50 {
        for from in ACCOUNTS {
            for to in ACCOUNTS.into_iter().filter(|&to| to != from) {
                transfers.spawn(transfer(redis.clone(), from, to, amount));
            }
        }
    }
    let mut transfer_count = 0;
    for result in transfers.join_all().await {
        transfer_count += u32::from(result?);
    }

    let balances: Vec<u64> = redis.mget(&ACCOUNTS).await?;
    let total: u64 = balances.iter().sum();
    println!("made {transfer_count} transfers; the balances {balances:?} total {total}");
    Ok(())
}
