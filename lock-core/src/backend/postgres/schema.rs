//! Creates the tables and functions on first use, and checks their version.

use super::connection::Connection;
use super::errors;
use crate::model::{BackendError, BackendErrorKind};

pub(super) const SCHEMA_VERSION: u32 = 1;

const SCHEMA_SQL: &str = include_str!("schema.sql");

/// The tables and functions that `SCHEMA_SQL` creates.
const OBJECT_NAMES: [&str; 6] =
    ["locks", "state", "to_microseconds", "execute_requests", "delete_idle_rows", "count_standbys"];

/// The id of the advisory lock that serializes the creation: "lockcore" in ASCII.
const CREATION_LOCK_ID: i64 = i64::from_be_bytes(*b"lockcore");

/// Returns the SQL that creates the PostgreSQL schema, and grants `roles` the privileges to use it.
///
/// A client runs it on first use. For a role that may not create tables, run it in a migration.
pub fn build_postgres_schema(roles: &[&str]) -> String {
    let mut sql = SCHEMA_SQL.to_owned();
    for role in roles {
        let role = postgres_protocol::escape::escape_identifier(role);
        sql += &format!(
            "\nGRANT USAGE ON SCHEMA distributed_lock TO {role};\n\
             GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA distributed_lock TO {role};\n\
             GRANT SELECT, INSERT, UPDATE, DELETE ON distributed_lock.locks TO {role};\n\
             GRANT SELECT, UPDATE ON distributed_lock.state TO {role};\n"
        );
    }
    sql + "\n-- If the server has a standby or a streaming backup, each role also needs:\n\
           -- GRANT pg_read_all_stats TO role_name;\n"
}

pub(super) async fn ensure_schema(connection: &mut Connection) -> Result<(), BackendError> {
    if is_schema_complete(connection).await? {
        return Ok(());
    }
    let sql = format!("SELECT pg_advisory_xact_lock({CREATION_LOCK_ID}); {SCHEMA_SQL}");
    match connection.query(&sql).await {
        // It fails if another role has just created the same objects.
        Err(error) if connection.is_broken() || !is_schema_complete(connection).await? => {
            Err(error)
        }
        _ => Ok(()),
    }
}

/// Fails for another version, whose functions this client must not replace.
async fn is_schema_complete(connection: &mut Connection) -> Result<bool, BackendError> {
    let sql = "SELECT tablename FROM pg_tables WHERE schemaname = 'distributed_lock' UNION \
               SELECT proname FROM pg_proc WHERE pronamespace = to_regnamespace('distributed_lock')";
    let rows = connection.query(sql).await?;
    let exists = |name: &str| rows.iter().any(|row| row.get(0) == Some(name));
    if !exists("state") {
        return Ok(false);
    }
    let versions = connection.query("SELECT schema_version FROM distributed_lock.state").await?;
    match versions.first().map(|row| errors::parse_column(row, 0)).transpose()? {
        None => Ok(false),
        Some(SCHEMA_VERSION) => Ok(OBJECT_NAMES.into_iter().all(exists)),
        Some(version) => Err(BackendError::new(
            BackendErrorKind::Invalid,
            format!(
                "the schema distributed_lock has version {version}, and this client needs version \
                 {SCHEMA_VERSION}"
            ),
        )),
    }
}
