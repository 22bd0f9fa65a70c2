//! The command `alter-table`, which gives an external writer's staging table other columns.

use std::fmt::Display;

use piste_model::{Error, Result};
use piste_snowflake::OnCastFailure;
use piste_snowflake::sql::list;

use super::columns::ColumnEditor;
use super::{Manager, Outcome};
use crate::definition::Definition;
use crate::deployment::TaskState;
use crate::field::{Field, key_names};
use crate::names::{ObjectKind, ObjectName, SchemaName, parse_name};
use crate::staging::StagingTable;

/// A column that is to get another type.
struct TypeChange<'a> {
    old: &'a Field,
    new: &'a Field,
}

impl Manager<'_> {
    /// Alters a staging table and its merge objects to a definition. It refuses another key, and a
    /// type that would change a value.
    pub async fn alter_table(
        &mut self,
        source: &SchemaName,
        table: &str,
        mut definition: Definition,
    ) -> Result<Outcome> {
        let name = source.object(&parse_name("table", table)?);
        let fields = self.catalog.require_fields(&name).await?;
        let present = self.registry.plan_deployment(&name, fields)?.staging;
        self.keep_unstated_parts(&mut definition, &present)?;
        let new = self.plan_from_definition(&name, definition)?;
        check_may_alter(&present, &new.staging)?;
        self.check_values_fit(&name, &type_changes(&present, &new.staging)).await?;

        let old = self.merge_before_change(source, table).await?;
        self.set_task_state(&old, TaskState::Suspended).await?;
        self.alter_staging_columns(&present, &new.staging).await?;
        self.deploy(&new).await?;
        Error::all(self.outdated_view_problem(&name))?;
        Ok(Outcome::new("Altered", [name]))
    }

    /// Adds to a definition what stays as it is: the metadata columns that it leaves out, and the
    /// collations.
    fn keep_unstated_parts(
        &self,
        definition: &mut Definition,
        present: &StagingTable,
    ) -> Result<()> {
        for missing in self.missing_metadata_columns(&present.name.parent, &definition.fields)? {
            if let Some(field) = present.field(&missing.field.name) {
                definition.fields.push(field.clone());
            }
        }
        for field in &mut definition.fields {
            field.collation = present.field(&field.name).and_then(|old| old.collation.clone());
        }
        Ok(())
    }

    /// Fails unless the new types hold every value in the merge table and in the staging table.
    async fn check_values_fit(
        &self,
        staging: &ObjectName,
        changes: &[TypeChange<'_>],
    ) -> Result<()> {
        let mut tables = Vec::new();
        if let Some(deployment) = self.registry.deployment(staging) {
            tables.push(deployment.object(ObjectKind::Table));
        }
        tables.push(staging.clone());
        for change in changes {
            for table in &tables {
                if !self.values_survive_cast(table, change).await? {
                    let Field { name, data_type, .. } = change.new;
                    let problem =
                        format!("has values in field {name} that {data_type} cannot hold");
                    return Err(refused(staging, problem));
                }
            }
        }
        Ok(())
    }

    /// Whether each of a column's values is the same after a cast to the new type and back.
    async fn values_survive_cast(
        &self,
        table: &ObjectName,
        change: &TypeChange<'_>,
    ) -> Result<bool> {
        let column = change.new.sql();
        let round_trip = format!("{column}::{}::{}", change.new.data_type, change.old.data_type);
        let count_changed =
            format!("COUNT(*) FROM {} WHERE {round_trip} IS DISTINCT FROM {column}", table.sql());
        match self.connection.select_value(&count_changed).await {
            Ok(count) => Ok(count.as_deref() == Some("0")),
            Err(error) if error.is_transient() => Err(error),
            // A value that cannot be cast at all fails the query.
            Err(_) => Ok(false),
        }
    }

    async fn alter_staging_columns(
        &self,
        present: &StagingTable,
        new: &StagingTable,
    ) -> Result<()> {
        let table = new.name.sql();
        // A change of type may need to drop the column, which Snowflake refuses for one of a key.
        let retypes_key = type_changes(present, new).iter().any(|change| change.new.is_key);
        if retypes_key {
            self.connection.execute(&format!("ALTER TABLE {table} DROP PRIMARY KEY")).await?;
        }
        let editor = ColumnEditor::new(self.connection, &new.name, present.fields.clone());
        editor.change_to(&new.fields, OnCastFailure::Fail).await?;
        if retypes_key {
            let key = list(key_names(&new.fields));
            self.connection
                .execute(&format!("ALTER TABLE {table} ADD PRIMARY KEY ({key})"))
                .await?;
        }
        Ok(())
    }
}

/// Fails if the table is an apply's, or if its key would change.
fn check_may_alter(present: &StagingTable, new: &StagingTable) -> Result<()> {
    if present.is_written_by_apply() {
        let problem = "is filled by an apply, and takes its columns from the source";
        return Err(refused(&present.name, problem));
    }
    let key = key_names(&present.fields);
    if key != key_names(&new.fields) {
        let problem = format!("is merged by the key {}, which cannot change", list(key));
        return Err(refused(&present.name, problem));
    }
    Ok(())
}

fn type_changes<'a>(present: &'a StagingTable, wanted: &'a StagingTable) -> Vec<TypeChange<'a>> {
    let mut changes = Vec::new();
    for new in &wanted.fields {
        if let Some(old) = present.field(&new.name)
            && old.data_type != new.data_type
        {
            changes.push(TypeChange { old, new });
        }
    }
    changes
}

fn refused(table: &ObjectName, problem: impl Display) -> Error {
    Error::usage(format!("{table} {problem}. Nothing was changed"))
}
