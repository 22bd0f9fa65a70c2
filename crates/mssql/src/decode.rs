//! Turns the driver's cells into Arrow arrays, for loads and for the change stream alike.
//!
//! A tick is 100 ns, the finest unit of SQL Server's times.

use std::sync::Arc;

use piste_model::{
    CellState, ColumnBuilder, Error, Result, RowsBuilder, TICKS_PER_SECOND, TableDef,
};
use tiberius::ColumnData;
use tiberius::time::{DateTime2, Time};

use crate::connection::{Cell, Row};

/// The largest value that is read, as it comes over the wire. Arrow's offsets end at 2 GiB.
const MAX_VALUE_BYTES: usize = 512 << 20;
const DAYS_FROM_0001_TO_1970: i64 = 719_162;
const DAYS_FROM_1900_TO_1970: i64 = 25_567;
const TICKS_PER_DAY: i64 = 86_400 * TICKS_PER_SECOND;

/// Gathers rows that were selected with [`crate::types::select_exact`].
pub(crate) struct RowDecoder {
    table: Arc<TableDef>,
    pub(crate) rows: RowsBuilder,
    /// Reused for each text cell.
    text_buffer: String,
}

/// A value or NULL, or else why the source has given neither.
pub(crate) type GivenCell<'a> = Result<&'a Cell, CellState<'static>>;

impl RowDecoder {
    pub(crate) fn new(table: &Arc<TableDef>) -> Self {
        let rows = RowsBuilder::new(&table.columns);
        Self { table: table.clone(), rows, text_buffer: String::new() }
    }

    /// Appends a row of a result, in which the table's columns start at `first_column`.
    pub(crate) fn push_row(&mut self, row: &Row, first_column: usize) -> Result<()> {
        self.push_cells(row.cells_from(first_column).map(Ok))
    }

    /// Appends one row.
    pub(crate) fn push_cells<'a>(
        &mut self,
        cells: impl Iterator<Item = GivenCell<'a>>,
    ) -> Result<()> {
        let Self { table, rows, text_buffer } = self;
        for (index, cell) in cells.take(rows.columns.len()).enumerate() {
            let column_error = |problem: &str| {
                let column = &table.columns[index].name;
                Error::data(format!("{}, column {column}: {problem}", table.name))
            };
            let cell = match cell {
                Ok(cell) => cell,
                Err(state) => {
                    rows.push_cell_state(index, state);
                    continue;
                }
            };
            if let ColumnData::Binary(Some(bytes)) = cell {
                if bytes.len() > MAX_VALUE_BYTES {
                    let problem = "a value is larger than 512 MiB, which is the most piste reads";
                    return Err(column_error(problem));
                }
                rows.bytes += bytes.len();
            }
            match (&mut rows.columns[index], cell) {
                (ColumnBuilder::Text(builder), ColumnData::Binary(Some(bytes))) => {
                    match decode_utf16(bytes, text_buffer) {
                        Utf16::Valid => builder.append_value(&text_buffer),
                        Utf16::Invalid => rows.push_cell_state(index, CellState::Raw(text_buffer)),
                    }
                }
                (builder, cell) if is_null(cell) => builder.push_null(),
                (builder, cell) => append_value(builder, cell)
                    .ok_or_else(|| column_error("its type has changed at the source"))?,
            }
        }
        rows.end_row();
        Ok(())
    }
}

pub(crate) fn is_null(cell: &ColumnData<'_>) -> bool {
    use ColumnData::*;
    matches!(
        cell,
        U8(None)
            | I16(None)
            | I32(None)
            | I64(None)
            | F32(None)
            | F64(None)
            | Bit(None)
            | String(None)
            | Guid(None)
            | Binary(None)
            | Numeric(None)
            | Xml(None)
            | DateTime(None)
            | SmallDateTime(None)
            | Time(None)
            | Date(None)
            | DateTime2(None)
            | DateTimeOffset(None)
    )
}

#[derive(Debug, PartialEq, Eq)]
enum Utf16 {
    Valid,
    /// It has a lone surrogate.
    Invalid,
}

/// Replaces `text` with the decoded bytes. A lone surrogate is written as `\uD83D`.
fn decode_utf16(bytes: &[u8], text: &mut String) -> Utf16 {
    text.clear();
    let units = bytes.as_chunks().0.iter().map(|&unit| u16::from_le_bytes(unit));
    let is_ascii = units.clone().fold(0, |bits, unit| bits | unit) < 0x80;
    if is_ascii {
        text.extend(units.map(|unit| char::from(unit as u8 & 0x7F)));
        return Utf16::Valid;
    }
    let mut validity = Utf16::Valid;
    for decoded in char::decode_utf16(units) {
        match decoded {
            Ok(character) => text.push(character),
            Err(lone) => {
                text.push_str(&format!("\\u{:04X}", lone.unpaired_surrogate()));
                validity = Utf16::Invalid;
            }
        }
    }
    validity
}

/// Appends a value that is not NULL. `None` if the cell is not of the builder's type.
fn append_value(builder: &mut ColumnBuilder, cell: &Cell) -> Option<()> {
    use ColumnBuilder as B;
    match (builder, cell) {
        (B::Boolean(b), ColumnData::Bit(value)) => b.append_option(*value),
        (B::Uint8(b), ColumnData::U8(value)) => b.append_option(*value),
        (B::Int16(b), ColumnData::I16(value)) => b.append_option(*value),
        (B::Int32(b), ColumnData::I32(value)) => b.append_option(*value),
        (B::Int64(b), ColumnData::I64(value)) => b.append_option(*value),
        (B::Float32(b), ColumnData::F32(value)) => b.append_option(*value),
        (B::Float64(b), ColumnData::F64(value)) => b.append_option(*value),
        (B::Decimal(b, _, scale), ColumnData::Numeric(Some(value))) if value.scale() == *scale => {
            b.append_value(value.value());
        }
        (B::Date(b), ColumnData::Date(Some(date))) => {
            b.append_value((i64::from(date.days()) - DAYS_FROM_0001_TO_1970) as i32);
        }
        (B::Time(b, _), ColumnData::Time(Some(time))) => b.append_value(time_ticks(*time)? * 100),
        (B::Micros(b, _), cell) => b.append_value(timestamp_ticks(cell)? / 10),
        (B::Ticks(b), cell) => b.append_value(timestamp_ticks(cell)?),
        (B::Offset(utc, minutes, _), ColumnData::DateTimeOffset(Some(value))) => {
            // The wire holds UTC.
            utc.append_value(datetime2_ticks(value.datetime2())?);
            minutes.append_value(value.offset());
        }
        (B::Binary(b), ColumnData::Binary(Some(bytes))) => b.append_value(bytes),
        (B::Uuid(b), ColumnData::Guid(Some(id))) => b.append_value(id.as_bytes()).ok()?,
        _ => return None,
    }
    Some(())
}

/// Ticks since midnight.
fn time_ticks(time: Time) -> Option<i64> {
    let ticks_per_increment = 10_i64.pow(7_u32.checked_sub(time.scale().into())?);
    i64::try_from(time.increments()).ok()?.checked_mul(ticks_per_increment)
}

fn datetime2_ticks(value: DateTime2) -> Option<i64> {
    let days = i64::from(value.date().days()) - DAYS_FROM_0001_TO_1970;
    days.checked_mul(TICKS_PER_DAY)?.checked_add(time_ticks(value.time())?)
}

/// Ticks since 1970, or `None` if the cell holds no timestamp.
pub(crate) fn timestamp_ticks(cell: &Cell) -> Option<i64> {
    match cell {
        ColumnData::DateTime2(Some(value)) => datetime2_ticks(*value),
        ColumnData::DateTime(Some(value)) => {
            // Three-hundredths of a second, rounded as the server shows them: .000, .003, .007.
            let millis = (i64::from(value.seconds_fragments()) * 10 + 1) / 3;
            datetime_ticks(value.days().into(), millis)
        }
        ColumnData::SmallDateTime(Some(value)) => {
            let minutes = i64::from(value.seconds_fragments());
            datetime_ticks(value.days().into(), minutes * 60_000)
        }
        _ => None,
    }
}

fn datetime_ticks(days_since_1900: i64, millis_since_midnight: i64) -> Option<i64> {
    let days = days_since_1900 - DAYS_FROM_1900_TO_1970;
    days.checked_mul(TICKS_PER_DAY)?.checked_add(millis_since_midnight * 10_000)
}

#[cfg(test)]
mod tests {
    use tiberius::time::DateTime;

    use super::*;

    #[test]
    fn a_lone_surrogate_is_written_as_an_escape() {
        let mut text = String::new();
        assert_eq!(decode_utf16(&[b'a', 0, 0x3D, 0xD8, 0x00, 0xDE], &mut text), Utf16::Valid);
        assert_eq!(text, "a\u{1F600}");
        assert_eq!(decode_utf16(&[b'a', 0, 0x3D, 0xD8], &mut text), Utf16::Invalid);
        assert_eq!(text, "a\\uD83D");
    }

    #[test]
    fn a_datetime_is_rounded_as_the_server_shows_it() {
        let ticks = |fragments| {
            let value = DateTime::new(DAYS_FROM_1900_TO_1970 as i32, fragments);
            timestamp_ticks(&ColumnData::DateTime(Some(value)))
        };
        assert_eq!([1, 2, 3].map(ticks), [Some(30_000), Some(70_000), Some(100_000)]);
    }
}
