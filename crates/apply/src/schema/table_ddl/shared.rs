//! DDL on a table that other sources write too, each in a shard of its own.
//!
//! Their schemas change at other times, or never. So a step is taken only as far as it leaves their
//! rows and their changes alone.

use piste_connector::{
    Alteration, ExistingTable, SchemaEditor, Target, TargetDialect, Whose, Write,
};
use piste_model::{Column, Error, LogicalType, Result, TableDef, TableName};

use super::TableDdl;
use crate::bindings::column_of;
use crate::failure::BatchFailure;
use crate::schema::shard::Shard;

impl<T: Target> TableDdl<'_, '_, T> {
    fn shard<'s>(
        &'s self,
        table: &'s TableDef,
        existing: &'s ExistingTable,
    ) -> Shard<'s, impl TargetDialect + use<T>> {
        Shard { dialect: self.writer.preparer().dialect(), table, existing }
    }

    /// Whether the route has a shard, and the table has the columns for that.
    pub(super) fn has_shard_columns(&self, existing: &ExistingTable) -> bool {
        self.shard(&self.plan.route.table, existing).exists()
    }

    pub(super) async fn has_rows(
        &mut self,
        name: &TableName,
        existing: &ExistingTable,
        whose: Whose,
    ) -> Result<bool, BatchFailure> {
        let shard = self.shard(&self.plan.route.table, existing).definition();
        let table = TableDef { name: name.clone(), ..shard };
        let has_rows = self.schema().await?.has_rows(&table, whose).await;
        has_rows.map_err(|error| self.failure(error))
    }

    /// Whether another source writes the table, or has rows in it.
    pub(super) async fn is_shared(
        &mut self,
        name: &TableName,
        existing: &ExistingTable,
    ) -> Result<bool, BatchFailure> {
        if !self.has_shard_columns(existing) {
            return Ok(false);
        }
        Ok(self.shared_names.contains(name) || self.has_rows(name, existing, Whose::Others).await?)
    }

    async fn has_others_rows(&mut self, existing: &ExistingTable) -> Result<bool, BatchFailure> {
        let name = &self.plan.route.table.name;
        Ok(self.has_shard_columns(existing) && self.has_rows(name, existing, Whose::Others).await?)
    }

    /// Whether the table has a key that does not tell the sources' rows apart.
    fn key_lacks_shard(&self, existing: &ExistingTable) -> bool {
        let table = &self.plan.route.table;
        let is_in_key = |index: usize| {
            let found =
                column_of(self.writer.preparer().dialect(), existing, &table.columns[index].name);
            found.is_some_and(|found| existing.key.contains(&found.name))
        };
        !existing.key.is_empty() && !table.shard().all(|(index, _)| is_in_key(index))
    }

    /// Refuses to join another source in a table whose key would mix up their rows.
    pub(super) async fn check_key_has_shard(
        &mut self,
        existing: &ExistingTable,
    ) -> Result<(), BatchFailure> {
        let route = &self.plan.route;
        let name = &route.table.name;
        if route.upserts || route.table.is_keyless() || !self.key_lacks_shard(existing) {
            return Ok(());
        }
        if !self.has_others_rows(existing).await? && !self.shared_names.contains(name) {
            return Ok(());
        }
        Err(self.failure(Error::config(format!(
            "the key of the target's {name} lacks the constant that tells its sources apart. Add \
             that column to the key, or first reload the table from its other source with option=R"
        ))))
    }

    /// Refuses to give the table `old` a name under which other sources write.
    pub(super) async fn check_name_is_not_shared(
        &mut self,
        old: &TableName,
    ) -> Result<(), BatchFailure> {
        let route = &self.plan.route;
        let new = &route.table.name;
        if route.table.has_shard()
            && let Some(existing) = self.describe(new).await?
            && self.is_shared(new, &existing).await?
        {
            let error = Error::data(format!(
                "other sources write {new}, so {old} cannot take its name. Drop {old} in the \
                 target, or rename it to keep it. Once the table is resumed, run {} apply={}",
                self.context.reload_command(route.name()),
                self.context.config.id
            ));
            return Err(self.ddl_failure(error).without_skipping());
        }
        Ok(())
    }

    /// Deletes this source's rows from a shared table that was to be created anew, and returns
    /// the table. `None` if it is not shared.
    pub(super) async fn empty_shard(&mut self) -> Result<Option<ExistingTable>, BatchFailure> {
        let table = &self.plan.route.table;
        if !table.has_shard() {
            return Ok(None);
        }
        let Some(existing) = self.describe(&table.name).await? else { return Ok(None) };
        // The apply of another home may have begun its first load just now.
        let may_be_shared = self.plan.old.is_none() && self.has_shard_columns(&existing);
        if !may_be_shared && !self.is_shared(&table.name, &existing).await? {
            return Ok(None);
        }
        if self.key_lacks_shard(&existing) && !self.has_others_rows(&existing).await? {
            return Ok(None);
        }
        // The rows stay if the load that is to replace them cannot.
        self.check_common_columns(&existing).map_err(|error| self.failure(error))?;
        let steps_done = self.steps_done().unwrap_or(0);
        let deletion = self.shard(table, &existing).deletion();
        self.commit_write(deletion, steps_done).await?;
        Ok(Some(existing))
    }

    /// Takes the step with this number in a shared table, and commits that it is done.
    pub(super) async fn take_shared_step(
        &mut self,
        number: usize,
        table: &TableDef,
        existing: &ExistingTable,
    ) -> Result<(), BatchFailure> {
        let step = &self.plan.steps[number].alteration;
        let steps_done = number + 1;
        match step {
            Alteration::Drop => {
                let deletion = self.shard(table, existing).deletion();
                return self.commit_write(deletion, steps_done).await;
            }
            Alteration::AddColumn(index, text) => {
                let existing =
                    self.alter_shared(table, Alteration::AddColumn(*index, None)).await?;
                if text.is_some() {
                    let fill = self
                        .shard(table, &existing)
                        .fill(table.columns[*index].clone(), text.clone());
                    return self.commit_write(fill, steps_done).await;
                }
            }
            Alteration::DropColumn(name) => {
                if let Some(column) = self.existing_column(existing, name) {
                    let alone = TableDef::new(
                        table.id,
                        table.name.clone(),
                        vec![column.clone()],
                        Vec::new(),
                    );
                    let allow_null = Alteration::SetNullable { column: 0, nullable: true };
                    let existing = self.alter_shared(&alone, allow_null).await?;
                    let fill = self.shard(table, &existing).fill(column, None);
                    return self.commit_write(fill, steps_done).await;
                }
            }
            Alteration::Retype { column, .. } if self.holds_new_type(table, existing, *column) => {}
            Alteration::Retype { keeps_values: true, .. }
            | Alteration::SetNullable { nullable: true, .. }
            | Alteration::AddGenerated(_) => _ = self.alter_shared(table, step.clone()).await?,
            // The same key is added again, once a column of it is wider.
            Alteration::DropKey if !self.plan.changes_key => {
                self.alter_shared(table, step.clone()).await?;
            }
            _ => {
                let mut error = Error::data(format!(
                    "other sources write this table too, and piste would harm them by {}. Wait \
                     until each has come to that DDL, and then make the change in the target by hand",
                    step.describe(table)
                ));
                if matches!(step, Alteration::Rename(_) | Alteration::RenameColumn(..)) {
                    error = error.advice("If the others keep the name, keep it here with a rule");
                }
                return Err(self.ddl_failure(error).without_skipping());
            }
        }
        self.writer.commit_ddl_progress(self.plan.id(), steps_done).await
    }

    /// A definition of the target's column that has this name.
    fn existing_column(&self, existing: &ExistingTable, name: &str) -> Option<Column> {
        let found = column_of(self.writer.preparer().dialect(), existing, name)?;
        let logical = found.logical.unwrap_or(LogicalType::TEXT);
        Some(Column::new(0, name, logical, &found.sql_type, true))
    }

    /// Whether the target's column is wide enough already, as after another source's DDL.
    fn holds_new_type(&self, table: &TableDef, existing: &ExistingTable, column: usize) -> bool {
        let (_, needed) = T::column_type(table, column);
        let found = self.existing_column(existing, &table.columns[column].name);
        found.is_some_and(|found| found.logical.holds(needed))
    }

    /// Takes a step that another source's apply may be taking just now. Returns the table as it is
    /// afterwards.
    async fn alter_shared(
        &mut self,
        table: &TableDef,
        step: Alteration,
    ) -> Result<ExistingTable, BatchFailure> {
        let before = self.describe_existing(&table.name).await?;
        if self.is_done(table, &before, &step) {
            return Ok(before);
        }
        let outcome = self.schema().await?.alter(table, &before, &step).await;
        let after = self.describe_existing(&table.name).await?;
        match outcome {
            Err(error) if !self.is_done(table, &after, &step) => Err(self.ddl_failure(error)),
            _ => Ok(after),
        }
    }

    /// Commits a write to this source's rows, and how many steps are done with it.
    async fn commit_write(
        &mut self,
        write: Result<Write>,
        steps_done: usize,
    ) -> Result<(), BatchFailure> {
        let write = write.map_err(|error| self.ddl_failure(error).without_skipping())?;
        self.writer.commit_ddl_write(&self.plan.route, write, Some(steps_done)).await
    }
}
