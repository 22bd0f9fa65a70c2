//! Builds Arrow columns from values that arrive one cell at a time.

use std::sync::Arc;

use arrow_array::builder::*;
use arrow_array::{Array, ArrayRef, StructArray};

use crate::parse::{self, DateTime};
use crate::types::{MICROS_PER_SECOND, TICK_DIGITS};
use crate::{CellState, Column, LogicalType, Rows, TICKS_PER_SECOND, cell_state};

/// Builds [`Rows`]. Push one cell to each column, then call [`Self::end_row`].
pub struct RowsBuilder {
    pub columns: Vec<ColumnBuilder>,
    cell_states: BinaryBuilder,
    /// The encoded cell states of the row that is being built.
    row_states: Vec<u8>,
    /// Roughly how large the rows are.
    pub bytes: usize,
}

impl RowsBuilder {
    pub fn new(columns: &[Column]) -> Self {
        Self {
            columns: columns.iter().map(|column| ColumnBuilder::new(column.logical)).collect(),
            cell_states: BinaryBuilder::with_capacity(0, 0),
            row_states: Vec::new(),
            bytes: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.cell_states.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Pushes a cell from its text, or NULL. Text that is no value of the column's type is kept as
    /// a raw cell.
    pub fn push_text(&mut self, column: usize, text: Option<&str>) {
        let Some(text) = text else {
            self.columns[column].push_null();
            return;
        };
        self.bytes += text.len();
        let parsed = self.columns[column].push_text(text);
        if parsed.is_none() {
            self.push_cell_state(column, CellState::Raw(text));
        }
    }

    /// Pushes a cell that is neither a value nor NULL.
    pub fn push_cell_state(&mut self, column: usize, state: CellState<'_>) {
        self.columns[column].push_null();
        state.encode(column, &mut self.row_states);
    }

    /// Completes a row. Every column must have been given its cell, in order.
    pub fn end_row(&mut self) {
        self.bytes += self.columns.len() * size_of::<i64>();
        cell_state::append_row(&mut self.cell_states, &self.row_states);
        self.row_states.clear();
    }

    /// Pushes a whole row, as [`Self::push_text`] does. Cells that are missing at its end are NULL.
    pub fn push_texts<'a>(&mut self, cells: impl IntoIterator<Item = Option<&'a str>>) {
        let mut cells = cells.into_iter();
        for column in 0..self.columns.len() {
            self.push_text(column, cells.next().flatten());
        }
        self.end_row();
    }

    /// Takes the rows, and starts over.
    pub fn finish(&mut self) -> Rows {
        self.bytes = 0;
        let columns = self.columns.iter_mut().map(ColumnBuilder::finish).collect();
        Rows { cell_states: self.cell_states.finish(), columns }
    }
}

/// Builds one column. A driver that has typed values appends to the Arrow builder inside.
pub enum ColumnBuilder {
    Boolean(BooleanBuilder),
    Uint8(UInt8Builder),
    Int16(Int16Builder),
    Int32(Int32Builder),
    Int64(Int64Builder),
    /// With the precision and the scale.
    Decimal(Decimal128Builder, u8, u8),
    Float32(Float32Builder),
    Float64(Float64Builder),
    Date(Date32Builder),
    /// With the digits after the point.
    Time(Time64NanosecondBuilder, u8),
    /// Microseconds since 1970, with the digits after the point.
    Micros(TimestampMicrosecondBuilder, u8),
    /// Units of 100 ns since 1970.
    Ticks(Int64Builder),
    /// Ticks since 1970 in UTC and the offset in minutes, with the digits after the point.
    Offset(Int64Builder, Int16Builder, u8),
    Text(StringBuilder),
    Binary(BinaryBuilder),
    Uuid(FixedSizeBinaryBuilder),
}

/// Evaluates `$call` on the Arrow builder of whichever variant this is. `Offset` has two builders,
/// and so gets a match arm of its own.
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
    /// An empty builder for this type. It reserves no memory: with a thousand busy tables, the
    /// default capacity would add up.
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

    /// Parses the text and appends its value. Gives `None`, and appends nothing, unless the text is
    /// exactly a value of the type.
    pub fn push_text(&mut self, text: &str) -> Option<()> {
        match self {
            Self::Boolean(builder) => builder.append_value(parse::boolean(text)?),
            Self::Uint8(builder) => builder.append_value(parse::integer(text)?),
            Self::Int16(builder) => builder.append_value(parse::integer(text)?),
            Self::Int32(builder) => builder.append_value(parse::integer(text)?),
            Self::Int64(builder) => builder.append_value(parse::integer(text)?),
            Self::Decimal(builder, precision, scale) => {
                builder.append_value(parse::decimal(text, *precision, *scale)?);
            }
            Self::Float32(builder) => builder.append_value(parse::float32(text)?),
            Self::Float64(builder) => builder.append_value(text.parse().ok()?),
            Self::Date(builder) => builder.append_value(parse::date(text)?),
            Self::Time(builder, digits) => builder.append_value(parse::time(text, *digits)?),
            Self::Micros(builder, digits) => {
                let parsed = DateTime::parse(text, *digits)?;
                builder.append_value(parsed.since_1970(MICROS_PER_SECOND));
            }
            Self::Ticks(builder) => {
                let parsed = DateTime::parse(text, TICK_DIGITS)?;
                builder.append_value(parsed.since_1970(TICKS_PER_SECOND));
            }
            Self::Offset(utc, minutes, digits) => {
                let parsed = DateTime::parse(text, *digits)?;
                utc.append_value(parsed.since_1970(TICKS_PER_SECOND));
                minutes.append_value(parsed.offset_minutes);
            }
            Self::Text(builder) => builder.append_value(text),
            Self::Binary(builder) => builder.append_value(parse::binary(text)?),
            Self::Uuid(builder) => {
                let uuid = uuid::Uuid::try_parse(text).ok()?;
                builder.append_value(uuid.as_bytes()).ok()?;
            }
        }
        Some(())
    }

    /// Takes the column, and starts over.
    pub fn finish(&mut self) -> ArrayRef {
        on_builder!(self, single => ArrayBuilder::finish(single), Self::Offset(utc, minutes, _) => {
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

    /// Parses the text as this type, and writes the value as text again.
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

    /// Text that looks like a number, a date or a time, or like nothing.
    fn texts() -> impl Strategy<Value = String> {
        const NUMBER: &str = r"-?[0-9]{0,40}(\.[0-9]{0,9})?(e-?[0-9]{1,3})?";
        const DATE_AND_TIME: &str = concat!(
            r"([0-9]{4}-[01][0-9]-[0-3][0-9][ T]?)?",
            r"([0-2][0-9]:[0-6][0-9]:[0-6][0-9](\.[0-9]{0,10})?)?",
            r"( ?[+-][01][0-9](:[0-6]0)?)?",
        );
        prop_oneof![NUMBER, DATE_AND_TIME, ".{0,12}"]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(5),
            ..Default::default()
        })]

        #[test]
        fn what_is_read_reads_back_as_it_is_written(text in texts()) {
            for logical in [
                Int64,
                Decimal { precision: 38, scale: 5 },
                Float32,
                Date,
                Time { digits: 7 },
                Timestamp { digits: 3 },
                TimestampOffset { digits: 7 },
            ] {
                if let Some(written) = read(logical, &text) {
                    prop_assert_eq!(read(logical, &written), Some(written));
                }
            }
        }
    }
}
