//! The commands that create, copy, empty and drop staging tables.

use piste_model::{Error, Result};
use piste_snowflake::sql::{list, literal};

use super::{Manager, Outcome, Reclaim};
use crate::completeness::Completeness;
use crate::definition::Definition;
use crate::deployment::{Deployment, TaskState};
use crate::field::{Field, TIMESTAMP_TYPE, find_field, key_names};
use crate::names::{ObjectKind, ObjectName, SchemaName, parse_name, parse_names};
use crate::staging::MetadataColumns;

/// The timestamp for copied rows that have none. Any change is newer.
const EARLIEST_TIMESTAMP: &str = "'1970-01-01 00:00:00'::TIMESTAMP_NTZ(9)";

/// A metadata column that piste adds to a table that lacks it.
pub(super) struct MissingColumn {
    pub(super) field: Field,
    /// SQL for its value in the rows that are copied from another table.
    value_in_copies: String,
}

impl Manager<'_> {
    /// Creates an empty staging table for an external writer, and its merge objects.
    pub async fn create_table(
        &mut self,
        source: &SchemaName,
        table: &str,
        definition: Definition,
    ) -> Result<Outcome> {
        let table = source.object(&parse_name("table", table)?);
        let deployment = self.plan_from_definition(&table, definition)?;
        self.create_staging_table(&deployment).await?;
        self.deploy(&deployment).await?;
        Ok(Outcome::new("Created", [table]))
    }

    /// Copies a table into a source as a staging table, and deploys for it. `key` names the key's
    /// columns, or is empty for the key that the table declares.
    pub async fn copy_table(
        &mut self,
        from: &SchemaName,
        table: &str,
        to: &SchemaName,
        key: &[String],
    ) -> Result<Outcome> {
        let name = parse_name("table", table)?;
        let original = from.object(&name);
        let copy = to.object(&name);
        let mut fields = self.catalog.require_fields(&original).await?;
        if !key.is_empty() {
            replace_key(&mut fields, &parse_names("key", key)?, &original)?;
        }
        if key_names(&fields).is_empty() {
            return Err(Error::config(format!(
                "{original} has no key to merge by. Name its columns with --key"
            )));
        }

        let mut values: Vec<_> = fields.iter().map(Field::sql).collect();
        for missing in self.missing_metadata_columns(to, &fields)? {
            values.push(missing.value_in_copies);
        }
        let insert =
            format!("INSERT INTO {} SELECT {} FROM {}", copy.sql(), list(values), original.sql());
        let definition = Definition { fields, cluster_key: Vec::new() };
        let deployment = self.plan_from_definition(&copy, definition)?;

        self.create_staging_table(&deployment).await?;
        if let Err(error) = self.connection.execute(&insert).await {
            // A failed copy leaves nothing behind.
            self.connection.execute(&format!("DROP TABLE {}", copy.sql())).await?;
            return Err(error);
        }
        self.deploy(&deployment).await?;
        Ok(Outcome::new("Copied to", [copy]))
    }

    /// Merges, turns the merge table into a backup, and drops the staging table and its objects.
    pub async fn drop_table(&mut self, source: &SchemaName, table: &str) -> Result<Outcome> {
        let deployment = self.merge_before_change(source, table).await?;
        self.allow_dropping_policies();
        let backup = self.retire(&deployment, Reclaim::Never).await?;
        self.connection.execute(&format!("DROP TABLE {}", deployment.table().sql())).await?;
        Ok(Outcome::new("Dropped. The backup is", backup))
    }

    /// Merges, backs up the merge table, and empties it and the staging table. A table that an
    /// apply fills then needs a reload, since its source still has the rows.
    pub async fn truncate_table(&mut self, source: &SchemaName, table: &str) -> Result<Outcome> {
        let deployment = self.merge_before_change(source, table).await?;
        self.set_task_state(&deployment, TaskState::Suspended).await?;
        let backup = self.back_up(&deployment).await?;
        let is_written_by_apply = deployment.staging.is_written_by_apply();
        if is_written_by_apply {
            self.note_missing_rows(&deployment).await?;
        }
        for table in [deployment.table(), &deployment.object(ObjectKind::Table)] {
            self.connection.execute(&format!("TRUNCATE TABLE {}", table.sql())).await?;
        }
        if !is_written_by_apply {
            self.set_completeness(deployment.table(), Completeness::Complete).await?;
        }
        // An append-only stream would keep the rows that have arrived since the merge.
        self.recreate_stream(&deployment).await?;
        self.catch_up_stream(&deployment).await?;
        self.restore_task_state(&deployment).await?;
        Ok(Outcome::new("Truncated. The backup is", [backup]))
    }

    /// The metadata columns that a source's settings name and that are not among `fields`.
    pub(super) fn missing_metadata_columns(
        &self,
        source: &SchemaName,
        fields: &[Field],
    ) -> Result<Vec<MissingColumn>> {
        let metadata = MetadataColumns::of_external_writer(&self.registry.source(source)?.settings);
        let Some(insert_flag) = metadata.write_flags.first() else {
            return Err(Error::internal(format!("the settings of {source} have no insert_flag")));
        };
        let mut columns = vec![
            MissingColumn {
                field: Field::new(&metadata.order, TIMESTAMP_TYPE),
                value_in_copies: EARLIEST_TIMESTAMP.to_owned(),
            },
            MissingColumn {
                field: Field::new(&metadata.flag, "VARCHAR(255)"),
                value_in_copies: literal(insert_flag),
            },
        ];
        columns.retain(|column| find_field(fields, &column.field.name).is_none());
        Ok(columns)
    }

    /// The deployment for a table with this definition, and with the metadata columns added.
    pub(super) fn plan_from_definition(
        &self,
        table: &ObjectName,
        definition: Definition,
    ) -> Result<Deployment> {
        let mut fields = definition.fields;
        for missing in self.missing_metadata_columns(&table.parent, &fields)? {
            fields.push(missing.field);
        }
        let mut deployment = self.registry.plan_deployment(table, fields)?;
        deployment.cluster_key = definition.cluster_key;
        if !deployment.cluster_key.is_empty() && !deployment.settings.cluster_delete {
            tracing::warn!(
                "the cluster key of {table} has no effect until preview_cluster_delete and \
                 cluster_delete are on, and it is deployed"
            );
        }
        Ok(deployment)
    }

    /// Creates the staging table alone, once it is clear that its objects' names are free too.
    async fn create_staging_table(&mut self, deployment: &Deployment) -> Result<()> {
        let table = deployment.table();
        if self.catalog.find(ObjectKind::Table, table).await?.is_some() {
            return Err(Error::config(format!(
                "{table} exists already. Change it with alter-table"
            )));
        }
        self.check_names_are_free(deployment).await?;
        // An earlier table of this name may have vanished since the controller last looked.
        if let Some(vanished) = self.registry.deployment(table).cloned() {
            self.retire(&vanished, Reclaim::IfRenamed).await?;
        }
        let fields = &deployment.staging.fields;
        let columns = list(fields.iter().map(Field::declaration));
        let key = list(fields.iter().filter(|field| field.is_key).map(Field::sql));
        let create = format!("CREATE TABLE {} ({columns}, PRIMARY KEY ({key}))", table.sql());
        self.connection.execute(&create).await?;

        // The table has its Time Travel from the schema, the database or the account.
        self.catalog.invalidate(ObjectKind::Table, &table.parent);
        if let Err(error) = self.check_retention(deployment).await {
            self.drop_object(ObjectKind::Table, table).await?;
            return Err(error);
        }
        Ok(())
    }
}

/// Makes these columns of a table its key, in place of the one that it declares.
fn replace_key(fields: &mut [Field], key: &[String], table: &ObjectName) -> Result<()> {
    if let Some(unknown) = key.iter().find(|name| find_field(fields, name).is_none()) {
        return Err(Error::usage(format!("--key: {table} has no column {unknown}")));
    }
    for field in fields {
        field.is_key = key.contains(&field.name);
    }
    Ok(())
}
