//! Carries events between clients with `NOTIFY`. Each client listens on a channel of its own.

use base64::prelude::{BASE64_STANDARD, Engine};
use uuid::Uuid;

use crate::model::BackendEvent;

pub(super) fn build_channel_name(client_id: Uuid) -> String {
    format!("distributed_lock_{}", client_id.simple())
}

/// Returns `channel:payload`. The payload is `kind.entry_id.name`, with the name in base64.
pub(super) fn encode_event(recipient: Uuid, event: &BackendEvent, name: &str) -> Option<String> {
    let (kind, entry_id) = match event {
        BackendEvent::Handoff { entry_id, .. } => ("handoff", entry_id),
        BackendEvent::ForceReleased { entry_id, .. } => ("forced", entry_id),
        _ => return None,
    };
    let (channel, name) = (build_channel_name(recipient), BASE64_STANDARD.encode(name));
    Some(format!("{channel}:{kind}.{entry_id}.{name}"))
}

pub(super) fn decode_event(payload: &str, prefix: &str) -> Option<BackendEvent> {
    let (kind, rest) = payload.split_once('.')?;
    let (entry_id, name) = rest.split_once('.')?;
    let name = String::from_utf8(BASE64_STANDARD.decode(name).ok()?).ok()?;
    let (key, entry_id) = (name.strip_prefix(prefix)?.into(), entry_id.parse().ok()?);
    match kind {
        "handoff" => Some(BackendEvent::Handoff { key, entry_id, grant: None }),
        "forced" => Some(BackendEvent::ForceReleased { key, entry_id }),
        _ => None,
    }
}
