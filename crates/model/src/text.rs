//! Writes values as text. Each type has one form: exact, and the same in SQL, files, dumps and
//! messages.

use std::fmt::Write;

use arrow_array::builder::StringBuilder;
use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, StringArray};
use chrono::{Datelike, NaiveDate};

use crate::types::{MICROS_PER_SECOND, NANOS_PER_SECOND, SECONDS_PER_DAY};
use crate::{LogicalType, TICKS_PER_SECOND};

/// Appends the text of the cell in the given row, which must not be null.
pub type CellWriter<'a> = Box<dyn Fn(usize, &mut String) + 'a>;

/// The text of one cell; `None` for NULL.
pub fn cell(logical: LogicalType, column: &ArrayRef, row: usize) -> Option<String> {
    if column.is_null(row) {
        return None;
    }
    let write = writer(logical, column);
    let mut out = String::new();
    write(row, &mut out);
    Some(out)
}

/// A function that writes the column's cells, so that its type is looked at only once.
/// `column` must have the Arrow type of `logical`, as [`crate::Rows::fits`] checks.
pub fn writer(logical: LogicalType, column: &ArrayRef) -> CellWriter<'_> {
    match logical {
        LogicalType::Boolean => {
            let values = column.as_boolean();
            Box::new(|row, out| out.push_str(if values.value(row) { "true" } else { "false" }))
        }
        LogicalType::Uint8 => primitive_writer::<UInt8Type>(column, integer),
        LogicalType::Int16 => primitive_writer::<Int16Type>(column, integer),
        LogicalType::Int32 => primitive_writer::<Int32Type>(column, integer),
        LogicalType::Int64 => primitive_writer::<Int64Type>(column, integer),
        LogicalType::Decimal { scale, .. } => {
            primitive_writer::<Decimal128Type>(column, move |value, out| decimal(value, scale, out))
        }
        // Widened first, so that the text reads back as the same value in a 64-bit column.
        LogicalType::Float32 => {
            primitive_writer::<Float32Type>(column, |value, out| float(f64::from(value), out))
        }
        LogicalType::Float64 => primitive_writer::<Float64Type>(column, float),
        LogicalType::Date => {
            primitive_writer::<Date32Type>(column, |days, out| date(days.into(), out))
        }
        LogicalType::Time { digits } => {
            primitive_writer::<Time64NanosecondType>(column, move |nanos, out| {
                time(nanos, digits, out)
            })
        }
        LogicalType::Timestamp { digits: digits @ ..=6 } => {
            primitive_writer::<TimestampMicrosecondType>(column, move |micros, out| {
                timestamp(micros, MICROS_PER_SECOND, digits, out);
            })
        }
        LogicalType::Timestamp { digits } => {
            primitive_writer::<Int64Type>(column, move |ticks, out| {
                timestamp(ticks, TICKS_PER_SECOND, digits, out);
            })
        }
        LogicalType::TimestampOffset { digits } => {
            let utc = column.as_struct().column(0).as_primitive::<Int64Type>();
            let minutes = column.as_struct().column(1).as_primitive::<Int16Type>();
            Box::new(move |row, out| with_offset(utc.value(row), minutes.value(row), digits, out))
        }
        LogicalType::Instant { digits } => {
            primitive_writer::<TimestampMicrosecondType>(column, move |micros, out| {
                timestamp(micros, MICROS_PER_SECOND, digits, out);
                out.push_str("+00:00");
            })
        }
        LogicalType::Text { .. }
        | LogicalType::Json
        | LogicalType::Variant
        | LogicalType::Number
        | LogicalType::Array { .. } => {
            let values = column.as_string::<i32>();
            Box::new(|row, out| out.push_str(values.value(row)))
        }
        LogicalType::Binary { .. } => {
            let values = column.as_binary::<i32>();
            Box::new(|row, out| out.push_str(&hex::encode_upper(values.value(row))))
        }
        LogicalType::Uuid => {
            let values = column.as_fixed_size_binary();
            Box::new(|row, out| {
                // Each value has 16 bytes, as the Arrow type says, so this cannot fail.
                let id = uuid::Uuid::from_slice(values.value(row)).unwrap_or_default();
                out.push_str(id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()));
            })
        }
    }
}

/// A column as text, with its nulls.
pub fn column(logical: LogicalType, array: &ArrayRef) -> StringArray {
    if let Some(strings) = array.as_string_opt() {
        return strings.clone();
    }
    let write = writer(logical, array);
    let mut builder = StringBuilder::with_capacity(array.len(), 32 * array.len());
    let mut text = String::new();
    for row in 0..array.len() {
        if array.is_null(row) {
            builder.append_null();
        } else {
            text.clear();
            write(row, &mut text);
            builder.append_value(&text);
        }
    }
    builder.finish()
}

/// Turns a function that writes one value into a [`CellWriter`] for a column of such values.
fn primitive_writer<'a, T: ArrowPrimitiveType>(
    column: &'a ArrayRef,
    write: impl Fn(T::Native, &mut String) + 'a,
) -> CellWriter<'a> {
    let values = column.as_primitive::<T>();
    Box::new(move |row, out| write(values.value(row), out))
}

fn integer(value: impl itoa::Integer, out: &mut String) {
    out.push_str(itoa::Buffer::new().format(value));
}

/// Writes a float in its shortest exact form. `Debug` uses an exponent where that is shorter.
fn float(value: f64, out: &mut String) {
    // Writing to a `String` cannot fail.
    let _ = write!(out, "{value:?}");
}

/// Writes `unscaled` divided by ten to the `scale`, with `scale` digits after the point.
fn decimal(unscaled: i128, scale: u8, out: &mut String) {
    let scale = usize::from(scale);
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(unscaled.unsigned_abs());
    if unscaled < 0 {
        out.push('-');
    }
    let leading_zeros = (scale + 1).saturating_sub(digits.len());
    out.extend(std::iter::repeat_n('0', leading_zeros));
    out.push_str(digits);
    if scale > 0 {
        out.insert(out.len() - scale, '.');
    }
}

/// Fills `field` with the last digits of `value`. This is several times faster than `write!`, and
/// bulk loads depend on it.
#[inline]
fn fill(field: &mut [u8], mut value: u32) {
    for digit in field.iter_mut().rev() {
        *digit = b'0' + (value % 10) as u8;
        value /= 10;
    }
}

/// Appends a template whose fields [`fill`] has filled.
fn push_ascii(text: &[u8], out: &mut String) {
    // Digits and punctuation are valid UTF-8, so this cannot fail.
    out.push_str(str::from_utf8(text).unwrap_or_default());
}

/// Writes days since 1970 as `YYYY-MM-DD`. A year outside 0 to 9999 gets a sign.
fn date(days: i64, out: &mut String) {
    match i32::try_from(days).ok().and_then(NaiveDate::from_epoch_days) {
        Some(date) if (0..=9999).contains(&date.year()) => {
            let mut text = *b"YYYY-MM-DD";
            fill(&mut text[..4], date.year().unsigned_abs());
            fill(&mut text[5..7], date.month());
            fill(&mut text[8..], date.day());
            push_ascii(&text, out);
        }
        Some(date) => out.push_str(&format!("{date:?}")),
        None => out.push_str(&format!("day {days}")),
    }
}

/// Writes nanoseconds since midnight as `hh:mm:ss`, with `digits` after the point.
fn time(nanos: i64, digits: u8, out: &mut String) {
    let seconds = (nanos / NANOS_PER_SECOND) as u32;
    let mut text = *b"hh:mm:ss.fffffffff";
    fill(&mut text[..2], seconds / 3600);
    fill(&mut text[3..5], seconds / 60 % 60);
    fill(&mut text[6..8], seconds % 60);
    fill(&mut text[9..], (nanos % NANOS_PER_SECOND) as u32);
    let length = match digits {
        0 => "hh:mm:ss".len(),
        _ => "hh:mm:ss.".len() + usize::from(digits.min(9)),
    };
    push_ascii(&text[..length], out);
}

/// Writes a count of `units` since 1970 as a date, `T` and a time.
#[inline]
fn timestamp(units: i64, units_per_second: i64, digits: u8, out: &mut String) {
    let units_per_day = units_per_second * SECONDS_PER_DAY;
    date(units.div_euclid(units_per_day), out);
    out.push('T');
    let nanos_per_unit = NANOS_PER_SECOND / units_per_second;
    time(units.rem_euclid(units_per_day) * nanos_per_unit, digits, out);
}

/// Writes the local time at this offset from UTC, and then the offset.
fn with_offset(utc_ticks: i64, minutes: i16, digits: u8, out: &mut String) {
    let local = utc_ticks.saturating_add(i64::from(minutes) * 60 * TICKS_PER_SECOND);
    timestamp(local, TICKS_PER_SECOND, digits, out);
    let mut text = if minutes < 0 { *b"-hh:mm" } else { *b"+hh:mm" };
    fill(&mut text[1..3], u32::from(minutes.unsigned_abs() / 60));
    fill(&mut text[4..], u32::from(minutes.unsigned_abs() % 60));
    push_ascii(&text, out);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(write: impl FnOnce(&mut String)) -> String {
        let mut out = String::new();
        write(&mut out);
        out
    }

    #[test]
    fn decimals_keep_every_digit() {
        assert_eq!(written(|out| decimal(-5, 2, out)), "-0.05");
        assert_eq!(written(|out| decimal(120, 0, out)), "120");
        assert_eq!(
            written(|out| decimal(10_i128.pow(38) - 1, 38, out)),
            format!("0.{}", "9".repeat(38))
        );
    }

    #[test]
    fn times_before_1970_count_forward_within_their_day() {
        let text = written(|out| timestamp(-1, TICKS_PER_SECOND, 7, out));
        assert_eq!(text, "1969-12-31T23:59:59.9999999");
        assert_eq!(written(|out| date(-719_162, out)), "0001-01-01");
    }

    #[test]
    fn an_offset_moves_the_clock_and_keeps_its_sign() {
        assert_eq!(written(|out| with_offset(0, 345, 0, out)), "1970-01-01T05:45:00+05:45");
        assert_eq!(written(|out| with_offset(0, -30, 1, out)), "1969-12-31T23:30:00.0-00:30");
    }
}
