//! Reads the target's catalogue.

use piste_connector::{ExistingTable, SchemaEditor};
use piste_model::{Result, TableName};

/// The target's table of this name, if there is one.
pub(super) async fn describe_table(
    schema: &(impl SchemaEditor + Sync),
    name: &TableName,
) -> Result<Option<ExistingTable>> {
    Ok(schema.describe(&[name]).await?.pop().flatten())
}

/// Creates the schema of this table, if it is missing.
pub(crate) async fn create_schema_of(
    schema: &(impl SchemaEditor + Sync),
    table: &TableName,
) -> Result<()> {
    if schema.create_schema_of(table).await? {
        tracing::info!("created the schema of {table}");
    }
    Ok(())
}
