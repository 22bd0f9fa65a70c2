//! Turns the rows of one definition into those of another.

use std::sync::Arc;

use piste_model::{
    CellState, Column, LogicalType, Role, Rows, RowsBuilder, TableChanges, TableDef,
    encode_cell_states,
};

use crate::convert;

/// Where a column's cells come from. Numbers are indices of the source's columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cell {
    Copy(usize),
    Retype(usize),
    Cut(usize),
    Hash(usize),
    Constant(Option<String>),
}

impl Cell {
    pub(crate) fn source(&self) -> Option<usize> {
        match *self {
            Self::Copy(index) | Self::Retype(index) | Self::Cut(index) | Self::Hash(index) => {
                Some(index)
            }
            Self::Constant(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    pub source: Arc<TableDef>,
    pub table: Arc<TableDef>,
    /// The rule that decided the table, and the one for each column.
    pub table_rule: Option<u32>,
    pub column_rules: Vec<Option<u32>>,
    /// Rows can be found only if the source gives the whole old row of each change.
    pub needs_old_rows: bool,
    pub(crate) cells: Vec<Cell>,
}

impl Projection {
    /// Keeps the columns of `source` that are at these indices, as `table` defines them.
    pub fn selecting(source: Arc<TableDef>, table: Arc<TableDef>, indices: &[usize]) -> Self {
        let cells = indices.iter().copied().map(Cell::Copy).collect();
        Self {
            source,
            table,
            table_rule: None,
            column_rules: vec![None; indices.len()],
            needs_old_rows: false,
            cells,
        }
    }

    /// The source's column whose values this one's come from.
    pub fn origin(&self, column: usize) -> Option<&Column> {
        self.cells[column].source().map(|index| &self.source.columns[index])
    }

    /// Whether the values of the source's column arrive in some column as they are.
    pub fn reveals(&self, source_column: usize) -> bool {
        self.cells
            .iter()
            .any(|cell| matches!(cell, Cell::Copy(i) | Cell::Retype(i) if *i == source_column))
    }

    /// Whether rules have left the names, types and values alone.
    pub fn is_plain(&self) -> bool {
        self.source == self.table && self.copies_all()
    }

    pub fn gives_same_rows(&self, other: &Self) -> bool {
        (&self.table, &self.cells) == (&other.table, &other.cells)
    }

    fn copies_all(&self) -> bool {
        self.cells.iter().cloned().eq((0..self.source.columns.len()).map(Cell::Copy))
    }

    pub fn changes(&self, changes: &TableChanges) -> TableChanges {
        TableChanges {
            version: self.table.version,
            rows: self.rows(&changes.rows),
            ..changes.clone()
        }
    }

    /// A value that its new type cannot hold becomes a raw cell, for an apply to refuse.
    pub fn rows(&self, rows: &Rows) -> Rows {
        if self.copies_all() {
            return rows.clone();
        }
        let columns = self.cells.iter().zip(&self.table.columns);
        let parts: Vec<_> = columns.map(|(cell, column)| self.column(cell, column, rows)).collect();
        let marked: Vec<_> =
            parts.iter().enumerate().filter(|(_, part)| part.has_cell_states()).collect();
        let cell_states = encode_cell_states(rows.len(), |row, out| {
            for (index, part) in &marked {
                part.cell_states_of(row).for_each(|(_, state)| state.encode(*index, out));
            }
        });
        Rows { cell_states, columns: parts.iter().flat_map(|part| part.columns.clone()).collect() }
    }

    fn column(&self, cell: &Cell, column: &Column, rows: &Rows) -> Rows {
        let mut built = RowsBuilder::new(std::slice::from_ref(column));
        let index = match cell {
            Cell::Copy(index) => return rows.select(&[*index]),
            Cell::Constant(constant) => {
                let constant = constant.as_deref().filter(|_| column.role == Role::Copied);
                (0..rows.len()).for_each(|_| built.push_texts([constant]));
                return built.finish();
            }
            Cell::Retype(index) | Cell::Cut(index) | Cell::Hash(index) => *index,
        };
        let (from, to) = (self.source.columns[index].logical, column.logical);
        for row in 0..rows.len() {
            match (rows.cell_state(row, index), rows.text(from, row, index)) {
                (_, Some(text)) => {
                    let text = match self.source.columns[index].money_digits {
                        Some(digits) => convert::money_amounts(&text, digits),
                        None => text,
                    };
                    let (text, from) = match cell {
                        Cell::Hash(_) => (convert::hash(&text), LogicalType::TEXT),
                        Cell::Cut(_) => (convert::cut(&text, to), from),
                        _ => (text, from),
                    };
                    match convert::retype(&text, from, to) {
                        Some(text) => built.push_text(0, Some(&text)),
                        None => built.push_cell_state(0, CellState::Raw(&text)),
                    }
                }
                (Some(state), None) => built.push_cell_state(0, state),
                (None, None) => built.push_text(0, None),
            }
            built.end_row();
        }
        built.finish()
    }

    /// What a column holds in a row whose source columns, by id, hold these texts or else NULL.
    pub fn fill(
        &self,
        column: usize,
        fills: &std::collections::BTreeMap<u32, String>,
    ) -> Option<String> {
        let mut row = RowsBuilder::new(&self.source.columns);
        row.push_texts(
            self.source.columns.iter().map(|column| fills.get(&column.id).map(String::as_str)),
        );
        let (rows, logical) = (self.rows(&row.finish()), self.table.columns[column].logical);
        rows.text(logical, 0, column)
    }
}
