//! SQL Server's types: what each becomes, and how it is selected so that it arrives exact.

use piste_model::{Column, LogicalType};

use crate::sql;

/// A type as `sys.columns` gives it, with aliases resolved.
pub(crate) struct DeclaredType<'a> {
    pub(crate) name: &'a str,
    /// In bytes; -1 is `max`.
    pub(crate) max_length: i16,
    pub(crate) precision: u8,
    pub(crate) scale: u8,
}

impl DeclaredType<'_> {
    /// Returns the logical type, and the type as T-SQL spells it, such as `nvarchar(40)`.
    pub(crate) fn resolve(&self) -> (LogicalType, String) {
        let Self { name, precision, scale, .. } = *self;
        let bytes = u32::try_from(self.max_length).ok();
        let plain = |logical| (logical, name.to_owned());
        let scaled = |logical| (logical, format!("{name}({scale})"));
        let sized = |size: Option<u32>| match size {
            Some(size) => format!("{name}({size})"),
            None => format!("{name}(max)"),
        };
        let text = |max_chars| (LogicalType::Text { max_chars }, sized(max_chars));
        match name {
            "bit" => plain(LogicalType::Boolean),
            "tinyint" => plain(LogicalType::Uint8),
            "smallint" => plain(LogicalType::Int16),
            "int" => plain(LogicalType::Int32),
            "bigint" => plain(LogicalType::Int64),
            "decimal" | "numeric" => {
                (LogicalType::Decimal { precision, scale }, format!("{name}({precision},{scale})"))
            }
            "money" => plain(LogicalType::Decimal { precision: 19, scale: 4 }),
            "smallmoney" => plain(LogicalType::Decimal { precision: 10, scale: 4 }),
            "real" => plain(LogicalType::Float32),
            "float" => plain(LogicalType::Float64),
            "date" => plain(LogicalType::Date),
            "time" => scaled(LogicalType::Time { digits: scale }),
            "smalldatetime" => plain(LogicalType::Timestamp { digits: 0 }),
            "datetime" => plain(LogicalType::Timestamp { digits: 3 }),
            "datetime2" => scaled(LogicalType::Timestamp { digits: scale }),
            "datetimeoffset" => scaled(LogicalType::TimestampOffset { digits: scale }),
            "char" | "varchar" => text(bytes),
            "nchar" | "nvarchar" => text(bytes.map(|bytes| bytes / 2)),
            "binary" | "varbinary" => (LogicalType::Binary { max_bytes: bytes }, sized(bytes)),
            "timestamp" => (LogicalType::Binary { max_bytes: Some(8) }, "rowversion".into()),
            "uniqueidentifier" => plain(LogicalType::Uuid),
            "json" | "vector" => plain(LogicalType::Json),
            "sql_variant" => plain(LogicalType::Variant),
            "hierarchyid" => plain(LogicalType::Text { max_chars: Some(4000) }),
            "text" | "ntext" | "xml" | "geography" | "geometry" => {
                plain(LogicalType::Text { max_chars: None })
            }
            // `image`, and a user's own CLR type as its serialised bytes.
            _ => plain(LogicalType::Binary { max_bytes: None }),
        }
    }
}

/// Whether a column's values have no size limit.
///
/// CDC leaves these NULL in the old row of an update that did not change them.
pub(crate) fn is_large(column: &Column) -> bool {
    use LogicalType::*;
    matches!(column.logical, Text { max_chars: None } | Binary { max_bytes: None } | Json)
}

/// Whether a column has one of the deprecated large types. CDC never gives their old values.
pub(crate) fn is_legacy_large(column: &Column) -> bool {
    matches!(column.base_type(), "text" | "ntext" | "image")
}

/// The select list for these columns of the table that is aliased `t`.
pub(crate) fn select_list(columns: &[Column]) -> String {
    let select = |column: &Column| select_exact(column, format!("t.{}", sql::name(&column.name)));
    sql::list(columns.iter().map(select))
}

/// The select list for these columns of the change table that is aliased `t`.
///
/// The change table's types may have been widened since, so values are cast back to the columns'.
pub(crate) fn change_table_select_list(columns: &[Column]) -> String {
    use LogicalType::*;
    let select = |column: &Column| {
        let name = format!("t.{}", sql::name(&column.name));
        let value = match column.logical {
            Text { .. } | Binary { .. } | Json | Variant => name,
            _ => format!("CAST({name} AS {})", column.native),
        };
        select_exact(column, value)
    };
    sql::list(columns.iter().map(select))
}

/// The expression that selects `value`, which has the column's type, so that it arrives exact.
///
/// Text is fetched as UTF-16 bytes: the driver knows only some code pages, and it fails a whole
/// result over one lone surrogate without saying where.
pub(crate) fn select_exact(column: &Column, value: String) -> String {
    let utf16 = |text: String| format!("CAST({text} AS varbinary(max))");
    match (column.base_type(), column.logical) {
        // The driver reads money as a float.
        ("money" | "smallmoney", _) => format!("CAST({value} AS decimal(19,4))"),
        ("hierarchyid", _) => utf16(format!("{value}.ToString()")),
        ("geography" | "geometry", _) => utf16(format!(
            "N'SRID=' + CAST({value}.STSrid AS nvarchar(12)) + N';' + {value}.AsTextZM()"
        )),
        (_, LogicalType::Variant) => utf16(variant_text(&value)),
        (_, LogicalType::Text { max_chars: Some(chars @ ..=4000) }) => {
            format!("CAST(CAST({value} AS nvarchar({chars})) AS varbinary({}))", chars * 2)
        }
        (_, LogicalType::Text { .. } | LogicalType::Json) => {
            utf16(format!("CAST({value} AS nvarchar(max))"))
        }
        (_, LogicalType::Binary { max_bytes: None }) => format!("CAST({value} AS varbinary(max))"),
        _ => value,
    }
}

/// An expression that gives a `sql_variant` as `type:text`.
///
/// A plain cast to text would round floats, money and times.
fn variant_text(value: &str) -> String {
    /// Base types, the type that holds them all, and the style of CONVERT that loses nothing.
    const EXACT_CONVERSIONS: [(&str, &str, u8); 8] = [
        ("'binary', 'varbinary'", "varbinary(8000)", 2),
        ("'real', 'float'", "float", 3),
        ("'money', 'smallmoney'", "money", 2),
        ("'datetime', 'smalldatetime'", "datetime", 121),
        ("'datetime2'", "datetime2(7)", 121),
        ("'datetimeoffset'", "datetimeoffset(7)", 121),
        ("'date'", "date", 121),
        ("'time'", "time(7)", 121),
    ];
    let base = format!("CAST(SQL_VARIANT_PROPERTY({value}, 'BaseType') AS nvarchar(128))");
    let cases = EXACT_CONVERSIONS.map(|(bases, exact, style)| {
        format!(
            "WHEN {base} IN ({bases}) \
             THEN CONVERT(nvarchar(max), CAST({value} AS {exact}), {style})"
        )
    });
    format!("{base} + N':' + CASE {} ELSE CAST({value} AS nvarchar(max)) END", cases.join(" "))
}

/// An expression that turns `parameter` into a bound for a range of a key column. `None` if no
/// text can stand for every value of the column.
///
/// The parameter holds the key as text, or as hex if it was fetched as bytes. The bound has the
/// column's own type: in any other the server would compare differently, or not seek.
pub(crate) fn key_bound(column: &Column, parameter: &str) -> Option<String> {
    let bytes = format!("CONVERT(varbinary(8000), {parameter}, 2)");
    match (column.base_type(), column.logical) {
        ("hierarchyid", _)
        | (_, LogicalType::Variant | LogicalType::Float32 | LogicalType::Float64) => None,
        _ if column.nullable || is_large(column) => None,
        (_, LogicalType::Text { .. }) => {
            let collate = sql::collate(column.collation.as_deref());
            Some(format!("CAST(CAST({bytes} AS nvarchar(4000)){collate} AS {})", column.native))
        }
        (_, LogicalType::Binary { .. }) => Some(bytes),
        _ => Some(format!("CAST({parameter} AS {})", column.native)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::columns_of_every_type;

    #[test]
    fn expressions_for_every_type() {
        let mut lines = Vec::new();
        for column in columns_of_every_type() {
            let columns = [Column { name: "c".into(), ..column.clone() }];
            let bound = key_bound(&column, "@P2");
            lines.push(column.native);
            lines.push(format!("  table: {}", select_list(&columns)));
            lines.push(format!("  change table: {}", change_table_select_list(&columns)));
            lines.push(format!("  key bound: {}", bound.as_deref().unwrap_or("none")));
        }
        insta::assert_snapshot!(lines.join("\n"));
    }
}
