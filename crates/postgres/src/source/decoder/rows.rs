//! From the rows in pgoutput's messages to the columns of a followed table.

use piste_connector::FollowedTable;
use piste_model::{CellState, Column, Op, Result, RowsBuilder, TableChanges};

use crate::catalog::GeneratedColumns;
use crate::copy::{NOT_UTF8, TOO_LARGE, is_too_large};
use crate::source::fields::{Cell, Fields, malformed};
use crate::source::source_state::SourceState;

/// A table as the stream describes it, before its first change.
pub(super) struct Relation {
    pub(super) is_events: bool,
    columns: Vec<SentColumn>,
    /// For each of the followed table's columns, its index here. Worked out on first use.
    order: Option<Vec<usize>>,
}

struct SentColumn {
    name: String,
    /// It is part of the replica identity.
    is_key: bool,
    /// Its type and modifier.
    kind: (u32, i32),
}

impl Relation {
    /// Also gives the table's object id.
    pub(super) fn read(fields: &mut Fields<'_>) -> Result<(u32, Self)> {
        let object = fields.oid()?;
        let (schema, table) = (fields.name()?, fields.name()?);
        let _identity = fields.byte()?;
        let mut columns = Vec::new();
        for _ in 0..fields.number::<2>()? {
            let is_key = fields.byte()? & 1 == 1;
            let name = fields.name()?.into_owned();
            columns.push(SentColumn { name, is_key, kind: (fields.oid()?, fields.oid()? as i32) });
        }
        let is_events = schema == "piste" && table == "events";
        Ok((object, Self { is_events, columns, order: None }))
    }

    pub(super) fn forget_table(&mut self) {
        self.order = None;
    }

    fn order_for(&self, table: &Followed) -> Option<Vec<usize>> {
        let columns = &table.tracked.table.columns;
        // The publication may send generated columns that the definition leaves out.
        let takes_all = table.source_state.layout.generated == GeneratedColumns::Values;
        if takes_all && self.columns.len() != columns.len() {
            return None;
        }
        let find = |(column, kind): (&Column, &(u32, i32))| {
            self.columns.iter().position(|sent| sent.name == column.name && sent.kind == *kind)
        };
        columns.iter().zip(&table.source_state.types).map(find).collect()
    }
}

/// An insert, update or delete.
pub(super) struct Change<'a> {
    op: Op,
    /// The old row, if it was sent.
    old: Option<Vec<Cell<'a>>>,
    /// The old row has every cell, and not only those of the replica identity.
    is_old_whole: bool,
    new: Option<Vec<Cell<'a>>>,
}

impl<'a> Change<'a> {
    /// Also gives the object id of the table that holds the row.
    pub(super) fn read(kind: u8, fields: &mut Fields<'a>) -> Result<(u32, Self)> {
        let leaf = fields.oid()?;
        let tag = fields.byte()?;
        let first = Some(fields.tuple()?);
        let (op, old, new) = match (kind, tag) {
            (b'I', b'N') => (Op::Insert, None, first),
            (b'U', b'N') => (Op::Update, None, first),
            (b'U', b'K' | b'O') if fields.byte()? == b'N' => {
                (Op::Update, first, Some(fields.tuple()?))
            }
            (b'D', b'K' | b'O') => (Op::Delete, first, None),
            _ => return Err(malformed()),
        };
        Ok((leaf, Self { op, old, is_old_whole: tag == b'O', new }))
    }

    pub(super) fn inserted(&self) -> Option<&[Cell<'a>]> {
        self.new.as_deref().filter(|_| self.op == Op::Insert)
    }

    /// Marks the old cells that were not sent, and fills in the new ones that the old row has.
    fn complete(&mut self, relation: &Relation) {
        let Some(old) = &mut self.old else { return };
        for (cell, column) in old.iter_mut().zip(&relation.columns) {
            if !self.is_old_whole && !column.is_key {
                *cell = Cell::Unknown;
            }
        }
        for (new, old) in self.new.iter_mut().flatten().zip(old.iter()) {
            if *new == Cell::Unchanged && matches!(old, Cell::Text(_)) {
                *new = *old;
            }
        }
    }
}

/// A followed table, and its changes since the last event.
pub(super) struct Followed {
    pub(super) tracked: FollowedTable,
    pub(super) source_state: SourceState,
    rows: RowsBuilder,
    seqs: Vec<u64>,
    ops: Vec<u8>,
}

impl Followed {
    pub(super) fn new(tracked: &FollowedTable) -> Result<Self> {
        Ok(Self {
            source_state: SourceState::of(tracked)?,
            tracked: tracked.clone(),
            rows: RowsBuilder::new(&tracked.table.columns),
            seqs: Vec::new(),
            ops: Vec::new(),
        })
    }

    pub(super) fn take_changes(&mut self) -> Option<TableChanges> {
        (!self.ops.is_empty()).then(|| TableChanges {
            table: self.tracked.table.id,
            version: self.tracked.table.version,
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

    /// Adds the change and returns its size. The inner error says why the table cannot go on, and
    /// then nothing was added.
    pub(super) fn push(
        &mut self,
        relation: &mut Relation,
        mut change: Change<'_>,
        seq: u64,
    ) -> Result<Result<usize, String>> {
        if relation.order.is_none() {
            relation.order = relation.order_for(self);
        }
        let Some(order) = &relation.order else {
            return Ok(Err("its columns changed without a word from the event trigger".into()));
        };
        if change.old.iter().chain(&change.new).any(|row| row.len() != relation.columns.len()) {
            return Err(malformed());
        }
        let table = &self.tracked.table;
        let shows_old_row = match table.is_keyless() {
            true => change.is_old_whole,
            false => table.key.iter().all(|&key| relation.columns[order[key]].is_key),
        };
        if change.op != Op::Insert && !shows_old_row {
            return Ok(Err("it has lost its replica identity".into()));
        }
        change.complete(relation);
        let (before, row) = match (&change.old, &change.new) {
            (Some(old), Some(new)) => {
                let moves_key = table.key.iter().any(|&key| old[order[key]] != new[order[key]]);
                ((table.is_keyless() || moves_key).then_some(old), new)
            }
            (Some(row), None) | (None, Some(row)) => (None, row),
            (None, None) => return Err(malformed()),
        };
        let rows = before.map(|old| (Op::Before, old)).into_iter().chain([(change.op, row)]);
        for (_, cells) in rows.clone() {
            for (column, &from) in table.columns.iter().zip(order) {
                let problem = match cells[from] {
                    Cell::Unreadable => NOT_UTF8,
                    Cell::Text(text) if is_too_large(column, text) => TOO_LARGE,
                    _ => continue,
                };
                return Ok(Err(format!(
                    "a change had a value in column {} that {problem}",
                    column.name
                )));
            }
        }
        let bytes_before = self.rows.bytes;
        for (op, cells) in rows {
            for (column, &from) in order.iter().enumerate() {
                match cells[from] {
                    Cell::Null => self.rows.push_text(column, None),
                    Cell::Text(text) => self.rows.push_text(column, Some(text)),
                    Cell::Unchanged => self.rows.push_cell_state(column, CellState::Unchanged),
                    Cell::Unknown | Cell::Unreadable => {
                        self.rows.push_cell_state(column, CellState::Unknown)
                    }
                }
            }
            self.rows.end_row();
            self.seqs.push(seq);
            self.ops.push(op as u8);
        }
        Ok(Ok(self.rows.bytes - bytes_before))
    }
}
