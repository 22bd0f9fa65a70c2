//! What a staging table in Snowflake tells the merge controller, which never hears from the apply.
//!
//! Each column's comment is a [`ColumnTag`], which identifies the column for life, so that a rename
//! is not taken for a drop and an add.
//!
//! The table also has two marker columns with random names, which are always NULL. SQL that names
//! one fails once it is gone, and so never runs on columns that it was not built for.
//!
//! | Marker | Named by | Changes |
//! |---|---|---|
//! | Shape | Each merge | It gets a new name before and after any DDL |
//! | View | The view | It is dropped before DDL that would make the view wrong, and added after |
//!
//! A table of an earlier release has no view marker until its first DDL. The view of a table
//! without one names the shape marker.

use piste_connector::Alteration;
use piste_model::staging::{OLD, UNCHANGED};
use piste_model::{Result, TableDef};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::catalog::{self, DescribedTable};
use crate::client::SnowflakeSession;
use crate::names::ObjectNames;
use crate::sql;
use crate::types::ColumnType;

/// How the shape marker's name starts while no DDL is under way.
pub const STABLE_MARKER_PREFIX: &str = "PISTE_SHAPE_";
/// How the shape marker's name starts while the apply is altering the table.
pub const CHANGING_MARKER_PREFIX: &str = "PISTE_CHANGING_";
/// How the view marker's name starts.
pub const VIEW_MARKER_PREFIX: &str = "PISTE_VIEW_";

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

/// The definitions of the marker columns of a new staging table.
pub(crate) fn new_marker_columns() -> [String; 2] {
    [STABLE_MARKER_PREFIX, VIEW_MARKER_PREFIX].map(new_marker_column)
}

fn new_marker_column(prefix: &str) -> String {
    format!("{prefix}{} BOOLEAN", random_token())
}

/// Runs before each step of DDL. It shows the merge controller that DDL is under way, and stops
/// its merges. It makes the view fail if that would show wrong rows. Safe to repeat.
pub(crate) async fn begin_schema_change(
    session: &SnowflakeSession,
    names: &ObjectNames,
    table: &TableDef,
    step: &Alteration,
) -> Result<()> {
    let target = names.table(&table.name);
    let Some(described) = catalog::describe_table(session, &target).await? else { return Ok(()) };
    let stable_marker = find_marker(&described, STABLE_MARKER_PREFIX);
    // Only before the first step does the table have just the columns that the view knows.
    let is_first_step = stable_marker.is_some();
    let makes_view_wrong = changes_known_column(names, table, &described, step)
        || (is_first_step && needs_new_companion(names, table, &described));
    if makes_view_wrong && let Some(marker) = find_marker(&described, VIEW_MARKER_PREFIX) {
        let marker = sql::identifier(marker);
        session.execute(&format!("ALTER TABLE {target} DROP COLUMN {marker}")).await?;
    }
    match stable_marker {
        Some(marker) => rename_marker(session, &target, marker, CHANGING_MARKER_PREFIX).await,
        None => Ok(()),
    }
}

/// Shows the merge controller that the table's new columns are complete. Safe to repeat.
pub(crate) async fn finish_schema_change(session: &SnowflakeSession, table: &str) -> Result<()> {
    let Some(described) = catalog::describe_table(session, table).await? else { return Ok(()) };
    let Some(marker) = find_marker(&described, CHANGING_MARKER_PREFIX) else { return Ok(()) };
    if find_marker(&described, VIEW_MARKER_PREFIX).is_none() {
        let column = new_marker_column(VIEW_MARKER_PREFIX);
        session.execute(&format!("ALTER TABLE {table} ADD COLUMN {column}")).await?;
    }
    rename_marker(session, table, marker, STABLE_MARKER_PREFIX).await
}

/// Whether a step frees a column's name for another column, or converts its values.
fn changes_known_column(
    names: &ObjectNames,
    table: &TableDef,
    described: &DescribedTable,
    step: &Alteration,
) -> bool {
    match step {
        Alteration::DropColumn(_) | Alteration::RenameColumn(..) => true,
        Alteration::Retype { column, .. } => {
            let new = &table.columns[*column];
            let old = described.column(&names.fold_column(&new.name));
            let old_type = old.and_then(|old| ColumnType::parse(&old.sql_type));
            let is_widened =
                old_type.is_some_and(|old| ColumnType::of(new.logical).can_alter_from(old));
            !is_widened
        }
        // A table that takes this one's name has another view marker.
        Alteration::Drop | Alteration::Rename(_) => false,
        Alteration::AddColumn(..)
        | Alteration::SetNullable { .. }
        | Alteration::DropKey
        | Alteration::AddKey
        | Alteration::AddGenerated(_)
        | Alteration::DropGenerated { .. } => false,
    }
}

/// Whether the key grows, or a column that exists gets an unchanged flag. Either only adds a
/// column, but the rows cannot be read without that one.
fn needs_new_companion(names: &ObjectNames, table: &TableDef, described: &DescribedTable) -> bool {
    let exists = |name: &str| described.column(&names.fold_column(name)).is_some();
    let mut new_columns = table.columns.iter().filter(|column| !exists(&column.name));
    new_columns.any(|column| {
        column.name.ends_with(OLD) || column.name.strip_suffix(UNCHANGED).is_some_and(exists)
    })
}

/// The name of the marker with this prefix. A source's column may start alike, but has a tag.
fn find_marker<'a>(described: &'a DescribedTable, prefix: &str) -> Option<&'a str> {
    let mut names = described.schema.columns.iter().map(|column| column.name.as_str());
    names.find(|name| {
        name.starts_with(prefix) && described.comment(name).and_then(ColumnTag::parse).is_none()
    })
}

async fn rename_marker(
    session: &SnowflakeSession,
    table: &str,
    marker: &str,
    new_prefix: &str,
) -> Result<()> {
    let old_name = sql::identifier(marker);
    let new_name = format!("{new_prefix}{}", random_token());
    session.execute(&format!("ALTER TABLE {table} RENAME COLUMN {old_name} TO {new_name}")).await
}

#[cfg(test)]
mod tests {
    use piste_connector::TargetColumn;
    use piste_model::{Column, LogicalType, TableName};

    use super::*;

    #[test]
    fn a_flag_is_new_to_the_view_only_if_its_column_is_not() {
        let id = Column::new(1, "id", LogicalType::Int64, "bigint", false);
        let body = Column::new(2, "body", LogicalType::TEXT, "text", true);
        let columns = vec![id, Column { may_be_unchanged: true, ..body }];
        let table = TableDef::new(1, TableName::new("dbo", "t"), columns, vec![0]);
        let table = piste_model::staging::extend(&table);
        let needs_companion = |existing: &[&str]| {
            let mut described = DescribedTable::default();
            for &name in existing {
                let column = TargetColumn { name: name.to_owned(), ..TargetColumn::default() };
                described.schema.columns.push(column);
            }
            needs_new_companion(&crate::sql_tests::names(), &table, &described)
        };
        assert!(!needs_companion(&["ID", "ID$OLD"]));
        assert!(needs_companion(&["ID", "ID$OLD", "BODY"]));
        assert!(!needs_companion(&["ID", "ID$OLD", "BODY", "BODY$UNCHANGED"]));
        assert!(needs_companion(&["ID"]));
    }
}
