//! A blocking session that also works inside an async test.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};
use tokio_postgres::{Client, Error, NoTls, SimpleQueryMessage};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
    runtime.expect("cannot create a runtime")
});

/// One connection to PostgreSQL.
#[derive(Debug)]
pub struct PostgresSession(Client);

impl PostgresSession {
    /// Connects without TLS.
    pub fn connect(url: &str) -> Result<Self, Error> {
        let (client, connection) = block_on(tokio_postgres::connect(url, NoTls))?;
        RUNTIME.spawn(connection);
        Ok(Self(client))
    }

    /// Runs `sql`, and returns the first column of each row, with NULL as an empty string.
    pub fn try_query(&self, sql: &str) -> Result<Vec<String>, Error> {
        let get_value = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
            _ => None,
        };
        Ok(block_on(self.0.simple_query(sql))?.into_iter().filter_map(get_value).collect())
    }

    /// As [`try_query`](Self::try_query), but panics if it fails.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<String> {
        match self.try_query(sql) {
            Ok(values) => values,
            Err(error) => panic!("{sql} failed: {error:?}"),
        }
    }
}

/// On another thread, because the caller's may belong to a runtime.
fn block_on<T: Send>(future: impl Future<Output = T> + Send) -> T {
    let with_timeout = async { tokio::time::timeout(3 * crate::TEST_TIMEOUT, future).await };
    std::thread::scope(|scope| scope.spawn(|| RUNTIME.block_on(with_timeout)).join())
        .expect("the query panicked")
        .expect("PostgreSQL did not respond")
}
