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
