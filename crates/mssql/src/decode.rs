//! From the driver's cells to Arrow arrays. Loads and the change stream both come through here.

use std::sync::Arc;

use piste_model::{
    CellState, ColumnBuilder, Error, Result, RowsBuilder, TICKS_PER_SECOND, TableDef,
};
use tiberius::ColumnData;
use tiberius::time::{DateTime2, Time};

/// One value may be this large, as it comes over the wire. Arrow's offsets end at 2 GiB.
const MAX_VALUE_BYTES: usize = 512 << 20;
const DAYS_FROM_0001_TO_1970: i64 = 719_162;
const DAYS_FROM_1900_TO_1970: i64 = 25_567;
const TICKS_PER_DAY: i64 = 86_400 * TICKS_PER_SECOND;

pub(crate) type Cell = ColumnData<'static>;

pub(crate) struct Decoder {
    table: Arc<TableDef>,
    pub(crate) rows: RowsBuilder,
    /// Reused for each text cell.
    text: String,
}

impl Decoder {
    pub(crate) fn new(table: &Arc<TableDef>) -> Self {
        Self { table: table.clone(), rows: RowsBuilder::new(&table.columns), text: String::new() }
    }

    /// Appends one row. A cell that is `None` is unknown.
    pub(crate) fn push<'a>(&mut self, cells: impl Iterator<Item = Option<&'a Cell>>) -> Result<()> {
        let Self { table, rows, text } = self;
        for (index, cell) in cells.take(rows.columns.len()).enumerate() {
            let refuse = |problem: &str| {
                Error::data(format!(
                    "{}, column {}: {problem}",
                    table.name, table.columns[index].name
                ))
            };
            if let Some(ColumnData::Binary(Some(bytes))) = cell {
                if bytes.len() > MAX_VALUE_BYTES {
                    return Err(refuse(
                        "a value is larger than 512 MiB, which is the most piste reads",
                    ));
                }
                rows.bytes += bytes.len();
            }
            match (&mut rows.columns[index], cell) {
                (_, None) => rows.push_cell_state(index, CellState::Unknown),
                (ColumnBuilder::Text(builder), Some(ColumnData::Binary(Some(bytes)))) => {
                    match decode_utf16(bytes, text) {
                        true => builder.append_value(&text),
                        false => rows.push_cell_state(index, CellState::Raw(text)),
                    }
                }
                (builder, Some(cell)) if is_null(cell) => builder.push_null(),
                (builder, Some(cell)) => push(builder, cell)
                    .ok_or_else(|| refuse("its type has changed at the source"))?,
            }
        }
        rows.end_row();
        Ok(())
    }
}

pub(crate) fn is_null(cell: &Cell) -> bool {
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

/// False if there is a lone surrogate, which is then written as `\uD83D`.
fn decode_utf16(bytes: &[u8], text: &mut String) -> bool {
    text.clear();
    let units = bytes.as_chunks().0.iter().map(|&unit| u16::from_le_bytes(unit));
    if units.clone().fold(0, |bits, unit| bits | unit) < 0x80 {
        text.extend(units.map(|unit| char::from(unit as u8 & 0x7F)));
        return true;
    }
    let mut valid = true;
    for decoded in char::decode_utf16(units) {
        match decoded {
            Ok(character) => text.push(character),
            Err(lone) => {
                text.push_str(&format!("\\u{:04X}", lone.unpaired_surrogate()));
                valid = false;
            }
        }
    }
    valid
}

/// `None` if the cell is not of this column's type.
fn push(builder: &mut ColumnBuilder, cell: &Cell) -> Option<()> {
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

fn time_ticks(time: Time) -> Option<i64> {
    let ticks_per_increment = 10_i64.pow(7_u32.checked_sub(time.scale().into())?);
    i64::try_from(time.increments()).ok()?.checked_mul(ticks_per_increment)
}

fn datetime2_ticks(value: DateTime2) -> Option<i64> {
    let days = i64::from(value.date().days()) - DAYS_FROM_0001_TO_1970;
    days.checked_mul(TICKS_PER_DAY)?.checked_add(time_ticks(value.time())?)
}

/// Ticks since 1970.
pub(crate) fn timestamp_ticks(cell: &Cell) -> Option<i64> {
    let (days, millis) = match cell {
        ColumnData::DateTime2(Some(value)) => return datetime2_ticks(*value),
        // Three-hundredths of a second, rounded as the server shows them: .000, .003, .007.
        ColumnData::DateTime(Some(value)) => {
            (i64::from(value.days()), (i64::from(value.seconds_fragments()) * 10 + 1) / 3)
        }
        ColumnData::SmallDateTime(Some(value)) => {
            (i64::from(value.days()), i64::from(value.seconds_fragments()) * 60_000)
        }
        _ => return None,
    };
    (days - DAYS_FROM_1900_TO_1970).checked_mul(TICKS_PER_DAY)?.checked_add(millis * 10_000)
}
