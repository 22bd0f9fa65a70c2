//! Creates a target's schemas, or gives the SQL with which a DBA does.

use piste_model::Result;

use crate::connection::Connection;
use crate::sql;

/// What an apply needs on each schema that it writes.
pub(crate) const PRIVILEGES: [&str; 5] = ["SELECT", "INSERT", "UPDATE", "DELETE", "ALTER"];

/// CREATE SCHEMA has to be the first statement of its batch.
fn create_sql(schema: &str) -> String {
    let create = sql::literal(&format!("CREATE SCHEMA {}", sql::name(schema)));
    format!("IF SCHEMA_ID({}) IS NULL EXEC ({create});", sql::literal(schema))
}

pub(crate) async fn exists(connection: &mut Connection, schema: &str) -> Result<bool> {
    connection.finds_id("SELECT SCHEMA_ID(@P1)", &[&schema]).await
}

pub(crate) async fn may_create(connection: &mut Connection) -> Result<bool> {
    let database = sql::name(&connection.database);
    let sql = "SELECT HAS_PERMS_BY_NAME(@P1, N'DATABASE', N'CREATE SCHEMA')";
    Ok(connection.row(sql, &[&database]).await?.optional::<i32>(0)? == Some(1))
}

/// Says whether the schema was missing.
pub(crate) async fn create_if_missing(connection: &mut Connection, schema: &str) -> Result<bool> {
    if exists(connection, schema).await? {
        return Ok(false);
    }
    match connection.batch(&create_sql(schema)).await {
        // Another apply may have been quicker.
        Err(error) if error.is_transient() || !exists(connection, schema).await? => {
            Err(error.advice(format!("Run {}", remedy(&connection.user, schema))))
        }
        _ => Ok(true),
    }
}

/// The SQL that creates a schema, and lets the user write and alter its tables.
pub fn schema_script(user: &str, schema: &str) -> Vec<String> {
    let privileges = sql::list(PRIVILEGES);
    let grant =
        format!("GRANT {privileges} ON SCHEMA::{} TO {};", sql::name(schema), sql::name(user));
    vec![create_sql(schema), grant]
}

/// The same on one line, for a message.
pub(crate) fn remedy(user: &str, schema: &str) -> String {
    schema_script(user, schema).join(" ")
}
