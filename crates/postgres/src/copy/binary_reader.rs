//! Reads a table's rows from COPY's binary format. They are the same as from its text.

use chrono::{Datelike, NaiveDate};
use piste_model::{Column, ColumnBuilder, Error, LogicalType, Result, RowsBuilder, TableDef};

use super::binary::{
    Cells, DAYS_FROM_1970_TO_2000, MICROS_FROM_1970_TO_2000, MICROS_PER_DAY, RowFrames,
};
use super::{MAX_VALUE_BYTES, NOT_UTF8, TOO_LARGE, numeric, value_error};
use crate::sql;

/// The days of the years 1 to 9999, counted from 1970. Others are raw cells.
const PLAIN_DAYS: std::ops::Range<i64> = -719_162..2_932_897;
/// The calendar repeats after 400 years, which have this many days.
const DAYS_PER_CYCLE: i64 = 146_097;
const OF_OTHER_TYPE: &str = "is not of the column's type";

/// The select list that gives each column of the row `t` in the form that is read here: a type of
/// piste's own in binary, and any other as the text that COPY would write.
pub(crate) fn select_list(table: &TableDef) -> String {
    sql::list(table.columns.iter().map(selected))
}

fn selected(column: &Column) -> String {
    use LogicalType::*;
    let value = format!("t.{}", sql::name(&column.name));
    let cast = match column.logical {
        Boolean => "boolean",
        Int16 => "smallint",
        Int32 => "integer",
        Int64 => "bigint",
        Float32 => "real",
        Float64 => "double precision",
        Decimal { .. } => "numeric",
        Date => "date",
        Time { .. } => "time",
        Timestamp { .. } => "timestamp",
        Instant { .. } => "timestamptz",
        Binary { .. } => "bytea",
        Uuid => "uuid",
        _ if ["text", "character varying"].contains(&column.base_type()) => "text",
        // A cast to text may give another text than the type's output does.
        _ => return format!("CASE WHEN num_nulls({value}) = 0 THEN concat({value}) END"),
    };
    format!("{value}::{cast}")
}

/// Reads the messages of one COPY of a table's [`select_list`].
pub(crate) struct BinaryReader<'a> {
    table: &'a TableDef,
    frames: RowFrames,
}

impl<'a> BinaryReader<'a> {
    pub(crate) fn new(table: &'a TableDef) -> Self {
        Self { table, frames: RowFrames::default() }
    }

    /// Appends one message's row, if it has one. After an error the builder is of no further use.
    pub(crate) fn decode(&mut self, message: &[u8], rows: &mut RowsBuilder) -> Result<()> {
        let malformed = || Error::data("PostgreSQL sent a row that cannot be read");
        let Some(row) = self.frames.row(message).ok_or_else(malformed)? else { return Ok(()) };
        let mut cells = row;
        for (index, column) in self.table.columns.iter().enumerate() {
            match cells.next_cell().ok_or_else(malformed)? {
                None => rows.push_text(index, None),
                Some(cell) => push(rows, index, column.logical, cell).map_err(|problem| {
                    value_error(self.table, |key| self.text_of(row, key), index, problem)
                })?,
            }
        }
        rows.end_row();
        Ok(())
    }

    /// A cell's text for a message, or its bytes if it has none.
    fn text_of(&self, mut row: Cells<'_>, column: usize) -> Vec<u8> {
        let cell = std::iter::from_fn(|| row.next_cell()).nth(column).flatten().unwrap_or_default();
        let column = &self.table.columns[column];
        let mut alone = RowsBuilder::new(std::slice::from_ref(column));
        if push(&mut alone, 0, column.logical, cell).is_err() {
            return cell.to_vec();
        }
        alone.end_row();
        alone.finish().text(column.logical, 0, 0).unwrap_or_default().into_bytes()
    }
}

/// Appends a cell. The error says what is wrong with its value.
fn push(
    rows: &mut RowsBuilder,
    index: usize,
    logical: LogicalType,
    cell: &[u8],
) -> Result<(), &'static str> {
    if cell.len() > MAX_VALUE_BYTES {
        return Err(TOO_LARGE);
    }
    if let ColumnBuilder::Text(_) = rows.columns[index] {
        rows.push_text(index, Some(str::from_utf8(cell).map_err(|_| NOT_UTF8)?));
    } else if push_value(&mut rows.columns[index], cell).is_some() {
        rows.bytes += cell.len();
    } else {
        rows.push_text(index, Some(&raw_text(logical, cell).ok_or(OF_OTHER_TYPE)?));
    }
    Ok(())
}

/// Appends a value. Gives `None`, and appends nothing, unless the column's type can hold it.
fn push_value(builder: &mut ColumnBuilder, cell: &[u8]) -> Option<()> {
    match builder {
        ColumnBuilder::Boolean(values) => {
            values.append_value(u8::from_be_bytes(cell.try_into().ok()?) != 0)
        }
        ColumnBuilder::Int16(values) => {
            values.append_value(i16::from_be_bytes(cell.try_into().ok()?))
        }
        ColumnBuilder::Int32(values) => {
            values.append_value(i32::from_be_bytes(cell.try_into().ok()?))
        }
        ColumnBuilder::Int64(values) => {
            values.append_value(i64::from_be_bytes(cell.try_into().ok()?))
        }
        // The text of a change has only one NaN.
        ColumnBuilder::Float32(values) => {
            let value = f32::from_be_bytes(cell.try_into().ok()?);
            values.append_value(if value.is_nan() { f32::NAN } else { value });
        }
        ColumnBuilder::Float64(values) => {
            let value = f64::from_be_bytes(cell.try_into().ok()?);
            values.append_value(if value.is_nan() { f64::NAN } else { value });
        }
        ColumnBuilder::Decimal(values, precision, scale) => {
            let value = numeric::decode(cell, *scale)?;
            let fits = value.unsigned_abs() < 10_u128.checked_pow((*precision).into())?;
            values.append_value(fits.then_some(value)?);
        }
        ColumnBuilder::Date(values) => {
            let days =
                i32::from_be_bytes(cell.try_into().ok()?).checked_add(DAYS_FROM_1970_TO_2000)?;
            values.append_value(PLAIN_DAYS.contains(&days.into()).then_some(days)?);
        }
        ColumnBuilder::Time(values, _) => {
            let micros = i64::from_be_bytes(cell.try_into().ok()?);
            values.append_value((0..MICROS_PER_DAY).contains(&micros).then(|| micros * 1000)?);
        }
        ColumnBuilder::Micros(values, _) => {
            let micros =
                i64::from_be_bytes(cell.try_into().ok()?).checked_add(MICROS_FROM_1970_TO_2000)?;
            values.append_value(
                PLAIN_DAYS.contains(&micros.div_euclid(MICROS_PER_DAY)).then_some(micros)?,
            );
        }
        ColumnBuilder::Binary(values) => values.append_value(cell),
        ColumnBuilder::Uuid(values) => values.append_value(cell).ok()?,
        _ => return None,
    }
    Some(())
}

/// The text that PostgreSQL writes for a value that the column's Arrow type cannot hold.
fn raw_text(logical: LogicalType, cell: &[u8]) -> Option<String> {
    match logical {
        LogicalType::Decimal { .. } if cell.get(4..6)? == numeric::NAN => Some("NaN".to_owned()),
        LogicalType::Time { .. } if cell == MICROS_PER_DAY.to_be_bytes() => {
            Some("24:00:00".to_owned())
        }
        LogicalType::Date => match i32::from_be_bytes(cell.try_into().ok()?) {
            i32::MAX => Some("infinity".to_owned()),
            i32::MIN => Some("-infinity".to_owned()),
            days => date_text(days.into(), ""),
        },
        LogicalType::Timestamp { .. } => timestamp_text(cell, ""),
        LogicalType::Instant { .. } => timestamp_text(cell, "+00"),
        _ => None,
    }
}

fn timestamp_text(cell: &[u8], zone: &str) -> Option<String> {
    let micros = match i64::from_be_bytes(cell.try_into().ok()?) {
        i64::MAX => return Some("infinity".to_owned()),
        i64::MIN => return Some("-infinity".to_owned()),
        micros => micros,
    };
    let in_day = micros.rem_euclid(MICROS_PER_DAY);
    let seconds = in_day / 1_000_000;
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    let fraction = format!(".{:06}", in_day % 1_000_000);
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    date_text(micros.div_euclid(MICROS_PER_DAY), &format!(" {clock}{fraction}{zone}"))
}

/// The date so many days after the start of 2000, with `time` before its era.
fn date_text(days: i64, time: &str) -> Option<String> {
    let in_cycle = i32::try_from(days.rem_euclid(DAYS_PER_CYCLE)).ok()?;
    let date = NaiveDate::from_epoch_days(in_cycle + DAYS_FROM_1970_TO_2000)?;
    let year = i64::from(date.year()) + 400 * days.div_euclid(DAYS_PER_CYCLE);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    Some(format!("{year:04}-{:02}-{:02}{time}{era}", date.month(), date.day()))
}
