//! Takes the self-test's rows out of the tables that all processes of a target share.

use piste_model::Result;
use piste_snowflake::OWN_SCHEMA;

use crate::context::Context;
use crate::preflight::ServerState;
use crate::schemas::in_session;
use crate::temporary_home::PROCESS_ID;

/// The table in Snowflake to which every merge adds a row.
const STATISTICS_TABLE: &str = "MERGE_STATISTICS";

/// Deletes what the applies have logged about the scratch tables.
pub(crate) fn delete_exceptions(context: &Context) -> Result<()> {
    let database = context.database()?;
    let scratch_tables = database.quote_text(&format!("{}%", context.schema()));
    let delete = format!(
        "DELETE FROM piste.exceptions WHERE apply_id = {PROCESS_ID} AND table_name LIKE {scratch_tables}"
    );
    let outcome = in_session(database, async |session| session.query(&delete).await.map(drop));
    outcome.map_err(|error| error.advice(format!("Have the table's owner run {delete};")))
}

/// A query that gives a row if the table of statistics exists.
pub(crate) fn show_statistics_sql() -> String {
    format!("SHOW TABLES LIKE '{STATISTICS_TABLE}' IN SCHEMA {OWN_SCHEMA}")
}

/// Deletes this run's merges. It drops the table if that is new, and has no others.
pub(crate) fn restore_statistics(context: &Context, before: &ServerState) -> Result<()> {
    let database = context.database()?;
    let table = format!("{OWN_SCHEMA}.{STATISTICS_TABLE}");
    let schema = database.quote_text(&context.staging_schema().to_uppercase());
    let outcome = in_session(database, async |session| {
        if session.query(&show_statistics_sql()).await?.is_empty() {
            return Ok(());
        }
        // A role that has not been able to add a row need not be able to delete one.
        let own_rows = format!("FROM {table} WHERE SCHEMA_NAME = {schema}");
        if !session.query(&format!("SELECT SCHEMA_NAME {own_rows}")).await?.is_empty() {
            session.query(&format!("DELETE {own_rows}")).await?;
        }
        let any_row = format!("SELECT SCHEMA_NAME FROM {table} LIMIT 1");
        if !before.has_merge_statistics && session.query(&any_row).await?.is_empty() {
            session.query(&format!("DROP TABLE {table}")).await?;
        }
        Ok(())
    });
    outcome.map_err(|error| error.context(format!("{table} may still have rows for {schema}")))
}
