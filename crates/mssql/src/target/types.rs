//! The types of created columns, and how values get from a work table into them.

use piste_connector::TargetColumn;
use piste_home::MSSQL;
use piste_model::{Column, LogicalType, TableDef};

use crate::sql;

/// The most characters that a clustered key of `nvarchar` holds.
const MAX_KEY_CHARS: u32 = 450;
const MAX_KEY_BYTES: u32 = 2 * MAX_KEY_CHARS;
/// The longest `nvarchar` and `varbinary`, short of `max`.
const MAX_SIZED_CHARS: u32 = 4000;
const MAX_SIZED_BYTES: u32 = 8000;
/// Text from another kind of database is told apart by its bytes.
const EXACT_COLLATION: &str = "Latin1_General_BIN2";

/// The type that piste gives a column when it creates it.
pub(super) struct CreatedType {
    /// In T-SQL.
    pub(super) sql_type: String,
    /// The type whose values it holds.
    pub(super) logical: LogicalType,
}

/// A type's name without its length: `varchar` for `varchar(10)`.
pub(super) fn base_type(sql_type: &str) -> &str {
    sql_type.split_once('(').map_or(sql_type, |(name, _)| name)
}

pub(super) fn is_text(sql_type: &str) -> bool {
    ["char", "varchar", "text", "nchar", "nvarchar", "ntext"].contains(&base_type(sql_type))
}

pub(super) fn created_type(table: &TableDef, index: usize) -> CreatedType {
    use LogicalType::*;
    let column = &table.columns[index];
    if keeps_native_type(table, column) {
        return CreatedType { sql_type: column.native.clone(), logical: column.logical };
    }
    let sql_type = match column.logical {
        Boolean => "bit".into(),
        Uint8 => "tinyint".into(),
        Int16 => "smallint".into(),
        Int32 => "int".into(),
        Int64 => "bigint".into(),
        Decimal { precision, scale } => format!("decimal({precision},{scale})"),
        Float32 => "real".into(),
        Float64 => "float".into(),
        Date => "date".into(),
        Time { digits } => format!("time({digits})"),
        Timestamp { digits } => format!("datetime2({digits})"),
        TimestampOffset { digits } | Instant { digits } => format!("datetimeoffset({digits})"),
        Uuid => "uniqueidentifier".into(),
        Binary { max_bytes } => return created_binary_type(table, index, max_bytes),
        Text { max_chars } => return created_text_type(table, index, max_chars),
        Number | Json | Variant | Array { .. } => return created_text_type(table, index, None),
    };
    CreatedType { sql_type, logical: column.logical }
}

/// Whether a column is created with the type that a SQL Server source, or a rule for one, spells.
fn keeps_native_type(table: &TableDef, column: &Column) -> bool {
    let is_short_text = ["char", "varchar", "nchar"].contains(&column.base_type())
        && matches!(column.logical, LogicalType::Text { max_chars: Some(..=MAX_SIZED_CHARS) });
    // The native spelling of these does not say enough to declare a column.
    let is_incomplete = ["clr", "vector"].contains(&column.base_type());
    table.dialect == MSSQL && (!column.retyped || is_short_text) && !is_incomplete
}

/// Whether a column is part of the key that finds rows, or of the one that is declared.
fn is_in_key(table: &TableDef, index: usize) -> bool {
    table.key.contains(&index) || table.declared_key().contains(&index)
}

fn created_text_type(table: &TableDef, index: usize, max_chars: Option<u32>) -> CreatedType {
    let in_key = is_in_key(table, index);
    let limit = if in_key { MAX_KEY_CHARS } else { MAX_SIZED_CHARS };
    let chars = match max_chars {
        Some(chars) if chars <= limit => chars,
        _ if in_key => MAX_KEY_CHARS,
        _ => return CreatedType { sql_type: "nvarchar(max)".into(), logical: LogicalType::TEXT },
    };
    // Another database counts a character beyond the first 65,536 once. Here it takes two places.
    let counts_whole_characters = table.dialect != MSSQL && !table.columns[index].retyped;
    let length = if counts_whole_characters { (2 * chars).min(limit) } else { chars };
    let logical = LogicalType::Text { max_chars: Some(chars) };
    CreatedType { sql_type: format!("nvarchar({length})"), logical }
}

fn created_binary_type(table: &TableDef, index: usize, max_bytes: Option<u32>) -> CreatedType {
    let max_bytes = match max_bytes {
        Some(bytes) if bytes <= MAX_SIZED_BYTES => Some(bytes),
        _ if is_in_key(table, index) => Some(MAX_KEY_BYTES),
        _ => None,
    };
    let sql_type = match max_bytes {
        Some(bytes) => format!("varbinary({bytes})"),
        None => "varbinary(max)".into(),
    };
    CreatedType { sql_type, logical: LogicalType::Binary { max_bytes } }
}

/// The clause that gives a created column its collation, if it needs one.
pub(super) fn collate_clause(table: &TableDef, index: usize) -> String {
    let collation = if !is_text(&created_type(table, index).sql_type) {
        None
    } else if table.dialect == MSSQL {
        table.columns[index].collation.as_deref()
    } else if is_in_key(table, index) {
        Some(EXACT_COLLATION)
    } else {
        None
    };
    sql::collate(collation)
}

/// A column's name and type as it would be created.
pub(super) fn created_column(table: &TableDef, index: usize) -> TargetColumn {
    let CreatedType { sql_type, logical } = created_type(table, index);
    let name = table.columns[index].name.clone();
    TargetColumn { name, sql_type, logical: Some(logical), ..TargetColumn::default() }
}

/// A target's column as a source would define it, so that its values are read as a source's are.
pub(super) fn as_source_column(column: &TargetColumn) -> Column {
    let logical = match column.logical {
        Some(LogicalType::Instant { digits }) => LogicalType::TimestampOffset { digits },
        // Its length may have been doubled, and a formula's value may be too long for it.
        Some(LogicalType::Text { .. }) | None => LogicalType::TEXT,
        Some(other) => other,
    };
    let nullable = true;
    Column::new(0, &column.name, logical, &column.sql_type, nullable)
}

/// The type in which values travel to a work table. The driver cannot declare the others for a
/// bulk load.
pub(super) fn transfer_type(logical: LogicalType) -> &'static str {
    match logical {
        LogicalType::Boolean => "bit",
        LogicalType::Uint8 => "tinyint",
        LogicalType::Int16 => "smallint",
        LogicalType::Int32 => "int",
        LogicalType::Int64 => "bigint",
        LogicalType::Float32 => "real",
        LogicalType::Float64 => "float",
        LogicalType::Binary { .. } => "varbinary(max)",
        // The server joins and sorts short text much faster than text of any length.
        LogicalType::Decimal { .. }
        | LogicalType::Date
        | LogicalType::Time { .. }
        | LogicalType::Timestamp { .. }
        | LogicalType::TimestampOffset { .. }
        | LogicalType::Instant { .. }
        | LogicalType::Uuid => "nvarchar(64)",
        // A column whose DDL is not followed may have grown beyond its definition.
        _ => "nvarchar(max)",
    }
}

/// An expression that converts `cell` from its transfer type to the column's type.
///
/// Varying text is not cut to the column's length here: the server refuses it later if it is too
/// long.
pub(super) fn convert(cell: &str, column: &TargetColumn) -> String {
    let sql_type = column.sql_type.as_str();
    let is_max = sql_type.ends_with("(max)");
    let collate = sql::collate(column.collation.as_deref());
    let as_text =
        |sql_type: &str| format!("CAST(CAST({cell} AS nvarchar(max)){collate} AS {sql_type})");
    match base_type(sql_type) {
        "text" => as_text("varchar(max)"),
        "ntext" => as_text("nvarchar(max)"),
        "varchar" => as_text(if is_max { "varchar(max)" } else { "varchar(8000)" }),
        "nvarchar" => as_text(if is_max { "nvarchar(max)" } else { "nvarchar(4000)" }),
        "char" | "nchar" => as_text(sql_type),
        "image" | "clr" | "rowversion" => format!("CAST({cell} AS varbinary(max))"),
        "json" | "vector" => cell.to_owned(),
        spatial_type @ ("geography" | "geometry") => parse_spatial(cell, spatial_type),
        "sql_variant" => parse_variant(cell),
        _ => format!("CAST({cell} AS {sql_type})"),
    }
}

/// An expression for the text that follows the first `separator` in `cell`.
fn text_after(separator: char, cell: &str) -> String {
    format!("SUBSTRING({cell}, CHARINDEX(N'{separator}', {cell}) + 1, 2147483647)")
}

/// An expression for a spatial value from text of the form `SRID=4326;POINT (1 2)`.
fn parse_spatial(cell: &str, spatial_type: &str) -> String {
    let well_known_text = text_after(';', cell);
    let srid = format!("CAST(SUBSTRING({cell}, 6, CHARINDEX(N';', {cell}) - 6) AS int)");
    let value = format!("{spatial_type}::STGeomFromText({well_known_text}, {srid})");
    format!("(CASE WHEN {cell} IS NOT NULL THEN {value} END)")
}

/// An expression for a `sql_variant` from text of the form `type:text`.
fn parse_variant(cell: &str) -> String {
    /// The base types that a plain cast reads.
    const CAST_TYPES: &str = "bit tinyint smallint int bigint real float money smallmoney \
                              date time datetime2 datetimeoffset uniqueidentifier";
    /// The base types that need CONVERT, each with the type and the style to give it.
    const CONVERTED_TYPES: [(&str, &str, u8); 6] = [
        ("datetime", "datetime", 121),
        ("smalldatetime", "smalldatetime", 121),
        ("binary", "varbinary(8000)", 2),
        ("varbinary", "varbinary(8000)", 2),
        ("varchar", "varchar(8000)", 0),
        ("char", "varchar(8000)", 0),
    ];
    let text = text_after(':', cell);
    let has_type = |base: &str| format!("{cell} LIKE N'{base}:%'");
    let case = |condition: String, value: String| {
        format!("WHEN {condition} THEN CAST({value} AS sql_variant)")
    };
    let mut cases = Vec::new();
    for base in CAST_TYPES.split(' ') {
        cases.push(case(has_type(base), format!("CAST({text} AS {base})")));
    }
    for (base, sql_type, style) in CONVERTED_TYPES {
        cases.push(case(has_type(base), format!("CONVERT({sql_type}, {text}, {style})")));
    }
    // A type's scale has to be a constant, so each scale needs a case of its own.
    let scale = format!("LEN({cell}) - COALESCE(NULLIF(CHARINDEX(N'.', {cell}), 0), LEN({cell}))");
    for base in ["decimal", "numeric"] {
        for digits in 0..=38 {
            let condition = format!("{} AND {scale} = {digits}", has_type(base));
            cases.push(case(condition, format!("CAST({text} AS {base}(38,{digits}))")));
        }
    }
    let cases = cases.join(" ");
    format!("CASE {cases} ELSE CAST(CAST({text} AS nvarchar(4000)) AS sql_variant) END")
}
