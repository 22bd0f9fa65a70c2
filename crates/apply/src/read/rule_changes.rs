//! Compares an apply's rules with those that its checkpoint records, and notes there what the
//! difference means for each table. No I/O.

use std::sync::Arc;

use piste_connector::reload_command;
use piste_home::ApplyConfig;
use piste_model::{
    Checkpoint, Destination, LoadOption, NeededReload, Overlap, Result, TableDef, TableState,
    WriteMode,
};

use crate::transform::route::Route;
use crate::transform::route_change::{Outdated, RouteChange};
use crate::transform::routes::Routes;

/// The reload that a table needs now, given what is newly `outdated` and the one that it needed
/// `earlier`. The message is made anew, since the table may have been renamed.
pub(crate) fn needed_reload(
    capture: u32,
    apply: u32,
    route: &Route,
    outdated: Option<Outdated>,
    earlier: Option<&NeededReload>,
) -> Option<NeededReload> {
    let mut needs_new_table = earlier.is_some_and(|earlier| earlier.needs_new_table);
    let mut may_keep_rows = earlier.is_some_and(|earlier| earlier.may_keep_rows);
    let cause = match outdated {
        Some(outdated) => {
            needs_new_table |= outdated.needs_new_table;
            may_keep_rows |= outdated.may_keep_rows;
            outdated.cause
        }
        None => earlier?.cause.clone(),
    };
    let table = route.name();
    let reload = reload_command(capture, Some(table));
    may_keep_rows &= !needs_new_table;
    let option = if needs_new_table {
        " option=R"
    } else if !may_keep_rows {
        ""
    } else if route.mode.keeps_past() {
        " option=A to keep the rows that only the target has, or option=T to retire them"
    } else {
        " option=A to keep the rows that only the target has, also those that the source has \
         deleted meanwhile; or option=T to erase them"
    };
    let mut message =
        format!("{table} needs a reload, because {cause}. Run {reload} apply={apply}{option}");
    if route.mode.keeps_past() {
        message += ". Its past rows keep their old values unless the reload has option=R, which \
                    destroys all that the table has kept";
    }
    Some(NeededReload { cause, needs_new_table, may_keep_rows, message })
}

/// Brings the checkpoint in line with the rules of `config`. `tables` are the trail's, each as
/// it is defined at its own place.
pub fn note_rule_changes(
    config: &ApplyConfig,
    capture: u32,
    tables: &[Arc<TableDef>],
    checkpoint: &mut Checkpoint,
) -> Result<()> {
    let Some(old_rules) = checkpoint.rules.replace(config.recorded_rules()) else { return Ok(()) };
    for (&id, _) in checkpoint.ddl_steps_done.iter().filter(|(_, done)| **done > 0) {
        checkpoint.ddl_rules.entry(id).or_insert_with(|| old_rules.clone());
    }
    let old_routes = Routes::new(&config.with_rules(&old_rules)?);
    let new_routes = Routes::new(config);
    for table in tables {
        let id = table.id;
        let has_no_table = checkpoint.target_names.get(&id) == Some(&None);
        let Some(new) = new_routes.of(table) else {
            // Its load would wait for columns that are no longer added.
            if checkpoint.state(id).ended_load().is_some() {
                checkpoint.columns_to_add.remove(&id);
            }
            continue;
        };
        if has_no_table || new.settings_error.is_some() {
            continue;
        }
        let mut given_up_load = None;
        let outdated = match old_routes.of(table) {
            None => Some(Outdated::because("a rule has kept its changes from this target")),
            // Nothing was written under rules that could not be used.
            Some(old) if old.settings_error.is_some() => None,
            Some(old) => {
                let change = RouteChange { old: &old, new: &new };
                note_columns(&change, checkpoint);
                note_meta_columns(&change, checkpoint);
                given_up_load = note_load(&change, checkpoint);
                change.outdated_by_rules()
            }
        };
        // The reload that it waits for may keep the table, and so its columns' types.
        let is_awaiting_reload = *checkpoint.state(id) == TableState::AwaitingReload;
        let mut outdated =
            outdated.filter(|outdated| outdated.needs_new_table || !is_awaiting_reload);
        if let Some(option) = given_up_load {
            let given_up = Outdated::because("its columns were changed during its load");
            outdated.get_or_insert(given_up).may_keep_rows = !option.replaces_rows();
        }
        let earlier = checkpoint.needs_reload.get(&id);
        if let Some(needed) = needed_reload(capture, config.id, &new, outdated, earlier) {
            checkpoint.needs_reload.insert(id, needed);
            checkpoint.mark_inexact(id);
        }
    }
    Ok(())
}

/// Gives up a load that has rows in a scratch table with other columns, and returns its option.
/// A load that has not begun gets a new scratch table instead.
fn note_load(change: &RouteChange<'_>, checkpoint: &mut Checkpoint) -> Option<LoadOption> {
    let id = change.new.table.id;
    let state = checkpoint.tables.get_mut(&id)?.unsuspended_mut();
    let TableState::Loading(loading) = state else { return None };
    if loading.into != Destination::Scratch || change.keeps_scratch_columns() {
        return None;
    }
    if loading.generation == 0 {
        checkpoint.columns_to_add.entry(id).or_default();
        return None;
    }
    let option = loading.option;
    *state = match (loading.stays_live, &loading.ended, loading.changes_after) {
        (false, ..) => TableState::AwaitingReload,
        // It has put off the changes that came after the load's end, and may skip none.
        (true, Some(_), Some(cursor)) => {
            TableState::Replaying { cursor, overlap: Overlap::UNTIL_RELOAD, exact: false }
        }
        (true, ..) => TableState::LiveUntilReload,
    };
    Some(option)
}

fn note_columns(change: &RouteChange<'_>, checkpoint: &mut Checkpoint) {
    let id = change.new.table.id;
    let added = change.added_columns();
    let mut abandoned = checkpoint.abandoned_columns.remove(&id).unwrap_or_default();
    let removed = change.removed_columns();
    let needs_ddl = !added.is_empty() || !removed.is_empty();
    abandoned.extend(removed);
    abandoned.retain(|name| !added.contains(name));
    if !abandoned.is_empty() {
        checkpoint.abandoned_columns.insert(id, abandoned);
    }
    if needs_ddl {
        checkpoint.columns_to_add.entry(id).or_default().extend(added);
    }
}

/// Notes what a new `writemode`, `metacolumns` or `metanames` asks of the table.
fn note_meta_columns(change: &RouteChange<'_>, checkpoint: &mut Checkpoint) {
    let RouteChange { old, new } = change;
    let id = new.table.id;
    let old_names = old.meta_names();
    let new_names = new.meta_names();
    if old_names == new_names {
        return;
    }
    // The change to the old mode may have been interrupted after it dropped the table's key.
    if old.mode.keeps_past() && new.mode == WriteMode::Replica {
        checkpoint.unconstrained.insert(id);
    }
    let was_replica = old.mode == WriteMode::Replica && !checkpoint.has_earlier_past(id);
    let columns_to_add = checkpoint.columns_to_add.entry(id).or_default();
    if was_replica {
        columns_to_add.extend(new.marker_name());
        // For a replica this says that its drop has begun. It would now say that its rows are retired.
        if new.mode.keeps_past() && checkpoint.ddl_steps_done.get(&id) == Some(&0) {
            checkpoint.ddl_steps_done.remove(&id);
        }
    }
    let mut renames = Vec::new();
    for (meta, old_name) in old_names {
        match new_names.get(&meta) {
            Some(new_name) if *new_name == old_name => {}
            Some(new_name) => renames.push((old_name, new_name.clone())),
            None if old.mode.marker() == Some(meta) => {
                checkpoint.old_markers.entry(id).or_default().insert(old_name);
            }
            None => _ = checkpoint.abandoned_columns.entry(id).or_default().insert(old_name),
        }
    }
    if let Some(abandoned) = checkpoint.abandoned_columns.get_mut(&id) {
        abandoned.retain(|name| !new_names.values().any(|written| written == name));
    }
    if !renames.is_empty() {
        add_renames(checkpoint.columns_to_rename.entry(id).or_default(), renames);
    }
}

/// Adds renames to those that are `pending`. After `a` to `b`, a rename of `b` to `c` gives `a` to
/// `c` and `b` to `c`, since the column may have either name in the target.
fn add_renames(pending: &mut Vec<(String, String)>, renames: Vec<(String, String)>) {
    for (_, wanted) in pending.iter_mut() {
        if let Some((_, newest)) = renames.iter().find(|(old, _)| old == wanted) {
            wanted.clone_from(newest);
        }
    }
    pending.extend(renames);
}

/// A line for each table that keeps the old values of columns which a rule now leaves out.
pub fn abandoned_column_notices(tables: &[Arc<TableDef>], checkpoint: &Checkpoint) -> Vec<String> {
    let mut notices = Vec::new();
    for table in tables {
        for column in checkpoint.abandoned_columns.get(&table.id).into_iter().flatten() {
            notices.push(format!(
                "{}: column {column} is no longer written, and the target keeps its old values \
                 until you drop it, or reload the table with option=R",
                table.name
            ));
        }
    }
    notices
}
