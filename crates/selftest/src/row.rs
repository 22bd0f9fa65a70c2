//! Rows as text, in which expectations are written, and how other rows differ from those.

use std::fmt;

use piste_model::{CellState, Column, Error, LogicalType, Result, Rows, RowsBuilder};

/// How much of a value a message shows.
const MAX_SHOWN_CHARS: usize = 60;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cell {
    Null,
    /// An update has left the value alone, and does not repeat it.
    Unchanged,
    /// The source does not say what it was.
    Unknown,
    Value(String),
}

pub(crate) type Row = Vec<Cell>;

/// A [`Row`] from numbers, texts and cells.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($crate::row::Cell::from($cell)),*] };
}
pub(crate) use row;

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Value(text.to_owned())
    }
}

impl From<usize> for Cell {
    fn from(number: usize) -> Self {
        Self::Value(number.to_string())
    }
}

impl Cell {
    /// The same value in the one form that its type has. Text that is no such value stays as it is.
    pub(crate) fn normalized(&self, logical: LogicalType) -> Self {
        let Self::Value(text) = self else { return self.clone() };
        let mut builder = piste_model::ColumnBuilder::new(logical);
        let normal = match logical {
            LogicalType::Json => normalized_json(text),
            _ => builder
                .push_text(text)
                .and_then(|()| piste_model::text::cell(logical, &builder.finish(), 0)),
        };
        normal.map_or_else(|| self.clone(), Self::Value)
    }
}

fn normalized_json(text: &str) -> Option<String> {
    let mut value: serde_json::Value = serde_json::from_str(text).ok()?;
    value.sort_all_objects();
    Some(value.to_string())
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("NULL"),
            Self::Unchanged => f.write_str("unchanged"),
            Self::Unknown => f.write_str("unknown"),
            Self::Value(text) if text.chars().count() <= MAX_SHOWN_CHARS => write!(f, "{text:?}"),
            Self::Value(text) => {
                let start: String = text.chars().take(MAX_SHOWN_CHARS).collect();
                write!(f, "{start:?}... ({} bytes)", text.len())
            }
        }
    }
}

/// Rows in the form in which a trail holds them.
pub(crate) fn to_columns<'a>(columns: &[Column], rows: impl IntoIterator<Item = &'a Row>) -> Rows {
    let mut builder = RowsBuilder::new(columns);
    for row in rows {
        for (index, cell) in row.iter().enumerate() {
            match cell {
                Cell::Null => builder.push_text(index, None),
                Cell::Unchanged => builder.push_cell_state(index, CellState::Unchanged),
                Cell::Unknown => builder.push_cell_state(index, CellState::Unknown),
                Cell::Value(text) => builder.push_text(index, Some(text)),
            }
        }
        builder.end_row();
    }
    builder.finish()
}

/// The reverse of [`to_columns`].
pub(crate) fn from_columns(columns: &[Column], rows: &Rows) -> Vec<Row> {
    let cell = |row, index: usize| match rows.cell_state(row, index) {
        Some(CellState::Unchanged) => Cell::Unchanged,
        Some(CellState::Unknown) => Cell::Unknown,
        _ => rows.text(columns[index].logical, row, index).map_or(Cell::Null, Cell::Value),
    };
    (0..rows.len()).map(|row| (0..columns.len()).map(|index| cell(row, index)).collect()).collect()
}

/// Fails unless both have the same rows, in any order. The error names the first difference.
pub(crate) fn compare(columns: &[Column], expected: &[Row], found: &[Row]) -> Result<()> {
    let normalized = |row: &Row| -> Row {
        row.iter().zip(columns).map(|(cell, column)| cell.normalized(column.logical)).collect()
    };
    let mut extra: Vec<_> = found.iter().map(normalized).collect();
    let mut missing = Vec::new();
    for row in expected.iter().map(normalized) {
        match extra.iter().position(|other| *other == row) {
            Some(index) => drop(extra.remove(index)),
            None => missing.push(row),
        }
    }
    let counts = format!("{} rows are there and {} were expected", found.len(), expected.len());
    let problem = match (missing.first(), extra.first()) {
        (None, None) => return Ok(()),
        (None, Some(row)) => format!("row {} is one too many: {counts}", row[0]),
        (Some(row), _) => match extra.iter().find(|other| other[0] == row[0]) {
            Some(other) => describe_cells(columns, row, other),
            None => format!("row {} is missing: {counts}", row[0]),
        },
    };
    Err(Error::data(problem))
}

/// Names the cells in which two rows differ that start with the same value.
fn describe_cells(columns: &[Column], expected: &Row, found: &Row) -> String {
    let mut differences = Vec::new();
    for ((column, expected), found) in columns.iter().zip(expected).zip(found) {
        if expected != found {
            let Column { name, native, .. } = column;
            differences.push(format!("{name} ({native}) is {found} and not {expected}"));
        }
    }
    format!("in row {}, {}", expected[0], differences.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn difference(expected: &[Row], found: &[Row]) -> Option<String> {
        let column = |name, logical| Column::new(1, name, logical, "type", true);
        let columns = [column("id", LogicalType::Int32), column("v", LogicalType::Float64)];
        compare(&columns, expected, found).err().map(|error| error.to_string())
    }

    #[test]
    fn neither_order_nor_spelling_is_a_difference() {
        let expected = [row![1, "1e2"], row![2, Cell::Null]];
        assert_eq!(difference(&expected, &[row![2, Cell::Null], row![1, "100.0"]]), None);
    }

    #[test]
    fn the_last_digit_of_a_float_is_one() {
        let found = difference(&[row![1, "0.30000000000000004"]], &[row![1, "0.3"]]).unwrap();
        assert_eq!(found, r#"in row "1", v (type) is "0.3" and not "0.30000000000000004""#);
    }

    #[test]
    fn each_copy_of_a_row_counts() {
        let once = [row![1, 1]];
        let twice = [row![1, 1], row![1, 1]];
        assert!(difference(&once, &twice).unwrap().contains("one too many"));
        assert!(difference(&twice, &once).unwrap().contains("is missing"));
    }
}
