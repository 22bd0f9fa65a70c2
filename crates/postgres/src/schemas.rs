//! Creates a target's schemas, or gives the SQL with which a DBA does.

use piste_home::Host;
use piste_model::Result;

use crate::client::Client;
use crate::sql;

pub(crate) const MAY_CREATE_SQL: &str =
    "SELECT has_database_privilege(current_database(), 'CREATE')";

fn create_sql(schema: &str) -> String {
    format!("CREATE SCHEMA IF NOT EXISTS {};", sql::name(schema))
}

/// Says whether the schema was missing.
pub(crate) async fn create_if_missing(client: &mut Client, schema: &str) -> Result<bool> {
    let exists = format!(
        "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = {})",
        sql::literal(schema)
    );
    if client.is_true(&exists).await? {
        return Ok(false);
    }
    match client.run(&create_sql(schema)).await {
        // Another apply may have been quicker.
        Err(error) if error.is_transient() || !client.is_true(&exists).await? => {
            Err(error.advice(format!("Run {}", schema_script(&client.host, schema).join(" "))))
        }
        _ => Ok(true),
    }
}

/// The SQL that creates a schema, and lets the login create tables in it.
pub fn schema_script(host: &Host, schema: &str) -> Vec<String> {
    let grant = format!(
        "GRANT USAGE, CREATE ON SCHEMA {} TO {};",
        sql::name(schema),
        sql::name(&host.user)
    );
    vec![create_sql(schema), grant]
}
