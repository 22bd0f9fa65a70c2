//! The changes to a reader's checkpoint that come from DDL, policies and requests, and not from the
//! trail's rows.

use std::collections::BTreeSet;

use piste_model::{
    NeededReload, Position, Result, Seq, SubstituteName, TableId, TableName, TableState,
};
use piste_rules::Masks;
use piste_trail::Tables;
use uuid::Uuid;

use super::BatchReader;
use crate::read::reset::reset;

/// What carrying out a definition has done to one table.
pub(crate) struct DefinedTable {
    pub(crate) id: TableId,
    pub(crate) state: TableState,
    /// Its rows are replicated, and not only its DDL.
    pub(crate) gets_changes: bool,
    /// It gets its key and NOT NULL constraints only once its rows are complete.
    pub(crate) lacks_constraints: bool,
    /// The name that its definition gives it in the target.
    pub(crate) defined_name: TableName,
    /// The name that its target table does have, or `None` if there is no such table.
    pub(crate) actual_name: Option<TableName>,
    pub(crate) rows: RowsOutcome,
    /// The name of its target table, if the source has dropped it and that keeps its past.
    pub(crate) kept_after_drop: Option<TableName>,
}

/// What a definition means for the rows that a table has in the target.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum RowsOutcome {
    Unchanged,
    /// A load brings them up to date.
    Reloaded,
    /// A load that keeps them takes the place of one that was given up.
    LoadRepeated,
    /// They need a reload.
    Outdated(NeededReload),
}

impl BatchReader<'_> {
    /// The target's rows may differ from the source's, as after a conflict.
    pub(crate) fn mark_inexact(&mut self, table: TableId) {
        self.checkpoint.mark_inexact(table);
    }

    pub(crate) fn note_constraints_added(&mut self, table: TableId) {
        self.checkpoint.unconstrained.remove(&table);
    }

    /// The names of the columns that a new rule gives the table. They count as added from now on.
    pub(crate) fn take_columns_to_add(&mut self, table: TableId) -> BTreeSet<String> {
        self.checkpoint.columns_to_add.remove(&table).unwrap_or_default()
    }

    /// Notes that the table has the meta columns of its settings, and no others that mark past rows.
    pub(crate) fn note_adapted(&mut self, table: TableId) {
        self.checkpoint.columns_to_rename.remove(&table);
        self.checkpoint.old_markers.remove(&table);
    }

    /// Notes how many steps of the table's DDL are done, counted under the present rules.
    pub(crate) fn set_ddl_steps_done(&mut self, table: TableId, steps_done: Option<usize>) {
        self.checkpoint.ddl_rules.remove(&table);
        match steps_done {
            Some(count) => self.checkpoint.ddl_steps_done.insert(table, count),
            None => self.checkpoint.ddl_steps_done.remove(&table),
        };
    }

    /// Notes that a table whose rename had failed has been given this name in the target.
    pub(crate) fn note_moved_table(&mut self, table: TableId, name: TableName) {
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.note_target_name(table, &name);
        }
        if let Some(TableState::Suspended(suspension)) = self.checkpoint.tables.get_mut(&table) {
            suspension.target = name.clone();
        }
        self.checkpoint.target_names.insert(table, Some(name));
    }

    pub(crate) fn add_substitute_names(&mut self, names: Vec<SubstituteName>) {
        for SubstituteName { name, substitute, .. } in &names {
            tracing::warn!("{name} is another table's by now, so an earlier one uses {substitute}");
        }
        self.checkpoint.substitute_names.extend(names);
    }

    pub(crate) fn note_request(&mut self, request: Uuid) {
        self.checkpoint.request = Some(request);
    }

    /// Has the suspended tables that match catch up, from the next turn on.
    pub(crate) fn resume_tables(&mut self, masks: &Masks) {
        for state in self.checkpoint.tables.values_mut() {
            if let TableState::Suspended(suspension) = state
                && masks.matches(&suspension.name)
            {
                tracing::info!("resuming {}", suspension.name);
                suspension.resuming = true;
            }
        }
    }

    /// Has the next turn start with the first transaction at or after `from`.
    pub(crate) fn reset(&mut self, from: &Position, skipped: Option<&Position>) -> Result<()> {
        reset(&self.trail, &self.end, self.options.modes, &mut self.checkpoint, from, skipped)
    }

    /// Moves past the record of [`super::CycleEnd::TablesRecord`], which has been carried out. `abandoned`
    /// are the target's tables that it takes out of the trail.
    pub(crate) fn pass_definition(
        &mut self,
        seq: Seq,
        record: &Tables,
        tables: Vec<DefinedTable>,
        abandoned: Vec<TableName>,
    ) {
        record.advance_clock(&mut self.clock);
        let definitions = self.cursor.reader.definitions_checksum();
        let checkpoint = &mut self.checkpoint;
        if self.catch_up.is_none() {
            checkpoint.definitions = Some(definitions);
        }
        checkpoint.abandoned_tables.extend(abandoned);
        let kept = tables.iter().filter_map(|table| table.kept_after_drop.clone());
        for name in kept {
            checkpoint.dropped_tables.insert(name.clone());
            checkpoint.drops.push((name, seq));
        }
        for table in tables {
            if let Some(name) = &table.actual_name {
                checkpoint.dropped_tables.remove(name);
            }
            checkpoint
                .substitute_names
                .retain(|used| used.table != table.id || used.substitute == table.defined_name);
            match table.rows {
                RowsOutcome::Unchanged => {}
                RowsOutcome::Reloaded => {
                    checkpoint.needs_reload.remove(&table.id);
                    checkpoint.abandoned_columns.remove(&table.id);
                    checkpoint.old_markers.remove(&table.id);
                }
                RowsOutcome::LoadRepeated => _ = checkpoint.needs_reload.remove(&table.id),
                RowsOutcome::Outdated(needed) => {
                    checkpoint.needs_reload.insert(table.id, needed);
                }
            }
            if let Some(name) = table.actual_name.as_ref().filter(|_| table.gets_changes) {
                checkpoint.abandoned_tables.remove(name);
            }
            checkpoint.set_state(table.id, table.state);
            checkpoint.ddl_steps_done.remove(&table.id);
            checkpoint.ddl_rules.remove(&table.id);
            if table.lacks_constraints {
                checkpoint.unconstrained.insert(table.id);
            }
            if let (Some(catch_up), Some(name)) = (&mut self.catch_up, &table.actual_name) {
                catch_up.note_target_name(table.id, name);
            }
            if table.actual_name == Some(table.defined_name) {
                checkpoint.target_names.remove(&table.id);
            } else {
                checkpoint.target_names.insert(table.id, table.actual_name);
            }
        }
        let dropped = record.dropped_in_targets.iter().map(|deletion| &deletion.table);
        for id in record.kept_in_targets.iter().chain(dropped) {
            // A suspended table comes by this record when it catches up.
            let is_suspended = matches!(checkpoint.state(*id), TableState::Suspended(_));
            let is_other = self.catch_up.as_ref().is_some_and(|own| !own.tables.contains(id));
            if !is_suspended && !is_other {
                let outdated_name = checkpoint.target_names.get(id).cloned().flatten();
                checkpoint.forget_table(*id);
                // A table that stays under an outdated name may yet have to give that up.
                if outdated_name.is_some() && record.kept_in_targets.contains(id) {
                    checkpoint.target_names.insert(*id, outdated_name);
                }
            }
        }
        checkpoint.seq = seq;
        if self.catch_up.is_none() {
            let oldest_place = checkpoint.lowest_cursor();
            checkpoint.drops.retain(|(_, at)| *at > oldest_place);
        }
        self.loads.drop_cancelled(checkpoint);
    }
}
