//! Writes rows in COPY's binary format, which spares the server the parsing of their values.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64NanosecondType,
    TimestampMicrosecondType, UInt8Type,
};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType};
use piste_connector::WriteBatch;
use piste_model::{CellState, LogicalType, Rows, text};

use super::binary::{DAYS_FROM_1970_TO_2000, MICROS_FROM_1970_TO_2000, NULL_LENGTH};
use super::numeric;
use crate::types::split_sizes;

/// The first byte of a `jsonb` in binary, before its text.
const JSONB_VERSION: u8 = 1;

/// How a column's values are written.
#[derive(Clone, Copy)]
pub(super) struct Form {
    logical: LogicalType,
    is_jsonb: bool,
}

impl Form {
    /// The form of a batch's column for one of this type on the server. `None` unless every value
    /// is stored from that just as it would be from its text.
    pub(super) fn of(batch: &WriteBatch, column: usize, sql_type: &str) -> Option<Self> {
        use LogicalType::*;
        let logical = batch.types[column];
        let (name, _) = split_sizes(sql_type);
        let fits = match (logical, name.as_str()) {
            (Number, "numeric") => {
                batch.pieces.iter().all(|rows| has_only_plain_numbers(&rows.columns[column]))
            }
            (Boolean, "boolean")
            | (Uint8 | Int16, "smallint")
            | (Int32, "integer")
            | (Int64, "bigint")
            | (Decimal { .. }, "numeric")
            | (Float32, "real")
            | (Float64, "double precision")
            | (Date, "date")
            | (Time { digits: ..=6 }, "time without time zone")
            | (Timestamp { digits: ..=6 }, "timestamp without time zone")
            | (Instant { .. }, "timestamp with time zone")
            | (Text { .. } | Json, "text" | "character varying" | "character" | "json" | "jsonb")
            | (Binary { .. }, "bytea")
            | (Uuid, "uuid") => true,
            _ => false,
        };
        let has_raw_cell = batch.pieces.iter().any(|rows| has_raw_cell(rows, column));
        (fits && !has_raw_cell).then_some(Self { logical, is_jsonb: name == "jsonb" })
    }
}

fn has_only_plain_numbers(array: &ArrayRef) -> bool {
    array.as_string::<i32>().iter().flatten().all(numeric::is_plain)
}

fn has_raw_cell(rows: &Rows, column: usize) -> bool {
    let is_raw = |row| matches!(rows.cell_state(row, column), Some(CellState::Raw(_)));
    rows.has_cell_states() && (0..rows.len()).any(is_raw)
}

/// Appends the value in a row, which is not NULL.
type ValueWriter<'a> = Box<dyn FnMut(usize, &mut Vec<u8>) + 'a>;

/// These columns of the picked rows, without the format's header and trailer.
pub(super) fn encode(rows: &Rows, picked: &[usize], columns: &[usize], forms: &[Form]) -> Vec<u8> {
    let mut writers = Vec::with_capacity(columns.len());
    for (&index, &form) in columns.iter().zip(forms) {
        let array = &rows.columns[index];
        writers.push((array.nulls(), writer(form, array)));
    }
    let mut out = Vec::with_capacity(2 * super::PART_BYTES);
    for &row in picked {
        out.extend((columns.len() as i16).to_be_bytes());
        for (nulls, write) in &mut writers {
            out.extend(NULL_LENGTH.to_be_bytes());
            if nulls.is_some_and(|nulls| nulls.is_null(row)) {
                continue;
            }
            let start = out.len();
            write(row, &mut out);
            let length = (out.len() - start) as i32;
            out[start - size_of::<i32>()..start].copy_from_slice(&length.to_be_bytes());
        }
    }
    out
}

fn writer(form: Form, array: &ArrayRef) -> ValueWriter<'_> {
    use LogicalType::*;
    match form.logical {
        Boolean => {
            let values = array.as_boolean();
            Box::new(|row, out| out.push(values.value(row).into()))
        }
        Uint8 => fixed::<UInt8Type, _>(array, |value| i16::from(value).to_be_bytes()),
        Int16 => fixed::<Int16Type, _>(array, i16::to_be_bytes),
        Int32 => fixed::<Int32Type, _>(array, i32::to_be_bytes),
        Int64 => fixed::<Int64Type, _>(array, i64::to_be_bytes),
        Float32 => fixed::<Float32Type, _>(array, f32::to_be_bytes),
        Float64 => fixed::<Float64Type, _>(array, f64::to_be_bytes),
        Date => fixed::<Date32Type, _>(array, |days| (days - DAYS_FROM_1970_TO_2000).to_be_bytes()),
        Time { .. } => {
            fixed::<Time64NanosecondType, _>(array, |nanos| (nanos / 1000).to_be_bytes())
        }
        Timestamp { digits: ..=6 } | Instant { .. } => {
            fixed::<TimestampMicrosecondType, _>(array, |micros| {
                (micros - MICROS_FROM_1970_TO_2000).to_be_bytes()
            })
        }
        Decimal { .. } | Number => {
            let write_text = text::writer(form.logical, array);
            let mut text = String::new();
            Box::new(move |row, out| {
                text.clear();
                write_text(row, &mut text);
                numeric::encode(&text, out);
            })
        }
        Binary { .. } => {
            let values = array.as_binary::<i32>();
            Box::new(|row, out| out.extend_from_slice(values.value(row)))
        }
        Uuid => {
            let values = array.as_fixed_size_binary();
            Box::new(|row, out| out.extend_from_slice(values.value(row)))
        }
        _ => {
            let values = array.as_string::<i32>();
            Box::new(move |row, out| {
                out.extend(form.is_jsonb.then_some(JSONB_VERSION));
                out.extend_from_slice(values.value(row).as_bytes());
            })
        }
    }
}

/// The writer for values that have `N` bytes each.
fn fixed<'a, T: ArrowPrimitiveType, const N: usize>(
    array: &'a ArrayRef,
    to_bytes: impl Fn(T::Native) -> [u8; N] + 'a,
) -> ValueWriter<'a> {
    let values = array.as_primitive::<T>().values();
    Box::new(move |row, out| out.extend_from_slice(&to_bytes(values[row])))
}
