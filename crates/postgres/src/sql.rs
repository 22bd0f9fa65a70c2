//! The one place where names and values are quoted for PostgreSQL.

use piste_model::{LogicalType, TableName};
pub(crate) use postgres_protocol::escape::{escape_identifier as name, escape_literal as literal};

/// A table's quoted name, with its schema.
pub(crate) fn table(table: &TableName) -> String {
    format!("{}.{}", name(&table.schema), name(&table.table))
}

/// A cell's text as a literal.
pub(crate) fn value(logical: LogicalType, text: &str) -> String {
    if matches!(logical, LogicalType::Binary { .. }) {
        literal(&format!("\\x{text}"))
    } else {
        literal(text)
    }
}

/// The items, separated by commas.
pub(crate) fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.as_ref().to_owned()).collect();
    items.join(", ")
}
