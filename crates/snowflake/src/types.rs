//! Snowflake's column types: which one each logical type gets, and the SQL that converts values.

use std::fmt;

use piste_model::LogicalType;

const MAX_TEXT_CHARS: u32 = 134_217_728;
const MAX_BINARY_BYTES: u32 = 67_108_864;
/// The most digits that a NUMBER has after the point.
const MAX_SCALE: u8 = 37;
/// The length of a decimal with 38 digits after the point: a sign, "0." and the digits.
const LONG_FRACTION_CHARS: u32 = 41;
const UUID_CHARS: u32 = 36;
/// The end of a text column's declaration, by which it compares bytes.
pub(crate) const EMPTY_COLLATION: &str = " COLLATE ''";

/// A column type. It is displayed as `DESCRIBE TABLE` spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ColumnType {
    Boolean,
    Number { precision: u8, scale: u8 },
    Float,
    Date,
    Time(u8),
    TimestampNtz(u8),
    TimestampTz(u8),
    Varchar(u32),
    Binary(u32),
    Variant,
}

impl ColumnType {
    /// The type that piste gives a column for these values.
    pub(crate) fn of(logical: LogicalType) -> Self {
        let integer = |precision| Self::Number { precision, scale: 0 };
        match logical {
            LogicalType::Boolean => Self::Boolean,
            LogicalType::Uint8 => integer(3),
            LogicalType::Int16 => integer(5),
            LogicalType::Int32 => integer(10),
            LogicalType::Int64 => integer(19),
            LogicalType::Decimal { precision, scale } if scale <= MAX_SCALE => {
                Self::Number { precision, scale }
            }
            LogicalType::Decimal { .. } => Self::Varchar(LONG_FRACTION_CHARS),
            LogicalType::Float32 | LogicalType::Float64 => Self::Float,
            LogicalType::Date => Self::Date,
            LogicalType::Time { digits } => Self::Time(digits),
            LogicalType::Timestamp { digits } => Self::TimestampNtz(digits),
            LogicalType::TimestampOffset { digits } | LogicalType::Instant { digits } => {
                Self::TimestampTz(digits)
            }
            LogicalType::Text { max_chars } => {
                Self::Varchar(max_chars.unwrap_or(MAX_TEXT_CHARS).min(MAX_TEXT_CHARS))
            }
            LogicalType::Binary { max_bytes } => {
                Self::Binary(max_bytes.unwrap_or(MAX_BINARY_BYTES))
            }
            LogicalType::Uuid => Self::Varchar(UUID_CHARS),
            LogicalType::Json => Self::Variant,
            // No NUMBER holds every value of a number without a limit.
            LogicalType::Number | LogicalType::Variant | LogicalType::Array { .. } => {
                Self::Varchar(MAX_TEXT_CHARS)
            }
        }
    }

    /// Reads a type as `DESCRIBE TABLE` spells it. `None` for a type that piste never writes.
    pub fn parse(described: &str) -> Option<Self> {
        let mut parts = described.split(['(', ',', ')', ' ']);
        let name = parts.next()?;
        let mut next_size = || parts.next()?.parse::<u32>().ok();
        Some(match name {
            "BOOLEAN" => Self::Boolean,
            "NUMBER" => Self::Number { precision: next_size()? as u8, scale: next_size()? as u8 },
            "FLOAT" => Self::Float,
            "DATE" => Self::Date,
            "TIME" => Self::Time(next_size()? as u8),
            "TIMESTAMP_NTZ" => Self::TimestampNtz(next_size()? as u8),
            "TIMESTAMP_TZ" => Self::TimestampTz(next_size()? as u8),
            "VARCHAR" => Self::Varchar(next_size()?),
            "BINARY" => Self::Binary(next_size()?),
            "VARIANT" => Self::Variant,
            _ => return None,
        })
    }

    /// The logical type whose values a column of this type holds.
    pub(crate) fn logical(self) -> LogicalType {
        match self {
            Self::Boolean => LogicalType::Boolean,
            Self::Number { precision, scale } => LogicalType::Decimal { precision, scale },
            Self::Float => LogicalType::Float64,
            Self::Date => LogicalType::Date,
            Self::Time(digits) => LogicalType::Time { digits },
            Self::TimestampNtz(digits) => LogicalType::Timestamp { digits },
            Self::TimestampTz(digits) => LogicalType::TimestampOffset { digits },
            Self::Varchar(length) => LogicalType::Text { max_chars: Some(length) },
            Self::Binary(length) => LogicalType::Binary { max_bytes: Some(length) },
            Self::Variant => LogicalType::Json,
        }
    }

    /// The type as it is written in a column's definition. Text gets the empty collation, since a
    /// default collation of the schema would make different keys equal.
    pub(crate) fn declaration(self) -> String {
        match self {
            Self::Varchar(_) => format!("{self}{EMPTY_COLLATION}"),
            _ => self.to_string(),
        }
    }

    /// Whether ALTER COLUMN can change a column from `old` to this type.
    pub(crate) fn can_alter_from(self, old: Self) -> bool {
        match (self, old) {
            (Self::Varchar(length), Self::Varchar(old_length)) => length >= old_length,
            (
                Self::Number { precision, scale },
                Self::Number { precision: old_precision, scale: old_scale },
            ) => scale == old_scale && precision >= old_precision,
            _ => false,
        }
    }

    /// SQL that gives a value of this type as text, with all its digits. Floats stay floats, since
    /// Snowflake rounds their text.
    pub(crate) fn to_text(self, value: &str) -> String {
        let formatted = |format| format!("TO_CHAR({value}, '{format}')");
        match self {
            Self::Float | Self::Varchar(_) => value.to_owned(),
            Self::Boolean | Self::Number { .. } => format!("{value}::VARCHAR"),
            Self::Date => formatted("YYYY-MM-DD"),
            Self::Time(_) => formatted("HH24:MI:SS.FF9"),
            Self::TimestampNtz(_) => formatted("YYYY-MM-DD HH24:MI:SS.FF9"),
            Self::TimestampTz(_) => formatted("YYYY-MM-DD HH24:MI:SS.FF9TZH:TZM"),
            Self::Binary(_) => format!("HEX_ENCODE({value})"),
            Self::Variant => format!("TO_JSON({value})"),
        }
    }

    /// SQL that turns a value as piste sends it, in a file or inline, into this type.
    pub fn cast(self, value: &str) -> String {
        match self {
            Self::Binary(_) => format!("TO_BINARY({value}::VARCHAR({MAX_TEXT_CHARS}), 'HEX')"),
            // With 'd', the last of an object's repeated keys counts. Without, they are refused.
            Self::Variant => format!("PARSE_JSON({value}::VARCHAR({MAX_TEXT_CHARS}), 'd')"),
            _ => format!("{value}::{self}"),
        }
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean => write!(f, "BOOLEAN"),
            Self::Number { precision, scale } => write!(f, "NUMBER({precision},{scale})"),
            Self::Float => write!(f, "FLOAT"),
            Self::Date => write!(f, "DATE"),
            Self::Time(digits) => write!(f, "TIME({digits})"),
            Self::TimestampNtz(digits) => write!(f, "TIMESTAMP_NTZ({digits})"),
            Self::TimestampTz(digits) => write!(f, "TIMESTAMP_TZ({digits})"),
            Self::Varchar(length) => write!(f, "VARCHAR({length})"),
            Self::Binary(length) => write!(f, "BINARY({length})"),
            Self::Variant => write!(f, "VARIANT"),
        }
    }
}
