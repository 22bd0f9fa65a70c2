//! Reads Snowflake's column types as users write them.

use std::ops::RangeInclusive;

const MAX_PRECISION: u32 = 38;
const MAX_SCALE: u32 = 37;
const TEXT_LENGTHS: RangeInclusive<u32> = 1..=134_217_728;
const DEFAULT_TEXT_LENGTH: u32 = 16_777_216;
const BINARY_LENGTHS: RangeInclusive<u32> = 1..=67_108_864;
const DEFAULT_BINARY_LENGTH: u32 = 8_388_608;
/// How many digits a time may have after the point.
const TIME_DIGITS: RangeInclusive<u32> = 0..=9;
const DEFAULT_TIME_DIGITS: u32 = 9;

/// Spells a type as DESCRIBE does, without synonyms and with all its sizes, so that two types can
/// be compared as text. `None` if Snowflake has no such type.
pub(crate) fn normalize(typed: &str) -> Option<String> {
    let typed = typed.trim().to_uppercase();
    let (name, sizes) = match typed.split_once('(') {
        Some((name, rest)) => (name.trim(), parse_sizes(rest.strip_suffix(')')?)?),
        None => (typed.as_str(), Vec::new()),
    };
    let without_size = |name: &str| sizes.is_empty().then(|| name.to_owned());
    let with_size = |name: &str, default: u32, allowed: RangeInclusive<u32>| match sizes[..] {
        [] => Some(format!("{name}({default})")),
        [size] if allowed.contains(&size) => Some(format!("{name}({size})")),
        _ => None,
    };
    match name {
        "NUMBER" | "DECIMAL" | "DEC" | "NUMERIC" => number_type(&sizes),
        "INT" | "INTEGER" | "BIGINT" | "SMALLINT" | "TINYINT" | "BYTEINT" => {
            without_size("NUMBER(38,0)")
        }
        "FLOAT" | "FLOAT4" | "FLOAT8" | "DOUBLE" | "DOUBLE PRECISION" | "REAL" => {
            without_size("FLOAT")
        }
        "VARCHAR" | "STRING" | "TEXT" | "NVARCHAR" | "NVARCHAR2" | "CHAR VARYING" => {
            with_size("VARCHAR", DEFAULT_TEXT_LENGTH, TEXT_LENGTHS)
        }
        "CHAR" | "CHARACTER" | "NCHAR" => with_size("VARCHAR", 1, TEXT_LENGTHS),
        "BINARY" | "VARBINARY" => with_size("BINARY", DEFAULT_BINARY_LENGTH, BINARY_LENGTHS),
        "TIMESTAMP" | "DATETIME" => with_size("TIMESTAMP_NTZ", DEFAULT_TIME_DIGITS, TIME_DIGITS),
        "TIME" | "TIMESTAMP_NTZ" | "TIMESTAMP_TZ" | "TIMESTAMP_LTZ" => {
            with_size(name, DEFAULT_TIME_DIGITS, TIME_DIGITS)
        }
        "BOOLEAN" | "DATE" | "VARIANT" | "OBJECT" | "ARRAY" | "GEOGRAPHY" | "GEOMETRY" => {
            without_size(name)
        }
        _ => None,
    }
}

/// Reads what is between a type's parentheses.
fn parse_sizes(text: &str) -> Option<Vec<u32>> {
    text.split(',').map(|size| size.trim().parse().ok()).collect()
}

fn number_type(sizes: &[u32]) -> Option<String> {
    let (precision, scale) = match *sizes {
        [] => (MAX_PRECISION, 0),
        [precision] => (precision, 0),
        [precision, scale] => (precision, scale),
        _ => return None,
    };
    let is_valid = (1..=MAX_PRECISION).contains(&precision) && scale <= precision.min(MAX_SCALE);
    is_valid.then(|| format!("NUMBER({precision},{scale})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn synonyms_and_defaults_are_resolved() {
        for (typed, described) in [
            ("int", "NUMBER(38,0)"),
            ("numeric", "NUMBER(38,0)"),
            (" Decimal ( 10 , 2 ) ", "NUMBER(10,2)"),
            ("double precision", "FLOAT"),
            ("string", "VARCHAR(16777216)"),
            ("char", "VARCHAR(1)"),
            ("datetime(0)", "TIMESTAMP_NTZ(0)"),
            ("timestamp_tz", "TIMESTAMP_TZ(9)"),
        ] {
            assert_eq!(normalize(typed).as_deref(), Some(described), "{typed}");
        }
    }

    #[test]
    fn impossible_types_are_refused() {
        let numbers = ["number(39)", "number(5,6)", "number(38,38)", "number(3,2,1)", "int(5)"];
        let others = ["varchar(0)", "varchar(5", "time(10)", "date(1)", "blob", "text not null"];
        for typed in numbers.into_iter().chain(others) {
            assert_eq!(normalize(typed), None, "{typed}");
        }
    }
}
