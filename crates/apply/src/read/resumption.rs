//! Decides which suspended tables are tried again without `piste resume`. No I/O.

use std::collections::BTreeSet;

use piste_home::ApplyConfig;
use piste_model::{Checkpoint, Seq, Suspension, SuspensionCause, TableId, TableState};
use piste_trail::{CaptureState, CapturedTable};

use crate::publisher::is_being_published;
use crate::retry::RetryState;

/// Has each such table catch up. Those `with_earlier_past` have had a mode that keeps the past.
pub(super) fn resume_due_tables(
    checkpoint: &mut Checkpoint,
    state: &CaptureState,
    config: &ApplyConfig,
    retry: &RetryState,
    with_earlier_past: &BTreeSet<TableId>,
) {
    for (id, table_state) in &mut checkpoint.tables {
        if is_being_published(table_state) {
            continue;
        }
        let TableState::Suspended(suspension) = table_state else { continue };
        let has_past =
            config.write_modes.of(&suspension.name).keeps_past() || with_earlier_past.contains(id);
        resume_after_reload(suspension, has_past, state.tables.get(id), config.id);
        suspension.resuming |= retry.is_retry_due(*id, suspension.cause);
    }
    while let Some(id) = next_with_free_name(checkpoint) {
        if let Some(TableState::Suspended(suspension)) = checkpoint.tables.get_mut(&id) {
            suspension.resuming = true;
        }
    }
}

/// A table that waits for the name of one which has gone on since. Two that swap their names have
/// to catch up together.
fn next_with_free_name(checkpoint: &Checkpoint) -> Option<TableId> {
    let goes_on = |holder| match checkpoint.state(holder) {
        TableState::Suspended(_) => checkpoint.is_catching_up(holder),
        _ => true,
    };
    let (id, _) = checkpoint.suspended().find(|(_, suspension)| {
        let SuspensionCause::NameOf(holder) = suspension.cause else { return false };
        !suspension.resuming && goes_on(holder)
    })?;
    Some(id)
}

/// The number of the record that replaces the table's rows. `table` is `None` if it has left the trail.
pub(crate) fn replaced_at(table: Option<&CapturedTable>, apply: u32) -> Option<Seq> {
    table.map_or(Some(Seq::MAX), |table| table.replaced_at(apply))
}

/// The state in which a table that is in `state` goes on, once it is known to be replaced later.
pub(crate) fn state_until_reload(
    state: &TableState,
    has_past: bool,
    table: Option<&CapturedTable>,
    apply: u32,
) -> TableState {
    let keeps_past = has_past && !table.is_some_and(|table| table.loses_past(apply));
    match state {
        _ if !keeps_past => TableState::AwaitingReload,
        TableState::Live { .. } => TableState::LiveUntilReload,
        other => other.clone(),
    }
}

/// Resumes a table that has been reloaded since its failure, or has left the trail.
fn resume_after_reload(
    suspension: &mut Suspension,
    has_past: bool,
    table: Option<&CapturedTable>,
    apply: u32,
) {
    if let Some(replaced_at) = replaced_at(table, apply).filter(|&seq| seq > suspension.failed_at) {
        suspension.resuming = true;
        suspension.failed_at = replaced_at;
        suspension.state_to_resume =
            state_until_reload(&suspension.state_to_resume, has_past, table, apply);
    } else if suspension.cause == SuspensionCause::UnchosenLoadOption
        && let Some((seq, _)) = table.and_then(|table| table.last_load_for(apply))
        && seq > suspension.failed_at
    {
        suspension.resuming = true;
        suspension.failed_at = seq;
    }
}
