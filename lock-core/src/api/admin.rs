//! Inspection, health checks, forced release and shutdown.

use std::fmt::Display;

use crate::client::Dispatch;
use crate::engine::ReleaseReason;
use crate::model::{BackendEvent, Key, Operation, OperationKind, RecordSnapshot, Response, limits};
use crate::{Guard, LockError, LockInfo, Locks, Mode};

impl Locks {
    /// Describes the holders of `key`, or returns `None` if it is free. The result is a snapshot.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the server does not respond, and
    /// [`Invalid`](crate::ErrorKind::Invalid) if `key` is not 1 to 4,096 bytes long.
    pub async fn inspect(&self, key: impl Display) -> Result<Option<LockInfo>, LockError> {
        Ok(self.read_record(key.to_string()).await?.pop().map(|record| record.info))
    }

    /// Lists every held lock whose name starts with `prefix`, sorted by name. The prefix is plain text,
    /// not a pattern. Values that this library did not write are omitted, and so are the locks of
    /// a client whose own prefix extends this client's.
    ///
    /// It scans the server's keys, so its duration is proportional to their number.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the server does not respond.
    pub async fn list(&self, prefix: &str) -> Result<Vec<LockInfo>, LockError> {
        Ok(self
            .read_records_with_prefix(prefix)
            .await?
            .into_iter()
            .map(|record| record.info)
            .collect())
    }

    /// Returns `Ok` only if a free lock could be granted now, for a readiness probe.
    ///
    /// It acquires and releases a private lock on each Redis primary or on PostgreSQL, and commits a
    /// write on ZooKeeper. On a quorum, a majority must pass.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lock_core::LockError> {
    /// let locks = lock_core::Locks::in_memory();
    /// locks.check_health().await?;
    /// locks.simulate_outage(true)?;
    /// assert!(locks.check_health().await.is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The error that an acquire would get: for example if the server is unreachable, out of
    /// memory, read-only, evicting or short of replicas, or if the client was shut down.
    pub async fn check_health(&self) -> Result<(), LockError> {
        self.get_client().check_health().await
    }

    /// Releases all these guards in one round trip, and returns how many still held their lock.
    ///
    /// # Errors
    ///
    /// None at present: as with [`Guard::release`], a failed release is retried in the background.
    ///
    /// # Cancel safety
    ///
    /// The locks are released even if this future is dropped.
    pub async fn release_many(
        &self,
        guards: impl IntoIterator<Item = Guard>,
    ) -> Result<usize, LockError> {
        let is_own = |guard: &Guard| std::ptr::eq(guard.get_client(), self.get_client());
        let (mut own_guards, other_guards): (Vec<_>, Vec<_>) = guards.into_iter().partition(is_own);
        Guard::start_release(&mut own_guards, ReleaseReason::Completed, Dispatch::Background);
        let mut held_count = 0;
        for guard in &mut own_guards {
            held_count += usize::from(guard.complete_release().await.is_ok());
        }
        for guard in other_guards {
            held_count += usize::from(guard.release().await.is_ok());
        }
        Ok(held_count)
    }

    /// Removes the current holders of `key`, regardless of `min_hold`, and notifies them. Returns whether
    /// there were any. A value that this library did not write is not changed.
    ///
    /// The next holder may start before the old one is notified, so only fencing separates them.
    ///
    /// # Errors
    ///
    /// As for [`inspect`](Self::inspect).
    pub async fn force_release(&self, key: impl Display) -> Result<bool, LockError> {
        let records = self.read_record(key.to_string()).await?;
        Ok(self.remove_holders(records).await? > 0)
    }

    /// [Force-releases](Self::force_release) every lock that [`list`](Self::list) finds, and returns how many.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the server does not respond. After an
    /// error, or if this future is dropped, some locks may have been released.
    pub async fn force_release_all(&self, prefix: &str) -> Result<usize, LockError> {
        self.remove_holders(self.read_records_with_prefix(prefix).await?).await
    }

    /// Ends this client's waits and holds, and rejects new ones as
    /// [`Unavailable`](crate::ErrorKind::Unavailable). A `min_hold` still lasts its full duration.
    ///
    /// Holders are notified first, and their locks are freed as after [`max_hold`](crate::Request::max_hold).
    /// The call waits for that, for at most the response timeout plus 500 ms.
    pub async fn shutdown(&self) {
        self.get_client().shut_down().await;
    }

    async fn read_record(&self, key: String) -> Result<Vec<RecordSnapshot>, LockError> {
        limits::validate_key(&key)?;
        self.read_records(&[key.into()]).await
    }

    async fn read_records_with_prefix(
        &self,
        prefix: &str,
    ) -> Result<Vec<RecordSnapshot>, LockError> {
        let prefix = prefix.to_owned();
        let keys = self.get_client().call_backend(|backend| async move {
            backend.list_keys(&prefix).await.map_err(|error| error.to_lock_error(""))
        });
        let mut keys = keys.await?;
        keys.sort_unstable();
        keys.dedup();
        let mut records = Vec::new();
        // In chunks, so that an outage fails early and foreign values do not accumulate.
        for chunk in keys.chunks(4096) {
            let found = self.read_records(chunk).await?;
            records.extend(found.into_iter().filter(|record| record.info.mode != Mode::Foreign));
        }
        records.sort_by(|a, b| a.info.key.cmp(&b.info.key));
        Ok(records)
    }

    async fn read_records(&self, keys: &[Key]) -> Result<Vec<RecordSnapshot>, LockError> {
        let client = self.get_client();
        let inspect = |key: &Key| Operation::new(key.clone(), 0, OperationKind::Inspect);
        let responses = client.execute_operations(keys.iter().map(inspect).collect()).await?;
        let add_local_waiters = |(_, response)| {
            let Response::Found(mut record) = response else { return None };
            record.info.waiters += client.count_local_waiters(&record.info.key);
            Some(*record)
        };
        Ok(responses.into_iter().filter_map(add_local_waiters).collect())
    }

    /// Names the entries that were read, so that a repeated request cannot remove their successors.
    async fn remove_holders(&self, records: Vec<RecordSnapshot>) -> Result<usize, LockError> {
        let (client, mut operations) = (self.get_client(), Vec::new());
        let lock_count = records.iter().filter(|record| !record.entries.is_empty()).count();
        for RecordSnapshot { info, entries } in records {
            let key = Key::from(info.key);
            for (client_id, entry_id) in entries {
                if client_id == client.identity.id {
                    // Local holders are revoked before another client can follow them.
                    client.handle_event(BackendEvent::ForceReleased { key: key.clone(), entry_id });
                }
                let kind = OperationKind::ForceRelease { client_id };
                operations.push(Operation::new(key.clone(), entry_id, kind));
            }
        }
        client.execute_operations(operations).await.map(|_| lock_count)
    }
}
