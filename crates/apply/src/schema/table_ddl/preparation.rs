//! Creates the target's table, or takes over one that is there, and starts its load.

use piste_connector::{ExistingTable, IfExists, SchemaEditor, Target};
use piste_model::{Destination, Error, LoadKey, LoadOption, Moment, TableDef, TableState};
use piste_trail::Definition;

use super::TableDdl;
use crate::bindings::{bind_table, check_rounds_nothing, column_of};
use crate::failure::BatchFailure;
use crate::schema::catalog::create_schema_of;
use crate::schema::load_plan::{Found, can_build_key_later, loading_state, was_created};
use crate::schema::meta_columns::{MetaColumnsDdl, current_flags_write};
use crate::schema::rule_columns::add_missing_columns;
use crate::transform::stamp::stamps_at;

impl<T: Target> TableDdl<'_, '_, T> {
    /// Whether the target has a table of its name that can take its rows.
    pub(super) async fn has_fitting_table(
        &mut self,
        definition: &Definition,
    ) -> Result<bool, BatchFailure> {
        let route = &self.plan.route;
        let table = &route.table;
        let Some(existing) = self.describe(&table.name).await? else { return Ok(false) };
        // Rows that are older than the source's table are another's, unless `ddlcreate` says otherwise.
        if was_created(definition)
            && self.context.config.on_create.option_for(route.name()).is_none()
            && self.rows_in(&table.name, &existing).await? == Found::Rows
        {
            return Ok(false);
        }
        let is_free = existing.adoption_refusal.is_none();
        Ok(is_free && bind_table(self.writer.preparer().dialect(), table, existing).is_ok())
    }

    /// Fails if a column that the target's table has cannot take this one's values.
    pub(super) fn check_common_columns(&self, existing: &ExistingTable) -> Result<(), Error> {
        let dialect = self.writer.preparer().dialect();
        let table = &self.plan.route.table;
        let mut columns = table.columns.clone();
        columns.retain(|column| column_of(dialect, existing, &column.name).is_some());
        let mut in_both = TableDef::new(table.id, table.name.clone(), columns, Vec::new());
        in_both.dialect.clone_from(&table.dialect);
        bind_table(dialect, &in_both.into(), existing.clone()).map(drop)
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
        if let Some(existing) = self.describe(name).await? {
            let refusal = existing.adoption_refusal.map(Error::data);
            let taken = || Error::data(format!("{name} already exists in the target"));
            return Err(self.failure(refusal.unwrap_or_else(taken)));
        }
        // After a crash, this tells its own table from another's.
        self.writer.commit_ddl_progress(plan.id(), 0).await
    }

    /// Moves a dropped table of its name aside, unless a table that is new here can go on in it.
    async fn make_way_for_new_table(&mut self) -> Result<(), BatchFailure> {
        let plan = self.plan;
        let is_due =
            self.follows_dropped_table && plan.first_name.is_none() && self.steps_done().is_none();
        if is_due
            && let Some(existing) = self.describe(&plan.route.table.name).await?
            && (plan.old.is_some() || !self.can_go_on_in(&existing))
        {
            self.move_dropped_table_aside().await?;
        }
        Ok(())
    }

    /// Creates or checks the table, and returns the state in which it goes on.
    pub(super) async fn prepare_table(
        &mut self,
        definition: &Definition,
        option: Option<LoadOption>,
        if_exists: IfExists,
    ) -> Result<TableState, BatchFailure> {
        let route = &self.plan.route;
        let table = &route.table;
        self.make_way_for_new_table().await?;
        self.check_new_name_is_free().await?;
        let existing = match if_exists {
            IfExists::Keep => self.describe(&table.name).await?,
            IfExists::Replace => self.empty_shard().await?,
        };
        if let Some(existing) = &existing {
            if self.plan.first_name.is_none() {
                Error::all(existing.adoption_refusal.clone())
                    .map_err(|error| self.failure(error))?;
                self.check_key_has_shard(existing).await?;
            }
            self.check_no_other_past(existing)?;
            self.check_not_applied_before(option).await?;
        }
        let found = match &existing {
            Some(existing) if option.is_some() => self.rows_in(&table.name, existing).await?,
            _ => Found::NoTable,
        };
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
        if self.plan.first_name.is_none() {
            check_rounds_nothing::<T>(&binding).map_err(|error| self.failure(error))?;
        }
        let Some(option) = option else { return Ok(TableState::Live { exact: false }) };
        let reload = self.context.reload_command(route.name());
        let loading = loading_state(route, definition, option, found, &binding.existing, &reload);
        let mut loading = loading.map_err(|error| self.failure(error))?;
        if T::BUILDS_KEYS_AFTER_LOADS
            && found == Found::NoTable
            && loading.into == Destination::Table
            && can_build_key_later(route, definition)
        {
            loading.key = LoadKey::Droppable;
        }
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
        let marker = route.marker_name();
        let has_past = marker.is_some_and(|name| column_of(dialect, &existing, &name).is_some());
        // It may have been kept from an earlier table of that name.
        if has_past || self.may_have_missed_ddl(definition, &existing) {
            existing = self.add_missing_columns(existing).await?;
        }
        self.add_meta_columns(existing, self.moment).await
    }

    /// If the table was a replica, its rows count as loaded at this moment. Returns it as it is
    /// afterwards.
    pub(super) async fn add_meta_columns(
        &mut self,
        existing: ExistingTable,
        moment: &Moment,
    ) -> Result<ExistingTable, BatchFailure> {
        let route = &self.plan.route;
        let preparer = self.writer.preparer().clone();
        // A table that cannot take the rows may be another's, and is left as it is.
        let fits = bind_table(preparer.dialect(), &route.replica_table, existing.clone());
        fits.map_err(|error| self.failure(error))?;
        let stamps = stamps_at(&route.table, moment, self.context.machine().now());
        let schema = self.schema().await?;
        let ddl = MetaColumnsDdl { preparer: &preparer, schema, table: &route.table };
        let outcome = ddl.adapt(existing, &stamps).await;
        let existing = outcome.map_err(|error| self.ddl_failure(error))?;
        let flags = current_flags_write(preparer.dialect(), &route.table, &existing);
        if let Some(write) = flags.map_err(|error| self.failure(error))? {
            self.writer.commit_ddl_write(route, write, None).await?;
        }
        Ok(existing)
    }

    /// Whether the target's table is a shared one, or an earlier copy that lacks only columns and
    /// that piste reloads for a new trail, as after `piste recover`.
    fn may_have_missed_ddl(&self, definition: &Definition, existing: &ExistingTable) -> bool {
        // The table may have been created for a source that lacks some of this one's columns.
        if self.has_shard_columns(existing) {
            return true;
        }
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
    pub(super) async fn add_missing_columns(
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
        // Another source's apply may be creating it just now.
        let is_first_of_many = table.has_shard() && self.describe(name).await?.is_none();
        let if_exists = if is_first_of_many { IfExists::Keep } else { if_exists };
        let schema = self.schema().await?;
        let mut outcome = schema.create(table, if_exists).await;
        if outcome.as_ref().is_err_and(|error| !error.is_transient()) {
            outcome = match create_schema_of(schema, name).await {
                // Another apply may have created it since.
                Ok(()) => schema.create(table, if_exists).await,
                Err(error) => Err(error),
            };
        }
        if let Err(error) = outcome
            && !(is_first_of_many && self.describe(name).await?.is_some())
        {
            let schema = self.context.routes.catalog_name(name).schema;
            let error = error.context(format!("cannot create {name}"));
            let advice = format!("This login has to be able to create tables in schema {schema}");
            return Err(self.failure(error.config_advice(advice)));
        }
        self.describe_existing(name).await
    }
}
