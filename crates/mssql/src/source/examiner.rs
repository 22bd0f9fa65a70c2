//! Compares the followed tables with the catalogue, and schedules their schema changes.
//!
//! It never waits for a lock or for the capture job. The history of DDL is complete as far as the
//! job has come, so it shows how far the stream may read while a table cannot be planned yet.

use std::collections::HashSet;
use std::sync::Arc;

use piste_connector::{SchemaChange, TableToCapture};
use piste_model::{Error, Result};
use tokio::task::JoinSet;

use super::addition::{self, Addition};
use super::context::SourceContext;
use super::current_table::{CurrentTable, SIZE_LIMIT_ADVICE};
use super::ddl_history::{DdlHistory, DdlStatement};
use super::guard::Checked;
use super::instances::Instances;
use super::listing::{Entry, Presence};
use super::polled_table::{Examination, Planning, PolledTable, ScheduledChange};
use super::schema;
use super::table_diff::TableDiff;
use super::watermarks::AwaitedWatermark;
use crate::catalog::{self, CatalogTable};
use crate::connection::Connection;
use crate::lsn::Lsn;

/// Each task for added columns has connections of its own.
const MAX_TASKS: usize = 4;

pub(super) struct Examiner {
    context: Arc<SourceContext>,
    history: DdlHistory,
    tasks: JoinSet<()>,
    /// The limit on the size of values, while it concerns a column that DDL has made large.
    size_limit: Option<i32>,
}

/// A statement that the stream may not pass yet.
pub(super) struct Hold<'a> {
    pub(super) at: Lsn,
    pub(super) table: &'a PolledTable,
}

/// What a table's current definition asks for.
enum Finding {
    /// Nothing that has not been seen to already.
    NothingNew,
    /// It is the one that the stream reads with.
    Unchanged,
    NeedsReload(String),
    NeedsPlan,
}

impl Examiner {
    pub(super) fn new(context: Arc<SourceContext>) -> Self {
        Self { context, history: DdlHistory::default(), tasks: JoinSet::new(), size_limit: None }
    }

    /// Deals with all DDL that a check shows. Returns the renames and drops, which have no position.
    pub(super) async fn examine(
        &mut self,
        connection: &mut Connection,
        tables: &mut [PolledTable],
        Checked { mut presences, newest }: Checked,
    ) -> Result<Vec<SchemaChange>> {
        self.history.refresh(connection).await?;
        lock_unfinished_swaps(tables, &mut presences);
        let mut renames_and_drops = Vec::new();
        let mut stale = Vec::new();
        for (polled, presence) in tables.iter_mut().zip(presences) {
            polled.examination.is_locked = presence == Presence::Locked;
            match presence {
                Presence::Locked => {}
                Presence::Dropped => renames_and_drops.push(schema::dropped(polled)),
                Presence::Present(entry) if entry.name != polled.table.name => {
                    renames_and_drops.push(schema::renamed(polled, &entry.name)?);
                    // Its scheduled changes have the old name.
                    polled.examination = Examination::default();
                }
                Presence::Present(entry) => {
                    if polled.examination.entry.as_ref() != Some(&entry)
                        || self.has_new_risky_ddl(polled, newest)
                    {
                        stale.push((polled, entry));
                    }
                }
            }
        }
        if !renames_and_drops.is_empty() {
            return Ok(renames_and_drops);
        }
        self.read_definitions(connection, stale, newest).await?;
        self.plan_due_tables(connection, tables, newest).await?;
        for PolledTable { examination, .. } in tables.iter_mut() {
            if examination.is_settled() {
                examination.through = Some(newest);
            }
        }
        self.refresh_size_limit(connection, tables).await?;
        Ok(Vec::new())
    }

    async fn refresh_size_limit(
        &mut self,
        connection: &mut Connection,
        tables: &[PolledTable],
    ) -> Result<()> {
        let has_enlarged =
            tables.iter().any(|polled| !polled.source_state.enlarged_columns.is_empty());
        self.size_limit =
            if has_enlarged { self.context.unaccepted_size_limit(connection).await? } else { None };
        Ok(())
    }

    /// A table's statements through `newest` that are not part of its definition.
    fn statements(&self, polled: &PolledTable, newest: Lsn) -> Vec<DdlStatement> {
        self.history.new_for(&polled.source_state).filter(|ddl| ddl.at <= newest).cloned().collect()
    }

    /// Whether DDL may have changed the table's rows, and no plan has taken that in or will.
    fn has_new_risky_ddl(&self, polled: &PolledTable, newest: Lsn) -> bool {
        let is_new =
            |ddl: &DdlStatement| ddl.at <= newest && Some(ddl.at) > polled.examination.through;
        polled.examination.planning == Planning::Done
            && self.history.new_for(&polled.source_state).any(|ddl| is_new(ddl) && ddl.is_risky())
    }

    async fn read_definitions(
        &self,
        connection: &mut Connection,
        stale: Vec<(&mut PolledTable, Entry)>,
        newest: Lsn,
    ) -> Result<()> {
        let ids: Vec<_> = stale.iter().map(|(polled, _)| polled.object()).collect();
        let mut described = catalog::describe_unlocked(connection, &ids).await?.tables;
        let mut watermark = None;
        for (polled, entry) in stale {
            let Some(definition) =
                described.remove(&polled.object()).filter(|table| !table.columns.is_empty())
            else {
                polled.examination.is_locked = true;
                continue;
            };
            let current = Arc::new(current_table(polled, definition));
            match self.judge(polled, &current, newest) {
                Finding::NothingNew => {}
                Finding::Unchanged => polled.examination = Examination::default(),
                Finding::NeedsReload(reason) => {
                    let change =
                        schema::needs_reload(polled, &self.statements(polled, newest), reason);
                    polled.examination =
                        Examination { scheduled: vec![change], ..Examination::default() };
                }
                Finding::NeedsPlan => {
                    let awaited = match watermark {
                        Some(awaited) => awaited,
                        None => *watermark.insert(AwaitedWatermark::commit(connection).await?),
                    };
                    await_history(polled, &current, awaited);
                }
            }
            polled.examination.entry = Some(entry);
            polled.examination.risk = self.context.unaccepted_risk(&current, &polled.table.columns);
        }
        Ok(())
    }

    fn judge(&self, polled: &PolledTable, current: &CurrentTable, newest: Lsn) -> Finding {
        let diff = TableDiff { old: &polled.table, new: &current.table };
        let has_risky_ddl = self.has_new_risky_ddl(polled, newest);
        if is_examined(polled, current) && !has_risky_ddl {
            return Finding::NothingNew;
        }
        if diff.is_empty() && diff.changed_computed_columns().is_empty() {
            // An index rebuild changes a table's entry too.
            let mut statements = self.history.new_for(&polled.source_state);
            let is_risky =
                polled.examination.current.is_some() && statements.any(DdlStatement::is_risky);
            return if has_risky_ddl || is_risky { Finding::NeedsPlan } else { Finding::Unchanged };
        }
        // The job may be stuck on this very change, so the history is not waited for.
        if let Some(reason) = diff.evident_reload_reason() {
            return Finding::NeedsReload(reason);
        }
        match current.refusal() {
            Some(refusal) if !diff.is_empty() => Finding::NeedsReload(refusal.to_string()),
            _ => Finding::NeedsPlan,
        }
    }

    async fn plan_due_tables(
        &self,
        connection: &mut Connection,
        tables: &mut [PolledTable],
        newest: Lsn,
    ) -> Result<()> {
        let is_due = |polled: &&mut PolledTable| {
            polled.examination.planning == Planning::Due && !polled.examination.is_locked
        };
        let due: Vec<_> = tables.iter_mut().filter(is_due).collect();
        let ids: Vec<_> = due.iter().map(|polled| polled.object()).collect();
        let instances = Instances::read(connection, &ids).await?;
        for polled in due {
            let Some(current) = &polled.examination.current else {
                return Err(Error::internal("a table is to be planned without a definition"));
            };
            let instance = instances.named(&polled.table, &polled.source_state.instance)?;
            let plan =
                schema::plan(polled, &current.table, self.statements(polled, newest), instance)?;
            let examination = &mut polled.examination;
            examination.planning = Planning::Done;
            examination.scheduled = plan.scheduled;
            match (&mut examination.addition, plan.adding_step) {
                (Some(addition), Some(step)) => addition.step = Some(step),
                (addition, _) => *addition = None,
            }
        }
        Ok(())
    }

    /// Looks for the watermarks that tables wait for. Returns whether one can be planned now.
    pub(super) async fn poll_history(
        &self,
        connection: &mut Connection,
        tables: &mut [PolledTable],
    ) -> Result<bool> {
        // Many tables wait for the same watermark, which is looked for once.
        let mut asked = Vec::new();
        let mut recorded = Vec::new();
        for polled in tables {
            let Planning::AwaitsHistory(watermark) = polled.examination.planning else { continue };
            if !asked.contains(&watermark) {
                asked.push(watermark);
                if watermark.is_recorded(connection).await? {
                    recorded.push(watermark);
                }
            }
            if recorded.contains(&watermark) {
                polled.examination.planning = Planning::Due;
            }
        }
        Ok(!recorded.is_empty())
    }

    /// Starts the work on added columns that is due, and schedules the changes of those that are
    /// ready. The stream is at `position`, and has no window open.
    pub(super) async fn advance_additions(
        &mut self,
        connection: &mut Connection,
        tables: &mut [PolledTable],
        position: Lsn,
    ) -> Result<()> {
        while let Some(ended) = self.tasks.try_join_next() {
            ended.map_err(Error::internal)?;
        }
        for polled in tables.iter_mut() {
            let Some(mut addition) = polled.examination.addition.take() else { continue };
            match schedule_addition(connection, polled, &mut addition, position).await {
                Ok(Some(change)) => polled.examination.scheduled.push(change),
                outcome => {
                    polled.examination.addition = Some(addition);
                    outcome?;
                }
            }
        }
        if self.tasks.len() < MAX_TASKS {
            let start = |polled: &mut PolledTable| {
                polled.examination.addition.as_mut()?.start_if_due(&polled.source_state.instance)
            };
            let jobs: Vec<_> = tables.iter_mut().filter_map(start).collect();
            if !jobs.is_empty() {
                self.tasks.spawn(addition::prepare(self.context.clone(), jobs));
            }
        }
        Ok(())
    }

    /// The first statement after `position` whose effect on the rows that follow is not known yet.
    pub(super) fn hold<'a>(&self, tables: &'a [PolledTable], position: Lsn) -> Option<Hold<'a>> {
        let holds = tables.iter().filter_map(|table| self.hold_of(table, position));
        holds.min_by_key(|hold| hold.at)
    }

    fn hold_of<'a>(&self, table: &'a PolledTable, position: Lsn) -> Option<Hold<'a>> {
        let examination = &table.examination;
        if examination.is_settled() {
            return None;
        }
        // The old definition fits all rows of a table that has only gained columns or NOT NULL.
        let is_loosened = examination
            .current
            .as_ref()
            .is_some_and(|current| TableDiff { old: &table.table, new: &current.table }.loosens());
        let any_statement_matters = examination.is_locked || is_loosened;
        let known_through = examination.through.unwrap_or(position).max(position);
        let statements = self.history.new_for(&table.source_state);
        let mut unknown = statements.filter(|ddl| ddl.at > known_through);
        let first = unknown.find(|ddl| any_statement_matters || ddl.is_risky())?;
        Some(Hold { at: first.at, table })
    }

    /// What an operator has to see to.
    pub(super) fn problems(&self, tables: &[PolledTable]) -> Vec<Error> {
        let mut problems = Vec::new();
        for polled in tables {
            problems.extend(polled.examination.addition.as_ref().and_then(Addition::obstacle));
            let enlarged = &polled.source_state.enlarged_columns;
            let column = polled.table.columns.iter().find(|column| enlarged.contains(&column.id));
            if let Some((column, limit)) = column.zip(self.size_limit) {
                problems.push(Error::config(format!(
                    "column {} of {} has become {}, and under CDC the application's writes of over \
                     {limit} bytes to it fail (error 7139). {SIZE_LIMIT_ADVICE}",
                    column.name, polled.table.name, column.native
                )));
            }
        }
        problems
    }
}

/// Has a table count as locked if its new name is still another's. The two were read at different
/// moments.
fn lock_unfinished_swaps(tables: &[PolledTable], presences: &mut [Presence]) {
    while let Some(index) = first_with_taken_name(tables, presences) {
        presences[index] = Presence::Locked;
    }
}

/// The index of a renamed table whose new name another table seems to keep.
fn first_with_taken_name(tables: &[PolledTable], presences: &[Presence]) -> Option<usize> {
    let mut kept_names = HashSet::new();
    let mut renamed = Vec::new();
    for (index, (polled, presence)) in tables.iter().zip(presences).enumerate() {
        match presence {
            Presence::Dropped => {}
            Presence::Present(entry) if entry.name != polled.table.name => {
                renamed.push((index, &entry.name));
            }
            Presence::Present(_) | Presence::Locked => {
                kept_names.insert(&polled.table.name);
            }
        }
    }
    let (index, _) = renamed.into_iter().find(|(_, new_name)| kept_names.contains(new_name))?;
    Some(index)
}

fn current_table(polled: &PolledTable, definition: CatalogTable) -> CurrentTable {
    let same_table = TableToCapture {
        id: polled.table.id,
        name: polled.table.name.clone(),
        object: polled.table.object,
        needs_old_rows: polled.source_state.keyless,
        since: None,
    };
    CurrentTable::new(&same_table, definition)
}

/// Whether this definition is the one that the table's examination is about.
fn is_examined(polled: &PolledTable, current: &CurrentTable) -> bool {
    polled.examination.current.as_ref().is_some_and(|examined| examined.table == current.table)
}

/// Forgets a table's plan, and has it wait for the statements behind its `current` definition. The
/// work on added columns need not wait for those.
fn await_history(
    polled: &mut PolledTable,
    current: &Arc<CurrentTable>,
    watermark: AwaitedWatermark,
) {
    let added = TableDiff { old: &polled.table, new: &current.table }.added_columns();
    let mut addition = polled.examination.addition.take().filter(|_| is_examined(polled, current));
    match &mut addition {
        Some(addition) => addition.step = None,
        None if added.is_empty() => {}
        None => addition = Some(Addition::new(current.clone(), added)),
    }
    polled.examination = Examination {
        current: Some(current.clone()),
        planning: Planning::AwaitsHistory(watermark),
        addition,
        ..Examination::default()
    };
}

/// The schema change that adds a table's columns, if all is ready for it.
async fn schedule_addition(
    connection: &mut Connection,
    polled: &PolledTable,
    addition: &mut Addition,
    position: Lsn,
) -> Result<Option<ScheduledChange>> {
    addition.collect()?;
    let Some((current, step, prepared)) = addition.ready() else { return Ok(None) };
    let at = step.earliest_place(&current.table, &prepared.instance)?;
    let values = prepared.scan.values_at(connection, &prepared.instance, position.max(at)).await?;
    let change = step.adding(polled, &current.table, &prepared.instance, values)?;
    Ok(Some(ScheduledChange { at, change, _reservation: Some(addition.reservation.clone()) }))
}
