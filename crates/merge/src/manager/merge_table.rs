//! Creates a merge table, or brings an existing one in line with a new deployment.

use piste_model::Result;
use piste_snowflake::OnCastFailure;
use piste_snowflake::sql::list;

use super::Manager;
use super::columns::{ColumnEditor, would_drop_column};
use crate::catalog::ListedObject;
use crate::deployment::Deployment;
use crate::field::{Field, TIMESTAMP_TYPE};
use crate::names::ObjectKind;
use crate::query::{INSERTED_AT, MergeQuery, UPDATED_AT};
use crate::settings::DeleteType;

impl Manager<'_> {
    /// Gives the merge table the name, columns and label that `new` asks for. It is backed up
    /// first if that would lose a column or soft-deleted rows.
    pub(super) async fn deploy_merge_table(
        &mut self,
        old: Option<&Deployment>,
        new: &Deployment,
    ) -> Result<()> {
        let table = new.object(ObjectKind::Table);
        let label = self.label_for(new.table());
        let wanted = merge_table_fields(new);
        let had_soft_deletes = old.is_some_and(|old| old.settings.delete_type == DeleteType::Soft);
        let ends_soft_deletes = had_soft_deletes && new.settings.delete_type == DeleteType::Hard;

        if let Some(present) = self.find_or_reclaim_merge_table(old, new).await? {
            if ends_soft_deletes || would_drop_column(&present, &wanted) {
                self.back_up(new).await?;
            }
            // An apply reloads a table whose values a new type cannot hold.
            let on_cast_failure = if new.staging.is_written_by_apply() {
                OnCastFailure::LeaveNull
            } else {
                OnCastFailure::Fail
            };
            let editor = ColumnEditor::new(self.connection, &table, present);
            editor.change_to(&wanted, on_cast_failure).await?;
            self.connection.execute(&label.set_on(ObjectKind::Table, &table)).await?;
        } else {
            let columns = list(wanted.iter().map(Field::declaration));
            let create =
                format!("CREATE TABLE {} ({columns}) COMMENT = {}", table.sql(), label.literal());
            self.connection.execute(&create).await?;
        }
        if ends_soft_deletes {
            let is_live = MergeQuery::new(new)?.is_live_row();
            let delete = format!("DELETE FROM {} WHERE NOT ({is_live})", table.sql());
            self.connection.execute(&delete).await?;
        }
        self.catalog.insert(ObjectKind::Table, &table, ListedObject::with_label(label)).await
    }

    /// Returns the columns of the existing merge table, if there is one. If it still has the name
    /// from `old`, or became a backup when its staging table was renamed, it gets its new name.
    async fn find_or_reclaim_merge_table(
        &mut self,
        old: Option<&Deployment>,
        new: &Deployment,
    ) -> Result<Option<Vec<Field>>> {
        let source = self.registry.source_mut(&new.table().parent)?;
        let backup = match new.staging.token() {
            Some(token) => source.reclaimable_backups.remove(&token),
            None => None,
        };
        let table = new.object(ObjectKind::Table);
        if let Some(fields) = self.catalog.fields(&table).await? {
            return Ok(Some(fields));
        }

        let old_table = old.map(|old| old.object(ObjectKind::Table));
        let Some(former_table) = old_table.or(backup) else { return Ok(None) };
        let Some(fields) = self.catalog.fields(&former_table).await? else { return Ok(None) };
        let label = self.label_for(new.table());
        self.connection.execute(&label.set_on(ObjectKind::Table, &former_table)).await?;
        self.rename_table(&former_table, &table).await?;
        Ok(Some(fields))
    }
}

/// The columns that a deployment's merge table is to have.
fn merge_table_fields(deployment: &Deployment) -> Vec<Field> {
    let mut fields = deployment.staging.merged_fields();
    if deployment.has_timestamps {
        fields.push(Field::new(INSERTED_AT, TIMESTAMP_TYPE));
        fields.push(Field::new(UPDATED_AT, TIMESTAMP_TYPE));
    }
    fields
}
