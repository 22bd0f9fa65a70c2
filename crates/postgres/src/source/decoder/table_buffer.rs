//! From the rows in pgoutput's messages to the columns of a followed table.

use piste_connector::FollowedTable;
use piste_model::{CellState, Column, Op, Result, RowsBuilder, TableChanges};

use super::pgoutput::{Relation, RowChange};
use crate::catalog::description::{GeneratedColumns, TypeId};
use crate::copy::{NOT_UTF8, TOO_LARGE, is_too_large};
use crate::source::fields::{Cell, malformed};
use crate::source::source_state::SourceState;

/// A relation that the stream has described, and how it maps to its followed table.
pub(super) struct KnownRelation {
    pub(super) relation: Relation,
    /// For each of the followed table's columns, its index in the relation. Worked out on first use.
    cell_indices: Option<Vec<usize>>,
}

impl KnownRelation {
    pub(super) fn new(relation: Relation) -> Self {
        Self { relation, cell_indices: None }
    }

    /// For when the followed tables have changed.
    pub(super) fn forget_mapping(&mut self) {
        self.cell_indices = None;
    }
}

/// What has become of a change.
pub(super) enum Pushed {
    /// It was added, and takes so many bytes.
    Added { bytes: usize },
    /// Nothing was added, and the table cannot go on until it is reloaded.
    TableLost { reason: String },
}

impl Pushed {
    fn table_lost(reason: impl Into<String>) -> Self {
        Self::TableLost { reason: reason.into() }
    }
}

/// A followed table, and its changes since the last event.
pub(super) struct TableBuffer {
    pub(super) followed: FollowedTable,
    /// The followed table's source state, parsed.
    pub(super) source_state: SourceState,
    rows: RowsBuilder,
    /// For each row: the number of its change within the event, and its [`Op`].
    seqs: Vec<u64>,
    ops: Vec<u8>,
}

impl TableBuffer {
    pub(super) fn new(followed: &FollowedTable) -> Result<Self> {
        Ok(Self {
            source_state: SourceState::of(followed)?,
            followed: followed.clone(),
            rows: RowsBuilder::new(&followed.table.columns),
            seqs: Vec::new(),
            ops: Vec::new(),
        })
    }

    /// The table's object id.
    pub(super) fn object(&self) -> i64 {
        self.followed.table.object
    }

    /// Takes the changes out, if there are any.
    pub(super) fn take_changes(&mut self) -> Option<TableChanges> {
        if self.ops.is_empty() {
            return None;
        }
        Some(TableChanges {
            table: self.followed.table.id,
            version: self.followed.table.version,
            seqs: std::mem::take(&mut self.seqs).into(),
            ops: std::mem::take(&mut self.ops).into(),
            rows: self.rows.finish(),
        })
    }

    pub(super) fn push_truncate(&mut self, seq: u64) {
        self.rows.push_texts([]);
        self.seqs.push(seq);
        self.ops.push(Op::Truncate as u8);
    }

    /// Adds a change: its row, and before that the old row if a target needs it to find the row.
    pub(super) fn push(
        &mut self,
        known: &mut KnownRelation,
        mut change: RowChange<'_>,
        seq: u64,
    ) -> Result<Pushed> {
        let relation = &known.relation;
        if known.cell_indices.is_none() {
            known.cell_indices = self.cell_indices(relation);
        }
        let Some(cell_indices) = &known.cell_indices else {
            return Ok(Pushed::table_lost(
                "its columns changed without a word from the event trigger",
            ));
        };
        if change.old.iter().chain(&change.new).any(|row| row.len() != relation.columns.len()) {
            return Err(malformed());
        }
        let table = &self.followed.table;
        let key_indices = || table.key.iter().map(|&key| cell_indices[key]);
        let identifies_old_row = if table.is_keyless() {
            change.is_old_whole
        } else {
            key_indices().all(|index| relation.columns[index].is_in_replica_identity)
        };
        if change.op != Op::Insert && !identifies_old_row {
            return Ok(Pushed::table_lost("it has lost its replica identity"));
        }
        change.complete(relation);
        let (before, row) = match (&change.old, &change.new) {
            (Some(old), Some(new)) => {
                let moves_key = key_indices().any(|index| old[index] != new[index]);
                let needs_old_row = table.is_keyless() || moves_key;
                (needs_old_row.then_some(old), new)
            }
            (Some(row), None) | (None, Some(row)) => (None, row),
            (None, None) => return Err(malformed()),
        };
        if let Some(old) = before
            && let Some(reason) = self.unreadable_value(old, cell_indices)
        {
            return Ok(Pushed::table_lost(reason));
        }
        if let Some(reason) = self.unreadable_value(row, cell_indices) {
            return Ok(Pushed::table_lost(reason));
        }
        let bytes_before = self.rows.bytes;
        if let Some(old) = before {
            self.push_row(Op::Before, old, cell_indices, seq);
        }
        self.push_row(change.op, row, cell_indices, seq);
        Ok(Pushed::Added { bytes: self.rows.bytes - bytes_before })
    }

    /// Finds each of the table's columns in the relation, by name and type. `None` if the two
    /// do not match.
    fn cell_indices(&self, relation: &Relation) -> Option<Vec<usize>> {
        let columns = &self.followed.table.columns;
        // The publication may send generated columns that the definition leaves out.
        let takes_every_column = self.source_state.options.generated == GeneratedColumns::Values;
        if takes_every_column && relation.columns.len() != columns.len() {
            return None;
        }
        let find = |(column, type_id): (&Column, &TypeId)| {
            let mut sent_columns = relation.columns.iter();
            sent_columns.position(|sent| sent.name == column.name && sent.type_id == *type_id)
        };
        columns.iter().zip(&self.source_state.types).map(find).collect()
    }

    /// Describes the first value of the row that piste cannot take.
    fn unreadable_value(&self, cells: &[Cell<'_>], cell_indices: &[usize]) -> Option<String> {
        for (column, &index) in self.followed.table.columns.iter().zip(cell_indices) {
            let problem = match cells[index] {
                Cell::Unreadable => NOT_UTF8,
                Cell::Text(text) if is_too_large(column, text) => TOO_LARGE,
                _ => continue,
            };
            return Some(format!("a change had a value in column {} that {problem}", column.name));
        }
        None
    }

    fn push_row(&mut self, op: Op, cells: &[Cell<'_>], cell_indices: &[usize], seq: u64) {
        for (column, &index) in cell_indices.iter().enumerate() {
            match cells[index] {
                Cell::Null => self.rows.push_text(column, None),
                Cell::Text(text) => self.rows.push_text(column, Some(text)),
                Cell::Unchanged => self.rows.push_cell_state(column, CellState::Unchanged),
                Cell::Unknown | Cell::Unreadable => {
                    self.rows.push_cell_state(column, CellState::Unknown);
                }
            }
        }
        self.rows.end_row();
        self.seqs.push(seq);
        self.ops.push(op as u8);
    }
}
