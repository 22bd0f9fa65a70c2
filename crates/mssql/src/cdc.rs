//! The names that piste gives its capture instances, and the server's settings that bear on CDC.
//!
//! A capture instance is SQL Server's unit of CDC: one change table for one source table.

use piste_model::{Result, TableName};

use crate::connection::Connection;
use crate::sql;

/// Starts the name of every capture instance that piste creates.
pub(crate) const OWN_INSTANCE_PREFIX: &str = "piste_";
/// The capture instance of `piste.marks`, the table of watermarks.
pub(crate) const WATERMARK_INSTANCE: &str = "piste_marks";

/// The statement that drops a capture instance.
pub(crate) fn disable_sql(table: &TableName, instance: &str) -> String {
    let [schema, table, instance] = [&table.schema, &table.table, instance].map(sql::literal);
    format!(
        "EXEC sys.sp_cdc_disable_table @source_schema = {schema}, @source_name = {table}, \
         @capture_instance = {instance};"
    )
}

pub(crate) async fn is_azure_sql_database(connection: &mut Connection) -> Result<bool> {
    const AZURE_SQL_DATABASE: i32 = 5;
    let sql = "SELECT CAST(SERVERPROPERTY('EngineEdition') AS int)";
    let edition: i32 = connection.row(sql, &[]).await?.get(0)?;
    Ok(edition == AZURE_SQL_DATABASE)
}

/// The largest value that the application may write to a table with CDC, if there is a limit.
pub(crate) async fn value_size_limit(connection: &mut Connection) -> Result<Option<i32>> {
    let sql = "SELECT CAST(value_in_use AS int) FROM sys.configurations \
               WHERE name = N'max text repl size (B)'";
    let rows = connection.rows_unless_refused(sql).await?;
    let Some(row) = rows.first() else { return Ok(None) };
    let bytes: i32 = row.get(0)?;
    let is_unlimited = bytes < 0 || bytes == i32::MAX;
    Ok(if is_unlimited { None } else { Some(bytes) })
}
