//! Turns what the catalogue shows of DDL into schema changes, each with its place among the
//! commits.
//!
//! The catalogue has only the latest definition, and `cdc.ddl_history` only statements. So a table
//! goes from its old definition to its new one in up to two steps:
//!
//! 1. Changes that *loosen* it (a dropped column, a wider type, NULL allowed) take effect together,
//!    at the first statement that makes one.
//! 2. Changes that *tighten* it (NOT NULL) take effect after the last statement. If a column was
//!    added they also wait, with that column, for the start of a capture instance that has it.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_connector::{FollowedTable, SchemaChange, SchemaChangeKind, TableToCapture};
use piste_model::{Column, Result, TableDef, TableName};

use super::added_columns::{self, AddedValues};
use super::current_table::{CurrentTable, changed_meanwhile};
use super::ddl_history::{self, DdlStatement};
use super::instances::{self, CaptureInstance};
use super::polled_table::{PendingSchemaChanges, PolledTable, ScheduledChange};
use super::registry::InstanceRegistry;
use super::source_state::SourceState;
use super::table_diff::TableDiff;
use super::watermarks;
use crate::catalog;
use crate::connection::Connection;
use crate::lsn::Lsn;

/// Whether the catalogue still has all these tables as they are defined.
pub(super) async fn are_unchanged(
    connection: &mut Connection,
    tables: &[&PolledTable],
) -> Result<bool> {
    let changed = changed_definitions(connection, tables).await?;
    Ok(changed.iter().all(Option::is_none))
}

/// Works out the schema changes that lie ahead for each of these tables.
///
/// It creates a capture instance for a table that has gained a column.
pub(super) async fn find_pending_changes(
    registry: &mut InstanceRegistry<'_>,
    tables: &[&PolledTable],
) -> Result<Vec<PendingSchemaChanges>> {
    let changed = changed_definitions(registry.connection, tables).await?;
    // The history has the statements behind those definitions only once the job has read them.
    watermarks::wait_for_capture_job(registry.connection).await?;
    let mut history = ddl_history::all(registry.connection).await?;
    let mut pending = Vec::new();
    for (polled, current) in tables.iter().zip(changed) {
        let statements =
            history.extract_if(.., |ddl| ddl.is_new_for(&polled.source_state)).collect();
        pending.push(match current {
            Some(current) => plan_table(registry, polled, &current, statements).await?,
            None => PendingSchemaChanges::default(),
        });
    }
    Ok(pending)
}

/// The schema change for a table that was dropped.
pub(super) fn dropped(polled: &PolledTable) -> SchemaChange {
    schema_change(polled, &[], SchemaChangeKind::Dropped)
}

/// The schema change for a table that has a new name.
pub(super) fn renamed(polled: &PolledTable, name: &TableName) -> Result<SchemaChange> {
    let table = Arc::new(TableDef { name: name.clone(), ..TableDef::clone(&polled.table) });
    let now = polled.source_state.with_table(&table)?;
    Ok(schema_change(polled, &[], altered(now, Completeness::Incomplete)))
}

/// For each table, its current definition if it differs, or if DDL may have changed its rows.
async fn changed_definitions(
    connection: &mut Connection,
    tables: &[&PolledTable],
) -> Result<Vec<Option<CurrentTable>>> {
    let ids: Vec<_> = tables.iter().map(|polled| polled.object()).collect();
    let mut described = catalog::describe_tables(connection, &ids).await?;
    let risky_ddl = ddl_history::risky(connection).await?;
    let mut changed = Vec::new();
    for polled in tables {
        let old = &polled.table;
        let entry = match described.remove(&polled.object()) {
            Some(entry) if !entry.columns.is_empty() => entry,
            _ => return Err(changed_meanwhile(old)),
        };
        let same_table = TableToCapture {
            id: old.id,
            name: old.name.clone(),
            object: old.object,
            needs_old_rows: polled.source_state.keyless,
            since: None,
        };
        let current = CurrentTable::new(&same_table, entry);
        let differs = !TableDiff { old, new: &current.table }.is_empty();
        let has_risky_ddl = risky_ddl.iter().any(|ddl| ddl.is_new_for(&polled.source_state));
        changed.push(if differs || has_risky_ddl { Some(current) } else { None });
    }
    Ok(changed)
}

/// Schedules the changes that take one table to its current definition.
async fn plan_table(
    registry: &mut InstanceRegistry<'_>,
    polled: &PolledTable,
    current: &CurrentTable,
    mut statements: Vec<DdlStatement>,
) -> Result<PendingSchemaChanges> {
    let diff = TableDiff { old: &polled.table, new: &current.table };
    let refusal = current.refusal().map(|refusal| refusal.to_string());
    if let Some(reason) = diff.reload_reason(&statements).or(refusal) {
        let change = schema_change(polled, &statements, SchemaChangeKind::NeedsReload(reason));
        let at_once = ScheduledChange { at: Lsn::ZERO, change };
        return Ok(PendingSchemaChanges { changes: vec![at_once], obstacle: None });
    }

    let altered = diff.altered_columns();
    let added = diff.added_columns();
    statements
        .retain(|ddl| altered.iter().copied().chain(&added).any(|column| ddl.mentions(column)));
    let Some(last_statement) = statements.last() else {
        return Ok(PendingSchemaChanges::default());
    };
    let existing = instances::of_table(registry.connection, current.object()).await?;
    let instance = existing
        .iter()
        .find(|instance| instance.name == polled.source_state.instance)
        .ok_or_else(|| changed_meanwhile(&polled.table))?;

    let loosened = Arc::new(diff.loosened());
    let loosened_columns = TableDiff { old: &polled.table, new: &loosened }.altered_columns();
    let tightened_columns = TableDiff { old: &loosened, new: &current.table }.altered_columns();
    let loosens = !loosened_columns.is_empty();
    let has_second_step = !added.is_empty() || !tightened_columns.is_empty();
    let is_one_step_by_one_statement = statements.len() == 1 && !(loosens && has_second_step);

    let mut planner = DdlPlanner {
        polled,
        current,
        added,
        last_statement_at: last_statement.at,
        statements,
        completeness: if is_one_step_by_one_statement {
            Completeness::Complete
        } else {
            Completeness::Incomplete
        },
        pending: PendingSchemaChanges::default(),
    };
    if loosens && has_second_step {
        planner.loosen_as_first_step(instance, &loosened, &loosened_columns)?;
    } else if loosens {
        planner.loosen_as_only_step(instance, &loosened)?;
    }
    if !planner.added.is_empty() {
        planner.add_columns(registry, existing).await?;
    } else if has_second_step {
        planner.tighten(instance)?;
    }
    Ok(planner.pending)
}

/// Whether a schema change's statements alone made it, so that a target may run them as they are.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Completeness {
    Complete,
    Incomplete,
}

/// Schedules the steps of one table's DDL.
struct DdlPlanner<'a> {
    polled: &'a PolledTable,
    current: &'a CurrentTable,
    added: Vec<Column>,
    /// The statements about changed columns that no step has taken yet, oldest first.
    statements: Vec<DdlStatement>,
    last_statement_at: Lsn,
    completeness: Completeness,
    pending: PendingSchemaChanges,
}

impl DdlPlanner<'_> {
    /// Schedules the loosened definition where it is also the final one.
    fn loosen_as_only_step(
        &mut self,
        instance: &CaptureInstance,
        loosened: &Arc<TableDef>,
    ) -> Result<()> {
        let now = self.final_state(instance, loosened)?.with_table(loosened)?;
        let at = self.statements.first().map_or(self.last_statement_at, |ddl| ddl.at);
        self.schedule_last_step(at, altered(now, self.completeness));
        Ok(())
    }

    /// Schedules the loosened definition, with the statements about the `loosened_columns`.
    fn loosen_as_first_step(
        &mut self,
        instance: &CaptureInstance,
        loosened: &Arc<TableDef>,
        loosened_columns: &[&Column],
    ) -> Result<()> {
        let loosens =
            |ddl: &mut DdlStatement| loosened_columns.iter().any(|column| ddl.mentions(column));
        let statements: Vec<_> = self.statements.extract_if(.., loosens).collect();

        // A restart before the last step must find that step's statements again, and only those.
        let old = &self.polled.source_state;
        let mut state = instance.source_state(loosened, old.keyless, old.ddl_through.clone())?;
        state.later_ddl.clone_from(&old.later_ddl);
        for ddl in &statements {
            if !self.added.iter().any(|column| ddl.mentions(column)) {
                state.later_ddl.push(ddl.at.position());
            }
        }

        let at = statements.first().map_or(self.last_statement_at, |ddl| ddl.at);
        let kind = altered(state.with_table(loosened)?, Completeness::Incomplete);
        let change = schema_change(self.polled, &statements, kind);
        self.pending.changes.push(ScheduledChange { at, change });
        Ok(())
    }

    /// Schedules the current definition, which has no new column, after the last statement.
    fn tighten(&mut self, instance: &CaptureInstance) -> Result<()> {
        let table = &self.current.table;
        let now = self.final_state(instance, table)?.with_table(table)?;
        self.schedule_last_step(
            self.last_statement_at.successor(),
            altered(now, self.completeness),
        );
        Ok(())
    }

    /// Gets a capture instance that has the added columns, and schedules the current definition
    /// where that starts. If no such instance can be had for now, it records why.
    async fn add_columns(
        &mut self,
        registry: &mut InstanceRegistry<'_>,
        existing: Vec<CaptureInstance>,
    ) -> Result<()> {
        let table = &self.current.table;
        let first_added = &self.added[0].name;
        let in_use = Some(self.polled.source_state.instance.as_str());
        let name = match registry.share_or_create(self.current, existing, in_use).await {
            Err(error) if !error.is_transient() => {
                let context =
                    format!("column {first_added} of {} waits to be replicated", table.name);
                self.pending.obstacle = Some(error.context(context));
                return Ok(());
            }
            outcome => outcome?,
        };
        watermarks::wait_for_capture_job(registry.connection).await?;
        let existing = instances::of_table(registry.connection, self.current.object()).await?;
        let instance = instances::find_chosen(&existing, &name, table)?;
        let now = self.final_state(instance, table)?.with_table(table)?;
        let at = instance.start(table)?.max(self.last_statement_at.successor());

        let kind = match added_columns::read_values(registry.connection, table, &self.added).await?
        {
            AddedValues::Uniform { fills, match_defaults } => {
                let complete = self.completeness == Completeness::Complete && match_defaults;
                SchemaChangeKind::Altered { now, complete, fills, unlogged: None }
            }
            AddedValues::Varied => {
                let reason =
                    format!("the log does not show the values that column {first_added} was given");
                let fills = BTreeMap::new();
                SchemaChangeKind::Altered { now, complete: false, fills, unlogged: Some(reason) }
            }
        };
        self.schedule_last_step(at, kind);
        Ok(())
    }

    /// The table's state once all the statements are part of its definition.
    fn final_state(&self, instance: &CaptureInstance, table: &TableDef) -> Result<SourceState> {
        let keyless = self.polled.source_state.keyless;
        instance.source_state(table, keyless, self.last_statement_at.position())
    }

    /// Schedules a change with all the statements that are left.
    fn schedule_last_step(&mut self, at: Lsn, kind: SchemaChangeKind) {
        let change = schema_change(self.polled, &self.statements, kind);
        self.pending.changes.push(ScheduledChange { at, change });
    }
}

/// A new definition that adds no column.
fn altered(now: FollowedTable, completeness: Completeness) -> SchemaChangeKind {
    let complete = completeness == Completeness::Complete;
    SchemaChangeKind::Altered { now, complete, fills: BTreeMap::new(), unlogged: None }
}

fn schema_change(
    polled: &PolledTable,
    statements: &[DdlStatement],
    change_kind: SchemaChangeKind,
) -> SchemaChange {
    let statements = statements.iter().map(|ddl| ddl.text.clone()).collect();
    SchemaChange { table: polled.table.id, statements, change_kind }
}
