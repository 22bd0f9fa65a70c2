//! Checks that a checkpoint and the trail belong together, before anything is read.

use piste_connector::reload_command;
use piste_model::{Checkpoint, Error, Result, Seq, TableDef, TableState};
use piste_trail::{CaptureState, End, TrailError};

use crate::context::Context;

/// The checkpoint to read from. A table that will be reloaded skips its backlog, which is how a
/// reload gets an apply past a value that it cannot write, or past trail files that are gone.
pub(crate) fn starting_checkpoint(
    context: &Context<'_>,
    end: &End,
    state: &CaptureState,
    mut checkpoint: Checkpoint,
) -> Result<Checkpoint> {
    resume_reloaded_tables(&mut checkpoint, state, context.config.id);
    skip_to_reloads(context, &mut checkpoint, state);
    match context.trail.read_after(end, checkpoint.lowest_cursor()) {
        Ok(_) => check_same_history(context, end, &checkpoint).map(|()| checkpoint),
        Err(TrailError::Gone { oldest, .. }) if fits_rebuilt_trail(state, &checkpoint, oldest) => {
            Ok(in_rebuilt_trail(checkpoint, oldest))
        }
        Err(gone @ TrailError::Gone { oldest, .. }) => {
            if checkpoint.seq < oldest && are_all_reloaded(context, state, oldest) {
                return skip_deleted_files(context, end, checkpoint, oldest);
            }
            let apply = context.config.id;
            Err(Error::from(gone).advice(format!(
                "The files that apply {apply} needs were deleted. Run {} apply={apply}, \
                 let the capture carry that out, and start the apply again",
                reload_command(context.capture, None)
            )))
        }
        Err(other) => Err(other.into()),
    }
}

fn is_applied(context: &Context<'_>, table: &TableDef) -> bool {
    context.config.mapping.excluded_by(&table.name).is_none()
}

/// Resumes each suspended table that has been reloaded since, or has left the trail.
fn resume_reloaded_tables(checkpoint: &mut Checkpoint, state: &CaptureState, apply: u32) {
    for (id, table_state) in &mut checkpoint.tables {
        let TableState::Suspended(suspension) = table_state else { continue };
        let replaced_at = match state.tables.get(id) {
            Some(table) => table.replaced_at(apply),
            None => Some(Seq::MAX),
        };
        if let Some(replaced_at) = replaced_at.filter(|&seq| seq > suspension.failed_at) {
            suspension.resuming = true;
            suspension.state_to_resume = TableState::AwaitingReload;
            suspension.failed_at = replaced_at;
        }
    }
}

/// Has each table whose rows a later record replaces take nothing until then.
fn skip_to_reloads(context: &Context<'_>, checkpoint: &mut Checkpoint, state: &CaptureState) {
    for (&id, table) in &state.tables {
        let will_be_replaced = table.replaced_at(context.config.id) > Some(checkpoint.seq);
        let is_suspended = matches!(checkpoint.state(id), TableState::Suspended(_));
        if will_be_replaced && !is_suspended && is_applied(context, &table.definition.table) {
            checkpoint.set_state(id, TableState::AwaitingReload);
        }
    }
}

/// Checks that the trail has the checkpoint's source position at its sequence number.
fn check_same_history(context: &Context<'_>, end: &End, checkpoint: &Checkpoint) -> Result<()> {
    let trail = &context.trail;
    if checkpoint.seq <= end.seq {
        if trail.point_at(end, checkpoint.seq)? == checkpoint.point {
            return Ok(());
        }
    } else if checkpoint.seq <= trail.recoverable_end(*end)?.seq {
        // An apply can read the end file before it is synced, and a power loss then undoes that write.
        return Err(Error::transient(format!(
            "capture {} has not recovered the end of its trail since a crash. Start it",
            context.capture
        )));
    }
    Err(Error::data(format!(
        "the target's checkpoint (sequence number {}) does not match the trail, \
         which must have been restored from a copy. \
         Delete the trail's folder and run piste recover id={}",
        checkpoint.seq, context.capture
    )))
}

/// Whether the trail was rebuilt from the checkpoints, and this one can go on in it.
fn fits_rebuilt_trail(state: &CaptureState, checkpoint: &Checkpoint, oldest: Seq) -> bool {
    let all_live = checkpoint.tables.values().all(|table| matches!(table, TableState::Live { .. }));
    state.rebuilt_at == Some(oldest) && checkpoint.point.is_some() && all_live
}

/// A rebuilt trail starts at the oldest target's position, so this one skips what it has already.
fn in_rebuilt_trail(checkpoint: Checkpoint, oldest: Seq) -> Checkpoint {
    let first_missing = checkpoint.point.map(|point| point.position.just_after());
    Checkpoint {
        seq: oldest - 1,
        skip_before: first_missing.max(checkpoint.skip_before),
        last_staging_order: checkpoint.last_staging_order,
        ..Checkpoint::start(checkpoint.trail)
    }
}

/// Whether the files from `oldest` on have a load of every table.
fn are_all_reloaded(context: &Context<'_>, state: &CaptureState, oldest: Seq) -> bool {
    let mut tables = state.tables.values().filter(|table| {
        table.definition.has_changes() && is_applied(context, &table.definition.table)
    });
    tables.all(|table| table.replaced_at(context.config.id) >= Some(oldest))
}

/// Moves the checkpoint to the oldest file, where every table waits for its reload.
fn skip_deleted_files(
    context: &Context<'_>,
    end: &End,
    checkpoint: Checkpoint,
    oldest: Seq,
) -> Result<Checkpoint> {
    let seq = oldest - 1;
    let reader = context.trail.read_after(end, seq)?;
    let applied = reader.tables().filter(|table| is_applied(context, table));
    let tables = applied.map(|table| (table.id, TableState::AwaitingReload)).collect();
    Ok(Checkpoint { seq, point: context.trail.point_at(end, seq)?, tables, ..checkpoint })
}
