//! Turns what the catalogue shows of DDL into schema changes, each with its place among the
//! commits. No I/O.
//!
//! The catalogue has only the latest definition, and `cdc.ddl_history` only statements. So a table
//! goes from its old definition to its new one in up to two steps:
//!
//! 1. Changes that *loosen* it (a dropped column, a wider type, NULL allowed) take effect together,
//!    at the first statement that makes one.
//! 2. Changes that *tighten* it (NOT NULL) take effect after the last statement, as do those of
//!    computed columns. If a column was added they also wait, with that column, for a capture
//!    instance that has it.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_connector::{FollowedTable, SchemaChange, SchemaChangeKind};
use piste_model::{Column, Position, Result, TableDef, TableName};

use super::added_columns::AddedValues;
use super::ddl_history::DdlStatement;
use super::instances::CaptureInstance;
use super::polled_table::{PolledTable, ScheduledChange};
use super::source_state::SourceState;
use super::table_diff::TableDiff;
use crate::lsn::Lsn;
use crate::types::is_large;

/// The steps that take one table to its current definition.
#[derive(Default)]
pub(super) struct DdlPlan {
    pub(super) scheduled: Vec<ScheduledChange>,
    /// The last step, if it adds columns and so cannot be scheduled yet.
    pub(super) adding_step: Option<LastStep>,
}

/// The step that brings a table's current definition.
pub(super) struct LastStep {
    statements: Vec<DdlStatement>,
    /// The position of the last statement of either step.
    last_statement_at: Lsn,
    /// Its statements alone make it, so that a target may run them as they are.
    is_complete: bool,
}

/// The schema change for a table that was dropped.
pub(super) fn dropped(polled: &PolledTable) -> SchemaChange {
    schema_change(polled, &[], SchemaChangeKind::Dropped)
}

/// The schema change for a table that has a new name.
pub(super) fn renamed(polled: &PolledTable, name: &TableName) -> Result<SchemaChange> {
    let table = Arc::new(TableDef { name: name.clone(), ..TableDef::clone(&polled.table) });
    Ok(schema_change(polled, &[], altered(polled.source_state.with_table(&table)?)))
}

/// The schema change, due at once, for a table whose DDL the stream cannot follow.
pub(super) fn needs_reload(
    polled: &PolledTable,
    statements: &[DdlStatement],
    reason: String,
) -> ScheduledChange {
    scheduled(Lsn::ZERO, schema_change(polled, statements, SchemaChangeKind::NeedsReload(reason)))
}

/// Plans the way to the `current` definition. `statements` are all the table's new ones, and
/// `instance` is the one that it is read from.
pub(super) fn plan(
    polled: &PolledTable,
    current: &Arc<TableDef>,
    mut statements: Vec<DdlStatement>,
    instance: &CaptureInstance,
) -> Result<DdlPlan> {
    let diff = TableDiff { old: &polled.table, new: current };
    let mut plan = DdlPlan::default();
    if let Some(reason) = diff.reload_reason(&statements) {
        plan.scheduled.push(needs_reload(polled, &statements, reason));
        return Ok(plan);
    }

    let added = diff.added_columns();
    let computed = diff.changed_computed_columns();
    let mut changed = diff.altered_columns();
    changed.extend(added.iter().chain(computed.iter().copied()));
    statements.retain(|ddl| changed.iter().any(|column| ddl.mentions(column)));
    let (Some(first), Some(last)) = (statements.first(), statements.last()) else {
        return Ok(plan);
    };
    let first_statement_at = first.at;
    let last_statement_at = last.at;

    let loosened = Arc::new(diff.loosened());
    let second_step = TableDiff { old: &loosened, new: current };
    let has_second_step =
        !second_step.is_empty() || !second_step.changed_computed_columns().is_empty();
    let has_two_steps = diff.loosens() && has_second_step;
    let is_complete = statements.len() == 1
        && !has_two_steps
        && changed.iter().all(|column| first.mentions(column));
    let mut last_step = LastStep { statements, last_statement_at, is_complete };
    if has_two_steps {
        plan.scheduled.push(loosen_first(polled, &loosened, &added, &mut last_step, instance)?);
    }
    if added.is_empty() {
        let at = if has_second_step { last_statement_at.successor() } else { first_statement_at };
        let now = last_step.followed_table(polled, current, instance)?;
        let kind = SchemaChangeKind::Altered {
            now,
            complete: is_complete,
            fills: BTreeMap::new(),
            unlogged: None,
        };
        let change = schema_change(polled, &last_step.statements, kind);
        plan.scheduled.push(scheduled(at, change));
    } else {
        plan.adding_step = Some(last_step);
    }
    Ok(plan)
}

/// The first of two steps. It takes the statements about the loosened columns out of the last.
fn loosen_first(
    polled: &PolledTable,
    loosened: &Arc<TableDef>,
    added: &[Column],
    last_step: &mut LastStep,
    instance: &CaptureInstance,
) -> Result<ScheduledChange> {
    let columns = TableDiff { old: &polled.table, new: loosened }.altered_columns();
    let loosens = |ddl: &mut DdlStatement| columns.iter().any(|column| ddl.mentions(column));
    let statements: Vec<_> = last_step.statements.extract_if(.., loosens).collect();

    // A restart before the last step must find that step's statements again, and only those.
    let old = &polled.source_state;
    let mut state = next_state(polled, loosened, instance, old.ddl_through.clone())?;
    state.later_ddl.clone_from(&old.later_ddl);
    for ddl in &statements {
        if !added.iter().any(|column| ddl.mentions(column)) {
            state.later_ddl.push(ddl.at.position());
        }
    }

    let at = statements.first().map_or(last_step.last_statement_at, |ddl| ddl.at);
    let kind = altered(state.with_table(loosened)?);
    Ok(scheduled(at, schema_change(polled, &statements, kind)))
}

impl LastStep {
    /// The first place for the step, if `instance` is the one that has the added columns.
    pub(super) fn earliest_place(
        &self,
        current: &TableDef,
        instance: &CaptureInstance,
    ) -> Result<Lsn> {
        Ok(instance.start(current)?.max(self.last_statement_at.successor()))
    }

    /// The schema change that adds columns with these values.
    pub(super) fn adding(
        &self,
        polled: &PolledTable,
        current: &Arc<TableDef>,
        instance: &CaptureInstance,
        values: AddedValues,
    ) -> Result<SchemaChange> {
        let now = self.followed_table(polled, current, instance)?;
        let kind = match values {
            AddedValues::Uniform { fills, match_defaults } => {
                let complete = self.is_complete && match_defaults;
                SchemaChangeKind::Altered { now, complete, fills, unlogged: None }
            }
            AddedValues::Varied { column } => {
                let reason =
                    format!("the log does not show the values that column {column} was given");
                SchemaChangeKind::Altered {
                    now,
                    complete: false,
                    fills: BTreeMap::new(),
                    unlogged: Some(reason),
                }
            }
        };
        Ok(schema_change(polled, &self.statements, kind))
    }

    /// The table once all the statements are part of its definition.
    fn followed_table(
        &self,
        polled: &PolledTable,
        current: &Arc<TableDef>,
        instance: &CaptureInstance,
    ) -> Result<FollowedTable> {
        next_state(polled, current, instance, self.last_statement_at.position())?
            .with_table(current)
    }
}

/// The state with which a table is read once it has a new definition.
fn next_state(
    polled: &PolledTable,
    table: &TableDef,
    instance: &CaptureInstance,
    ddl_through: Position,
) -> Result<SourceState> {
    let old = &polled.source_state;
    let was_small =
        |id: u32| polled.table.columns.iter().any(|column| column.id == id && !is_large(column));
    let large = table.columns.iter().filter(|column| is_large(column)).map(|column| column.id);
    Ok(SourceState {
        partitions: old.partitions.clone(),
        enlarged_columns: large
            .filter(|&id| was_small(id) || old.enlarged_columns.contains(&id))
            .collect(),
        ..instance.source_state(table, old.keyless, ddl_through)?
    })
}

/// A new definition that adds no column, and that the user's statements alone do not make.
fn altered(now: FollowedTable) -> SchemaChangeKind {
    SchemaChangeKind::Altered { now, complete: false, fills: BTreeMap::new(), unlogged: None }
}

fn scheduled(at: Lsn, change: SchemaChange) -> ScheduledChange {
    ScheduledChange { at, change, _reservation: None }
}

fn schema_change(
    polled: &PolledTable,
    statements: &[DdlStatement],
    change_kind: SchemaChangeKind,
) -> SchemaChange {
    let statements = statements.iter().map(|ddl| ddl.text.clone()).collect();
    SchemaChange { table: polled.table.id, statements, change_kind }
}
