//! Runs one table's planned DDL, and gets the table ready for its load.
//!
//! A target may commit each statement by itself. So the checkpoint counts the steps that are done,
//! and each step first looks at the catalogue.

use std::collections::BTreeSet;
use std::ops::Range;

use piste_connector::{
    Alteration, ExistingTable, IfExists, NativeDdl, SchemaEditor, Target, not_a_table,
};
use piste_home::Policy;
use piste_model::{
    Destination, Error, LoadOption, Moment, NeededReload, SuspensionCause, TableDef, TableName,
    TableState, WriteMode,
};
use piste_rules::Filter;
use piste_trail::Definition;

use super::alterations::is_done;
use super::catalog::describe_table;
use super::load_plan::{Found, TableStart, loading_state, table_start, was_created};
use super::meta_columns::{MetaColumnsDdl, check_no_other_past};
use super::plan::TablePlan;
use super::reload_guard::ReloadVerdict;
use super::rule_columns::add_missing_columns;
use crate::bindings::{bind_table, column_of};
use crate::context::Context;
use crate::failure::{BatchFailure, TableFailure};
use crate::read::batch_reader::edits::RowsOutcome;
use crate::read::rule_changes::needed_reload;
use crate::transform::route_change::{Outdated, RouteChange};
use crate::transform::stamp::stamps_at;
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
    /// As in [`piste_model::Checkpoint::old_markers`].
    pub(super) old_markers: Option<&'t BTreeSet<String>>,
    /// The load that it is to take, if any.
    pub(super) load: Option<(LoadOption, ReloadVerdict)>,
    /// A rule has kept it from the target under its earlier name.
    pub(super) was_excluded: bool,
    /// The target's table of its name was replicated once, and has missed changes since.
    pub(super) was_abandoned: bool,
    /// The reload that it needed before the record.
    pub(super) needed_reload: Option<&'t NeededReload>,
}

impl<T: Target> TableDdl<'_, '_, T> {
    /// Takes the steps that give up the table's name.
    pub(super) async fn free_name(&mut self) -> Result<(), BatchFailure> {
        self.check_key()?;
        self.check_mode().await?;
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

    async fn has_fitting_table(&mut self, definition: &Definition) -> Result<bool, BatchFailure> {
        let route = &self.plan.route;
        let table = &route.table;
        let Some(existing) = self.describe(&table.name).await? else { return Ok(false) };
        // Rows that are older than the source's table are another's, unless `ddlcreate` says otherwise.
        if was_created(definition)
            && self.context.config.on_create.option_for(route.name()).is_none()
            && self.rows_in_existing(&table.name).await? == Found::Rows
        {
            return Ok(false);
        }
        let is_free = existing.adoption_refusal.is_none();
        Ok(is_free && bind_table(self.writer.preparer().dialect(), table, existing).is_ok())
    }

    /// The option with which the table is loaded, if it is.
    fn load_option(&self) -> Option<LoadOption> {
        self.load.as_ref().map(|(option, verdict)| match verdict {
            ReloadVerdict::KeepRows => LoadOption::Append,
            ReloadVerdict::Replace | ReloadVerdict::Ask { .. } => *option,
        })
    }

    /// Refuses a reload that would erase rows which only the target has.
    async fn check_reload(&mut self) -> Result<(), BatchFailure> {
        let Some((_, ReloadVerdict::Ask { rows_at_risk })) = &self.load else { return Ok(()) };
        let route = &self.plan.route;
        let reload = self.context.reload_command(route.name());
        let error = Error::data(format!(
            "its reload could erase {rows_at_risk}. Choose: {reload} option=T replaces all its \
             rows, and option=A adds and updates the source's rows and keeps the others"
        ));
        let name = self.plan.first_name.as_ref().unwrap_or(&route.table.name);
        if self.will_be_reloaded
            || self.steps_done().is_some()
            || self.find_rows(name).await? != Found::Rows
        {
            return Ok(());
        }
        let cause = SuspensionCause::UnchosenLoadOption;
        let failure = TableFailure::new(route, error);
        Err(TableFailure { cause, may_skip: false, policy: Some(Policy::Suspend), ..failure }
            .into())
    }

    /// What the target has under this name.
    async fn find_rows(&mut self, name: &TableName) -> Result<Found, BatchFailure> {
        if self.describe(name).await?.is_none() {
            return Ok(Found::NoTable);
        }
        self.rows_in_existing(name).await
    }

    async fn rows_in_existing(&mut self, name: &TableName) -> Result<Found, BatchFailure> {
        let has_rows = self.schema().await?.has_rows(name).await;
        Ok(if has_rows.map_err(|error| self.failure(error))? {
            Found::Rows
        } else {
            Found::EmptyTable
        })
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
        let Context { capture, config, .. } = self.context;
        let needed = needed_reload(*capture, config.id, route, outdated, self.needed_reload);
        needed.map_or(RowsOutcome::Unchanged, RowsOutcome::Outdated)
    }

    /// Refuses to write changes again that a removed apply has written to a table without a key.
    async fn check_not_applied_before(&mut self) -> Result<(), BatchFailure> {
        let Context { worker, config, capture, .. } = self.context;
        let route = &self.plan.route;
        if !route.table.is_keyless()
            || worker.home.applied_by_removed(*capture, &config.connection)? <= self.moment.seq
            || self.find_rows(&route.table.name).await? != Found::Rows
        {
            return Ok(());
        }
        Err(self.failure(Error::data(format!(
            "{} has no key, and an apply that was removed has written the trail's changes to it, \
             so its rows would double. Run {}",
            route.name(),
            self.context.reload_command(route.name())
        ))))
    }

    /// The same for a table that keeps its past, whose history would get them twice.
    async fn check_not_recorded_before(&mut self) -> Result<(), BatchFailure> {
        let Context { worker, config, capture, .. } = self.context;
        let route = &self.plan.route;
        if !route.mode.keeps_past()
            || self.plan.old.is_some()
            || worker.home.applied_by_removed(*capture, &config.connection)? <= self.moment.seq
            || self.find_rows(&route.table.name).await? != Found::Rows
        {
            return Ok(());
        }
        Err(self.failure(Error::data(format!(
            "an apply that was removed has written the trail's changes to {}, so they would be \
             recorded twice. Rename the target's table to keep it",
            route.table.name
        ))))
    }

    /// Refuses a new key where the write mode cannot keep the table's rows under it.
    fn check_key(&self) -> Result<(), BatchFailure> {
        let route = &self.plan.route;
        let reload = self.context.reload_command(route.name());
        let is_reloaded =
            self.will_be_reloaded || self.load_option().is_some_and(LoadOption::replaces_rows);
        let problem = match route.mode {
            _ if !self.plan.changes_key => return Ok(()),
            WriteMode::Staging if !is_reloaded => format!(
                "its key has changed, and the staged rows cannot be merged by the new one. Run {reload}"
            ),
            mode if mode.keeps_past() && !self.gets_new_table() => format!(
                "its key has changed, and its past rows have the old one. Rename the target's \
                 table to keep those, and run {reload} option=R"
            ),
            _ => return Ok(()),
        };
        let failure = self.ddl_failure(Error::data(problem));
        Err(if route.mode.keeps_past() { failure.without_skipping() } else { failure })
    }

    fn gets_new_table(&self) -> bool {
        self.will_be_recreated || self.load_option() == Some(LoadOption::Recreate)
    }

    /// Refuses to treat a table under one write mode while it holds the rows of another.
    async fn check_mode(&mut self) -> Result<(), BatchFailure> {
        let plan = self.plan;
        let route = &plan.route;
        let Some(name) = plan.first_name.as_ref().filter(|_| !self.gets_new_table()) else {
            return Ok(());
        };
        if let Some(old) = plan.old.as_ref().filter(|old| old.mode != route.mode) {
            let error = Error::config(format!(
                "writemode gives it the mode {} under its old name, {}, and {} under the new one. \
                 Give both names one mode",
                old.mode,
                old.name(),
                route.mode
            ));
            return Err(self.unfit(error));
        }
        if self.old_markers.is_some()
            && let Some(existing) = self.describe(name).await?
        {
            self.check_no_other_past(&existing)?;
        }
        Ok(())
    }

    fn check_no_other_past(&self, existing: &ExistingTable) -> Result<(), BatchFailure> {
        let dialect = self.writer.preparer().dialect();
        check_no_other_past(self.context, dialect, &self.plan.route, existing, self.old_markers)
            .map_err(|error| self.unfit(error))
    }

    /// The failure of a table that the settings do not fit.
    fn unfit(&self, error: Error) -> BatchFailure {
        TableFailure::of_settings(&self.plan.route, error).into()
    }

    /// Marks the rows of a table that keeps its past as gone, where another table is dropped.
    async fn retire_dropped_table(&mut self) -> Result<(), BatchFailure> {
        let TablePlan { route, definition, first_name, .. } = self.plan;
        let is_due = definition.is_none()
            && route.mode.keeps_past()
            && first_name.as_ref() == Some(&route.table.name)
            && self.steps_done().is_none();
        if is_due && self.describe(&route.table.name).await?.is_some() {
            let outcome = self.writer.commit_removal(route, self.moment).await;
            outcome.map_err(BatchFailure::without_skipping)?;
        }
        Ok(())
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
            if is_done(self.writer.preparer().dialect(), &table, existing, &step.alteration) {
                continue;
            }
            tracing::info!("changing {}: {}", step.table, step.alteration.describe(&table));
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

    /// With `ddlprocessing=native`, runs the user's own statement in place of the steps, if it can.
    async fn try_users_statement(&mut self, definition: &Definition) -> Result<(), BatchFailure> {
        let plan = self.plan;
        let new = &plan.route;
        let Some(ddl) = &definition.ddl else { return Ok(()) };
        let applies = self.context.config.native_ddl
            && new.table.dialect == T::DIALECT
            && !ddl.statements.is_empty()
            && definition.metadata.pause.is_none();
        if !applies {
            return Ok(());
        }
        let old = plan.old.as_ref().unwrap_or(new);
        let name = &old.table.name;
        let reason = match &ddl.statements[..] {
            _ if !old.projection.is_plain() || !new.projection.is_plain() => {
                "rules map the table".to_owned()
            }
            _ if new.mode.keeps_past() => format!("it has writemode={}", new.mode),
            _ if plan.old.is_some() && plan.first_name.as_ref() != Some(name) => {
                "earlier DDL has failed".to_owned()
            }
            [statement] if ddl.complete => {
                match self.schema().await?.run_native_ddl(name, statement).await {
                    Ok(NativeDdl::Ran) => {
                        tracing::info!("replayed the user's statement on {name}");
                        self.fill_added_columns().await?;
                        return self.writer.commit_ddl_progress(plan.id(), plan.steps.len()).await;
                    }
                    Ok(NativeDdl::NotRunnable) => {
                        "it is not one statement about this table alone".to_owned()
                    }
                    Err(error) if error.is_transient() => return Err(self.ddl_failure(error)),
                    Err(error) => error.to_string(),
                }
            }
            _ => "it is not all that happened to the table".to_owned(),
        };
        tracing::warn!(
            "{}: following the definition, as the user's statement cannot be replayed alone: {reason}",
            new.name()
        );
        Ok(())
    }

    /// Gives existing rows the source's values. A default such as `now()` has another value here.
    async fn fill_added_columns(&mut self) -> Result<(), BatchFailure> {
        let plan = self.plan;
        for step in &plan.steps {
            if matches!(step.alteration, Alteration::AddColumn(_, Some(_)))
                && let Some(existing) = self.describe(&step.table).await?
            {
                let schema = self.schema().await?;
                let outcome = schema.alter(&plan.route.table, &existing, &step.alteration).await;
                outcome.map_err(|error| self.ddl_failure(error))?;
            }
        }
        Ok(())
    }

    /// For a table that is renamed before it is created. Its load was asked for under the old name,
    /// and must not take a table that has the new one.
    async fn check_new_name_is_free(&mut self) -> Result<(), BatchFailure> {
        let plan = self.plan;
        let name = &plan.route.table.name;
        let is_renamed = plan.old.as_ref().is_some_and(|old| old.table.name != *name);
        if !is_renamed || plan.first_name.is_some() || self.steps_done().is_some() {
            return Ok(());
        }
        if self.describe(name).await?.is_some() {
            return Err(self.failure(Error::data(format!("{name} already exists in the target"))));
        }
        // After a crash, this tells its own table from another's.
        self.writer.commit_ddl_progress(plan.id(), 0).await
    }

    /// Creates or checks the table, and returns the state in which it goes on.
    async fn prepare_table(
        &mut self,
        definition: &Definition,
        option: Option<LoadOption>,
        if_exists: IfExists,
    ) -> Result<TableState, BatchFailure> {
        let route = &self.plan.route;
        let table = &route.table;
        self.check_new_name_is_free().await?;
        let existing = match if_exists {
            IfExists::Keep => self.describe(&table.name).await?,
            IfExists::Replace => None,
        };
        if let Some(existing) = &existing {
            if self.plan.first_name.is_none() {
                Error::all(existing.adoption_refusal.clone())
                    .map_err(|error| self.failure(error))?;
            }
            self.check_no_other_past(existing)?;
            self.check_not_recorded_before().await?;
        }
        let mut found = Found::NoTable;
        if existing.is_some() && option.is_some() {
            found = self.rows_in_existing(&table.name).await?;
        } else if existing.is_some() {
            self.check_not_applied_before().await?;
        }
        let existing = match existing {
            Some(existing) if !route.meta_names().is_empty() => {
                self.adapt(definition, existing).await?
            }
            Some(existing) if self.may_have_missed_ddl(definition, &existing) => {
                self.add_missing_columns(existing).await?
            }
            Some(existing) => existing,
            None => self.create_table(if_exists).await?,
        };
        let binding = bind_table(self.writer.preparer().dialect(), table, existing);
        let binding = binding.map_err(|error| self.failure(error))?;
        let Some(option) = option else { return Ok(TableState::Live { exact: false }) };
        let loading = loading_state(route, definition, option, found, &binding.existing);
        let loading = loading.map_err(|error| self.failure(error))?;
        if loading.into == Destination::Scratch {
            let created = self.schema().await?.create_scratch(&binding).await;
            created.map_err(|error| self.failure(error))?;
        }
        Ok(TableState::Loading(loading))
    }

    /// Gives a table that was there already the meta columns and the key of its mode. Returns it
    /// as it is afterwards.
    async fn adapt(
        &mut self,
        definition: &Definition,
        mut existing: ExistingTable,
    ) -> Result<ExistingTable, BatchFailure> {
        let route = &self.plan.route;
        let dialect = self.writer.preparer().dialect();
        let marker = route.mode.marker().and_then(|marker| route.meta_names().remove(&marker));
        let has_past = marker.is_some_and(|name| column_of(dialect, &existing, &name).is_some());
        // It may have been kept from an earlier table of that name.
        if has_past || self.may_have_missed_ddl(definition, &existing) {
            existing = self.add_missing_columns(existing).await?;
        }
        let preparer = self.writer.preparer().clone();
        // A table that cannot take the rows may be another's, and is left as it is.
        let fits = bind_table(preparer.dialect(), &route.replica_table, existing.clone());
        fits.map_err(|error| self.failure(error))?;
        let stamps = stamps_at(&route.table, self.moment, self.context.machine().now());
        let schema = self.schema().await?;
        let ddl = MetaColumnsDdl { preparer: &preparer, schema, table: &route.table };
        let outcome = ddl.adapt(existing, &stamps).await;
        outcome.map_err(|error| self.ddl_failure(error))
    }

    /// Whether the target's table is an earlier copy that lacks only columns, and piste reloads it
    /// for a new trail, as after `piste recover`.
    fn may_have_missed_ddl(&self, definition: &Definition, existing: &ExistingTable) -> bool {
        let is_new_to_trail = self.plan.old.is_none() && definition.ddl.is_none();
        let load = self.plan.load_for(self.context.config.id);
        let dialect = self.writer.preparer().dialect();
        let columns = self.plan.route.table.columns.iter();
        let shared = columns.filter(|column| column_of(dialect, existing, &column.name).is_some());
        is_new_to_trail
            && load.is_some_and(|load| load.is_implicit)
            && shared.count() == existing.columns.len()
    }

    /// Returns the table as it is afterwards.
    async fn add_missing_columns(
        &mut self,
        existing: ExistingTable,
    ) -> Result<ExistingTable, BatchFailure> {
        let route = &self.plan.route;
        let names = route.table.columns.iter().map(|column| column.name.clone()).collect();
        let preparer = self.writer.preparer().clone();
        let outcome = add_missing_columns(&preparer, self.schema().await?, route, &names).await;
        outcome.map_err(|error| self.ddl_failure(error))?;
        Ok(self.describe(&route.table.name).await?.unwrap_or(existing))
    }

    async fn create_table(&mut self, if_exists: IfExists) -> Result<ExistingTable, BatchFailure> {
        let table = &self.plan.route.table;
        let name = &table.name;
        if let Err(error) = self.schema().await?.create(table, if_exists).await {
            let schema = self.context.routes.catalog_name(name).schema;
            return Err(self.failure(
                error.context(format!("cannot create {name}")).config_advice(format!(
                    "piste creates no schemas: create {schema} if it is missing, \
                 and let this login create tables in it"
                )),
            ));
        }
        let created = self.describe(name).await?;
        created.ok_or_else(|| self.failure(not_a_table(name)))
    }
}
