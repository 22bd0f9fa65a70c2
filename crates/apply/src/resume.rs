//! Checks that a checkpoint and the trail belong together, before anything is read.

use piste_connector::reload_command;
use piste_model::{Checkpoint, Error, Result, TableDef, TableState};
use piste_trail::{CaptureState, End, TrailError};

use crate::Context;

/// The checkpoint to read from. A table that will be reloaded skips its backlog, which is how a
/// reload gets an apply past a value that it cannot write, or past trail files that are gone.
pub(crate) fn resume(
    context: &Context,
    end: &End,
    state: &CaptureState,
    mut checkpoint: Checkpoint,
) -> Result<Checkpoint> {
    let (trail, apply) = (&context.trail, context.config.id);
    for id in checkpoint.suspended().map(|(id, _)| id).collect::<Vec<_>>() {
        let replaced_at =
            state.tables.get(&id).map_or(Some(u64::MAX), |table| table.replaced_at(apply));
        if let Some(TableState::Suspended(suspension)) = checkpoint.tables.get_mut(&id)
            && replaced_at > Some(suspension.since)
        {
            (suspension.resuming, suspension.then, suspension.since) =
                (true, TableState::AwaitingReload, replaced_at.unwrap_or(0));
        }
    }
    let is_taken = |table: &TableDef| context.config.mapping.excluded_by(&table.name).is_none();
    for (&id, table) in state.tables.iter().filter(|(_, table)| is_taken(&table.definition.table)) {
        if table.replaced_at(apply) > Some(checkpoint.seq)
            && !matches!(checkpoint.state(id), TableState::Suspended(_))
        {
            checkpoint.set_state(id, TableState::AwaitingReload);
        }
    }
    match trail.read_after(end, checkpoint.lowest_cursor()) {
        Ok(_)
            if checkpoint.seq <= end.seq
                && trail.point_at(end, checkpoint.seq)? == checkpoint.point =>
        {
            Ok(checkpoint)
        }
        // An apply can read a slot of the end file before it is synced, and a power loss then undoes it.
        Ok(_) if checkpoint.seq > end.seq && checkpoint.seq <= trail.recoverable_end(*end)?.seq => {
            Err(Error::transient(format!(
                "capture {} has not recovered the end of its trail since a crash. Start it",
                context.capture
            )))
        }
        Ok(_) => Err(Error::data(format!(
            "the target's checkpoint (sequence number {}) does not match the trail, which must have been restored from a copy. \
             Delete the trail's folder and run piste recover id={}",
            checkpoint.seq, context.capture
        ))),
        Err(TrailError::Gone { oldest, .. }) if continues(state, &checkpoint, oldest) => {
            let skip_before = checkpoint
                .point
                .map(|point| point.position.just_after())
                .max(checkpoint.skip_before);
            Ok(Checkpoint {
                seq: oldest - 1,
                skip_before,
                order: checkpoint.order,
                ..Checkpoint::start(checkpoint.trail)
            })
        }
        Err(gone @ TrailError::Gone { oldest, .. }) => {
            let taken = state.tables.values().filter(|table| is_taken(&table.definition.table));
            let reloaded = taken
                .filter(|table| table.definition.has_changes())
                .all(|table| table.replaced_at(apply) >= Some(oldest));
            if checkpoint.seq >= oldest || !reloaded {
                return Err(Error::from(gone).advice(format!(
                    "The files that apply {apply} needs were deleted. Run {} apply={apply}, let the capture carry that out, and start the apply again",
                    reload_command(context.capture, None)
                )));
            }
            let reader = trail.read_after(end, oldest - 1)?;
            checkpoint.tables = reader
                .tables()
                .filter(|table| is_taken(table))
                .map(|t| (t.id, TableState::AwaitingReload))
                .collect();
            checkpoint.seq = oldest - 1;
            checkpoint.point = trail.point_at(end, checkpoint.seq)?;
            Ok(checkpoint)
        }
        Err(other) => Err(other.into()),
    }
}

/// Whether the trail was rebuilt from the checkpoints, and this one can go on in it.
fn continues(state: &CaptureState, checkpoint: &Checkpoint, oldest: u64) -> bool {
    let settled = checkpoint.tables.values().all(|table| matches!(table, TableState::Live { .. }));
    state.rebuilt_at == Some(oldest) && checkpoint.point.is_some() && settled
}
