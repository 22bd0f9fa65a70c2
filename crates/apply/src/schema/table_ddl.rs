//! Runs one table's planned DDL, and gets the table ready for its load.
//!
//! A target may commit each statement by itself. So the checkpoint counts the steps that are done,
//! and each step first looks at the catalogue.

use std::ops::Range;

use piste_connector::{Alteration, ExistingTable, IfExists, NativeDdl, SchemaEditor, Target};
use piste_model::{Destination, Error, LoadOption, TableDef, TableName, TableState};
use piste_trail::Definition;

use super::alterations::is_done;
use super::load_plan::{Found, TableStart, loading_state, table_start};
use super::plan::TablePlan;
use crate::bindings::bind_table;
use crate::context::Context;
use crate::failure::BatchFailure;
use crate::write::batch_writer::BatchWriter;
use crate::write::exceptions::Exception;

/// How a definition leaves a table.
pub(super) struct TableOutcome {
    pub(super) state: TableState,
    /// The name of its target table, or `None` if there is no such table.
    pub(super) name: Option<TableName>,
}

pub(super) struct TableDdl<'t, 'w, T: Target> {
    pub(super) context: &'t Context<'t>,
    pub(super) writer: &'t mut BatchWriter<'w, T>,
    pub(super) plan: &'t TablePlan<'t>,
    /// The table's state before the record.
    pub(super) state: &'t TableState,
    /// A later record replaces its rows, so it only has to keep up in name and columns.
    pub(super) will_be_reloaded: bool,
}

impl<T: Target> TableDdl<'_, '_, T> {
    /// Takes the steps that give up the table's name.
    pub(super) async fn free_name(&mut self) -> Result<(), BatchFailure> {
        self.check_key()?;
        self.take_steps(0..self.plan.steps_that_free_name).await
    }

    /// Takes the other steps.
    pub(super) async fn finish(&mut self) -> Result<TableOutcome, BatchFailure> {
        let plan = self.plan;
        let Some(definition) = plan.definition else {
            return Ok(TableOutcome { state: self.state.clone(), name: None });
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
            table_start(self.context.config, &plan.route, definition, earlier)
        };
        let name = Some(table.name.clone());
        match start {
            TableStart::Continue(state) if plan.first_name.is_some() => {
                Ok(TableOutcome { state, name })
            }
            // A table that someone has made for it counts as its own, if it can take its rows.
            TableStart::Continue(state)
                if plan.old.is_none() && self.has_fitting_table().await? =>
            {
                Ok(TableOutcome { state, name })
            }
            TableStart::Continue(state) => Ok(TableOutcome { state, name: None }),
            TableStart::Prepare { option, if_exists } => {
                let state = self.prepare_table(definition, option, if_exists).await?;
                Ok(TableOutcome { state, name })
            }
        }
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
        let described = self.schema().await?.describe(&[name]).await;
        Ok(described.map_err(|error| self.ddl_failure(error))?.pop().flatten())
    }

    async fn has_fitting_table(&mut self) -> Result<bool, BatchFailure> {
        let table = &self.plan.route.table;
        let Some(existing) = self.describe(&table.name).await? else { return Ok(false) };
        Ok(bind_table(self.writer.preparer().dialect(), table, existing).is_ok())
    }

    /// Refuses a new key where the write mode cannot keep the table's rows under it.
    fn check_key(&self) -> Result<(), BatchFailure> {
        let load = self.plan.load_for(self.context.config.id);
        let keeps_rows =
            !self.will_be_reloaded && !load.is_some_and(|load| load.option.replaces_rows());
        if self.plan.changes_key && keeps_rows && !self.context.mode.can_change_key() {
            let reload = self.context.reload_command(self.plan.route.name());
            return Err(self.ddl_failure(Error::data(format!(
                "its key has changed, and the staged rows cannot be merged by the new one. Run {reload}"
            ))));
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

    /// Creates or checks the table, and returns the state in which it goes on.
    async fn prepare_table(
        &mut self,
        definition: &Definition,
        option: Option<LoadOption>,
        if_exists: IfExists,
    ) -> Result<TableState, BatchFailure> {
        let route = &self.plan.route;
        let table = &route.table;
        let existing = match if_exists {
            IfExists::Keep => self.describe(&table.name).await?,
            IfExists::Replace => None,
        };
        let mut found = if existing.is_some() { Found::EmptyTable } else { Found::NoTable };
        if existing.is_some() && option.is_some() {
            let has_rows = self.schema().await?.has_rows(&table.name).await;
            if has_rows.map_err(|error| self.failure(error))? {
                found = Found::Rows;
            }
        }
        let existing = match existing {
            Some(existing) => existing,
            None => self.create_table(if_exists).await?,
        };
        let binding = bind_table(self.writer.preparer().dialect(), table, existing);
        let binding = binding.map_err(|error| self.failure(error))?;
        let Some(option) = option else { return Ok(TableState::Live { exact: false }) };
        let loading = loading_state(self.context.mode, route, definition, option, found);
        let loading = loading.map_err(|error| self.failure(error))?;
        if loading.into == Destination::Scratch {
            let created = self.schema().await?.create_scratch(&binding).await;
            created.map_err(|error| self.failure(error))?;
        }
        Ok(TableState::Loading(loading))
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
        let hidden = format!("{name} exists in the target, and this login may not use it");
        created.ok_or_else(|| self.failure(Error::config(hidden)))
    }
}
