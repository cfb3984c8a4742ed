//! Parses the reply of a script, and the messages that it publishes. `docs/design.md` has the grammar.

use std::num::NonZero;
use std::str::FromStr;
use std::time::Duration;

use redis::Value;
use uuid::Uuid;

use super::{OUTCOME_CODES, ScriptCall};
use crate::backend::redis::errors;
use crate::backend::redis::keys::KeyNames;
use crate::model::{
    BackendError, BackendErrorKind, BackendEvent, EntryId, Grant, Holder, JobSchedule, LockInfo,
    Mode, Operation, OperationKind, ProcessIdentity, RecordSnapshot, Response, StoredRun,
};

impl ScriptCall<'_> {
    pub(crate) fn parse_reply(&self, reply: Value) -> Result<Vec<Response>, BackendError> {
        self.parse_responses(reply).ok_or_else(build_malformed_reply_error)
    }

    fn parse_responses(&self, reply: Value) -> Option<Vec<Response>> {
        let reply = match &reply {
            Value::Array(items) => items,
            item => std::slice::from_ref(item),
        };
        let [Value::BulkString(block), results @ ..] = reply else { return None };
        let (first_fencing_token, last_fencing_token) =
            FieldReader(str::from_utf8(block).ok()?).parse_fencing_block()?;
        let build_success = |operation: &Operation| match operation.kind {
            OperationKind::Acquire { mode, permit_count, .. } => {
                let permit_count = permit_count.min(mode.get_capacity());
                Response::Granted(Grant { first_fencing_token, last_fencing_token, permit_count })
            }
            _ => Response::Done,
        };
        let mut responses: Vec<Response> = self.batch.iter().map(build_success).collect();
        for result in results {
            let Value::BulkString(text) = result else { return None };
            let text = String::from_utf8_lossy(text);
            let mut fields = FieldReader(&text);
            let index = fields.parse_next::<usize>()?.checked_sub(1)?;
            let response = self.parse_result(self.batch.get(index)?, fields);
            responses[index] =
                response.unwrap_or_else(|| Response::Failed(build_malformed_reply_error()));
        }
        Some(responses)
    }

    fn parse_result(&self, operation: &Operation, mut fields: FieldReader) -> Option<Response> {
        let fail = |kind, message: &str| Response::Failed(BackendError::new(kind, message));
        Some(match fields.read_next() {
            "not_found" => Response::NotFound,
            "granted" => Response::Granted(fields.parse_grant()?),
            "queued" => Response::Queued {
                fencing_token: fields.parse_next()?,
                recheck_after: fields.parse_millis()?,
                holder: fields.parse_process(),
            },
            "busy" => Response::Busy { holder: fields.parse_process() },
            "queue_full" => Response::QueueFull { holder: fields.parse_process() },
            "too_large" => fail(
                BackendErrorKind::Invalid,
                "the lock's record has reached its limit of 256 KiB, which is about 2,400 holding \
                 clients or permits with a min_hold",
            ),
            "permits" if let OperationKind::Acquire { mode, .. } = operation.kind => {
                Response::Failed(BackendError::permit_mismatch(
                    mode.get_capacity(),
                    fields.parse_next()?,
                ))
            }
            "late" => fail(
                BackendErrorKind::Interrupted,
                "the request reached Redis after response_timeout",
            ),
            "bad_counter" => fail(
                BackendErrorKind::Invalid,
                &format!(
                    "the key {:?} holds other data, but prefix reserves it for the fencing counter; \
                     choose another prefix",
                    self.names.prefix
                ),
            ),
            "already_run" => Response::AlreadyRun { next_period_in: fields.parse_millis() },
            "run" => {
                let now_ms = fields.parse_next()?;
                Response::Run(Box::new(fields.parse_run()?.describe(&operation.key, now_ms)))
            }
            "bad_run_record" => fail(
                BackendErrorKind::Invalid,
                "the job's run record has an unknown format; delete it with reset_run",
            ),
            "failed" => Response::Failed(errors::classify_reply_text(fields.0)),
            "foreign" => describe_foreign_value(&operation.key, fields.parse_millis()),
            "found" => match parse_record(&operation.key, fields.0) {
                Some(record) => Response::Found(Box::new(record)),
                None => describe_foreign_value(&operation.key, None),
            },
            _ => return None,
        })
    }
}

fn build_malformed_reply_error() -> BackendError {
    let message = "the reply of the lock script is malformed";
    BackendError::new(BackendErrorKind::Interrupted, message).into_indeterminate()
}

fn describe_foreign_value(key: &str, time_left: Option<Duration>) -> Response {
    let info = LockInfo { time_left, ..LockInfo::new(key, Mode::Foreign, Vec::new(), 0) };
    Response::Found(Box::new(RecordSnapshot { info, entries: Vec::new() }))
}

fn parse_record(key: &str, text: &str) -> Option<RecordSnapshot> {
    let mut lines = text.split('\n');
    let waiter_count = lines.next()?.parse().ok()?;
    let (mut mode, mut holders) = (Mode::Exclusive, Vec::new());
    for mut fields in lines.map(FieldReader) {
        let entry = fields.parse_entry()?;
        let is_released = fields.read_next() == "K";
        mode = match fields.read_next() {
            "X" => Mode::Exclusive,
            "S" => Mode::Shared,
            permits => Mode::Permits(permits.parse().ok()?),
        };
        let (fence, count) = (fields.parse_next()?, fields.parse_next()?);
        let (age, time_left) = (fields.parse_millis()?, fields.parse_millis()?);
        let ProcessIdentity { host, pid, identity } = fields.parse_process()?;
        let holder = Holder { host, pid, identity, is_released, fence, count, age, time_left };
        holders.push((holder, entry));
    }
    // The script rotates the holders of a large record.
    holders.sort_by_key(|(holder, _)| holder.fence);
    let (holders, entries) = holders.into_iter().unzip();
    Some(RecordSnapshot { info: LockInfo::new(key, mode, holders, waiter_count), entries })
}

/// Unless the client `accepts_direct_handoff`, a handoff only triggers a confirmation.
pub(crate) fn parse_message(
    message: &[u8],
    names: &KeyNames,
    accepts_direct_handoff: bool,
) -> Option<BackendEvent> {
    let mut fields = FieldReader(str::from_utf8(message).ok()?);
    let (entry_id, kind, grant) = (fields.parse_next()?, fields.read_next(), fields.parse_grant()?);
    let key = fields.0.strip_prefix(&names.prefix)?.into();
    match kind {
        "L" if accepts_direct_handoff => {
            Some(BackendEvent::Handoff { key, entry_id, grant: Some(grant) })
        }
        "L" | "G" => Some(BackendEvent::Handoff { key, entry_id, grant: None }),
        "E" => Some(BackendEvent::ForceReleased { key, entry_id }),
        _ => None,
    }
}

/// The unread rest of a line of space-separated fields.
struct FieldReader<'a>(&'a str);

impl<'a> FieldReader<'a> {
    fn read_next(&mut self) -> &'a str {
        let (field, rest) = self.0.split_once(' ').unwrap_or((self.0, ""));
        self.0 = rest;
        field
    }

    fn parse_next<T: FromStr>(&mut self) -> Option<T> {
        self.read_next().parse().ok()
    }

    fn parse_fencing_block(&mut self) -> Option<(u64, u64)> {
        let first_token: u64 = self.parse_next()?;
        Some((first_token, first_token.checked_add(self.parse_next()?)?))
    }

    fn parse_grant(&mut self) -> Option<Grant> {
        let (first_fencing_token, last_fencing_token) = self.parse_fencing_block()?;
        Some(Grant { first_fencing_token, last_fencing_token, permit_count: self.parse_next()? })
    }

    fn parse_millis(&mut self) -> Option<Duration> {
        self.parse_next().map(Duration::from_millis)
    }

    fn parse_process(&mut self) -> Option<ProcessIdentity> {
        let pid = self.parse_next()?;
        let mut parts = self.0.splitn(2, '\t').map(String::from);
        Some(ProcessIdentity { pid, host: parts.next()?, identity: parts.next() })
    }

    fn parse_entry(&mut self) -> Option<(Uuid, EntryId)> {
        let (client_id, entry_id) = self.read_next().split_once(':')?;
        Some((client_id.parse().ok()?, entry_id.parse().ok()?))
    }

    fn parse_run(&mut self) -> Option<StoredRun> {
        let (entry, code) = (self.parse_entry()?, self.read_next());
        Some(StoredRun {
            entry,
            outcome: OUTCOME_CODES.iter().find(|(_, known)| *known == code)?.0,
            schedule: match self.read_next().split_at_checked(1)? {
                ("P", period_ms) => JobSchedule::Period(Duration::from_millis(
                    period_ms.parse::<NonZero<u64>>().ok()?.get(),
                )),
                (_, tick) => JobSchedule::Tick(tick.parse().ok()?),
            },
            started_ms: self.parse_next()?,
            ended_ms: self.parse_next(),
            exit_code: self.parse_next(),
            last_success_ms: self.parse_next(),
            process: self.parse_process()?,
        })
    }
}
