//! The subset that an apply may have: the rows whose `value` does not end in an odd digit.

use piste_connector::{LookupResult, WriteBatch};
use piste_model::TableDef;

use crate::source::SourceTable;

/// As the parameter has it. Only [`is_in_subset`] evaluates the condition.
pub(crate) const SUBSET: &str = r#"1,rule=(%.%;"is_even(value)")"#;
const COLUMN: &str = "value";

pub(crate) fn is_in_subset(value: &Option<String>) -> bool {
    value.as_ref().is_some_and(|value| !value.ends_with(['1', '3', '5', '7', '9']))
}

/// The answer to a lookup with the subset's condition.
pub(crate) fn rows_in_subset(table: &TableDef, rows: &WriteBatch) -> LookupResult {
    let column = table.columns.iter().position(|column| column.name == COLUMN);
    let found = rows
        .texts()
        .enumerate()
        .filter(|(_, cells)| column.is_some_and(|column| is_in_subset(&cells[column])));
    found.map(|(ordinal, _)| (ordinal, Vec::new())).collect()
}

/// The table without the rows that are outside the subset.
pub(crate) fn subset_of(table: &SourceTable) -> SourceTable {
    let column = table.columns.iter().position(|column| column.name == COLUMN);
    let mut subset = table.clone();
    subset.rows.retain(|row| column.is_some_and(|column| is_in_subset(&row[column])));
    subset
}
