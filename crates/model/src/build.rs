//! Builds rows cell by cell.

use std::sync::Arc;

use arrow_array::builder::*;
use arrow_array::{Array, ArrayRef, StructArray};

use crate::parse::{self, Moment};
use crate::{CellState, Column, LogicalType, Rows, TICKS_PER_SECOND};

pub struct RowsBuilder {
    pub columns: Vec<ColumnBuilder>,
    cell_states: BinaryBuilder,
    row_marks: Vec<u8>,
    /// Roughly how large the rows are.
    pub bytes: usize,
}

impl RowsBuilder {
    pub fn new(columns: &[Column]) -> Self {
        Self {
            columns: columns.iter().map(|column| ColumnBuilder::new(column.logical)).collect(),
            cell_states: BinaryBuilder::with_capacity(0, 0),
            row_marks: Vec::new(),
            bytes: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.cell_states.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Text that is no value of the column's type is kept as a raw cell.
    pub fn push_text(&mut self, column: usize, text: Option<&str>) {
        self.bytes += text.map_or(0, str::len);
        match text {
            None => self.columns[column].push_null(),
            Some(text) if self.columns[column].push_text(text).is_some() => {}
            Some(text) => self.push_cell_state(column, CellState::Raw(text)),
        }
    }

    pub fn push_cell_state(&mut self, column: usize, state: CellState<'_>) {
        self.columns[column].push_null();
        state.encode(column, &mut self.row_marks);
    }

    /// Every column must have been given its cell, in order.
    pub fn end_row(&mut self) {
        self.bytes += self.columns.len() * size_of::<i64>();
        self.cell_states.append_option((!self.row_marks.is_empty()).then_some(&self.row_marks));
        self.row_marks.clear();
    }

    pub fn push_texts<'a>(&mut self, cells: impl IntoIterator<Item = Option<&'a str>>) {
        let mut cells = cells.into_iter();
        (0..self.columns.len()).for_each(|column| self.push_text(column, cells.next().flatten()));
        self.end_row();
    }

    /// Takes the rows, and starts over.
    pub fn finish(&mut self) -> Rows {
        self.bytes = 0;
        let columns = self.columns.iter_mut().map(ColumnBuilder::finish).collect();
        Rows { cell_states: self.cell_states.finish(), columns }
    }
}

/// Times carry their digits, and decimals their precision and scale.
pub enum ColumnBuilder {
    Boolean(BooleanBuilder),
    Uint8(UInt8Builder),
    Int16(Int16Builder),
    Int32(Int32Builder),
    Int64(Int64Builder),
    Decimal(Decimal128Builder, u8, u8),
    Float32(Float32Builder),
    Float64(Float64Builder),
    Date(Date32Builder),
    Time(Time64NanosecondBuilder, u8),
    Micros(TimestampMicrosecondBuilder, u8),
    Ticks(Int64Builder),
    Offset(Int64Builder, Int16Builder, u8),
    Text(StringBuilder),
    Binary(BinaryBuilder),
    Uuid(FixedSizeBinaryBuilder),
}

/// Runs the same call on whichever single builder this is.
macro_rules! on_builder {
    ($column:expr, $builder:ident => $call:expr, $offset:pat => $on_offset:expr) => {
        match $column {
            Self::Boolean($builder) => $call,
            Self::Uint8($builder) => $call,
            Self::Int16($builder) => $call,
            Self::Int32($builder) => $call,
            Self::Int64($builder) | Self::Ticks($builder) => $call,
            Self::Decimal($builder, ..) => $call,
            Self::Float32($builder) => $call,
            Self::Float64($builder) => $call,
            Self::Date($builder) => $call,
            Self::Time($builder, _) => $call,
            Self::Micros($builder, _) => $call,
            Self::Text($builder) => $call,
            Self::Binary($builder) => $call,
            Self::Uuid($builder) => $call,
            $offset => $on_offset,
        }
    };
}

impl ColumnBuilder {
    /// Builders start empty: with a thousand busy tables, their default capacity would add up.
    pub fn new(logical: LogicalType) -> Self {
        use LogicalType::*;
        fn empty<T: arrow_array::ArrowPrimitiveType>() -> PrimitiveBuilder<T> {
            PrimitiveBuilder::with_capacity(0)
        }
        match logical {
            Boolean => Self::Boolean(BooleanBuilder::with_capacity(0)),
            Uint8 => Self::Uint8(empty()),
            Int16 => Self::Int16(empty()),
            Int32 => Self::Int32(empty()),
            Int64 => Self::Int64(empty()),
            Decimal { precision, scale } => {
                Self::Decimal(empty().with_data_type(logical.arrow()), precision, scale)
            }
            Float32 => Self::Float32(empty()),
            Float64 => Self::Float64(empty()),
            Date => Self::Date(empty()),
            Time { digits } => Self::Time(empty(), digits),
            Timestamp { digits: digits @ ..=6 } | Instant { digits } => {
                Self::Micros(empty(), digits)
            }
            Timestamp { .. } => Self::Ticks(empty()),
            TimestampOffset { digits } => Self::Offset(empty(), empty(), digits),
            Text { .. } | Json | Variant | Number | Array { .. } => {
                Self::Text(StringBuilder::with_capacity(0, 0))
            }
            Binary { .. } => Self::Binary(BinaryBuilder::with_capacity(0, 0)),
            Uuid => Self::Uuid(FixedSizeBinaryBuilder::with_capacity(0, 16)),
        }
    }

    pub fn push_null(&mut self) {
        on_builder!(self, builder => builder.append_null(), Self::Offset(utc, minutes, _) => {
            utc.append_null();
            minutes.append_null();
        });
    }

    /// `None`, and nothing is appended, unless the text is exactly a value of the type.
    pub fn push_text(&mut self, text: &str) -> Option<()> {
        match self {
            Self::Boolean(b) => b.append_value(parse::boolean(text)?),
            Self::Uint8(b) => b.append_value(parse::integer(text)?),
            Self::Int16(b) => b.append_value(parse::integer(text)?),
            Self::Int32(b) => b.append_value(parse::integer(text)?),
            Self::Int64(b) => b.append_value(parse::integer(text)?),
            Self::Decimal(b, precision, scale) => {
                b.append_value(parse::decimal(text, *precision, *scale)?)
            }
            Self::Float32(b) => {
                let overflows = |value: &f32| {
                    value.is_infinite() && text.contains(|c: char| c.is_ascii_digit())
                };
                b.append_value(text.parse().ok().filter(|value| !overflows(value))?);
            }
            Self::Float64(b) => b.append_value(text.parse().ok()?),
            Self::Date(b) => b.append_value(Moment::parse(text, 0).filter(|m| m.nanos == 0)?.days),
            Self::Time(b, digits) => b.append_value(parse::time(text, *digits)?),
            Self::Micros(b, digits) => {
                b.append_value(Moment::parse(text, *digits)?.units(1_000_000))
            }
            Self::Ticks(b) => b.append_value(Moment::parse(text, 7)?.units(TICKS_PER_SECOND)),
            Self::Offset(utc, minutes, digits) => {
                let moment = Moment::parse(text, *digits)?;
                utc.append_value(moment.units(TICKS_PER_SECOND));
                minutes.append_value(moment.offset_minutes.unwrap_or(0));
            }
            Self::Text(b) => b.append_value(text),
            Self::Binary(b) => b.append_value(parse::binary(text)?),
            Self::Uuid(b) => b.append_value(uuid::Uuid::try_parse(text).ok()?.as_bytes()).ok()?,
        }
        Some(())
    }

    pub fn finish(&mut self) -> ArrayRef {
        on_builder!(self, builder => ArrayBuilder::finish(builder), Self::Offset(utc, minutes, _) => {
            let utc = utc.finish();
            let nulls = utc.nulls().cloned();
            let parts: Vec<ArrayRef> = vec![Arc::new(utc), Arc::new(minutes.finish())];
            Arc::new(StructArray::new(LogicalType::offset_fields(), parts, nulls))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::LogicalType::*;
    use crate::text;

    fn read(logical: LogicalType, text: &str) -> Option<String> {
        let mut builder = ColumnBuilder::new(logical);
        builder.push_text(text)?;
        text::cell(logical, &builder.finish(), 0)
    }

    #[test]
    fn text_is_read_exactly_or_not_at_all() {
        let cents = Decimal { precision: 4, scale: 2 };
        for (logical, text, expected) in [
            (cents, "-.5", Some("-0.50")),
            (cents, "1.2300", Some("1.23")),
            (cents, "125e-2", Some("1.25")),
            (cents, "1.235", None),
            (cents, "100", None),
            (cents, "NaN", None),
            (Int16, "7.00", Some("7")),
            (Int16, "32768", None),
            (Float32, "1e39", None),
            (Date, "0044-03-15 BC", None),
            (Date, "20240-01-01", None),
            (Time { digits: 6 }, "24:00:00", None),
            (Timestamp { digits: 6 }, "2024-01-01 00:00:00.0000001", None),
            (Instant { digits: 0 }, "2024-01-01 00:30:00+01", Some("2023-12-31T23:30:00+00:00")),
            (Instant { digits: 0 }, "0044-03-15 00:00:00+00 BC", None),
        ] {
            assert_eq!(read(logical, text).as_deref(), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(5), ..Default::default() })]

        #[test]
        fn what_is_read_reads_back_as_it_is_written(
            text in r"-?[0-9]{0,40}(\.[0-9]{0,9})?(e-?[0-9]{1,3})?|([0-9]{4}-[01][0-9]-[0-3][0-9][ T]?)?([0-2][0-9]:[0-6][0-9]:[0-6][0-9](\.[0-9]{0,10})?)?( ?[+-][01][0-9](:[0-6]0)?)?|.{0,12}",
        ) {
            let digits = 7;
            for logical in [Int64, Decimal { precision: 38, scale: 5 }, Float32, Date, Time { digits }, Timestamp { digits: 3 }, TimestampOffset { digits }] {
                if let Some(written) = read(logical, &text) {
                    prop_assert_eq!(read(logical, &written), Some(written));
                }
            }
        }
    }
}
