//! Holds the Lua script to the reference semantics of `LockRecord`.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;
use uuid::Uuid;

use super::lua_server::{LuaServer, ScriptRequest};
use super::{EPOCH_MICROS, build_identity, list_seeds, ms};
use crate::backend::memory::RecordStore;
use crate::model::{BackendEvent, EntryMerge, Grant, Mode, Operation, OperationKind, Response};

/// The script and the reference, side by side. Every batch must give equal responses and events.
pub(super) struct ComparedServers {
    script: LuaServer,
    reference: RecordStore,
    pub(super) elapsed_micros: u64,
    pub(super) is_subscribed: bool,
    /// Ignores what the script derives from the first few holders of a large record.
    ignores_holder_hints: bool,
    pub(super) last_events: Vec<(Uuid, BackendEvent)>,
    history: Vec<String>,
}

impl ComparedServers {
    pub(super) fn new() -> ComparedServers {
        ComparedServers {
            script: LuaServer::new(),
            reference: RecordStore::default(),
            elapsed_micros: 0,
            is_subscribed: false,
            ignores_holder_hints: false,
            last_events: Vec::new(),
            history: Vec::new(),
        }
    }

    pub(super) fn execute(&mut self, client_index: usize, batch: &[Operation]) -> Vec<Response> {
        let (client, is_subscribed) = (&build_identity(client_index), self.is_subscribed);
        let now_micros = EPOCH_MICROS + self.elapsed_micros;
        let request =
            ScriptRequest { client, batch, now_micros, deadline_micros: now_micros, is_subscribed };
        let describe = |(responses, events): &(Vec<Response>, Vec<_>)| {
            let events: BTreeSet<_> = events.iter().map(|event| format!("{event:?}")).collect();
            let remove_hints = |response: &Response| match *response {
                _ if !self.ignores_holder_hints => response.clone(),
                Response::Busy { .. } => Response::Busy { holder: None },
                Response::Queued { fencing_token, .. } => {
                    Response::Queued { fencing_token, holder: None, recheck_after: ms(0) }
                }
                _ => response.clone(),
            };
            let responses: Vec<_> = responses.iter().map(remove_hints).collect();
            format!("{responses:?} {events:?}")
        };
        let expected = self.reference.execute_batch(batch, client, now_micros, &|_| is_subscribed);
        self.history.push(format!("{} us, client {client_index}: {batch:?}", self.elapsed_micros));
        let actual = describe(&self.script.execute(request));
        assert_eq!(actual, describe(&expected), "after\n{}", self.history.join("\n"));
        self.last_events = expected.1;
        expected.0
    }
}

fn generate_kind(rng: &mut Rng, modes: &[Mode], fencing_token: u64) -> OperationKind {
    let (lease, permit_count) = (ms([100, 1000, 30_000][rng.usize(..3)]), rng.u32(1..=3));
    let fencing_token = if rng.u8(..8) == 0 { 7 } else { fencing_token };
    match rng.u8(..16) {
        0..7 => {
            let mode = modes[rng.usize(..modes.len())];
            OperationKind::Acquire { mode, permit_count, lease, is_waiting: rng.u8(..4) > 0 }
        }
        7..10 => {
            OperationKind::Release { retention: ms([0, 0, 0, 700][rng.usize(..4)]), permit_count }
        }
        10..13 => OperationKind::Renew {
            fencing_token: (rng.u8(..4) > 0).then_some(fencing_token),
            lease,
            min_hold: ms([0, 0, 0, 5000][rng.usize(..4)]),
            merge: (rng.u8(..3) == 0).then_some(EntryMerge { source_id: 3, permit_count }),
        },
        13 => OperationKind::Resize { fencing_token, permit_count: 1 },
        14 => OperationKind::ForceRelease { client_id: build_identity(rng.usize(..3)).id },
        _ => OperationKind::AdvanceFencingCounter {
            fencing_token: fencing_token + rng.u64(..5_000_000),
        },
    }
}

#[test]
fn script_matches_the_reference_on_random_operations() {
    let mut seen_responses = BTreeSet::new();
    for seed in list_seeds() {
        let (mut rng, mut servers) = (Rng::with_seed(seed), ComparedServers::new());
        let all_modes = [Mode::Exclusive, Mode::Shared, Mode::Permits(4), Mode::Permits(5)];
        let modes =
            [&all_modes[..], &all_modes[..1], &all_modes[..2], &all_modes[2..3]][rng.usize(..4)];
        let mut fencing_tokens = HashMap::new();
        for step in 0..200 {
            servers.elapsed_micros += rng.u64(..[2, 2000, 50_000, 600_000][step % 4]);
            servers.is_subscribed = rng.bool();
            let (client_index, keys) = (rng.usize(..3), &["a", "b"][..rng.usize(1..=2)]);
            let generate_operation = |&key: &&'static str| {
                let mut entry_id = rng.u64(1..=3);
                let fencing_token =
                    *fencing_tokens.get(&(client_index, key, entry_id)).unwrap_or(&1);
                let kind = generate_kind(&mut rng, modes, fencing_token);
                if let OperationKind::Renew { merge: Some(_), .. } = kind {
                    entry_id = entry_id.min(2);
                }
                let mut operation = Operation::new(key.into(), entry_id, kind);
                operation.metadata.sequence_number = step as u64 + rng.u64(1..40);
                operation
            };
            let batch: Vec<_> = keys.iter().map(generate_operation).collect();
            for (index, response) in servers.execute(client_index, &batch).into_iter().enumerate() {
                if let Response::Granted(Grant { first_fencing_token: fencing_token, .. })
                | Response::Queued { fencing_token, .. } = response
                {
                    fencing_tokens
                        .insert((client_index, keys[index], batch[index].entry_id), fencing_token);
                }
                seen_responses.insert(format!("{:?}", std::mem::discriminant(&response)));
            }
            let inspections =
                ["a", "b"].map(|key| Operation::new(key.into(), 0, OperationKind::Inspect));
            servers.execute(client_index, &inspections);
        }
    }
    assert_eq!(seen_responses.len(), 6, "every response but `Found` must occur");
}

#[test]
fn script_matches_the_reference_on_records_with_many_holders() {
    let mut max_entry_count = 0;
    for seed in list_seeds().step_by(6) {
        let mut rng = Rng::with_seed(seed);
        let mut servers = ComparedServers { ignores_holder_hints: true, ..ComparedServers::new() };
        let mode = [Mode::Shared, Mode::Permits(40)][rng.usize(..2)];
        for step in 0..400 {
            servers.elapsed_micros += rng.u64(1..[2000, 50_000][step % 2]);
            let (lease, permit_count) =
                (ms([1000, 30_000, 30_000][rng.usize(..3)]), rng.u32(1..=3));
            let kind = match rng.u8(..40) {
                0 if step > 100 => OperationKind::Acquire {
                    mode: Mode::Exclusive,
                    permit_count,
                    lease,
                    is_waiting: true,
                },
                0..22 => {
                    OperationKind::Acquire { mode, permit_count, lease, is_waiting: rng.bool() }
                }
                22..24 if mode != Mode::Shared => {
                    OperationKind::Release { retention: ms(700), permit_count }
                }
                22..30 => OperationKind::RELEASE_NOW,
                _ => OperationKind::Renew {
                    fencing_token: None,
                    lease,
                    min_hold: ms(0),
                    merge: rng.bool().then_some(EntryMerge { source_id: 13, permit_count }),
                },
            };
            let entry_id = rng.u64(1..=if kind.is_renewal() { 12 } else { 13 });
            let mut operation = Operation::new("a".into(), entry_id, kind);
            operation.metadata.sequence_number = step as u64 + 1;
            servers.execute(rng.usize(..3), &[operation]);
            if step % 8 == 7 {
                servers.execute(0, &[Operation::new("a".into(), 0, OperationKind::Inspect)]);
                let entry_count =
                    servers.script.get_max_entry_count(EPOCH_MICROS + servers.elapsed_micros);
                max_entry_count = max_entry_count.max(entry_count);
            }
        }
    }
    assert!(max_entry_count > 24, "{max_entry_count}");
}
