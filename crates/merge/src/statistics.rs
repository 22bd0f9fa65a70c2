//! The table `PISTE.MERGE_STATISTICS`, to which each merge adds a row.

use piste_model::Result;
use piste_snowflake::sql::{list, literal};
use piste_snowflake::{OWN_SCHEMA, Row, SnowflakeSession, parse_identifier};
use serde::Serialize;

use crate::names::{ObjectName, SchemaName, parse_names};

/// The table's columns, in the order in which a merge's script fills them.
pub(crate) const COLUMNS: &str = "DATABASE_NAME VARCHAR, SCHEMA_NAME VARCHAR, TABLE_NAME VARCHAR, \
    STARTED_AT TIMESTAMP_NTZ(6), DURATION_MS NUMBER(18,0), TRIGGERED_BY VARCHAR, \
    ROWS_INSERTED NUMBER(18,0), ROWS_UPDATED NUMBER(18,0), ROWS_DELETED NUMBER(18,0), \
    ROWS_REJECTED NUMBER(18,0)";

/// The table's name, given the process's `dbname`.
pub(crate) fn table_name(dbname: &str) -> ObjectName {
    let schema = SchemaName { database: parse_identifier(dbname), schema: OWN_SCHEMA.to_owned() };
    schema.object("MERGE_STATISTICS")
}

/// A condition that a row is about a table of this source.
pub(crate) fn is_of_source(source: &SchemaName) -> String {
    let database = literal(&source.database);
    let schema = literal(&source.schema);
    format!("DATABASE_NAME = {database} AND SCHEMA_NAME = {schema}")
}

/// SQL that gives a timestamp as text, to the second.
pub(crate) fn time_as_text(timestamp: &str) -> String {
    format!("TO_CHAR({timestamp}, 'YYYY-MM-DD HH24:MI:SS')")
}

/// What one merge did, as the command `stats` prints it.
#[derive(Debug, Serialize)]
pub(crate) struct MergeStatistics {
    pub(crate) table: String,
    /// In UTC.
    pub(crate) started_at: String,
    pub(crate) duration_ms: u64,
    pub(crate) trigger: String,
    pub(crate) inserted: u64,
    pub(crate) updated: u64,
    pub(crate) deleted: u64,
    pub(crate) rejected: u64,
}

impl MergeStatistics {
    fn from_row(row: Row<'_>) -> Result<Self> {
        Ok(Self {
            table: row.text("NAME")?.to_owned(),
            started_at: row.text("BEGAN")?.to_owned(),
            duration_ms: row.number("DURATION_MS")?,
            trigger: row.text("TRIGGERED_BY")?.to_owned(),
            inserted: row.number("ROWS_INSERTED")?,
            updated: row.number("ROWS_UPDATED")?,
            deleted: row.number("ROWS_DELETED")?,
            rejected: row.number("ROWS_REJECTED")?,
        })
    }
}

/// Reads the latest merges, newest first: of all sources, of one, or of some of its tables.
pub(crate) async fn read(
    session: &SnowflakeSession,
    statistics_table: &str,
    source: Option<&SchemaName>,
    typed_tables: &[String],
    limit: usize,
) -> Result<Vec<MergeStatistics>> {
    let mut condition = source.map_or("TRUE".to_owned(), is_of_source);
    let tables = parse_names("table", typed_tables)?;
    if !tables.is_empty() {
        let names = list(tables.iter().map(|table| literal(table)));
        condition += &format!(" AND TABLE_NAME IN ({names})");
    }
    let started_at = time_as_text("STARTED_AT");
    let select = format!(
        "SELECT DATABASE_NAME || '.' || SCHEMA_NAME || '.' || TABLE_NAME AS NAME, \
         {started_at} AS BEGAN, DURATION_MS, TRIGGERED_BY, \
         ROWS_INSERTED, ROWS_UPDATED, ROWS_DELETED, ROWS_REJECTED \
         FROM {statistics_table} WHERE {condition} ORDER BY STARTED_AT DESC LIMIT {limit}"
    );
    // The table is missing until the first deployment.
    let Some(result) = session.query_if_exists(&select).await? else { return Ok(Vec::new()) };
    result.rows().map(MergeStatistics::from_row).collect()
}
