//! Encodes a batch as a call to one of two scripts. Each Lua file documents the arguments that it reads.

mod reply;

use std::fmt::{Display, Write};
use std::sync::LazyLock;
use std::time::Duration;

use redis::Cmd;

pub(crate) use self::reply::parse_message;
use super::keys::{self, KeyNames};
use crate::model::{
    EntryMerge, JobSchedule, Mode, Operation, OperationKind, RunEnd, RunOperation, RunOutcome,
    round_up_to_millis,
};

const RECORD_TAG: &str = "redis-lock/1\n";

macro_rules! assemble_script {
    ($($part:literal),*) => {
        LazyLock::new(|| Script::new(concat!($(include_str!(concat!($part, ".lua"))),*)))
    };
}

static LOCK_SCRIPT: LazyLock<Script> = assemble_script![
    "header",
    "sole_holder",
    "fencing",
    "free_lock",
    "record",
    "operations",
    "batch"
];

/// A separate script, so that other locks do not pay for it.
static JOB_SCRIPT: LazyLock<Script> =
    assemble_script!["header", "fencing", "record", "operations", "job"];

const OUTCOME_CODES: [(RunOutcome, &str); 4] = [
    (RunOutcome::Running, "R"),
    (RunOutcome::Succeeded, "S"),
    (RunOutcome::Failed, "F"),
    (RunOutcome::Abandoned, "A"),
];

struct Script {
    source: &'static str,
    sha1: String,
}

impl Script {
    fn new(source: &'static str) -> Script {
        Script { source, sha1: redis::Script::new(source).get_hash().into() }
    }
}

/// Whether adjacent operations can be in one call. One with an extension needs its own.
pub(crate) fn can_share_call(first: &Operation, second: &Operation) -> bool {
    first.extension.is_none() && second.extension.is_none()
}

#[derive(Clone, Copy)]
pub(crate) struct ScriptCall<'a> {
    pub(crate) batch: &'a [Operation],
    pub(crate) names: &'a KeyNames,
    /// The hash slot of all keys, if the server requires them to share one.
    pub(crate) slot: Option<u16>,
}

/// The arguments of a call that depend on the server and the connection.
#[derive(Clone, Copy)]
pub(crate) struct ServerArguments {
    /// On the server's clock.
    pub(crate) acquire_deadline_ms: i64,
    pub(crate) accepts_direct_handoff: bool,
    pub(crate) is_script_cached: bool,
}

impl ScriptCall<'_> {
    pub(crate) fn build_command(&self, arguments: ServerArguments) -> Cmd {
        use OperationKind::{Acquire, AdvanceFencingCounter};
        let ScriptCall { batch, names, slot } = *self;
        let key_bytes: usize = batch.iter().map(|it| names.prefix.len() + it.key.len()).sum();
        let mut command = Cmd::with_capacity(batch.len() + 16, key_bytes + 512);
        let run_operation = batch[0].get_run_operation();
        let script = if run_operation.is_some() { &JOB_SCRIPT } else { &LOCK_SCRIPT };
        if arguments.is_script_cached {
            command.arg("EVALSHA").arg(&script.sha1);
        } else {
            command.arg("EVAL").arg(script.source);
        }
        // During a slot migration a call with two keys is rejected, so the counter is optional.
        let uses_counter =
            batch.iter().any(|it| matches!(it.kind, Acquire { .. } | AdvanceFencingCounter { .. }));
        command.arg(batch.len() + usize::from(uses_counter) + usize::from(run_operation.is_some()));
        let mut key = String::with_capacity(256);
        key.push_str(&names.prefix);
        for operation in batch {
            key.truncate(names.prefix.len());
            key.push_str(&operation.key);
            command.arg(&key);
        }
        if run_operation.is_some() {
            command.arg(names.get_run_key(&batch[0].key));
        }
        if uses_counter {
            command.arg(&*names.get_counter_key(slot));
        }

        let mut text = key;
        text.clear();
        let _ = write!(text, "{} ", arguments.acquire_deadline_ms);
        if uses_counter {
            self.write_process(&mut text);
        }
        let _ = write!(text, "\n{}\n", slot.map_or("", keys::get_hash_tag));
        let accepts_direct_handoff = arguments.accepts_direct_handoff && run_operation.is_none();
        for group in self.iter_groups() {
            self.write_description(&mut text, group, accepts_direct_handoff);
        }
        text.extend(["\n", &names.channel_prefix]);
        command.arg(&text);
        match run_operation {
            Some(run_operation) => _ = command.arg(&encode_run_operation(run_operation)),
            None => self.add_uncontended_arguments(&mut command, text),
        }
        command
    }

    fn iter_groups(&self) -> impl Iterator<Item = &[Operation]> {
        let get_fields = |it: &Operation| (it.entry_id, it.kind, it.metadata.rejection_count);
        self.batch.chunk_by(move |first, second| get_fields(first) == get_fields(second))
    }

    fn write_process(&self, text: &mut String) {
        text.push_str(&self.names.process);
        if let Some(identity) = self.batch[0].get_identity() {
            text.extend(["\t", identity]);
        }
    }

    /// The arguments of `sole_holder.lua` and `free_lock.lua`. `text` is a buffer.
    fn add_uncontended_arguments(&self, command: &mut Cmd, mut text: String) {
        use OperationKind::{Acquire, Release, Renew};
        let (mut is_leading, mut remaining_count) = (true, self.batch.len());
        for group in self.iter_groups() {
            text.clear();
            let (client_id, entry_id) = (&self.names.client_id, group[0].entry_id);
            let _ = write!(text, "{RECORD_TAG}{}:{entry_id} H 0 ", client_id.simple());
            // Only a leading operation can run ahead of those that need the parsed record.
            is_leading &= matches!(group[0].kind, Release { .. } | Renew { .. });
            let lease = match group[0].kind {
                Release { retention: Duration::ZERO, .. } if is_leading => Duration::ZERO,
                Renew { fencing_token, lease, min_hold: Duration::ZERO, merge: None }
                    if is_leading =>
                {
                    fencing_token.map(|token| write!(text, "{token} "));
                    lease
                }
                Acquire { mode, permit_count, lease, .. } => {
                    let permit_count = permit_count.min(mode.get_capacity());
                    let _ = write!(text, "%s {} {permit_count} 0 %d%09d ", get_mode_code(&mode));
                    let process_offset = text.len();
                    self.write_process(&mut text);
                    if text[process_offset..].contains('%') {
                        let escaped = text.split_off(process_offset).replace('%', "%%");
                        text.push_str(&escaped);
                    }
                    text.push('\n');
                    lease
                }
                _ => {
                    text.clear();
                    Duration::ZERO
                }
            };
            let is_last_operation = remaining_count == 1;
            command.arg(&text);
            command
                .arg((!(is_last_operation && lease.is_zero())).then(|| round_up_to_millis(lease)));
            command.arg((!is_last_operation).then_some(group.len()));
            remaining_count -= group.len();
        }
    }

    fn write_description(
        &self,
        text: &mut String,
        group: &[Operation],
        accepts_direct_handoff: bool,
    ) {
        let Operation { entry_id, kind, metadata, .. } = &group[0];
        let mut fields = GroupFields::default();
        let (mut client_id, mut mode) = (self.names.client_id, Mode::Exclusive);
        let opcode = match *kind {
            OperationKind::Release { retention, permit_count } => {
                (fields.duration, fields.permit_count) = (retention, permit_count);
                'R'
            }
            OperationKind::Renew { fencing_token, lease, min_hold, merge } => {
                fields.fencing_token = fencing_token.unwrap_or(0);
                (fields.duration, fields.min_hold) = (lease, min_hold);
                if let Some(EntryMerge { source_id, permit_count }) = merge {
                    (fields.source_id, fields.permit_count) = (source_id, permit_count);
                    fields.sequence_number = metadata.sequence_number;
                }
                'N'
            }
            OperationKind::Resize { fencing_token, permit_count } => {
                (fields.fencing_token, fields.permit_count) = (fencing_token, permit_count);
                fields.sequence_number = metadata.sequence_number;
                'Z'
            }
            OperationKind::Acquire { mode: requested_mode, permit_count, lease, is_waiting } => {
                (mode, fields.permit_count, fields.duration) =
                    (requested_mode, permit_count, lease);
                fields.queueing =
                    u8::from(is_waiting) + u8::from(is_waiting && accepts_direct_handoff);
                'A'
            }
            OperationKind::AdvanceFencingCounter { fencing_token } => {
                fields.fencing_token = fencing_token;
                'F'
            }
            OperationKind::ForceRelease { client_id: holder_id } => {
                client_id = holder_id;
                'E'
            }
            OperationKind::Inspect => 'I',
            OperationKind::Watch => unreachable!("the subscriber executes a watch"),
        };
        let GroupFields {
            fencing_token, permit_count, queueing, source_id, sequence_number, ..
        } = fields;
        let [duration_ms, min_hold_ms] = [fields.duration, fields.min_hold].map(round_up_to_millis);
        let _ = write!(
            text,
            "{opcode} {} {}:{entry_id} {fencing_token} {duration_ms} {} {permit_count} {queueing} \
             {} {min_hold_ms} {source_id} {sequence_number};",
            group.len(),
            client_id.simple(),
            get_mode_code(&mode),
            metadata.rejection_count,
        );
    }
}

fn get_mode_code(mode: &Mode) -> &dyn Display {
    match mode {
        Mode::Permits(permits) => permits,
        Mode::Shared => &'S',
        _ => &'X',
    }
}

fn encode_run_operation(operation: RunOperation) -> [String; 3] {
    let (action, first, second) = match operation {
        RunOperation::Claim { schedule, retry_failed } => {
            let schedule = match schedule {
                JobSchedule::Period(period) => format!("P{}", period.as_millis()),
                JobSchedule::Tick(tick) => format!("T{tick:020}"),
            };
            ("claim", Some(schedule), Some(i32::from(retry_failed)))
        }
        RunOperation::Finish(RunEnd { outcome, exit_code }) => {
            let code = OUTCOME_CODES.iter().find(|(known, _)| Some(*known) == outcome);
            ("finish", code.map(|(_, code)| code.to_string()), exit_code)
        }
        RunOperation::Fetch => ("fetch", None, None),
        RunOperation::Reset => ("reset", None, None),
    };
    [Some(action.into()), first, second.map(|number| number.to_string())]
        .map(|argument| argument.unwrap_or("-".into()))
}

#[derive(Default)]
struct GroupFields {
    fencing_token: u64,
    duration: Duration,
    permit_count: u32,
    queueing: u8,
    min_hold: Duration,
    source_id: u64,
    sequence_number: u64,
}
