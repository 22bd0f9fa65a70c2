//! Column types that belong to no one database, and the Arrow type of each.

use arrow_schema::{DataType, Field, Fields, TimeUnit};
use serde::{Deserialize, Serialize};

/// A tick is 100 ns. Nanoseconds in 64 bits would span only the years 1677 to 2262.
pub const TICKS_PER_SECOND: i64 = 10_000_000;
/// The digits after the point of a time in ticks.
pub(crate) const TICK_DIGITS: u8 = 7;
pub(crate) const MICROS_PER_SECOND: i64 = 1_000_000;
pub(crate) const NANOS_PER_SECOND: i64 = 1_000_000_000;
pub(crate) const SECONDS_PER_DAY: i64 = 86_400;

/// What a column holds, whichever database it comes from. In times, `digits` counts those after
/// the point of the seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum LogicalType {
    Boolean,
    Uint8,
    Int16,
    Int32,
    Int64,
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// A decimal of any size, as text.
    Number,
    Float32,
    Float64,
    Date,
    Time {
        digits: u8,
    },
    /// A date and time without a zone: microseconds since 1970 up to six `digits`, ticks above.
    Timestamp {
        digits: u8,
    },
    /// A date and time that keeps its offset: ticks since 1970 in UTC, and the offset in minutes.
    TimestampOffset {
        digits: u8,
    },
    /// A point in time that keeps no offset: microseconds since 1970 in UTC.
    Instant {
        digits: u8,
    },
    Text {
        max_chars: Option<u32>,
    },
    Binary {
        max_bytes: Option<u32>,
    },
    Uuid,
    Json,
    /// A value that brings its own type, as `type:text`.
    Variant,
    /// An array, as text in the form `{1,"a b",NULL}`.
    Array {
        element: Element,
    },
}

/// What the elements of an array are in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Element {
    Boolean,
    Number,
    Text,
}

impl LogicalType {
    /// Whether it is a time with more digits after the point than PostgreSQL keeps.
    pub fn has_seven_digits(self) -> bool {
        matches!(
            self,
            Self::Time { digits } | Self::Timestamp { digits } | Self::TimestampOffset { digits }
                if digits == TICK_DIGITS
        )
    }

    /// Text of any length.
    pub const TEXT: Self = Self::Text { max_chars: None };

    /// The Arrow type of a column of this type.
    pub fn arrow(self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Uint8 => DataType::UInt8,
            Self::Int16 => DataType::Int16,
            Self::Int32 => DataType::Int32,
            Self::Int64 => DataType::Int64,
            Self::Decimal { precision, scale } => DataType::Decimal128(precision, scale as i8),
            Self::Float32 => DataType::Float32,
            Self::Float64 => DataType::Float64,
            Self::Date => DataType::Date32,
            Self::Time { .. } => DataType::Time64(TimeUnit::Nanosecond),
            Self::Timestamp { digits: ..=6 } | Self::Instant { .. } => {
                DataType::Timestamp(TimeUnit::Microsecond, None)
            }
            Self::Timestamp { .. } => DataType::Int64,
            Self::TimestampOffset { .. } => DataType::Struct(Self::offset_fields()),
            Self::Text { .. } | Self::Json | Self::Variant | Self::Number | Self::Array { .. } => {
                DataType::Utf8
            }
            Self::Binary { .. } => DataType::Binary,
            Self::Uuid => DataType::FixedSizeBinary(16),
        }
    }

    /// An exact number's digits before and after the point. `None` for other types.
    pub fn digits(self) -> Option<(u8, u8)> {
        match self {
            Self::Uint8 => Some((3, 0)),
            Self::Int16 => Some((5, 0)),
            Self::Int32 => Some((10, 0)),
            Self::Int64 => Some((19, 0)),
            Self::Decimal { precision, scale } => Some((precision.saturating_sub(scale), scale)),
            _ => None,
        }
    }

    /// Whether every value of `other` is a value of this type.
    pub fn holds(self, other: Self) -> bool {
        use LogicalType::*;
        let is_at_least = |own: Option<u32>, other: Option<u32>| {
            own.unwrap_or(u32::MAX) >= other.unwrap_or(u32::MAX)
        };
        match (self, other) {
            _ if self == other => true,
            (Int16 | Int32 | Int64, Uint8 | Int16 | Int32) => self.digits() > other.digits(),
            (Decimal { .. }, _) => match (self.digits(), other.digits()) {
                (Some((whole, scale)), Some((other_whole, other_scale))) => {
                    whole >= other_whole && scale >= other_scale
                }
                _ => false,
            },
            (Number, _) => other.digits().is_some(),
            (Float64, Float32) => true,
            (Time { digits }, Time { digits: other })
            | (Timestamp { digits }, Timestamp { digits: other })
            | (Instant { digits }, Instant { digits: other })
            | (
                TimestampOffset { digits },
                TimestampOffset { digits: other } | Instant { digits: other },
            ) => digits >= other,
            (Text { max_chars }, Text { max_chars: other }) => is_at_least(max_chars, other),
            (Binary { max_bytes }, Binary { max_bytes: other }) => is_at_least(max_bytes, other),
            _ => false,
        }
    }

    /// The Arrow fields of a [`Self::TimestampOffset`].
    pub fn offset_fields() -> Fields {
        Fields::from(vec![
            Field::new("utc", DataType::Int64, true),
            Field::new("minutes", DataType::Int16, true),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::LogicalType::*;

    #[test]
    fn a_type_holds_another_if_it_has_room_for_every_value() {
        let decimal = |precision, scale| Decimal { precision, scale };
        assert!(Int64.holds(Int32));
        assert!(!Int16.holds(Int32));
        assert!(decimal(12, 2).holds(Int32));
        assert!(!decimal(11, 2).holds(Int32));
        assert!(!decimal(20, 1).holds(decimal(5, 2)));
        assert!(Text { max_chars: None }.holds(Text { max_chars: Some(9) }));
        assert!(!Text { max_chars: Some(9) }.holds(Text { max_chars: None }));
        assert!(TimestampOffset { digits: 6 }.holds(Instant { digits: 6 }));
        assert!(!Instant { digits: 6 }.holds(TimestampOffset { digits: 6 }));
    }
}
