//! Checks that a checkpoint and the trail belong together, before anything is read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use piste_connector::reload_command;
use piste_home::{ApplyConfig, Home};
use piste_model::{Checkpoint, Error, Result, Seq, TableDef, TableId, TableState};
use piste_trail::{CaptureState, End, Trail, TrailError};

use super::resumption::resume_due_tables;
use super::rule_changes::note_rule_changes;
use crate::context::Context;
use crate::publisher::is_being_published;
use crate::retry::RetryState;
use crate::schema::reload_guard::ReloadGuard;

/// The checkpoint to read from. A table that will be reloaded skips its backlog, which is how a
/// reload gets an apply past a value that it cannot write, or past trail files that are gone.
pub(crate) fn starting_checkpoint(
    context: &Context<'_>,
    end: &End,
    state: &CaptureState,
    retry: &RetryState,
    mut checkpoint: Checkpoint,
) -> Result<Checkpoint> {
    let config = context.config;
    let with_earlier_past = tables_with_earlier_past(config, state, &checkpoint)?;
    resume_due_tables(&mut checkpoint, state, config, retry, &with_earlier_past);
    skip_to_reloads(context, &mut checkpoint, state, &with_earlier_past)?;
    let reading =
        TrailReading { trail: &context.trail, end, state, config, capture: context.capture };
    let mut checkpoint = reading.place_in_trail(checkpoint)?;
    if checkpoint.rules.as_ref() != Some(&config.recorded_rules()) {
        let tables = tables_at_own_places(&context.trail, end, &checkpoint)?;
        note_rule_changes(config, context.capture, &tables, &mut checkpoint)?;
    }
    Ok(checkpoint)
}

/// The tables that may have past rows from an earlier `writemode`. The present one may be a
/// mistake that is set back, so they skip no changes for it.
fn tables_with_earlier_past(
    config: &ApplyConfig,
    state: &CaptureState,
    checkpoint: &Checkpoint,
) -> Result<BTreeSet<TableId>> {
    let mut tables: BTreeSet<_> = checkpoint.old_markers.keys().copied().collect();
    if let Some(old_rules) =
        checkpoint.rules.as_ref().filter(|old| **old != config.recorded_rules())
    {
        let old_modes = config.with_rules(old_rules)?.write_modes;
        let latest = state.tables.iter().map(|(&id, table)| (id, &table.definition.table.name));
        let suspended = checkpoint.suspended().map(|(id, suspension)| (id, &suspension.name));
        let kept = latest.chain(suspended).filter(|(_, name)| old_modes.of(name).keeps_past());
        tables.extend(kept.map(|(id, _)| id));
    }
    Ok(tables)
}

/// The tables as the trail defines them at the checkpoint, and each suspended one as at its own
/// place. Its target table is still like that, whatever the trail has done to it since.
fn tables_at_own_places(
    trail: &Trail,
    end: &End,
    checkpoint: &Checkpoint,
) -> Result<Vec<Arc<TableDef>>> {
    let reader = trail.read_after(end, checkpoint.seq)?;
    let mut tables: BTreeMap<_, _> =
        reader.tables().map(|table| (table.id, table.clone())).collect();
    let mut suspended_at = BTreeMap::<Seq, Vec<TableId>>::new();
    for (id, suspension) in checkpoint.suspended() {
        suspended_at.entry(suspension.applied_through).or_default().push(id);
    }
    for (place, ids) in suspended_at {
        let reader = match trail.read_after(end, place) {
            Ok(reader) => reader,
            // Such a table can only be reloaded.
            Err(TrailError::Gone { .. }) => continue,
            Err(other) => return Err(other.into()),
        };
        for id in ids {
            if let Some(table) = reader.state().tables.get(&id) {
                tables.insert(id, table.definition.table.clone());
            }
        }
    }
    Ok(tables.into_values().collect())
}

/// Fails as the apply would if it had to go on from this checkpoint.
pub fn check_trail_continues(
    home: &Home,
    config: &ApplyConfig,
    mut checkpoint: Checkpoint,
) -> Result<()> {
    let capture = home.capture_named(&config.capture_name)?;
    let trail = &home.trail(capture);
    let Some(end) = &trail.end()? else { return Err(lost_trail(capture)) };
    if checkpoint.trail != end.trail {
        return Err(other_trail(capture, config.id));
    }
    let state = &trail.state(end)?;
    // A table that is reloaded later needs none of its backlog.
    checkpoint.tables.retain(|id, _| {
        state
            .tables
            .get(id)
            .is_none_or(|table| table.replaced_at(config.id) <= Some(checkpoint.seq))
    });
    TrailReading { trail, end, state, config, capture }.place_in_trail(checkpoint).map(drop)
}

/// The error for an apply that has written from a trail which is gone.
pub(crate) fn lost_trail(capture: u32) -> Error {
    Error::data(format!(
        "the trail of capture {capture} is missing. Restore its folder, or run piste recover id={capture}"
    ))
}

/// The error for a target whose checkpoint is not a place in the capture's trail.
pub(crate) fn other_trail(capture: u32, apply: u32) -> Error {
    Error::config(format!(
        "the target's checkpoint for apply {apply} belongs to another trail: the home was lost, the \
         capture was prepared anew, or another home has an apply with this id and capture name. \
         To go on from that checkpoint, run piste recover id={capture}. Otherwise prepare this \
         apply under another id, or start over with piste remove process=apply id={apply}"
    ))
}

/// Has each table whose rows a later record replaces take nothing until then.
fn skip_to_reloads(
    context: &Context<'_>,
    checkpoint: &mut Checkpoint,
    state: &CaptureState,
    with_earlier_past: &BTreeSet<TableId>,
) -> Result<()> {
    let seq = Some(checkpoint.seq);
    let mut ahead = state
        .tables
        .iter()
        .filter(|(_, table)| table.replaced_at(context.config.id) > seq)
        .peekable();
    if ahead.peek().is_none() {
        return Ok(());
    }
    let guard = ReloadGuard::new(context)?;
    for (&id, table) in ahead {
        let is_suspended = matches!(checkpoint.state(id), TableState::Suspended(_));
        if !is_suspended
            && !is_being_published(checkpoint.state(id))
            && guard.replaced_at(table, with_earlier_past.contains(&id)).is_some()
        {
            checkpoint.set_state(id, TableState::AwaitingReload);
        }
    }
    Ok(())
}

/// One apply's view of a trail as it ends now.
struct TrailReading<'a> {
    trail: &'a Trail,
    end: &'a End,
    state: &'a CaptureState,
    config: &'a ApplyConfig,
    capture: u32,
}

impl TrailReading<'_> {
    /// The checkpoint itself if the trail has all that follows it, or else one that reloads or a
    /// rebuilt trail make as good.
    fn place_in_trail(&self, checkpoint: Checkpoint) -> Result<Checkpoint> {
        let (gone, oldest) = match self.trail.read_after(self.end, checkpoint.lowest_cursor()) {
            Ok(_) => return self.check_same_history(&checkpoint).map(|()| checkpoint),
            Err(gone @ TrailError::Gone { oldest, .. }) => (gone, oldest),
            Err(other) => return Err(other.into()),
        };
        if fits_rebuilt_trail(self.state, &checkpoint, oldest) {
            return Ok(in_rebuilt_trail(checkpoint, oldest));
        }
        if checkpoint.seq < oldest
            && let Some(tables) = self.tables_reloaded_after(oldest - 1)?
        {
            let seq = oldest - 1;
            let tables = tables.into_iter().map(|id| (id, TableState::AwaitingReload)).collect();
            return Ok(Checkpoint {
                seq,
                point: self.trail.point_at(self.end, seq)?,
                tables,
                ..checkpoint
            });
        }
        let apply = self.config.id;
        Err(Error::from(gone).advice(format!(
            "The files that apply {apply} needs were deleted. Run {} apply={apply}, \
             let the capture carry that out, and start the apply again",
            reload_command(self.capture, None)
        )))
    }

    /// The apply's tables as of `seq`, if each is reloaded or leaves the trail after that.
    fn tables_reloaded_after(&self, seq: Seq) -> Result<Option<Vec<TableId>>> {
        let reader = self.trail.read_after(self.end, seq)?;
        let is_applied = |table: &TableDef| self.config.mapping.excluded_by(&table.name).is_none();
        let ids: Vec<_> =
            reader.tables().filter(|table| is_applied(table)).map(|table| table.id).collect();
        let mut remaining = ids.iter().filter_map(|id| self.state.tables.get(id));
        let are_reloaded = remaining.all(|table| {
            !table.definition.has_changes() || table.replaced_at(self.config.id) > Some(seq)
        });
        Ok(are_reloaded.then_some(ids))
    }

    /// Checks that the trail has the checkpoint's source position at its sequence number.
    fn check_same_history(&self, checkpoint: &Checkpoint) -> Result<()> {
        let Self { trail, end, capture, .. } = *self;
        if checkpoint.seq <= end.seq {
            if trail.point_at(end, checkpoint.seq)? == checkpoint.point {
                return Ok(());
            }
        } else if trail.mirror().is_some() {
            // The apply has read the capture's disk, before the store had all of that.
            return Err(Error::transient(format!(
                "the target is at sequence number {}, and the store has the trail only through {}. \
                 Start capture {capture}, and check that it has the same trailstore",
                checkpoint.seq, end.seq
            )));
        } else if checkpoint.seq <= trail.recoverable_end(*end)?.seq {
            // An apply can read the end file before it is synced, and a power loss then undoes that write.
            return Err(Error::transient(format!(
                "capture {capture} has not recovered the end of its trail since a crash. Start it"
            )));
        }
        let apply = self.config.id;
        if trail.mirror().is_some() {
            return Err(Error::data(format!(
                "the target's checkpoint (sequence number {}) does not match the trail, whose end the \
                 store must have lost. Remove apply {apply}, prepare it again, and run {} apply={apply}",
                checkpoint.seq,
                reload_command(capture, None)
            )));
        }
        Err(Error::data(format!(
            "the target's checkpoint (sequence number {}) does not match the trail, \
             which must have been restored from a copy. \
             Delete the trail's folder and run piste recover id={capture} reload=1",
            checkpoint.seq
        )))
    }
}

/// Whether the trail was rebuilt from the checkpoints, and this one can go on in it.
fn fits_rebuilt_trail(state: &CaptureState, checkpoint: &Checkpoint, oldest: Seq) -> bool {
    state.rebuilt_at == Some(oldest) && checkpoint.point.is_some() && checkpoint.is_complete()
}

/// A rebuilt trail starts at the oldest target's position, so this one skips what it has already.
fn in_rebuilt_trail(checkpoint: Checkpoint, oldest: Seq) -> Checkpoint {
    let first_missing = checkpoint.point.map(|point| point.position.just_after());
    Checkpoint {
        seq: oldest - 1,
        skip_before: first_missing.max(checkpoint.skip_before),
        last_staging_order: checkpoint.last_staging_order,
        abandoned_tables: checkpoint.abandoned_tables,
        dropped_tables: checkpoint.dropped_tables,
        ..Checkpoint::start(checkpoint.trail)
    }
}
