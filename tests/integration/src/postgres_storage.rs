//! The PostgreSQL rows of the backend table.

use std::collections::BTreeSet;

use lock_core::Builder;
use lock_test_support::{PgBouncer, PostgresServer, PostgresSession};

use crate::*;

const IS_IN_USE: &str = "record IS NOT NULL \
    AND expires_ms > extract(epoch FROM clock_timestamp()) * 1000";

pub struct PostgresStorage {
    session: PostgresSession,
    pooler: Option<PgBouncer>,
    server: PostgresServer,
}

impl PostgresStorage {
    pub fn start() -> Self {
        let server = PostgresServer::start();
        Self { session: server.connect(), pooler: None, server }
    }

    /// Behind PgBouncer in transaction mode, and with a `SERIALIZABLE` default.
    pub fn start_with_pgbouncer() -> Self {
        let server = PostgresServer::start_with(&["default_transaction_isolation=serializable"]);
        let session = server.connect();
        session.query("SET default_transaction_isolation = 'read committed'");
        Self { session, pooler: Some(PgBouncer::start(server.port())), server }
    }
}

impl Storage for PostgresStorage {
    fn create_builder(&self) -> Builder {
        Locks::builder(self.pooler.as_ref().map_or_else(|| self.server.url(), PgBouncer::url))
    }

    fn has_lock(&self, prefix: &str, key: &str) -> bool {
        let name = format_bytea(&format!("{prefix}{key}"));
        let condition = format!("id = sha256({name}) AND {IS_IN_USE}");
        !self
            .session
            .query(&format!("SELECT 1 FROM distributed_lock.locks WHERE {condition}"))
            .is_empty()
    }

    fn delete_lock(&self, prefix: &str, key: &str) -> bool {
        let name = format_bytea(&format!("{prefix}{key}"));
        let sql = format!(
            "DELETE FROM distributed_lock.locks WHERE id = sha256({name}) RETURNING {IS_IN_USE}"
        );
        self.session.query(&sql) == ["t"]
    }

    fn list_stored_keys(&self, prefix: &str) -> BTreeSet<String> {
        let (length, prefix) = (prefix.len(), format_bytea(prefix));
        let sql = format!(
            "SELECT encode(substr(name, {length} + 1), 'hex') FROM distributed_lock.locks \
             WHERE substr(name, 1, {length}) = {prefix} AND {IS_IN_USE}"
        );
        let decode = |key| String::from_utf8(hex::decode(key).unwrap()).unwrap();
        self.session.query(&sql).into_iter().map(decode).collect()
    }
}

fn format_bytea(text: &str) -> String {
    format!("decode('{}', 'hex')", hex::encode(text))
}
