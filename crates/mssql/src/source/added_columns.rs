//! Finds out what a table's existing rows hold in columns that DDL has added. CDC does not log it.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{Column, Result, Rows, RowsBuilder, TableDef};

use super::current_table::changed_meanwhile;
use crate::connection::Connection;
use crate::decode::RowDecoder;
use crate::sql;
use crate::types::select_list;

/// The values of the added columns.
pub(super) enum AddedValues {
    /// Every row holds the same.
    Uniform {
        /// By column id: the value, unless it is NULL.
        fills: BTreeMap<u32, String>,
        /// The columns' defaults alone give these values.
        match_defaults: bool,
    },
    Varied,
}

/// Reads what the table's rows hold in the `added` columns.
///
/// Call it once a capture instance has those columns. That instance then has every change from
/// before this read on, so none falls between the two.
pub(super) async fn read_values(
    connection: &mut Connection,
    table: &TableDef,
    added: &[Column],
) -> Result<AddedValues> {
    let found = distinct_rows(connection, table, added).await?;
    if found.len() > 1 {
        return Ok(AddedValues::Varied);
    }
    let defaults = default_row(connection, table, added).await?;
    let mut fills = BTreeMap::new();
    let mut match_defaults = true;
    for (index, column) in added.iter().enumerate() {
        let value = if found.is_empty() { None } else { found.text(column.logical, 0, index) };
        let default = defaults.text(column.logical, 0, index);
        // Whether a default fills a column that allows NULL depends on WITH VALUES.
        let is_ambiguous = column.nullable && default.is_some();
        if value != default || is_ambiguous {
            match_defaults = false;
        }
        if let Some(value) = value {
            fills.insert(column.id, value);
        }
    }
    Ok(AddedValues::Uniform { fills, match_defaults })
}

/// Up to two different combinations of values that the columns have.
async fn distinct_rows(
    connection: &mut Connection,
    table: &TableDef,
    columns: &[Column],
) -> Result<Rows> {
    let sql = format!(
        "SELECT DISTINCT TOP (2) {} FROM {} AS t",
        select_list(columns),
        sql::table(&table.name)
    );
    let rows = match connection.rows(&sql, &[]).await {
        Err(error) if !error.is_transient() => return Err(changed_meanwhile(table)),
        outcome => outcome?,
    };
    let selected = TableDef { columns: columns.to_vec(), key: Vec::new(), ..table.clone() };
    let mut decoder = RowDecoder::new(&Arc::new(selected));
    for row in &rows {
        decoder.push_row(row, 0)?;
    }
    Ok(decoder.rows.finish())
}

/// One row with each column's default, or NULL where it has none.
async fn default_row(
    connection: &mut Connection,
    table: &TableDef,
    columns: &[Column],
) -> Result<Rows> {
    let sql = "SELECT parent_column_id, definition FROM sys.default_constraints \
               WHERE parent_object_id = @P1";
    let constraints = connection.rows(sql, &[&table.object]).await?;
    let mut definitions: BTreeMap<u32, &str> = BTreeMap::new();
    for row in &constraints {
        // The definition is NULL for a login that may not see it.
        if let Some(definition) = row.optional(1)? {
            definitions.insert(row.unsigned(0)?, definition);
        }
    }
    let default = |column: &Column| definitions.get(&column.id).copied().map(constant_of);
    let mut row = RowsBuilder::new(columns);
    row.push_texts(columns.iter().map(default));
    Ok(row.finish())
}

/// The constant in a default's definition, such as `((5))` or `(N'new')`. Any other expression
/// gives a text that is not the column's value.
fn constant_of(definition: &str) -> &str {
    definition.trim_matches(['(', ')']).trim_start_matches("N'").trim_matches('\'')
}
