//! Combines the requests that concurrent operations make of one session into `multi` requests.

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use zookeeper_client::{
    Acls, Client, CreateMode, Error, MultiReadResult, MultiWriteError, MultiWriteResult,
};

/// The server closes a connection whose request exceeds `jute.maxbuffer`, 1 MiB by default.
pub(super) const MAX_REQUEST_BYTES: usize = 256 * 1024;

/// An upper bound of the header, flags and ACL of one operation.
pub(super) const OPERATION_OVERHEAD_BYTES: usize = 64;

/// How many parts a failed `multi` is split into, so that many conflicts take few round trips.
const RETRY_PART_COUNT: usize = 8;

#[derive(Clone, Debug)]
pub(super) enum Write {
    Create { path: String, data: Vec<u8>, mode: CreateMode },
    Set { path: String, data: Vec<u8>, version: Option<i32> },
    Delete { path: String, version: Option<i32> },
}

pub(super) enum Read {
    Children(String),
    Data(String),
}

/// Operations that are applied atomically.
pub(super) struct Request<Operation, Output> {
    pub(super) operations: Vec<Operation>,
    pub(super) sender: oneshot::Sender<Result<Vec<Output>, Error>>,
}

type WriteRequest = Request<Write, MultiWriteResult>;
type ReadRequest = Request<Read, MultiReadResult>;

pub(super) enum Message {
    Write(WriteRequest),
    Read(ReadRequest),
    /// Its operations are the same for every caller, so one of each batch is sent.
    Barrier(WriteRequest),
}

/// Sends the writes of each batch before its reads. A request whose caller has been cancelled is
/// not sent, so no write can follow a later one of the same key.
pub(super) async fn run_batcher(
    client: Client,
    acls: Acls<'static>,
    mut receiver: mpsc::UnboundedReceiver<Message>,
) {
    let mut in_flight = FuturesUnordered::new();
    let mut messages = Vec::new();
    loop {
        tokio::select! {
            Some(retries) = in_flight.next() => {
                let retries: Vec<Vec<WriteRequest>> = retries;
                in_flight.extend(retries.into_iter().map(|it| send_writes(&client, acls, it)));
            }
            count = receiver.recv_many(&mut messages, usize::MAX) => {
                if count == 0 {
                    return;
                }
                let (mut writes, mut barriers, mut reads) = (Vec::new(), Vec::new(), Vec::new());
                for message in messages.drain(..) {
                    match message {
                        Message::Write(request) => writes.push(request),
                        Message::Barrier(request) => barriers.push(request),
                        Message::Read(request) => reads.push(request),
                    }
                }
                for chunk in split_by_size(writes, Write::count_bytes) {
                    in_flight.push(send_writes(&client, acls, chunk));
                }
                if !barriers.is_empty() {
                    in_flight.push(send_barrier(&client, acls, barriers));
                }
                for chunk in split_by_size(reads, Read::count_bytes) {
                    in_flight.push(send_reads(&client, chunk));
                }
            }
        }
    }
}

/// Yields the groups of requests to send again.
type InFlight<'a> = BoxFuture<'a, Vec<Vec<WriteRequest>>>;

fn send_writes<'a>(
    client: &'a Client,
    acls: Acls<'static>,
    mut requests: Vec<WriteRequest>,
) -> InFlight<'a> {
    requests.retain(|request| !request.sender.is_closed());
    let response = commit_writes(client, acls, requests.iter().flat_map(|it| &it.operations));
    Box::pin(response.map(move |response| match response {
        Err(MultiWriteError::OperationFailed { index, source }) => {
            let mut end_index = 0;
            let failed_index = requests.iter().position(|request| {
                end_index += request.operations.len();
                index < end_index
            });
            let mut untried = requests.split_off(failed_index.unwrap_or(0)).into_iter();
            untried.next().map(|failed| failed.sender.send(Err(source)));
            let part_size = untried.len().div_ceil(RETRY_PART_COUNT);
            let mut retries = vec![requests];
            while untried.len() > 0 {
                retries.push(untried.by_ref().take(part_size).collect());
            }
            retries.retain(|requests| !requests.is_empty());
            retries
        }
        response => {
            distribute_results(requests, response.map_err(Error::from));
            Vec::new()
        }
    }))
}

fn send_barrier<'a>(
    client: &'a Client,
    acls: Acls<'static>,
    requests: Vec<WriteRequest>,
) -> InFlight<'a> {
    Box::pin(commit_writes(client, acls, requests[0].operations.iter()).map(|response| {
        let mut response = response.map_err(Error::from);
        for request in requests {
            // Only one caller needs the results, to update the session's clock.
            let _ =
                request.sender.send(response.as_mut().map(std::mem::take).map_err(|e| e.clone()));
        }
        Vec::new()
    }))
}

fn send_reads(client: &Client, mut requests: Vec<ReadRequest>) -> InFlight<'_> {
    requests.retain(|request| !request.sender.is_closed());
    let mut reader = client.new_multi_reader();
    let mut reads = requests.iter().flat_map(|request| &request.operations);
    let response = reads
        .try_for_each(|read| match read {
            Read::Children(path) => reader.add_get_children(path),
            Read::Data(path) => reader.add_get_data(path),
        })
        .map(|()| reader.commit());
    Box::pin(async move {
        distribute_results(requests, async { response?.await }.await);
        Vec::new()
    })
}

/// The request is queued on the connection before this returns.
fn commit_writes<'a, 'b>(
    client: &'a Client,
    acls: Acls<'static>,
    mut writes: impl Iterator<Item = &'b Write>,
) -> BoxFuture<'a, Result<Vec<MultiWriteResult>, MultiWriteError>> {
    let mut writer = client.new_multi_writer();
    let response = writes
        .try_for_each(|write| match write {
            Write::Create { path, data, mode } => {
                writer.add_create(path, data, &mode.with_acls(acls))
            }
            Write::Set { path, data, version } => writer.add_set_data(path, data, *version),
            Write::Delete { path, version } => writer.add_delete(path, *version),
        })
        .map(|()| writer.commit());
    Box::pin(async { response?.await })
}

fn distribute_results<O, T>(requests: Vec<Request<O, T>>, response: Result<Vec<T>, Error>) {
    let mut results = response.map(Vec::into_iter);
    for Request { operations, sender } in requests {
        let _ = sender.send(match &mut results {
            Ok(results) => Ok(results.take(operations.len()).collect()),
            Err(error) => Err(error.clone()),
        });
    }
}

fn split_by_size<O, T>(
    requests: Vec<Request<O, T>>,
    count_bytes: fn(&O) -> usize,
) -> Vec<Vec<Request<O, T>>> {
    let (mut chunks, mut free_bytes) = (Vec::<Vec<_>>::new(), 0);
    for request in requests {
        let size: usize = request.operations.iter().map(count_bytes).sum();
        match chunks.last_mut().filter(|_| size <= free_bytes) {
            Some(chunk) => chunk.push(request),
            None => {
                chunks.push(vec![request]);
                free_bytes = MAX_REQUEST_BYTES;
            }
        }
        free_bytes = free_bytes.saturating_sub(size);
    }
    chunks
}

impl Write {
    fn count_bytes(&self) -> usize {
        OPERATION_OVERHEAD_BYTES
            + match self {
                Write::Create { path, data, .. } | Write::Set { path, data, .. } => {
                    path.len() + data.len()
                }
                Write::Delete { path, .. } => path.len(),
            }
    }
}

impl Read {
    fn count_bytes(&self) -> usize {
        let (Read::Children(path) | Read::Data(path)) = self;
        OPERATION_OVERHEAD_BYTES + path.len()
    }
}
