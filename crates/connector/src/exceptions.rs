//! The table of exceptions, which every target has.

use piste_model::{Column, LogicalType, TableDef, TableName};

use crate::TargetDialect;

/// The table in which every apply of a database logs the rows that it did not simply write.
pub fn exceptions_table<T: TargetDialect>() -> TableDef {
    let text = LogicalType::TEXT;
    let columns = [
        ("apply_id", LogicalType::Int64),
        ("table_name", text),
        ("row_key", text),
        ("operation", text),
        ("position", text),
        ("error", text),
        ("error_time", LogicalType::Timestamp { digits: 6 }),
    ];
    let column = |((name, logical), id)| Column::new(id, &T::own_name(name), logical, "", true);
    let name = TableName::new(T::own_name("piste"), T::own_name("exceptions"));
    TableDef::new(0, name, columns.into_iter().zip(1..).map(column).collect(), Vec::new())
}
