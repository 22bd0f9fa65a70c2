//! Rows of one table, held as Arrow columns.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BinaryArray, new_null_array};
use arrow_select::interleave::interleave;

use crate::{CellState, CellStates, LogicalType, Result, TableDef, encode_cell_states, text};

/// Rows of one table, column by column.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    /// Each row's encoded [`CellState`]s. Null for a row with none, which is nearly every row.
    pub cell_states: BinaryArray,
    pub columns: Vec<ArrayRef>,
}

impl Rows {
    /// Rows in which every cell is a value or NULL.
    pub fn plain(columns: Vec<ArrayRef>) -> Self {
        let len = columns.first().map_or(0, |column| column.len());
        Self { cell_states: BinaryArray::new_null(len), columns }
    }

    /// Rows of the table in which every cell is NULL.
    pub fn nulls(table: &TableDef, len: usize) -> Self {
        let columns =
            table.columns.iter().map(|column| new_null_array(&column.logical.arrow(), len));
        Self::plain(columns.collect())
    }

    pub fn len(&self) -> usize {
        self.cell_states.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether any cell of any row has a [`CellState`].
    pub fn has_cell_states(&self) -> bool {
        self.cell_states.null_count() < self.len()
    }

    /// The cells of one row that have a state, each with its column's index.
    pub fn cell_states_of(&self, row: usize) -> CellStates<'_> {
        let encoded =
            if self.cell_states.is_valid(row) { self.cell_states.value(row) } else { &[] };
        CellStates::new(encoded)
    }

    /// The state of one cell. `None` for a value or NULL.
    pub fn cell_state(&self, row: usize, column: usize) -> Option<CellState<'_>> {
        let (_, state) = self.cell_states_of(row).find(|&(other, _)| other == column)?;
        Some(state)
    }

    /// Whether a cell is NULL, and not a value or a state.
    pub fn is_null(&self, row: usize, column: usize) -> bool {
        self.columns[column].is_null(row) && self.cell_state(row, column).is_none()
    }

    /// The indices of the columns whose cells in this row are [`CellState::Unchanged`].
    pub fn unchanged_columns(&self, row: usize) -> impl Iterator<Item = usize> + Clone {
        self.cell_states_of(row)
            .filter(|(_, state)| *state == CellState::Unchanged)
            .map(|(column, _)| column)
    }

    /// The text of a value or a raw cell. `None` for NULL, and for an unchanged or unknown cell.
    pub fn text(&self, logical: LogicalType, row: usize, column: usize) -> Option<String> {
        match self.cell_state(row, column) {
            Some(CellState::Raw(raw)) => Some(raw.to_owned()),
            _ => text::cell(logical, &self.columns[column], row),
        }
    }

    /// The cell states of these rows with their columns rearranged. The new column `i` takes the
    /// states of column `sources[i]`, and has none if that is `None`.
    pub fn cell_states_for(&self, sources: &[Option<usize>]) -> BinaryArray {
        if !self.has_cell_states() {
            return self.cell_states.clone();
        }
        encode_cell_states(self.len(), |row, out| {
            if self.cell_states.is_null(row) {
                return;
            }
            for (column, &source) in sources.iter().enumerate() {
                if let Some(source) = source
                    && let Some(state) = self.cell_state(row, source)
                {
                    state.encode(column, out);
                }
            }
        })
    }

    /// Only these columns, in this order.
    #[must_use]
    pub fn select(&self, columns: &[usize]) -> Self {
        let sources: Vec<_> = columns.iter().copied().map(Some).collect();
        Self {
            cell_states: self.cell_states_for(&sources),
            columns: columns.iter().map(|&index| self.columns[index].clone()).collect(),
        }
    }

    /// The rows for which `keep` is true.
    pub fn filter(&self, keep: &[bool]) -> Result<Self> {
        if keep.iter().all(|&kept| kept) {
            return Ok(self.clone());
        }
        let picks: Vec<_> = (0..keep.len()).filter(|&row| keep[row]).map(|row| (0, row)).collect();
        Self::gather(&[self], &picks)
    }

    /// Copies rows out of several sets. Each pick is `(index into sources, row)`.
    /// There must be at least one source.
    pub fn gather(sources: &[&Self], picks: &[(usize, usize)]) -> Result<Self> {
        let source_states: Vec<&dyn Array> =
            sources.iter().map(|rows| &rows.cell_states as _).collect();
        let cell_states = interleave(&source_states, picks)?.as_binary().clone();
        let columns = (0..sources[0].columns.len())
            .map(|column| Self::gather_column(sources, column, picks))
            .collect::<Result<_>>()?;
        Ok(Self { cell_states, columns })
    }

    /// As [`Self::gather`], for the values of one column and without their cell states.
    pub fn gather_column(
        sources: &[&Self],
        column: usize,
        picks: &[(usize, usize)],
    ) -> Result<ArrayRef> {
        let arrays: Vec<_> = sources.iter().map(|rows| rows.columns[column].as_ref()).collect();
        Ok(interleave(&arrays, picks)?)
    }

    /// A run of rows, sharing this one's buffers.
    #[must_use]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        let columns = self.columns.iter().map(|column| column.slice(offset, len)).collect();
        Self { cell_states: self.cell_states.slice(offset, len), columns }
    }

    /// The size in memory, counting only this slice of shared buffers.
    pub fn bytes(&self) -> usize {
        // The size only guides batching, so an array that Arrow cannot measure counts as empty.
        let size = |array: &dyn Array| array.to_data().get_slice_memory_size().unwrap_or(0);
        let column_bytes: usize = self.columns.iter().map(|column| size(column)).sum();
        size(&self.cell_states) + column_bytes
    }

    /// Whether the columns have the table's types and every cell state is well formed.
    pub fn fits(&self, table: &TableDef) -> bool {
        let actual_types = self.columns.iter().map(|column| column.data_type().clone());
        let defined_types = table.columns.iter().map(|column| column.logical.arrow());
        if !actual_types.eq(defined_types) {
            return false;
        }
        !self.has_cell_states()
            || (0..self.len()).all(|row| self.cell_states_of(row).are_valid(self.columns.len()))
    }
}

impl TableDef {
    /// Names one row for a message, as `id=7`. A keyless row goes by its first few values.
    pub fn describe_row(&self, rows: &Rows, row: usize) -> String {
        const MAX_CHARS: usize = 60;
        const MAX_KEYLESS_COLUMNS: usize = 4;
        let mut shown = self.identifying_columns();
        if self.is_keyless() {
            shown.truncate(MAX_KEYLESS_COLUMNS);
        }
        let mut cells = Vec::new();
        for index in shown {
            let column = &self.columns[index];
            let value = rows.text(column.logical, row, index).unwrap_or_else(|| "NULL".into());
            let shortened: String = value.chars().take(MAX_CHARS).collect();
            cells.push(format!("{}={shortened}", column.name));
        }
        cells.join(", ")
    }
}
