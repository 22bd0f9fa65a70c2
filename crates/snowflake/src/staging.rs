//! What a staging table in Snowflake tells the merge controller, which never hears from the apply.
//!
//! Each column's comment is a [`ColumnTag`], which identifies the column for life, so that a rename
//! is not taken for a drop and an add.
//!
//! The table also has a marker column, which is always NULL. It gets a new name before and after
//! any DDL. Each merge refers to it by name, so none runs on columns that it was not built for.

use piste_model::Result;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::client::SnowflakeSession;
use crate::{catalog, sql};

/// How the marker column's name starts while no DDL is under way.
pub const STABLE_MARKER_PREFIX: &str = "PISTE_SHAPE_";
/// How the marker column's name starts while the apply is altering the table.
pub const CHANGING_MARKER_PREFIX: &str = "PISTE_CHANGING_";

/// The comment on a column of a staging table, stored as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnTag {
    /// A random id that the column keeps through renames and changes of type.
    #[serde(rename = "piste_column")]
    pub token: String,
    /// The column's value in the rows from before it was added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fill: Option<String>,
}

impl ColumnTag {
    pub(crate) fn new(fill: Option<&str>) -> Self {
        Self { token: random_token(), fill: fill.map(str::to_owned) }
    }

    /// Reads a column's comment. `None` if an apply did not write it.
    pub fn parse(comment: &str) -> Option<Self> {
        serde_json::from_str(comment).ok()
    }

    /// The tag as the end of a column's definition.
    pub(crate) fn comment_clause(&self) -> String {
        let json = serde_json::json!(self).to_string();
        format!(" COMMENT {}", sql::literal(&json))
    }
}

fn random_token() -> String {
    let (_, low_bits) = Uuid::new_v4().as_u64_pair();
    format!("{low_bits:016X}")
}

/// The definition of the marker column of a new staging table.
pub(crate) fn new_marker_column() -> String {
    format!("{STABLE_MARKER_PREFIX}{} BOOLEAN", random_token())
}

/// Shows the merge controller that DDL is under way, and stops its merges. Safe to repeat.
pub(crate) async fn begin_schema_change(session: &SnowflakeSession, table: &str) -> Result<()> {
    rename_marker(session, table, STABLE_MARKER_PREFIX, CHANGING_MARKER_PREFIX).await
}

/// Shows the merge controller that the table's new columns are complete. Safe to repeat.
pub(crate) async fn finish_schema_change(session: &SnowflakeSession, table: &str) -> Result<()> {
    rename_marker(session, table, CHANGING_MARKER_PREFIX, STABLE_MARKER_PREFIX).await
}

/// Gives the marker column a new name with `new_prefix`, if its name starts with `old_prefix`.
async fn rename_marker(
    session: &SnowflakeSession,
    table: &str,
    old_prefix: &str,
    new_prefix: &str,
) -> Result<()> {
    let Some(described) = catalog::describe_table(session, table).await? else { return Ok(()) };
    let columns = &described.schema.columns;
    let Some(marker) = columns.iter().find(|column| column.name.starts_with(old_prefix)) else {
        return Ok(());
    };
    let old_name = sql::identifier(&marker.name);
    let new_name = format!("{new_prefix}{}", random_token());
    session.execute(&format!("ALTER TABLE {table} RENAME COLUMN {old_name} TO {new_name}")).await
}
