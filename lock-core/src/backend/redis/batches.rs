//! Splits operations into script calls.

use std::sync::Arc;

use crate::model::{Operation, OperationKind};

/// Blocks the server's other clients for about half a millisecond.
const TARGET_BATCH_SIZE: usize = 256;

/// Well below the number of arguments that Lua can pass to one command.
const MAX_BATCH_SIZE: usize = 1024;

/// A batch has one hash slot, and has only renewals, only watches, or neither. The other operations
/// of one key stay together.
pub(crate) fn split_into_batches(
    mut operations: Vec<Operation>,
    get_slot: impl Fn(&str) -> Option<u16>,
) -> Vec<Vec<Operation>> {
    let get_group = |operation: &Operation| {
        (operation.kind.is_unordered(), operation.kind.is_renewal(), get_slot(&operation.key))
    };
    // Adjacent renewals of keys that were acquired together encode as one group.
    let get_order = |operation: &Operation| {
        (get_group(operation), operation.kind.is_renewal().then_some(operation.entry_id))
    };
    if !operations.is_sorted_by_key(get_order) {
        operations.sort_by_cached_key(get_order);
    }
    let mut batches = Vec::new();
    let mut remaining = operations.into_iter();
    while let Some(group) = remaining.as_slice().first().map(get_group) {
        let fits = |&(count, [previous, next]): &(usize, &[Operation; 2])| {
            let must_stay_together =
                Arc::ptr_eq(&previous.key, &next.key) && !next.kind.is_unordered();
            count < if must_stay_together { MAX_BATCH_SIZE } else { TARGET_BATCH_SIZE }
                && get_group(next) == group
        };
        let size = 1 + (1..).zip(remaining.as_slice().array_windows()).take_while(fits).count();
        let mut batch: Vec<Operation> = remaining.by_ref().take(size).collect();
        // The script's fast path takes only leading releases. This keeps the order within each key.
        batch.sort_by_key(|operation| match operation.kind {
            OperationKind::Release { .. } => 0,
            OperationKind::Acquire { .. } => 2,
            _ => 1,
        });
        batches.push(batch);
    }
    batches
}
