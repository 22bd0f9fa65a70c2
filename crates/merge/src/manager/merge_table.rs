//! Creates a merge table, or brings an existing one in line with a new deployment.

use piste_model::Result;
use piste_snowflake::OnCastFailure;
use piste_snowflake::sql::list;

use super::columns::{ColumnEditor, would_lose_values};
use super::{Manager, Reclaim};
use crate::catalog::ListedObject;
use crate::deployment::Deployment;
use crate::field::{Field, TIMESTAMP_TYPE};
use crate::label::Label;
use crate::names::ObjectKind;
use crate::query::{INSERTED_AT, MergeQuery, UPDATED_AT};
use crate::rules::MergeRules;
use crate::settings::DeleteType;
use crate::staging::token_of;

/// A merge table as it is found in Snowflake.
struct PresentTable {
    fields: Vec<Field>,
    /// Those under which its rows were merged. `None` if they are not known.
    rules: Option<MergeRules>,
}

impl PresentTable {
    /// Whether its rows are those of this deployment's staging table, merged by the same key.
    fn can_serve(&self, deployment: &Deployment) -> bool {
        let key = deployment.staging.key_identity();
        let has_same_key = self.rules.as_ref().is_none_or(|rules| rules.key == key);
        has_same_key && token_of(&self.fields) == deployment.staging.token()
    }
}

impl Manager<'_> {
    /// Gives the merge table the name, columns and label that `new` asks for. It is backed up
    /// first if that, or the merges that follow, could lose a row or a value.
    pub(super) async fn deploy_merge_table(
        &mut self,
        old: Option<&Deployment>,
        new: &Deployment,
    ) -> Result<()> {
        let table = new.object(ObjectKind::Table);
        let label = Label { rules: Some(MergeRules::of(new)), ..self.label_for(new.table()) };
        match self.find_or_reclaim_merge_table(old, new).await? {
            Some(present) if old.is_some() || present.can_serve(new) => {
                self.alter_merge_table(present, new).await?;
                // The label comes last: until it is set, the next attempt repeats what is left.
                self.connection.execute(&label.set_on(ObjectKind::Table, &table)).await?;
            }
            Some(_) => {
                self.turn_into_backup(new, Reclaim::Never).await?;
                self.create_merge_table(new, &label).await?;
            }
            None => self.create_merge_table(new, &label).await?,
        }
        self.catalog.insert(ObjectKind::Table, &table, ListedObject::with_label(label)).await
    }

    async fn create_merge_table(&mut self, deployment: &Deployment, label: &Label) -> Result<()> {
        self.note_new_merge_table(deployment).await?;
        let table = deployment.object(ObjectKind::Table).sql();
        let columns = list(merge_table_fields(deployment).iter().map(Field::declaration));
        let create = format!("CREATE TABLE {table} ({columns}) COMMENT = {}", label.literal());
        self.connection.execute(&create).await
    }

    async fn alter_merge_table(&mut self, present: PresentTable, new: &Deployment) -> Result<()> {
        let table = new.object(ObjectKind::Table);
        let wanted = merge_table_fields(new);
        let rules = MergeRules::of(new);
        let rules_remove_rows =
            present.rules.as_ref().is_none_or(|earlier| rules.may_remove_rows_of(earlier));
        let may_lose_rows = rules_remove_rows && self.has_rows(&table).await?;
        let may_have_deleted_rows =
            present.rules.is_none_or(|earlier| earlier.delete_type == DeleteType::Soft);

        if may_lose_rows || would_lose_values(&present.fields, &wanted) {
            self.back_up(new).await?;
        }
        // An apply reloads a table whose values a new type cannot hold.
        let on_cast_failure = if new.staging.is_written_by_apply() {
            OnCastFailure::LeaveNull
        } else {
            OnCastFailure::Fail
        };
        let editor = ColumnEditor::new(self.connection, &table, present.fields);
        editor.change_to(&wanted, on_cast_failure).await?;

        if may_lose_rows && may_have_deleted_rows && rules.delete_type == DeleteType::Hard {
            let is_live = MergeQuery::new(new)?.is_live_row();
            let delete = format!("DELETE FROM {} WHERE NOT ({is_live})", table.sql());
            let deleted = self.connection.delete(&delete).await?;
            if deleted > 0 {
                tracing::warn!(
                    "delete_type is hard, so {deleted} soft-deleted rows of {table} are now only \
                     in its backup"
                );
            }
        }
        Ok(())
    }

    /// Finds the existing merge table, if there is one. If it still has an earlier name, or became
    /// a backup when its staging table was renamed, it gets its new name.
    async fn find_or_reclaim_merge_table(
        &mut self,
        old: Option<&Deployment>,
        new: &Deployment,
    ) -> Result<Option<PresentTable>> {
        let table = new.object(ObjectKind::Table);
        let token = new.staging.token();
        let source = self.registry.source(&new.table().parent)?;
        let backup =
            token.as_ref().and_then(|token| source.reclaimable_backups.get(token)).cloned();
        let mut names = vec![table.clone()];
        match old {
            Some(old) => names.push(old.object(ObjectKind::Table)),
            None => {
                names.extend(backup);
                names.extend(self.find_strays(new, ObjectKind::Table).await?);
            }
        }

        for name in names {
            let Some(fields) = self.catalog.fields(&name).await? else { continue };
            let listed = self.catalog.find(ObjectKind::Table, &name).await?;
            let labelled_rules = listed.and_then(|listed| listed.label?.rules);
            let rules = labelled_rules.or_else(|| old.map(MergeRules::of));
            if name == table && old.is_none() && token_of(&fields) != token {
                self.set_aside_for_other_table(new, rules).await?;
                continue;
            }
            if name != table {
                let label = Label { rules: rules.clone(), ..self.label_for(new.table()) };
                self.connection.execute(&label.set_on(ObjectKind::Table, &name)).await?;
                self.rename_table(&name, &table).await?;
            }
            return Ok(Some(PresentTable { fields, rules }));
        }
        Ok(None)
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
