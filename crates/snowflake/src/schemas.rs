//! Creates a target's schemas, or gives the SQL with which an administrator does.

use piste_home::Snowflake;
use piste_model::{Error, Result};

use crate::client::SnowflakeSession;
use crate::names::{own_schema, quote_setting};
use crate::setup::ROLE_PLACEHOLDER;
use crate::sql::identifier;

/// `schema` is quoted, and has its database.
fn create_sql(schema: &str) -> String {
    format!("CREATE SCHEMA IF NOT EXISTS {schema}")
}

fn script(schema: &str, role: &str) -> Vec<String> {
    let grant = format!("GRANT USAGE, CREATE TABLE ON SCHEMA {schema} TO ROLE {role};");
    vec![format!("{};", create_sql(schema)), grant]
}

fn full_name(settings: &Snowflake, schema: &str) -> String {
    format!("{}.{}", quote_setting(&settings.database), identifier(schema))
}

async fn is_visible(session: &SnowflakeSession, schema: &str) -> Result<bool> {
    Ok(session.query_if_exists(&format!("DESCRIBE SCHEMA {schema}")).await?.is_some())
}

/// Says whether the schema was missing.
pub(crate) async fn create_if_missing(session: &SnowflakeSession, schema: &str) -> Result<bool> {
    if is_visible(session, schema).await? {
        return Ok(false);
    }
    let advice = format!("Run {}", script(schema, ROLE_PLACEHOLDER).join(" "));
    session.execute(&create_sql(schema)).await.map_err(|error| error.config_advice(advice))?;
    Ok(true)
}

/// The SQL that creates a schema, and lets the role create tables in it.
pub fn schema_script(settings: &Snowflake, schema: &str) -> Vec<String> {
    let role = settings.role.as_deref().map_or(ROLE_PLACEHOLDER.to_owned(), quote_setting);
    script(&full_name(settings, schema), &role)
}

/// A problem for each schema that the role can neither use nor create. piste's own must exist.
pub(crate) async fn check(
    session: &SnowflakeSession,
    settings: &Snowflake,
    schemas: &[&str],
) -> Result<Vec<Error>> {
    let mut problems = Vec::new();
    for schema in schemas {
        let name = full_name(settings, schema);
        if !is_visible(session, &name).await? {
            let problem = format!("SCHEMA {name} does not exist, or this role may not use it");
            let advice = format!("Run {}", schema_script(settings, schema).join(" "));
            problems.push(Error::config(problem).advice(advice));
        }
    }
    if !problems.is_empty() && may_create(session, &settings.database).await? {
        problems.clear();
    }
    Ok(problems)
}

/// Tries the privilege on a schema that exists, which changes nothing. SHOW GRANTS would miss one
/// that the role has through another.
async fn may_create(session: &SnowflakeSession, database: &str) -> Result<bool> {
    match session.execute(&create_sql(&own_schema(database))).await {
        Err(error) if error.is_transient() => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}
