//! Table definitions for the unit tests.

use piste_home::MSSQL;
use piste_model::{Column, Identity, LogicalType, TableDef, TableName};

pub(crate) fn int(id: u32, name: &str) -> Column {
    Column::new(id, name, LogicalType::Int32, "int", false)
}

pub(crate) fn nvarchar(id: u32, name: &str, chars: u32) -> Column {
    let logical = LogicalType::Text { max_chars: Some(chars) };
    let column = Column::new(id, name, logical, &format!("nvarchar({chars})"), true);
    Column { collation: Some("Latin1_General_CI_AS".into()), ..column }
}

pub(crate) fn identity(column: Column) -> Column {
    Column { identity: Some(Identity { seed: 10, increment: 5 }), ..column }
}

/// `dbo.orders` of a SQL Server source, with these columns.
pub(crate) fn table(columns: Vec<Column>, key: &[usize]) -> TableDef {
    let table = TableDef::new(7, TableName::new("dbo", "orders"), columns, key.to_vec());
    TableDef { dialect: MSSQL.into(), ..table }
}

/// A table with a key, a short text and a large one.
pub(crate) fn orders() -> TableDef {
    let body = Column::new(3, "body", LogicalType::TEXT, "nvarchar(max)", true);
    table(vec![int(1, "id"), nvarchar(2, "name", 20), body], &[0])
}

/// A column of each type that is read or written in a way of its own, named after the type.
pub(crate) fn columns_of_every_type() -> Vec<Column> {
    use LogicalType::*;
    let types = [
        ("bit", Boolean),
        ("tinyint", Uint8),
        ("smallint", Int16),
        ("int", Int32),
        ("bigint", Int64),
        ("decimal(9,2)", Decimal { precision: 9, scale: 2 }),
        ("money", Decimal { precision: 19, scale: 4 }),
        ("real", Float32),
        ("float", Float64),
        ("date", Date),
        ("time(3)", Time { digits: 3 }),
        ("datetime", Timestamp { digits: 3 }),
        ("datetimeoffset(7)", TimestampOffset { digits: 7 }),
        ("char(4)", Text { max_chars: Some(4) }),
        ("varchar(300)", Text { max_chars: Some(300) }),
        ("varchar(8000)", Text { max_chars: Some(8000) }),
        ("varchar(max)", LogicalType::TEXT),
        ("nvarchar(20)", Text { max_chars: Some(20) }),
        ("nvarchar(max)", LogicalType::TEXT),
        ("text", LogicalType::TEXT),
        ("ntext", LogicalType::TEXT),
        ("xml", LogicalType::TEXT),
        ("varbinary(16)", Binary { max_bytes: Some(16) }),
        ("image", Binary { max_bytes: None }),
        ("clr", Binary { max_bytes: None }),
        ("rowversion", Binary { max_bytes: Some(8) }),
        ("uniqueidentifier", Uuid),
        ("json", Json),
        ("vector", Json),
        ("hierarchyid", Text { max_chars: Some(4000) }),
        ("geography", LogicalType::TEXT),
        ("sql_variant", Variant),
    ];
    let column = |((native, logical), id)| Column::new(id, native, logical, native, false);
    types.into_iter().zip(1..).map(column).collect()
}
