//! PostgreSQL's types: what each becomes, and the one that each logical type gets.

use piste_home::POSTGRES;
use piste_model::{Column, Element, LogicalType, TableDef};

/// The greatest length that `character varying` can be declared with.
const MAX_VARCHAR: u32 = 10_485_760;
/// The most digits that PostgreSQL keeps of a fraction of a second, and also its default.
const MAX_SECOND_DIGITS: u8 = 6;

/// The logical type of a PostgreSQL type, spelled as `format_type` gives it. What is not known
/// here travels as its text.
pub(crate) fn logical(sql_type: &str) -> LogicalType {
    use LogicalType::*;
    if let Some(element) = sql_type.strip_suffix("[]") {
        return array_of(element);
    }
    let (name, sizes) = split_sizes(sql_type);
    let digits = match sizes.first() {
        Some(&digits) => digits.min(MAX_SECOND_DIGITS.into()) as u8,
        None => MAX_SECOND_DIGITS,
    };
    match (name.as_str(), &sizes[..]) {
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

fn array_of(spelled_element: &str) -> LogicalType {
    use LogicalType::*;
    // The elements of this one are separated by semicolons.
    if spelled_element == "box" {
        return LogicalType::TEXT;
    }
    let element = match logical(spelled_element) {
        Boolean => Element::Boolean,
        Int16 | Int32 | Int64 | Decimal { .. } | Number | Float32 | Float64 => Element::Number,
        _ => Element::Text,
    };
    Array { element }
}

/// A type's name without its sizes, and those. They may stand in the middle, as in
/// `time(3) without time zone`.
pub(crate) fn split_sizes(sql_type: &str) -> (String, Vec<i64>) {
    let mut parts = sql_type.split(['(', ')']);
    let before = parts.next().unwrap_or_default();
    let within = parts.next().unwrap_or_default();
    let after = parts.next().unwrap_or_default();
    let sizes = within.split(',').filter_map(|size| size.parse().ok()).collect();
    (format!("{before}{after}"), sizes)
}

/// The first major version that has the type, or zero if every version has it.
pub(crate) fn first_version(sql_type: &str) -> u32 {
    if sql_type.starts_with("numeric(")
        && let [precision, scale] = split_sizes(sql_type).1[..]
        && !(0..=precision).contains(&scale)
    {
        return 15;
    }
    0
}

/// The PostgreSQL type for a logical type, whatever database its values come from.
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
        Time { digits } => format!("time({}) without time zone", digits.min(MAX_SECOND_DIGITS)),
        Timestamp { digits } => {
            format!("timestamp({}) without time zone", digits.min(MAX_SECOND_DIGITS))
        }
        Instant { digits } | TimestampOffset { digits } => {
            format!("timestamp({}) with time zone", digits.min(MAX_SECOND_DIGITS))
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

/// The type of a column that piste creates: the source's own, if that is PostgreSQL too.
pub(crate) fn created(table: &TableDef, column: &Column) -> String {
    if table.dialect == POSTGRES && !column.retyped {
        column.native.clone()
    } else {
        plain(column.logical)
    }
}

/// Whether the type `found` may round or cut a value of type `needed` without an error. It looks
/// only at what travels as text: arrays' elements, and types that have no logical type.
pub(crate) fn may_round(needed: &str, found: &str) -> bool {
    if needed == found {
        return false;
    }
    if let (Some(needed), Some(found)) = (needed.strip_suffix("[]"), found.strip_suffix("[]")) {
        let (own, other) = (logical(found), logical(needed));
        let keeps_scale =
            own.digits().zip(other.digits()).is_some_and(|(own, other)| own.1 >= other.1);
        let is_text = matches!(own, LogicalType::Text { .. });
        return may_round(needed, found) || !(own.holds(other) || keeps_scale || is_text);
    }
    let (name, sizes) = split_sizes(found);
    let has_fewer_digits = sizes.first().is_some_and(|&digits| digits < MAX_SECOND_DIGITS.into());
    match name.as_str() {
        "name" | "\"char\"" => true,
        "interval" | "time with time zone" => has_fewer_digits,
        // As in `interval day`, which drops the smaller units.
        _ => name.starts_with("interval "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrower_elements_and_text_types_may_round() {
        for (needed, found) in [
            ("numeric(9,3)[]", "numeric(9,1)[]"),
            ("double precision[]", "real[]"),
            ("timestamp without time zone[]", "timestamp(0) without time zone[]"),
            ("interval[]", "interval(0)[]"),
            ("interval", "interval day"),
            ("time with time zone", "time(0) with time zone"),
            ("text", "name"),
            ("text", "\"char\""),
        ] {
            assert!(may_round(needed, found), "{found}");
            assert!(!may_round(found, needed) && !may_round(found, found), "{found}");
        }
        assert!(!may_round("bigint[]", "integer[]"), "a value that is too large is an error");
    }

    #[test]
    fn sizes_are_read_wherever_they_stand() {
        assert_eq!(logical("time(3) without time zone"), LogicalType::Time { digits: 3 });
        assert_eq!(logical("timestamp with time zone"), LogicalType::Instant { digits: 6 });
        assert_eq!(logical("numeric(38,9)"), LogicalType::Decimal { precision: 38, scale: 9 });
        assert_eq!(logical("numeric(39,9)"), LogicalType::Number);
        assert_eq!(logical("numeric(5,2)[]"), LogicalType::Array { element: Element::Number });
        assert_eq!(logical("box[]"), LogicalType::TEXT);
    }

    #[test]
    fn a_scale_outside_the_precision_needs_version_15() {
        assert_eq!(first_version("numeric(5,-2)"), 15);
        assert_eq!(first_version("numeric(2,5)[]"), 15);
        assert_eq!(first_version("numeric(5,5)"), 0);
        assert_eq!(first_version("numeric"), 0);
    }
}
