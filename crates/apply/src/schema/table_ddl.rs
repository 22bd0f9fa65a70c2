//! Runs one table's planned DDL, and gets the table ready for its load.
//!
//! A target may commit each statement by itself. So the checkpoint counts the steps that are done,
//! and each step first looks at the catalogue.

mod dropped;
mod native;
mod preparation;
mod refusals;
mod shared;

use std::collections::BTreeSet;
use std::ops::Range;

use piste_connector::{Alteration, ExistingTable, SchemaEditor, Target, Whose, not_a_table};
use piste_model::{Error, LoadOption, Moment, NeededReload, Role, TableDef, TableName, TableState};
use piste_rules::Filter;
use piste_trail::Definition;

use super::alterations::is_done;
use super::catalog::describe_table;
use super::load_plan::{Found, TableStart, table_start, was_created};
use super::plan::TablePlan;
use super::reload_guard::ReloadVerdict;
use crate::context::Context;
use crate::failure::BatchFailure;
use crate::read::batch_reader::edits::RowsOutcome;
use crate::read::rule_changes::needed_reload;
use crate::transform::route_change::{Outdated, RouteChange};
use crate::write::batch_writer::BatchWriter;
use crate::write::exceptions::Exception;

/// How a definition leaves a table.
pub(super) struct TableOutcome {
    pub(super) state: TableState,
    /// The name of its target table, or `None` if there is no such table.
    pub(super) name: Option<TableName>,
    pub(super) rows: RowsOutcome,
}

pub(super) struct TableDdl<'t, 'w, T: Target> {
    pub(super) context: &'t Context<'t>,
    pub(super) writer: &'t mut BatchWriter<'w, T>,
    pub(super) plan: &'t TablePlan<'t>,
    /// The table's state before the record.
    pub(super) state: &'t TableState,
    /// A later record replaces its rows, so it only has to keep up in name and columns.
    pub(super) will_be_reloaded: bool,
    /// A later record drops its target table, and creates it again.
    pub(super) will_be_recreated: bool,
    /// The number and the time of the record.
    pub(super) moment: &'t Moment,
    /// The same for the record before it.
    pub(super) moment_before: &'t Moment,
    /// As in [`piste_model::Checkpoint::old_markers`].
    pub(super) old_markers: Option<&'t BTreeSet<String>>,
    /// The load that it is to take, if any.
    pub(super) load: Option<(LoadOption, ReloadVerdict)>,
    /// A rule has kept it from the target under its earlier name.
    pub(super) was_excluded: bool,
    /// The target's table of its name was replicated once, and has missed changes since.
    pub(super) was_abandoned: bool,
    /// The target's table of its new name may be one that the source has dropped, with its past.
    pub(super) follows_dropped_table: bool,
    /// Those of its names in the target that another of the trail's tables, or another apply of the
    /// home, has too.
    pub(super) shared_names: Vec<TableName>,
    /// Another apply of the home that writes the same table.
    pub(super) other_writer: Option<u32>,
    /// The reload that it needed before the record.
    pub(super) needed_reload: Option<&'t NeededReload>,
}

impl<T: Target> TableDdl<'_, '_, T> {
    /// Takes the steps that give up the table's name.
    pub(super) async fn free_name(&mut self) -> Result<(), BatchFailure> {
        self.check_key()?;
        self.check_subset()?;
        self.check_mode().await?;
        self.check_drop()?;
        self.retire_dropped_table().await?;
        self.check_reload().await?;
        self.take_steps(0..self.plan.steps_that_free_name).await
    }

    /// Takes the other steps.
    pub(super) async fn finish(&mut self) -> Result<TableOutcome, BatchFailure> {
        let plan = self.plan;
        let Some(definition) = plan.definition else {
            return Ok(TableOutcome {
                state: self.state.clone(),
                name: None,
                rows: RowsOutcome::Unchanged,
            });
        };
        if self.steps_done().is_none() {
            self.try_users_statement(definition).await?;
        }
        self.take_steps(plan.steps_that_free_name..plan.steps.len()).await?;
        let table = &plan.route.table;
        if !plan.steps.is_empty() {
            let outcome = self.schema().await?.finish_alterations(table).await;
            outcome.map_err(|error| self.ddl_failure(error))?;
        }
        let earlier = plan.old.as_ref().map(|_| self.state);
        let start = if self.will_be_reloaded {
            TableStart::Continue(TableState::AwaitingReload)
        } else {
            table_start(self.context.config, &plan.route, definition, self.load_option(), earlier)
        };
        let (mut state, has_table) = match start {
            // A table that someone has made for it counts as its own, if it can take its rows.
            TableStart::Continue(state) => {
                let has_table = plan.first_name.is_some()
                    || (plan.old.is_none() && self.has_fitting_table(definition).await?);
                (state, has_table)
            }
            TableStart::Prepare { option, if_exists } => {
                (self.prepare_table(definition, option, if_exists).await?, true)
            }
        };
        if has_table {
            // Rows may leave the table with a partition only if a reload follows.
            let is_reloaded = definition.metadata.needs_reload.is_some()
                || self.load_option().is_some_and(LoadOption::replaces_rows);
            if let Some(old) = plan.old.as_ref().filter(|_| is_reloaded) {
                let outcome = self.schema().await?.detach_partitions(&old.table, table).await;
                outcome.map_err(|error| self.ddl_failure(error))?;
            }
            let outcome = self.schema().await?.add_labels_and_partitions(table).await;
            outcome.map_err(|error| self.ddl_failure(error))?;
        }
        let rows = self.rows_outcome(definition, &state);
        if matches!(rows, RowsOutcome::Outdated(_)) {
            state.mark_inexact();
        }
        Ok(TableOutcome { state, name: has_table.then(|| table.name.clone()), rows })
    }

    async fn schema(&mut self) -> Result<&(impl SchemaEditor + Sync + use<T>), BatchFailure> {
        Ok(self.writer.committer().connection().await?.schema())
    }

    fn failure(&self, error: Error) -> BatchFailure {
        BatchFailure::in_table(&self.plan.route, error)
    }

    fn ddl_failure(&self, error: Error) -> BatchFailure {
        self.failure(error.context(format!("changing {}", self.plan.route.table.name)))
    }

    /// How many of the plan's steps are done. `None` until the first has been begun.
    fn steps_done(&mut self) -> Option<usize> {
        self.writer.committer().checkpoint().ddl_steps_done.get(&self.plan.id()).copied()
    }

    async fn describe(&mut self, name: &TableName) -> Result<Option<ExistingTable>, BatchFailure> {
        let described = describe_table(self.schema().await?, name).await;
        described.map_err(|error| self.ddl_failure(error))
    }

    async fn describe_existing(&mut self, name: &TableName) -> Result<ExistingTable, BatchFailure> {
        let existing = self.describe(name).await?;
        existing.ok_or_else(|| self.failure(not_a_table(name)))
    }

    fn is_done(&self, table: &TableDef, existing: &ExistingTable, step: &Alteration) -> bool {
        is_done(self.writer.preparer().dialect(), table, existing, step)
    }

    /// Whether the step adds a meta column, or a new rule's column that has had to wait for this
    /// DDL. Those are added afterwards, with their values.
    fn is_left_to_rules(&mut self, step: &Alteration) -> bool {
        let Alteration::AddColumn(index, None) = step else { return false };
        let column = &self.plan.route.table.columns[*index];
        let waiting = self.writer.committer().checkpoint().columns_to_add.get(&self.plan.id());
        let is_meta = matches!(column.role, Role::Meta(_));
        is_meta || waiting.is_some_and(|names| names.contains(&column.name))
    }

    /// The option with which the table is loaded, if it is.
    fn load_option(&self) -> Option<LoadOption> {
        self.load.as_ref().map(|(option, verdict)| match verdict {
            ReloadVerdict::KeepRows => LoadOption::Append,
            ReloadVerdict::Replace | ReloadVerdict::Ask { .. } => *option,
        })
    }

    /// What the target has of this source's rows under this name.
    async fn find_rows(&mut self, name: &TableName) -> Result<Found, BatchFailure> {
        match self.describe(name).await? {
            Some(existing) => self.rows_in(name, &existing).await,
            None => Ok(Found::NoTable),
        }
    }

    async fn rows_in(
        &mut self,
        name: &TableName,
        existing: &ExistingTable,
    ) -> Result<Found, BatchFailure> {
        let has_rows = self.has_rows(name, existing, Whose::Own).await?;
        Ok(if has_rows { Found::Rows } else { Found::EmptyTable })
    }

    /// What the definition means for the rows in the target, given the state that it leads to.
    fn rows_outcome(&self, definition: &Definition, state: &TableState) -> RowsOutcome {
        let route = &self.plan.route;
        if let TableState::Loading(loading) = state {
            let spares_rows = route.filters.iter().any(Filter::keeps_rows);
            if loading.discards_earlier_rows() || (spares_rows && self.plan.old.is_some()) {
                return RowsOutcome::Reloaded;
            }
        }
        let outdated = match &self.plan.old {
            _ if *state == TableState::AwaitingReload => None,
            _ if self.was_abandoned
                && !definition.metadata.schema_only
                && !was_created(definition) =>
            {
                Some(Outdated::because(
                    "its target table has missed changes while it was not replicated",
                ))
            }
            Some(old) if old.settings_error.is_none() => {
                RouteChange { old, new: route }.outdated_by_ddl()
            }
            None if self.was_excluded => {
                Some(Outdated::because("a rule has excluded it under its earlier name"))
            }
            _ => None,
        };
        let is_load_repeated = matches!(state, TableState::Loading(_))
            && self.needed_reload.is_some_and(|needed| needed.may_keep_rows);
        if is_load_repeated && outdated.is_none() {
            return RowsOutcome::LoadRepeated;
        }
        let Context { capture, config, .. } = self.context;
        let needed = needed_reload(*capture, config.id, route, outdated, self.needed_reload);
        needed.map_or(RowsOutcome::Unchanged, RowsOutcome::Outdated)
    }

    /// Takes those of the steps with these numbers that are not done yet.
    async fn take_steps(&mut self, numbers: Range<usize>) -> Result<(), BatchFailure> {
        let plan = self.plan;
        let first = numbers.start.max(self.steps_done().unwrap_or(0));
        // The table as it was last described, for as long as no step has changed it.
        let mut described = None;
        for number in first..numbers.end {
            let step = &plan.steps[number];
            if described.is_none() {
                described = self.describe(&step.table).await?;
            }
            let Some(existing) = &described else {
                self.pass_over_missing_table(number).await?;
                continue;
            };
            let table = TableDef { name: step.table.clone(), ..TableDef::clone(&plan.route.table) };
            if self.is_done(&table, existing, &step.alteration)
                || self.is_left_to_rules(&step.alteration)
            {
                continue;
            }
            tracing::info!("changing {}: {}", step.table, step.alteration.describe(&table));
            if self.is_shared(&step.table, existing).await? {
                self.take_shared_step(number, &table, existing).await?;
                described = None;
                continue;
            }
            if step.alteration == Alteration::Rename(plan.route.table.name.clone()) {
                self.check_name_is_not_shared(&step.table).await?;
                self.move_dropped_table_aside().await?;
            }
            if let Alteration::Rename(new_name) = &step.alteration
                && new_name.schema != step.table.schema
            {
                let outcome =
                    super::catalog::create_schema_of(self.schema().await?, new_name).await;
                outcome.map_err(|error| self.ddl_failure(error))?;
            }
            if step.alteration == Alteration::Drop {
                // After a crash, this tells its own drop from a table that was missing.
                self.writer.commit_ddl_progress(plan.id(), number).await?;
            }
            let outcome = self.schema().await?.alter(&table, existing, &step.alteration).await;
            outcome.map_err(|error| self.ddl_failure(error))?;
            self.writer.commit_ddl_progress(plan.id(), number + 1).await?;
            described = None;
        }
        Ok(())
    }

    /// A step whose table is not there was done just before a crash, or someone has dropped the table.
    async fn pass_over_missing_table(&mut self, number: usize) -> Result<(), BatchFailure> {
        let name = self.plan.route.name();
        match self.plan.steps[number].alteration {
            Alteration::Drop => {
                let is_expected = self.context.config.on_drop.option_for(name).is_some();
                if self.steps_done().is_none() && !is_expected {
                    let problem = "the table to drop is missing in the target";
                    tracing::warn!("{name}: {problem}");
                    self.writer.log_exception(Exception::of_table(name, "DDL", 0, problem.into()));
                }
            }
            Alteration::Rename(_) => {}
            _ => return Ok(()),
        }
        // Another table may take the name next, so this step must not be tried again.
        self.writer.commit_ddl_progress(self.plan.id(), number + 1).await
    }
}
