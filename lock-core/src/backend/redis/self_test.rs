//! Proves, in one round trip, that a server can run every operation before it grants a lock.

use std::sync::Arc;
use std::time::Duration;

use redis::{RedisError, Value};

use super::connection::{Connection, decode_reply};
use super::errors;
use super::keys::KeyNames;
use super::script::{ScriptCall, ServerArguments};
use crate::model::{
    BackendError, BackendErrorKind, Extension, Key, Mode, Operation, OperationKind, Response,
    RunOperation,
};
use crate::runtime::read_clock;

const SOURCE: &str = include_str!("self_test.lua");

/// A proxy with two shards sends this many keys to the same one with a probability of 2^-15.
const ROUTING_KEY_COUNT: usize = 16;

/// Outlasts any pause of an overloaded server in the middle of the script.
const LEASE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) enum SelfTestError {
    /// The server does not serve the slot, or requires one. The call must be routed again.
    Misrouted(RedisError),
    Failed(BackendError),
}

impl From<BackendError> for SelfTestError {
    fn from(error: BackendError) -> SelfTestError {
        use BackendErrorKind::{Unexpected, UnsafeServer, Unsupported};
        let kind =
            if matches!(error.kind, Unexpected | Unsupported) { UnsafeServer } else { error.kind };
        let message = match kind {
            UnsafeServer => format!("the server failed the self-test: {}", error.message).into(),
            _ => error.message,
        };
        SelfTestError::Failed(BackendError { kind, message, is_indeterminate: false, ..error })
    }
}

/// Acquires and releases a private lock in `slot`. It is atomic, so the lock is never visible.
pub(super) fn build_health_check(names: &KeyNames, slot: Option<u16>) -> [Operation; 2] {
    let acquire = OperationKind::Acquire {
        mode: Mode::Exclusive,
        permit_count: 1,
        lease: LEASE,
        is_waiting: false,
    };
    [acquire, OperationKind::RELEASE_NOW].map(|kind| {
        let mut operation = Operation::new(names.build_self_test_name(slot).into(), 1, kind);
        operation.metadata.sent_at = read_clock();
        operation
    })
}

/// Entry 2 queues behind entry 1, and is promoted when that gives up a permit.
fn build_lifecycle(names: &KeyNames, slot: Option<u16>) -> [Operation; 8] {
    let acquire = OperationKind::Acquire {
        mode: Mode::Permits(2),
        permit_count: 2,
        lease: LEASE,
        is_waiting: true,
    };
    let steps = [
        (1, acquire),
        (2, acquire),
        (
            1,
            OperationKind::Renew {
                fencing_token: None,
                lease: LEASE,
                min_hold: 2 * LEASE,
                merge: None,
            },
        ),
        (1, OperationKind::Resize { fencing_token: 0, permit_count: 1 }),
        (1, OperationKind::AdvanceFencingCounter { fencing_token: 1 }),
        (1, OperationKind::Inspect),
        (2, OperationKind::ForceRelease { client_id: names.client_id }),
        (1, OperationKind::RELEASE_NOW),
    ];
    // A test that failed midway may have left its lock behind.
    let key: Key =
        format!("{}:{}", names.build_self_test_name(slot), read_clock().as_nanos()).into();
    steps.map(|(entry_id, kind)| {
        let mut operation = Operation::new(key.clone(), entry_id, kind);
        operation.metadata.sequence_number = 1;
        operation
    })
}

pub(super) async fn run_self_test(
    connection: &Connection,
    names: &KeyNames,
    slot: Option<u16>,
) -> Result<(), SelfTestError> {
    let scratch_keys: Vec<_> = (0..if slot.is_some() { 1 } else { ROUTING_KEY_COUNT })
        .map(|index| names.build_scratch_key(slot, index))
        .collect();
    let lifecycle = build_lifecycle(names, slot);
    let call = ScriptCall { batch: &lifecycle, names, slot };
    // It also loads the job script, which every job that is due would otherwise send.
    let extension = Some(Arc::new(Extension { identity: None, run: Some(RunOperation::Fetch) }));
    let fetch_run = [Operation { extension, kind: OperationKind::Inspect, ..lifecycle[0].clone() }];
    let build_command = |call: ScriptCall, is_script_cached| {
        call.build_command(ServerArguments {
            acquire_deadline_ms: i64::MAX,
            accepts_direct_handoff: false,
            is_script_cached,
        })
    };
    let mut commands = redis::pipe();
    commands.cmd("EVAL").arg(SOURCE).arg(scratch_keys.len()).arg(&scratch_keys);
    commands.add_command(build_command(call, false)).add_command(build_command(call, true));
    commands.add_command(build_command(ScriptCall { batch: &fetch_run, ..call }, false));
    scratch_keys.iter().for_each(|key| _ = commands.cmd("DEL").arg(key));
    let replies = connection.send_pipeline(&commands).await?;
    for reply in &replies {
        if let Value::ServerError(error) = reply
            && let error = RedisError::from(error.clone())
            && (error.redirect_node().is_some() || errors::is_cross_slot(&error))
        {
            return Err(SelfTestError::Misrouted(error));
        }
    }

    let mut replies = replies.into_iter();
    let failures: Vec<String> = decode_reply(replies.next().unwrap_or_default())?;
    if !failures.is_empty() {
        return Err(errors::classify_reply_text(&failures.join("; ")).into());
    }
    for reply in replies.by_ref().take(2) {
        // `SCRIPT FLUSH` may have come between the two calls.
        if !matches!(&reply, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            check_lifecycle(call.parse_reply(decode_reply(reply)?)?)?;
        }
    }
    decode_reply::<Value>(replies.next().unwrap_or_default())?;
    if replies.map(decode_reply::<usize>).sum::<Result<usize, _>>()? < scratch_keys.len() {
        let message = "the endpoint is a proxy that routes a script by its first key, so the other \
                       keys reach the wrong shard; connect to a server directly, or with redis+cluster://";
        return Err(BackendError::new(BackendErrorKind::UnsafeServer, message).into());
    }
    Ok(())
}

fn check_lifecycle(responses: Vec<Response>) -> Result<(), BackendError> {
    use Response::{Done, Found, Granted, Queued};
    if let Some(error) = responses.iter().find_map(Response::as_error) {
        return Err(error.clone());
    }
    match &responses[..] {
        [Granted(grant), Queued { .. }, Done, Done, Done, Found(record), Done, Done]
            if record.info.holders.len() == 2
                && record.info.holders[0].fence == grant.first_fencing_token =>
        {
            Ok(())
        }
        _ => Err(BackendError::new(
            BackendErrorKind::Unexpected,
            format!("the lock script returned {responses:?}"),
        )),
    }
}
