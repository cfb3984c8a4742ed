//! One ZooKeeper session: its requests, its heartbeat and its estimate of the server's clock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use zookeeper_client::{
    Acls, Client, CreateMode, Error, MultiReadResult, MultiWriteResult, OneshotWatcher,
    SessionState, Stat,
};

use super::batcher::{Message, Read, Request, Write, run_batcher};
use super::config::Config;
use super::errors::{Conflict, classify_write_error, convert_error};
use super::liveness::Liveness;
use crate::backend::BackendContext;
use crate::model::{BackendError, BackendEvent, Timestamp};
use crate::runtime::{BackgroundTask, read_clock};
use crate::sync::{AtomicUsize, Mutex, lock};

/// An older reading of the server's clock is repeated before it is used.
const MAX_CLOCK_SAMPLE_AGE: Duration = Duration::from_secs(1);

/// The library doubles its reconnection delay without limit. After this time, a new session is
/// opened for whatever does not need this one.
const MAX_DISCONNECTED_DURATION: Duration = Duration::from_secs(2);

/// The transaction that ends a session lists the paths of its ephemeral nodes. If it exceeds
/// `jute.maxbuffer`, 1 MiB by default, the servers fail and cannot replay their logs (ZOOKEEPER-4306).
const MAX_EPHEMERAL_PATH_BYTES: usize = 512 * 1024;

pub(super) type CommitResult = Result<Vec<MultiWriteResult>, Conflict>;

/// Dropping it closes the session, which deletes its ephemeral nodes.
pub(super) struct Session {
    client: Client,
    config: Arc<Config>,
    clock_path: String,
    heartbeat_interval: Duration,
    messages: mpsc::UnboundedSender<Message>,
    state: Arc<Mutex<State>>,
    reserved_path_bytes: AtomicUsize,
    _tasks: [BackgroundTask; 2],
}

struct State {
    liveness: Liveness,
    clock_sample: ClockSample,
    disconnected_at: Option<Timestamp>,
}

#[derive(Default)]
struct ClockSample {
    zxid: i64,
    server_time_ms: u64,
    received_at: Timestamp,
}

impl Session {
    /// `margin` is the least amount by which the session's timeout exceeds the leases that use it.
    /// It is at least two ticks, and the leader pings its followers twice in a tick.
    pub(super) fn start(
        client: Client,
        requested_at: Timestamp,
        margin: Duration,
        config: &Arc<Config>,
        context: &BackendContext,
    ) -> Session {
        let (report_delay, heartbeat_interval) = (margin / 2, margin / 8);
        let state = Arc::new(Mutex::new(State {
            liveness: Liveness::new(requested_at, client.session_timeout(), report_delay),
            clock_sample: ClockSample::default(),
            disconnected_at: None,
        }));
        let acls =
            if config.credentials.is_some() { Acls::creator_all() } else { Acls::anyone_all() };
        let (messages, receiver) = mpsc::unbounded_channel();
        let heartbeat =
            run_heartbeat(client.clone(), heartbeat_interval, state.clone(), context.clone());
        Session {
            config: Arc::clone(config),
            clock_path: config.layout.build_clock_path(context.identity.id),
            heartbeat_interval,
            messages,
            state,
            reserved_path_bytes: AtomicUsize::new(0),
            _tasks: [
                BackgroundTask::spawn(run_batcher(client.clone(), acls, receiver)),
                BackgroundTask::spawn(heartbeat),
            ],
            client,
        }
    }

    pub(super) fn get_id(&self) -> i64 {
        self.client.session_id().0
    }

    pub(super) fn get_timeout(&self) -> Duration {
        self.client.session_timeout()
    }

    pub(super) fn is_terminated(&self) -> bool {
        self.client.state().is_terminated()
    }

    pub(super) fn has_capacity(&self, path_bytes: usize) -> bool {
        self.reserved_path_bytes.load(Relaxed) + path_bytes <= MAX_EPHEMERAL_PATH_BYTES
    }

    /// Whether it is connected, or is likely to reconnect soon.
    pub(super) fn is_usable(&self) -> bool {
        let is_recent = |at| read_clock() - at < MAX_DISCONNECTED_DURATION;
        !self.is_terminated() && lock(&self.state).disconnected_at.is_none_or(is_recent)
    }

    /// Applies `writes`, which must not be empty, atomically.
    pub(super) async fn commit(&self, writes: Vec<Write>) -> Result<CommitResult, BackendError> {
        self.commit_as(Message::Write, writes).await
    }

    /// Commits a transaction that changes nothing. Later reads then reflect every earlier write of
    /// any client. ZooKeeper's own `sync` does not involve a quorum, and does not return the time.
    pub(super) async fn synchronize(&self) -> Result<(), BackendError> {
        let path = || self.clock_path.clone();
        loop {
            let writes = vec![
                Write::Create { path: path(), data: Vec::new(), mode: CreateMode::Container },
                Write::Delete { path: path(), version: None },
            ];
            match self.commit_as(Message::Barrier, writes).await? {
                Ok(_) => return Ok(()),
                Err(_) => self.create_directories(&self.config.layout.base).await?,
            }
        }
    }

    /// Creates `path` and its ancestors as persistent nodes, where they are missing.
    pub(super) async fn create_directories(&self, path: &str) -> Result<(), BackendError> {
        let ends = path.match_indices('/').map(|(index, _)| index).chain([path.len()]);
        for path in ends.filter(|&end| end > 0).map(|end| path[..end].to_owned()) {
            self.wait_until_connected().await;
            // Creating a node that exists would need a permission on its parent.
            if self.client.check_stat(&path).await.map_err(convert_error)?.is_none() {
                let write = Write::Create { path, data: Vec::new(), mode: CreateMode::Persistent };
                let _conflict = self.commit(vec![write]).await?;
            }
        }
        Ok(())
    }

    /// The results are one snapshot, which includes this session's earlier writes.
    pub(super) async fn read(&self, reads: Vec<Read>) -> Result<ReadResults, BackendError> {
        let results = self.send_request(Message::Read, reads).await.map_err(convert_error)?;
        Ok(ReadResults(results.into_iter()))
    }

    pub(super) async fn watch_node(
        &self,
        path: &str,
    ) -> Result<(Option<Stat>, OneshotWatcher), BackendError> {
        self.wait_until_connected().await;
        self.client.check_and_watch_stat(path).await.map_err(convert_error)
    }

    /// A lower bound of the leader's clock, in ms since the Unix epoch.
    pub(super) async fn estimate_server_time(&self) -> Result<u64, BackendError> {
        loop {
            let ClockSample { zxid, server_time_ms, received_at } = lock(&self.state).clock_sample;
            let age = read_clock() - received_at;
            if zxid != 0 && age < MAX_CLOCK_SAMPLE_AGE {
                return Ok(server_time_ms + age.as_millis() as u64);
            }
            self.synchronize().await?;
        }
    }

    /// Returns once the session cannot expire before `deadline`. That is immediate after a write,
    /// unless heartbeats have been missed.
    pub(super) async fn confirm_alive_until(
        &self,
        deadline: Timestamp,
    ) -> Result<(), BackendError> {
        while lock(&self.state).liveness.get_earliest_expiry() < deadline {
            tokio::time::sleep(self.heartbeat_interval).await;
            self.synchronize().await?;
        }
        Ok(())
    }

    async fn commit_as(
        &self,
        build_message: fn(Request<Write, MultiWriteResult>) -> Message,
        writes: Vec<Write>,
    ) -> Result<CommitResult, BackendError> {
        let sent_at = read_clock();
        let results = match self.send_request(build_message, writes).await {
            Ok(results) => results,
            Err(error) => return classify_write_error(error).map(Err),
        };
        let mut state = lock(&self.state);
        state.liveness.record_commit(sent_at);
        if let Some(stat) = find_stat(&results).filter(|it| it.mzxid > state.clock_sample.zxid) {
            let (zxid, server_time_ms) = (stat.mzxid, stat.mtime as u64);
            state.clock_sample = ClockSample { zxid, server_time_ms, received_at: read_clock() };
        }
        Ok(Ok(results))
    }

    async fn send_request<O, T>(
        &self,
        build_message: fn(Request<O, T>) -> Message,
        operations: Vec<O>,
    ) -> Result<Vec<T>, Error> {
        self.wait_until_connected().await;
        let (sender, response) = oneshot::channel();
        // On failure the sender is dropped, which the receiver reports.
        let _ = self.messages.send(build_message(Request { operations, sender }));
        response.await.unwrap_or(Err(Error::ClientClosed))
    }

    /// The library would queue requests without limit during an outage, and send them all after it.
    async fn wait_until_connected(&self) {
        while self.client.state() == SessionState::Disconnected {
            let mut watcher = self.client.state_watcher();
            if watcher.state() == SessionState::Disconnected {
                watcher.changed().await;
            }
        }
    }
}

/// Keeps a session open for one ephemeral node, and counts that node's path against its capacity.
pub(super) struct NodeReservation {
    pub(super) session: Arc<Session>,
    path_bytes: usize,
}

impl NodeReservation {
    pub(super) fn new(session: Arc<Session>, path_bytes: usize) -> NodeReservation {
        session.reserved_path_bytes.fetch_add(path_bytes, Relaxed);
        NodeReservation { session, path_bytes }
    }
}

impl Drop for NodeReservation {
    fn drop(&mut self) {
        self.session.reserved_path_bytes.fetch_sub(self.path_bytes, Relaxed);
    }
}

/// The operations of a transaction share one zxid and time. Older servers omit the `Stat` of a
/// created node that is not a container.
pub(super) fn find_stat(results: &[MultiWriteResult]) -> Option<&Stat> {
    results.iter().find_map(|result| match result {
        MultiWriteResult::Create { stat, .. } | MultiWriteResult::SetData { stat } => {
            Some(stat).filter(|stat| !stat.is_invalid())
        }
        _ => None,
    })
}

/// The library's own pings are not observable, so they prove nothing to [`Liveness`].
async fn run_heartbeat(
    client: Client,
    interval: Duration,
    state: Arc<Mutex<State>>,
    context: BackendContext,
) {
    let send_heartbeats = async {
        while !client.state().is_terminated() {
            tokio::time::sleep(interval).await;
            let sent_at = read_clock();
            if let Ok(_) | Err(Error::NoAuth) = client.check_stat("/").await {
                lock(&state).liveness.record_heartbeat(sent_at, read_clock());
            }
        }
    };
    let mut watcher = client.state_watcher();
    let report_changes = async {
        loop {
            let is_disconnected = watcher.changed().await == SessionState::Disconnected;
            lock(&state).disconnected_at = is_disconnected.then(read_clock);
            if !is_disconnected {
                context.send_event(BackendEvent::Reconnected);
            }
        }
    };
    tokio::join!(send_heartbeats, report_changes);
}

/// The results of [`Session::read`], in order. A missing node is `None`.
pub(super) struct ReadResults(std::vec::IntoIter<MultiReadResult>);

impl ReadResults {
    pub(super) fn take_children(&mut self) -> Result<Option<Vec<String>>, BackendError> {
        match self.0.next() {
            Some(MultiReadResult::Children { children }) => Ok(Some(children)),
            other => check_missing_node(other).map(|()| None),
        }
    }

    pub(super) fn take_data(&mut self) -> Result<Option<(Vec<u8>, Stat)>, BackendError> {
        match self.0.next() {
            Some(MultiReadResult::Data { data, stat }) => Ok(Some((data, stat))),
            other => check_missing_node(other).map(|()| None),
        }
    }
}

fn check_missing_node(result: Option<MultiReadResult>) -> Result<(), BackendError> {
    Err(convert_error(match result {
        Some(MultiReadResult::Error { err: Error::NoNode }) => return Ok(()),
        Some(MultiReadResult::Error { err }) => err,
        _ => Error::UnexpectedError("the result of a read has the wrong type".into()),
    }))
}
