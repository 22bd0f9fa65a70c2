use arrow_array::builder::BinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BinaryArray, new_null_array};
use arrow_select::interleave::interleave;

use crate::{LogicalType, Result, TableDef, text};

/// A cell that is neither a value nor NULL. Its slot in the column is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellState<'a> {
    /// An update left it alone, and the source did not repeat it.
    Unchanged,
    /// The source does not say what it was.
    Unknown,
    /// A value that the column's Arrow type cannot hold, as text.
    Raw(&'a str),
}

impl CellState<'_> {
    /// Appends this mark to the marks of one row.
    pub fn encode(self, column: usize, out: &mut Vec<u8>) {
        out.extend((column as u16).to_le_bytes());
        match self {
            Self::Unchanged => out.push(1),
            Self::Unknown => out.push(2),
            Self::Raw(text) => {
                out.push(3);
                out.extend((text.len() as u32).to_le_bytes());
                out.extend(text.as_bytes());
            }
        }
    }
}

/// The marked cells of one row, each with its column's index.
#[derive(Clone, Debug)]
pub struct CellStates<'a>(&'a [u8]);

impl<'a> Iterator for CellStates<'a> {
    type Item = (usize, CellState<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let (&[low, high, tag], rest) = self.0.split_first_chunk()?;
        let (state, rest) = match tag {
            1 => (CellState::Unchanged, rest),
            2 => (CellState::Unknown, rest),
            3 => {
                let (length, rest) = rest.split_first_chunk()?;
                let (text, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
                (CellState::Raw(str::from_utf8(text).ok()?), rest)
            }
            _ => return None,
        };
        self.0 = rest;
        Some((usize::from(u16::from_le_bytes([low, high])), state))
    }
}

/// The marks of `rows` rows, each of which `write` encodes.
pub fn encode_cell_states(rows: usize, mut write: impl FnMut(usize, &mut Vec<u8>)) -> BinaryArray {
    let (mut cell_states, mut encoded) = (BinaryBuilder::with_capacity(rows, 0), Vec::new());
    for row in 0..rows {
        encoded.clear();
        write(row, &mut encoded);
        cell_states.append_option((!encoded.is_empty()).then_some(&encoded));
    }
    cell_states.finish()
}

/// Rows of one table, column by column.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    /// Null for a row with no [`CellState`], which is nearly every row.
    pub cell_states: BinaryArray,
    pub columns: Vec<ArrayRef>,
}

impl Rows {
    /// Rows with no marked cell.
    pub fn plain(columns: Vec<ArrayRef>) -> Self {
        let len = columns.first().map_or(0, |column| column.len());
        Self { cell_states: BinaryArray::new_null(len), columns }
    }

    pub fn nulls(table: &TableDef, len: usize) -> Self {
        Self::plain(table.columns.iter().map(|c| new_null_array(&c.logical.arrow(), len)).collect())
    }

    pub fn len(&self) -> usize {
        self.cell_states.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn has_cell_states(&self) -> bool {
        self.cell_states.null_count() < self.len()
    }

    pub fn cell_states_of(&self, row: usize) -> CellStates<'_> {
        CellStates(if self.cell_states.is_valid(row) { self.cell_states.value(row) } else { &[] })
    }

    pub fn cell_state(&self, row: usize, column: usize) -> Option<CellState<'_>> {
        self.cell_states_of(row).find(|(marked, _)| *marked == column).map(|(_, state)| state)
    }

    /// The text of a value or a raw cell.
    pub fn text(&self, logical: LogicalType, row: usize, column: usize) -> Option<String> {
        match self.cell_state(row, column) {
            Some(CellState::Raw(raw)) => Some(raw.to_owned()),
            _ => text::cell(logical, &self.columns[column], row),
        }
    }

    /// The marks of rows whose column `i` comes from this one's column `sources[i]`, if from any.
    pub fn cell_states_for(&self, sources: &[Option<usize>]) -> BinaryArray {
        if !self.has_cell_states() {
            return self.cell_states.clone();
        }
        encode_cell_states(self.len(), |row, out| {
            if self.cell_states.is_valid(row) {
                let cell_states = sources
                    .iter()
                    .enumerate()
                    .filter_map(|(to, from)| Some((to, self.cell_state(row, (*from)?)?)));
                cell_states.for_each(|(column, state)| state.encode(column, out));
            }
        })
    }

    /// Only these columns, in this order.
    #[must_use]
    pub fn select(&self, columns: &[usize]) -> Self {
        let cell_states =
            self.cell_states_for(&columns.iter().copied().map(Some).collect::<Vec<_>>());
        Self {
            cell_states,
            columns: columns.iter().map(|&index| self.columns[index].clone()).collect(),
        }
    }

    pub fn filter(&self, keep: &[bool]) -> Result<Self> {
        if keep.iter().all(|&kept| kept) {
            return Ok(self.clone());
        }
        let picks: Vec<_> = (0..keep.len()).filter(|&row| keep[row]).map(|row| (0, row)).collect();
        Self::gather(&[self], &picks)
    }

    /// Picks rows by `(index into sources, row)`. There must be a source.
    pub fn gather(sources: &[&Self], picks: &[(usize, usize)]) -> Result<Self> {
        let cell_states: Vec<_> = sources.iter().map(|rows| &rows.cell_states as _).collect();
        let columns =
            (0..sources[0].columns.len()).map(|column| Self::gather_column(sources, column, picks));
        Ok(Self {
            cell_states: interleave(&cell_states, picks)?.as_binary().clone(),
            columns: columns.collect::<Result<_>>()?,
        })
    }

    #[must_use]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        let columns = self.columns.iter().map(|column| column.slice(offset, len)).collect();
        Self { cell_states: self.cell_states.slice(offset, len), columns }
    }

    /// Decoded size in bytes, counting only this slice of shared buffers.
    pub fn bytes(&self) -> usize {
        let size = |column: &dyn Array| column.to_data().get_slice_memory_size().unwrap_or(0);
        size(&self.cell_states) + self.columns.iter().map(|column| size(column)).sum::<usize>()
    }

    /// Whether the columns have the table's types and every mark is well formed.
    pub fn fits(&self, table: &TableDef) -> bool {
        let marks_fit = |row| {
            let mut cell_states = self.cell_states_of(row);
            cell_states.all(|(column, _)| column < self.columns.len()) && cell_states.0.is_empty()
        };
        let types = self.columns.iter().map(|column| column.data_type().clone());
        types.eq(table.columns.iter().map(|column| column.logical.arrow()))
            && (!self.has_cell_states() || (0..self.len()).all(marks_fit))
    }

    /// Picks cells of one column by `(index into sources, row)`.
    pub fn gather_column(
        sources: &[&Self],
        column: usize,
        picks: &[(usize, usize)],
    ) -> Result<ArrayRef> {
        let arrays: Vec<_> = sources.iter().map(|rows| rows.columns[column].as_ref()).collect();
        Ok(interleave(&arrays, picks)?)
    }
}
