//! Converts values to the form in which they are sent to Snowflake.
//!
//! Numbers are sent as numbers. Dates and times are sent as text, since Parquet has no type for
//! seven digits over 9,999 years or for an offset. Binary is sent as hex, since COPY may take it
//! for text. Inline values have the same text, so one cast serves for files and inline values.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type, Int16Type, UInt8Type};
use piste_model::{LogicalType, text};

use crate::types::ColumnType;

/// A column's values as they are sent.
pub(crate) struct WireColumn {
    /// The type that the values have after the conversion.
    pub(crate) logical: LogicalType,
    pub(crate) values: ArrayRef,
}

pub(crate) fn convert(logical: LogicalType, values: &ArrayRef) -> WireColumn {
    match (logical, ColumnType::of(logical)) {
        (LogicalType::Uint8, _) => {
            let widened = values.as_primitive::<UInt8Type>().unary::<_, Int16Type>(i16::from);
            WireColumn { logical: LogicalType::Int16, values: Arc::new(widened) }
        }
        (LogicalType::Float32, _) => {
            let widened = values.as_primitive::<Float32Type>().unary::<_, Float64Type>(f64::from);
            WireColumn { logical: LogicalType::Float64, values: Arc::new(widened) }
        }
        (_, ColumnType::Boolean | ColumnType::Number { .. } | ColumnType::Float) => {
            WireColumn { logical, values: values.clone() }
        }
        _ => {
            let texts = text::column(logical, values);
            WireColumn { logical: LogicalType::TEXT, values: Arc::new(texts) }
        }
    }
}
