//! The Snowflake type of each logical type, and whether an existing column can take it.

use piste_model::LogicalType;

const MAX_TEXT: u32 = 134_217_728;
const MAX_BINARY: u32 = 67_108_864;
const MAX_SCALE: u8 = 37;

/// A column type as `DESCRIBE TABLE` spells it.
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
    pub(crate) fn of(logical: LogicalType) -> Self {
        let integer = |precision| Self::Number { precision, scale: 0 };
        match logical {
            LogicalType::Boolean => Self::Boolean,
            LogicalType::Uint8 => integer(3),
            LogicalType::Int16 => integer(5),
            LogicalType::Int32 => integer(10),
            LogicalType::Int64 => integer(19),
            LogicalType::Decimal { precision, scale: scale @ ..=MAX_SCALE } => {
                Self::Number { precision, scale }
            }
            // No NUMBER has 38 digits after the point: a sign, "0." and the digits.
            LogicalType::Decimal { .. } => Self::Varchar(41),
            LogicalType::Float32 | LogicalType::Float64 => Self::Float,
            LogicalType::Date => Self::Date,
            LogicalType::Time { digits } => Self::Time(digits),
            LogicalType::Timestamp { digits } => Self::TimestampNtz(digits),
            LogicalType::TimestampOffset { digits } | LogicalType::Instant { digits } => {
                Self::TimestampTz(digits)
            }
            LogicalType::Text { max_chars } => {
                Self::Varchar(max_chars.unwrap_or(MAX_TEXT).min(MAX_TEXT))
            }
            LogicalType::Binary { max_bytes } => Self::Binary(max_bytes.unwrap_or(MAX_BINARY)),
            LogicalType::Uuid => Self::Varchar(36),
            LogicalType::Json => Self::Variant,
            // No NUMBER holds every value of a number without a limit.
            LogicalType::Number | LogicalType::Variant | LogicalType::Array { .. } => {
                Self::Varchar(MAX_TEXT)
            }
        }
    }

    /// `None` for a type that piste never writes.
    pub fn parse(described: &str) -> Option<Self> {
        let mut parts = described.split(['(', ',', ')', ' ']);
        let name = parts.next()?;
        let mut number = || parts.next()?.parse::<u32>().ok();
        Some(match name {
            "BOOLEAN" => Self::Boolean,
            "NUMBER" => Self::Number { precision: number()? as u8, scale: number()? as u8 },
            "FLOAT" => Self::Float,
            "DATE" => Self::Date,
            "TIME" => Self::Time(number()? as u8),
            "TIMESTAMP_NTZ" => Self::TimestampNtz(number()? as u8),
            "TIMESTAMP_TZ" => Self::TimestampTz(number()? as u8),
            "VARCHAR" => Self::Varchar(number()?),
            "BINARY" => Self::Binary(number()?),
            "VARIANT" => Self::Variant,
            _ => return None,
        })
    }

    pub(crate) fn holds(self) -> LogicalType {
        match self {
            Self::Boolean => LogicalType::Boolean,
            Self::Number { precision, scale } => LogicalType::Decimal { precision, scale },
            Self::Float => LogicalType::Float64,
            Self::Date => LogicalType::Date,
            Self::Time(digits) => LogicalType::Time { digits },
            Self::TimestampNtz(digits) => LogicalType::Timestamp { digits },
            Self::TimestampTz(digits) => LogicalType::TimestampOffset { digits },
            Self::Varchar(most) => LogicalType::Text { max_chars: Some(most) },
            Self::Binary(most) => LogicalType::Binary { max_bytes: Some(most) },
            Self::Variant => LogicalType::Json,
        }
    }

    /// As a column is declared. A default collation of the schema would make different keys equal.
    pub(crate) fn declared(self) -> String {
        format!("{self}{}", if matches!(self, Self::Varchar(_)) { " COLLATE ''" } else { "" })
    }

    /// Whether ALTER COLUMN can make this change.
    pub(crate) fn grows_from(self, old: Self) -> bool {
        match (self, old) {
            (Self::Varchar(new), Self::Varchar(old)) => new >= old,
            (
                Self::Number { precision, scale },
                Self::Number { precision: old, scale: old_scale },
            ) => scale == old_scale && precision >= old,
            _ => false,
        }
    }

    /// A value of this type with all its digits. Floats stay floats, since their text is rounded.
    pub(crate) fn as_text(self, value: &str) -> String {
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

    /// Turns a value as it travels, in a file or inline, into this type.
    pub fn convert(self, value: &str) -> String {
        match self {
            Self::Binary(_) => format!("TO_BINARY({value}::VARCHAR({MAX_TEXT}), 'HEX')"),
            Self::Variant => format!("PARSE_JSON({value}::VARCHAR({MAX_TEXT}))"),
            _ => format!("{value}::{self}"),
        }
    }
}

impl std::fmt::Display for ColumnType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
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
