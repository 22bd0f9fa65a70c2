//! The exceptions table, which every target has.

use piste_model::{Column, LogicalType, TableDef, TableName};

use crate::TargetDialect;

/// The table in which every apply of a database logs the rows that it did not simply write, such as
/// those that met a conflict or were refused.
pub fn exceptions_table<T: TargetDialect>() -> TableDef {
    let column =
        |id, name, logical| Column::new(id, &T::piste_object_name(name), logical, "", true);
    let columns = vec![
        column(1, "apply_id", LogicalType::Int64),
        column(2, "table_name", LogicalType::TEXT),
        column(3, "row_key", LogicalType::TEXT),
        column(4, "operation", LogicalType::TEXT),
        column(5, "position", LogicalType::TEXT),
        column(6, "error", LogicalType::TEXT),
        column(7, "error_time", LogicalType::Timestamp { digits: 6 }),
    ];
    let name = TableName::new(T::piste_object_name("piste"), T::piste_object_name("exceptions"));
    TableDef::new(0, name, columns, Vec::new())
}
