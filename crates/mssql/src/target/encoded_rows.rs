//! Turns a batch's Arrow columns into the driver's cells.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    ArrowPrimitiveType, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, UInt8Type,
};
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use piste_connector::{InlineLimits, WriteBatch};
use piste_model::{LogicalType, Rows, text};
use tiberius::ColumnData;

use super::types::{is_text, transfer_type};

/// A batch's rows in their [`transfer_type`]s.
pub(super) struct EncodedRows {
    /// Each piece's columns.
    pieces: Vec<Vec<ArrayRef>>,
    /// Present if the rows are to travel as parameters of INSERTs, and not in bulk.
    pub(super) inline: Option<InlineLimits>,
}

impl EncodedRows {
    pub(super) fn new(batch: &WriteBatch) -> Self {
        let encode_column = |(&logical, array): (&LogicalType, &ArrayRef)| -> ArrayRef {
            if is_text(transfer_type(logical)) {
                Arc::new(text::column(logical, array))
            } else {
                array.clone()
            }
        };
        let encode_piece =
            |rows: &Rows| batch.types.iter().zip(&rows.columns).map(encode_column).collect();
        Self { pieces: batch.pieces.iter().map(encode_piece).collect(), inline: batch.inline }
    }

    pub(super) fn column_count(&self) -> usize {
        self.pieces.first().map_or(0, Vec::len)
    }

    /// For each row: its number, and then its cells in these columns.
    pub(super) fn numbered_rows<'a>(
        &'a self,
        columns: &'a [usize],
    ) -> impl Iterator<Item = Vec<ColumnData<'a>>> + Send {
        let rows_of =
            |arrays: &'a Vec<ArrayRef>| (0..arrays[0].len()).map(move |row| (arrays, row));
        self.pieces.iter().flat_map(rows_of).zip(0..).map(|((arrays, row), number)| {
            let mut cells = Vec::with_capacity(1 + columns.len());
            cells.push(ColumnData::I64(Some(number)));
            cells.extend(columns.iter().map(|&index| cell(&arrays[index], row)));
            cells
        })
    }
}

fn cell(array: &ArrayRef, row: usize) -> ColumnData<'_> {
    let is_valid = array.is_valid(row);
    match array.data_type() {
        DataType::Boolean => ColumnData::Bit(is_valid.then(|| array.as_boolean().value(row))),
        DataType::UInt8 => ColumnData::U8(number::<UInt8Type>(array, row)),
        DataType::Int16 => ColumnData::I16(number::<Int16Type>(array, row)),
        DataType::Int32 => ColumnData::I32(number::<Int32Type>(array, row)),
        DataType::Int64 => ColumnData::I64(number::<Int64Type>(array, row)),
        DataType::Float32 => ColumnData::F32(number::<Float32Type>(array, row)),
        DataType::Float64 => ColumnData::F64(number::<Float64Type>(array, row)),
        DataType::Binary => {
            let bytes = is_valid.then(|| array.as_binary::<i32>().value(row));
            ColumnData::Binary(bytes.map(Cow::Borrowed))
        }
        _ => {
            let text = is_valid.then(|| array.as_string::<i32>().value(row));
            ColumnData::String(text.map(Cow::Borrowed))
        }
    }
}

fn number<T: ArrowPrimitiveType>(array: &ArrayRef, row: usize) -> Option<T::Native> {
    array.is_valid(row).then(|| array.as_primitive::<T>().value(row))
}
