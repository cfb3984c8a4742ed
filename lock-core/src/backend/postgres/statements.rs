//! Calls the functions of `schema.sql`, which documents their arguments and results.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tokio_postgres::SimpleQueryRow;

use super::connection::{Connection, build_transaction};
use super::errors::{build_reply_error, parse_column};
use super::pool::Pool;
use super::schema::SCHEMA_VERSION;
use crate::model::{BackendError, BackendErrorKind, Key, Timestamp};

/// What to do to the row of one key.
pub(super) enum RowRequest {
    Acquire { sole_holder: String, record: Vec<u8>, lease_ms: u64 },
    Release { sole_holder: String },
    Write(RowWrite),
    Unreserve { rank: u64 },
    Read,
    Inspect,
}

pub(super) struct RowWrite {
    /// False if its operations name no holder.
    pub(super) is_durable: bool,
    /// Of the writes that compete for a row, the one with the lowest rank keeps the reservation.
    pub(super) rank: u64,
    pub(super) should_reserve: bool,
    pub(super) expected_version: u64,
    pub(super) new_version: u64,
    pub(super) sole_holder: Option<String>,
    pub(super) record: Option<Vec<u8>>,
    pub(super) expires_ms: u64,
    pub(super) run: Option<Vec<u8>>,
    pub(super) run_expires_ms: u64,
    pub(super) notifications: Vec<String>,
}

#[derive(Default)]
pub(super) struct RowResult {
    pub(super) is_applied: bool,
    pub(super) version: u64,
    pub(super) first_token: Option<u64>,
    pub(super) expires_ms: u64,
    pub(super) record: Option<Vec<u8>>,
    pub(super) run: Option<Vec<u8>>,
}

pub(super) struct Reply {
    /// Read after all the rows.
    pub(super) now_micros: u64,
    /// Changes with each restart and failover.
    pub(super) server_id: u64,
    pub(super) has_standbys: bool,
    /// `None` if the server received the requests after their deadline, and ignored them. An element
    /// is `None` if its row was locked and skipped.
    pub(super) results: Option<Vec<Option<RowResult>>>,
}

impl RowRequest {
    pub(super) fn is_write(&self) -> bool {
        !matches!(self, RowRequest::Read | RowRequest::Inspect | RowRequest::Unreserve { .. })
    }

    /// Appends a one-dimensional array literal of 12 elements.
    fn encode(&self, name: &str, sql: &mut String) -> std::fmt::Result {
        let name = BASE64_STANDARD.encode(name);
        match self {
            RowRequest::Acquire { sole_holder, record, lease_ms } => {
                let record = BASE64_STANDARD.encode(record);
                write!(
                    sql,
                    r#"{{acquire,"{name}",{sole_holder},"{record}",{lease_ms},0,0,0,0,0,0,0}}"#
                )
            }
            RowRequest::Release { sole_holder } => {
                write!(sql, r#"{{release,"{name}",{sole_holder},0,0,0,0,0,0,0,0,0}}"#)
            }
            RowRequest::Unreserve { rank } => {
                write!(sql, r#"{{unreserve,"{name}",0,0,0,0,0,0,0,0,{rank},0}}"#)
            }
            RowRequest::Read => write!(sql, r#"{{read,"{name}",0,0,0,0,0,0,0,0,0,0}}"#),
            RowRequest::Inspect => write!(sql, r#"{{inspect,"{name}",0,0,0,0,0,0,0,0,0,0}}"#),
            RowRequest::Write(write) => {
                let RowWrite { expected_version, new_version, expires_ms, run_expires_ms, .. } =
                    write;
                let [record, run] = [&write.record, &write.run].map(|value| match value {
                    Some(value) => format!(r#""{}""#, BASE64_STANDARD.encode(value)),
                    None => "NULL".into(),
                });
                let action = if write.is_durable { "write" } else { "update_queue" };
                let sole_holder = write.sole_holder.as_deref().unwrap_or("NULL");
                let notifications = write.notifications.join(" ");
                write!(sql, r#"{{{action},"{name}",{sole_holder},{record},{expires_ms},"#)?;
                write!(sql, r#"{expected_version},{new_version},{run},{run_expires_ms},"#)?;
                write!(sql, r#""{notifications}",{},{}}}"#, write.rank, write.should_reserve)
            }
        }
    }
}

/// `requests` are sorted by key. None takes effect unless its row is locked before `deadline`.
pub(super) async fn execute_requests(
    connection: &mut Connection,
    prefix: &str,
    requests: &[(&str, &RowRequest)],
    deadline: Timestamp,
    should_skip_locked: bool,
) -> Result<Reply, BackendError> {
    let mut sql = format!(
        "SELECT now_us, server_id, has_standbys::text, results \
         FROM distributed_lock.execute_requests({SCHEMA_VERSION}, {}, {}, {should_skip_locked}, '{{",
        connection.estimate_server_time(deadline),
        prefix.len(),
    );
    for (index, (key, request)) in requests.iter().enumerate() {
        sql += if index == 0 { "" } else { "," };
        request.encode(&format!("{prefix}{key}"), &mut sql).expect("a String accepts every write");
    }
    sql += "}')";
    let row = connection.query_row(&sql).await?;
    let now_micros = parse_column(&row, 0)?;
    connection.record_server_time(now_micros);
    let decode = |json| decode_results(json, requests.len()).ok_or_else(build_reply_error);
    Ok(Reply {
        now_micros,
        server_id: parse_column(&row, 1)?,
        has_standbys: parse_column(&row, 2)?,
        results: row.try_get(3).ok().flatten().map(decode).transpose()?,
    })
}

fn decode_results(json: &str, expected_count: usize) -> Option<Vec<Option<RowResult>>> {
    let decode_bytes = |value: &Value| value.as_str().map(|it| BASE64_STANDARD.decode(it));
    let decode_result = |result: &Value| {
        Some(RowResult {
            is_applied: result[0].as_bool()?,
            version: result[1].as_u64()?,
            first_token: result[2].as_u64(),
            expires_ms: result[3].as_u64().unwrap_or_default(),
            record: decode_bytes(&result[4]).transpose().ok()?,
            run: decode_bytes(&result[5]).transpose().ok()?,
        })
    };
    let results: Vec<Value> = serde_json::from_str(json).ok()?;
    let decode = |result: &Value| match result {
        Value::Null => Some(None),
        _ => decode_result(result).map(Some),
    };
    (results.len() == expected_count).then(|| results.iter().map(decode).collect())?
}

#[derive(Clone, Copy)]
pub(super) enum Listing {
    Locks,
    Jobs,
}

pub(super) async fn list_keys(
    pool: &Pool,
    listing: Listing,
    key_prefix: &str,
) -> Result<Vec<Key>, BackendError> {
    let client_prefix = &pool.config.prefix;
    let name_prefix = format!("{client_prefix}{key_prefix}");
    let column = match listing {
        Listing::Locks => "record",
        Listing::Jobs => "run",
    };
    let sql = format!(
        "SELECT translate(encode(substr(name, prefix_length + 1), 'base64'), E'\\n', '') \
         FROM distributed_lock.locks WHERE {column} IS NOT NULL AND prefix_length = {} \
         AND substr(name, 1, {}) = decode('{}', 'base64')",
        client_prefix.len(),
        name_prefix.len(),
        BASE64_STANDARD.encode(&name_prefix),
    );
    let decode_key = |row: &SimpleQueryRow| {
        let bytes = BASE64_STANDARD.decode(row.get(0)?).ok()?;
        Some(Key::from(String::from_utf8(bytes).ok()?))
    };
    Ok(run_admin_query(pool, &build_transaction(&sql))
        .await?
        .iter()
        .filter_map(decode_key)
        .collect())
}

/// Returns whether more may be left.
pub(super) async fn delete_idle_rows(pool: &Pool) -> Result<bool, BackendError> {
    let sql = "SELECT has_more::text, should_vacuum::text FROM distributed_lock.delete_idle_rows()";
    let rows = run_admin_query(pool, &build_transaction(sql)).await?;
    let row = rows.first().ok_or_else(build_reply_error)?;
    if parse_column(row, 1)? {
        // It must be outside a transaction. Truncation would block every lock operation.
        run_admin_query(pool, "VACUUM (SKIP_LOCKED, TRUNCATE false) distributed_lock.locks")
            .await?;
    }
    parse_column(row, 0)
}

/// `sql` must be idempotent: it is repeated if its connection turns out to have been closed.
async fn run_admin_query(pool: &Pool, sql: &str) -> Result<Vec<SimpleQueryRow>, BackendError> {
    let response_timeout = pool.config.response_timeout;
    let _permit = (tokio::time::timeout(response_timeout, pool.admin_permit.acquire()).await)
        .map_err(|_| BackendError::timeout(response_timeout))?;
    let run_query = || async {
        let mut connection = pool.take_connection(None).await?;
        let result = connection.query_verbatim(sql).await;
        // A scan of a large table can time out on a healthy server.
        match connection.has_timed_out() {
            true => pool.discard(connection),
            false => pool.put_back(connection),
        }
        result
    };
    match run_query().await {
        Err(error) if error.kind == BackendErrorKind::Interrupted => run_query().await,
        result => result,
    }
}
