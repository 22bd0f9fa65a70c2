//! PostgreSQL's types: what each becomes, and the one that each logical type gets.

use piste_home::POSTGRES;
use piste_model::{Column, Element, LogicalType, TableDef};

const MAX_VARCHAR: u32 = 10_485_760;

/// `spelled` is as `format_type` gives it. What is not known here travels as its text.
pub(crate) fn logical(spelled: &str) -> LogicalType {
    use LogicalType::*;
    if let Some(element) = spelled.strip_suffix("[]") {
        let element = match logical(element) {
            // Its elements are separated by semicolons.
            _ if element == "box" => return LogicalType::TEXT,
            Boolean => Element::Boolean,
            Int16 | Int32 | Int64 | Decimal { .. } | Number | Float32 | Float64 => Element::Number,
            _ => Element::Text,
        };
        return Array { element };
    }
    let mut parts = spelled.split(['(', ')']);
    let (head, sizes, tail) = (
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
    );
    let sizes: Vec<i64> = sizes.split(',').filter_map(|size| size.parse().ok()).collect();
    let digits = sizes.first().map_or(6, |&digits| digits.min(6) as u8);
    match (format!("{head}{tail}").as_str(), &sizes[..]) {
        ("boolean", _) => Boolean,
        ("smallint", _) => Int16,
        ("integer", _) => Int32,
        ("bigint", _) => Int64,
        ("real", _) => Float32,
        ("double precision", _) => Float64,
        ("numeric", &[precision @ 1..=38, scale]) if (0..=precision).contains(&scale) => {
            Decimal { precision: precision as u8, scale: scale as u8 }
        }
        ("numeric", _) => Number,
        ("date", _) => Date,
        ("time without time zone", _) => Time { digits },
        ("timestamp without time zone", _) => Timestamp { digits },
        ("timestamp with time zone", _) => Instant { digits },
        ("character varying" | "character", &[length]) => Text { max_chars: Some(length as u32) },
        ("bytea", _) => Binary { max_bytes: None },
        ("uuid", _) => Uuid,
        ("json" | "jsonb", _) => Json,
        _ => LogicalType::TEXT,
    }
}

/// The first major version that has the type, for one that not every version has.
pub(crate) fn first_version(spelled: &str) -> u32 {
    let sizes = spelled.strip_prefix("numeric(").and_then(|rest| rest.split(')').next());
    let sizes = sizes.and_then(|sizes| sizes.split_once(','));
    match sizes.map(|(precision, scale)| (precision.parse::<i32>(), scale.parse::<i32>())) {
        Some((Ok(precision), Ok(scale))) if !(0..=precision).contains(&scale) => 15,
        _ => 0,
    }
}

/// The type for values that come from anywhere.
pub(crate) fn plain(logical: LogicalType) -> String {
    use LogicalType::*;
    match logical {
        Boolean => "boolean".into(),
        Uint8 | Int16 => "smallint".into(),
        Int32 => "integer".into(),
        Int64 => "bigint".into(),
        Decimal { precision, scale } => format!("numeric({precision},{scale})"),
        Number => "numeric".into(),
        Float32 => "real".into(),
        Float64 => "double precision".into(),
        Date => "date".into(),
        Time { digits } => format!("time({}) without time zone", digits.min(6)),
        Timestamp { digits } => format!("timestamp({}) without time zone", digits.min(6)),
        Instant { digits } | TimestampOffset { digits } => {
            format!("timestamp({}) with time zone", digits.min(6))
        }
        Text { max_chars: Some(length @ ..=MAX_VARCHAR) } => {
            format!("character varying({length})")
        }
        Text { .. } | Variant | Array { .. } => "text".into(),
        Binary { .. } => "bytea".into(),
        Uuid => "uuid".into(),
        Json => "jsonb".into(),
    }
}

/// The type of a created column.
pub(crate) fn created(table: &TableDef, column: &Column) -> String {
    if table.dialect == POSTGRES && !column.retyped {
        column.native.clone()
    } else {
        plain(column.logical)
    }
}
