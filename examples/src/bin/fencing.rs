//! A lock cannot cancel a write that is already in flight when its lease is lost. The database can
//! reject that write by storing the highest fencing token that it has accepted.
//!
//! `LOCK_URL=redis://your-server cargo run --bin fencing`

use lock_core::Builder;
use rusqlite::Connection;

/// Returns whether the write was accepted. The check and the write are one statement.
fn save_document(db: &Connection, text: &str, fence: u64) -> rusqlite::Result<bool> {
    let sql = "UPDATE documents SET text = ?1, fence = ?2 WHERE id = 1 AND fence <= ?2";
    Ok(db.execute(sql, (text, fence))? == 1)
}

fn describe_write(accepted: bool) -> &'static str {
    if accepted { "accepted" } else { "rejected" }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let locks = Builder::from_env()?.connect().await?;
    let db = Connection::open_in_memory()?;
    db.execute_batch(
        "CREATE TABLE documents (id INTEGER PRIMARY KEY, text TEXT, fence INTEGER NOT NULL);
         INSERT INTO documents VALUES (1, '', 0);",
    )?;

    let stale_guard = locks.lock("example:document").await?;
    // Simulates a process pause longer than the lease.
    locks.force_release("example:document").await?;

    let current_guard = locks.lock("example:document").await?;
    let accepted = save_document(&db, "new", current_guard.fence())?;
    println!(
        "the current holder writes with fence {}: {}",
        current_guard.fence(),
        describe_write(accepted)
    );
    current_guard.release().await?;

    let accepted = save_document(&db, "stale", stale_guard.fence())?;
    println!(
        "the stale holder writes with fence {}: {}",
        stale_guard.fence(),
        describe_write(accepted)
    );

    let text: String = db.query_one("SELECT text FROM documents", (), |row| row.get(0))?;
    println!("the document reads {text:?}");
    Ok(())
}
