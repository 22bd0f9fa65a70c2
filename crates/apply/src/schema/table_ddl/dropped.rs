//! Tables that the source has dropped, and that stay in the target since they keep their past.

use std::collections::BTreeSet;

use piste_connector::{Alteration, ExistingTable, SchemaEditor, Target};
use piste_model::{TableName, TableState, WriteMode};

use super::TableDdl;
use crate::bindings::column_of;
use crate::failure::BatchFailure;
use crate::schema::alterations::name_aside;
use crate::schema::plan::TablePlan;

impl<T: Target> TableDdl<'_, '_, T> {
    /// Marks the rows of a table that keeps its past as gone, in place of its drop.
    pub(super) async fn retire_dropped_table(&mut self) -> Result<(), BatchFailure> {
        let TablePlan { route, definition, first_name, .. } = self.plan;
        let is_due = definition.is_none()
            && route.mode.keeps_past()
            && first_name.is_some()
            && self.steps_done().is_none();
        if is_due && let Some(existing) = self.describe(&route.table.name).await? {
            // It may have got its mode while it waited for a reload, which was to add the columns.
            if *self.state == TableState::AwaitingReload {
                let existing = self.add_missing_columns(existing).await?;
                self.add_meta_columns(existing, self.moment_before).await?;
            }
            let outcome = self.writer.commit_removal(route, self.moment).await;
            outcome.map_err(BatchFailure::without_skipping)?;
        }
        Ok(())
    }

    /// Gives the dropped table that has this one's name another name, if there is such a table.
    pub(super) async fn move_dropped_table_aside(&mut self) -> Result<(), BatchFailure> {
        let table = &self.plan.route.table;
        if self.follows_dropped_table
            && let Some(existing) = self.describe(&table.name).await?
        {
            let aside = name_aside(&table.name.table, table.id, self.moment.seq);
            let rename = Alteration::Rename(TableName::new(&table.name.schema, aside));
            tracing::info!("changing the dropped {}: {}", table.name, rename.describe(table));
            let outcome = self.schema().await?.alter(table, &existing, &rename).await;
            outcome.map_err(|error| self.ddl_failure(error).without_skipping())?;
        }
        Ok(())
    }

    /// Whether this table can go on in a dropped one: with its mode, its key and its columns' types.
    pub(super) fn can_go_on_in(&self, existing: &ExistingTable) -> bool {
        let dialect = self.writer.preparer().dialect();
        let table = &self.plan.route.table;
        let found = |index: usize| column_of(dialect, existing, &table.columns[index].name);
        let marker = table.write_mode.marker().and_then(|marker| table.meta_column(marker));
        let key = table.declared_key().iter().map(|&index| found(index).map(|column| &column.name));
        let has_same_key = key.collect::<BTreeSet<_>>() == existing.key.iter().map(Some).collect();
        marker.and_then(found).is_some()
            && (has_same_key || table.write_mode == WriteMode::Changelog)
            && self.check_common_columns(existing).is_ok()
    }
}
