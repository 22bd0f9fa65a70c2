//! Nets a table that has a key. A changed key is a delete of the old and an insert of the new.
//!
//! Each key ends as its *last version*: the row of its latest change. An update may leave a large
//! value out, as an unchanged cell. Such a cell is *resolved* by following the row back through its
//! earlier changes, and its earlier keys, until one has the value. If none does, the target has it.
//!
//! Here a key is always its number, as [`KeyNumbers`] gives it.

use std::sync::Arc;

use hashbrown::HashMap;
use piste_model::{CellState, Error, Op, Result, Rows, TableChanges, TableDef};

use crate::input::{RowRef, is_new_row};
use crate::seen_keys::SeenKeys;
use crate::window::{Chunk, LastVersion, UnchangedCells, Window};
use crate::{KeyNumbers, NetOp, NetRows, Trust};

/// How many bytes of changes may wait in the window: few enough to be in the processor's cache
/// still when they are copied out.
const WINDOW_BYTES: usize = if cfg!(test) { 200 } else { 1 << 20 };

/// The state of netting one keyed table.
pub(crate) struct KeyedNetting {
    table: Arc<TableDef>,
    key_numbers: KeyNumbers,
    seen: SeenKeys,
    window: Window,
    /// The last versions that still lack cells. Each entry maps the key under which the row's next
    /// earlier change will be found to the key of its last version.
    unresolved: HashMap<usize, usize>,
    /// The last versions that have left the window, latest chunk first.
    chunks: Vec<Chunk>,
}

impl KeyedNetting {
    pub(crate) fn new(table: &Arc<TableDef>) -> Result<Self> {
        Ok(Self {
            table: table.clone(),
            key_numbers: KeyNumbers::new(table)?,
            seen: SeenKeys::default(),
            window: Window::default(),
            unresolved: HashMap::new(),
            chunks: Vec::new(),
        })
    }

    /// Takes the changes that came before all those taken so far. They hold no truncate.
    pub(crate) fn prepend(&mut self, changes: TableChanges) -> Result<()> {
        let has_cell_states = changes.rows.has_cell_states();
        if has_cell_states {
            self.refuse_missing_keys(&changes.rows)?;
        }
        let keys = self.key_numbers.number(&changes.rows)?;
        let last_rows = self.find_last_versions(&keys, changes.ops.values());
        let input = self.window.next_input();
        self.window.last_versions.extend(last_rows.iter().map(|&row| LastVersion {
            row: RowRef { input, row: row as u32 },
            key: keys[row],
            exists: is_new_row(&changes, row),
        }));
        if has_cell_states || !self.unresolved.is_empty() {
            self.resolve_unchanged_cells(&changes, &keys, &last_rows);
        }
        self.window.add(changes);
        // A last version stays in the window for as long as an earlier change may add cells to it.
        if self.unresolved.is_empty() && self.window.bytes >= WINDOW_BYTES {
            self.flush_window()?;
        }
        Ok(())
    }

    /// Fails if the source left out a cell of a key. Such keys would pass for one another.
    fn refuse_missing_keys(&self, rows: &Rows) -> Result<()> {
        for row in 0..rows.len() {
            for (column, state) in rows.cell_states_of(row) {
                let has_value = matches!(state, CellState::Raw(_));
                if !has_value && self.table.key.contains(&column) {
                    let name = &self.table.columns[column].name;
                    return Err(Error::data(format!("the source did not give key column {name}")));
                }
            }
        }
        Ok(())
    }

    /// Records each row's key as seen. Returns the rows whose keys were new, latest first.
    fn find_last_versions(&mut self, keys: &[usize], ops: &[u8]) -> Vec<usize> {
        self.seen.grow(self.key_numbers.limit());
        self.seen.prefetch(keys);
        let mut last_rows = vec![0; keys.len()];
        let mut count = 0;
        // Nothing here branches on a row, since no processor could predict it. Every row is written
        // to the next free place, and only a last version moves that place on.
        for (row, (&key, &op)) in keys.iter().zip(ops).enumerate().rev() {
            let changes_key = row > 0 && ops[row - 1] == Op::Before as u8;
            let existed = (op != Op::Insert as u8) & !changes_key;
            let is_last_version = self.seen.insert(key, existed);
            last_rows[count] = row;
            count += usize::from(is_last_version);
        }
        last_rows.truncate(count);
        last_rows
    }

    /// Follows each last version that lacks cells back through these changes.
    fn resolve_unchanged_cells(
        &mut self,
        changes: &TableChanges,
        keys: &[usize],
        last_rows: &[usize],
    ) {
        let input = self.window.next_input();
        let mut last_rows = last_rows.iter().peekable();
        // A last version that was followed to an update that changed its key. The next row of the
        // loop is that update's old row, which shows the key to follow from there on.
        let mut awaiting_old_key = None;
        for (row, &key) in keys.iter().enumerate().rev() {
            // The key of the last version that this row is, or is an earlier version of.
            let is_last_version = last_rows.next_if_eq(&&row).is_some();
            let last_key = if is_last_version { Some(key) } else { self.unresolved.remove(&key) };
            if let Some(moved) = awaiting_old_key.take() {
                self.unresolved.insert(key, moved);
            }
            let Some(last_key) = last_key else { continue };
            if !is_new_row(changes, row) {
                continue;
            }
            let changes_key = row > 0 && changes.is(row - 1, Op::Before);
            let this_row = RowRef { input, row: row as u32 };
            let old_key_row = RowRef { input, row: (row - usize::from(changes_key)) as u32 };
            match self.take_cells(last_key, &changes.rows, this_row, old_key_row) {
                Resolution::Complete => {}
                Resolution::LacksCells if changes_key => awaiting_old_key = Some(last_key),
                Resolution::LacksCells => {
                    self.unresolved.insert(key, last_key);
                }
            }
        }
    }

    /// Gives the last version of `last_key` those of its missing cells that `this_row` has.
    /// The first call for a key is with the last version itself, and finds which cells are missing.
    /// `old_key_row` shows the key that the row had before this change.
    fn take_cells(
        &mut self,
        last_key: usize,
        rows: &Rows,
        this_row: RowRef,
        old_key_row: RowRef,
    ) -> Resolution {
        let unchanged_here = rows.unchanged_columns(this_row.row as usize);
        let Some(unchanged) = self.window.unchanged.get_mut(&last_key) else {
            let origins: Vec<_> = unchanged_here.map(|column| (column, None)).collect();
            if origins.is_empty() {
                return Resolution::Complete;
            }
            let unchanged = UnchangedCells { origins, pre_image_key: old_key_row };
            self.window.unchanged.insert(last_key, unchanged);
            return Resolution::LacksCells;
        };
        for (column, origin) in &mut unchanged.origins {
            if origin.is_none() && !unchanged_here.clone().any(|other| other == *column) {
                *origin = Some(this_row);
            }
        }
        unchanged.pre_image_key = old_key_row;
        if unchanged.any_unresolved() { Resolution::LacksCells } else { Resolution::Complete }
    }

    /// Copies the last versions out of the window, and frees its changes.
    fn flush_window(&mut self) -> Result<()> {
        let window = std::mem::take(&mut self.window);
        self.chunks.extend(window.into_chunks(&self.table)?);
        Ok(())
    }

    /// The net changes, in the order of their keys' last changes.
    pub(crate) fn finish(mut self, trust: Trust) -> Result<Vec<NetRows>> {
        self.flush_window()?;
        let mut result = Vec::new();
        for Chunk { rows, keys } in self.chunks.into_iter().rev() {
            // Only now is it known whether each key was there before the whole batch.
            let op_of = |(provisional, &key): (&NetOp, &usize)| {
                let existed = self.seen.existed(key);
                let exists = !provisional.removes();
                net_op(existed, exists, trust)
            };
            let ops: Vec<Option<NetOp>> = rows.ops.iter().zip(&keys).map(op_of).collect();
            let keep: Vec<bool> = ops.iter().map(Option::is_some).collect();
            let mut rows = rows.filter(&keep)?;
            rows.ops = ops.into_iter().flatten().collect();
            if !rows.ops.is_empty() {
                result.push(rows);
            }
        }
        Ok(result)
    }
}

/// Whether every cell of a last version has been found.
enum Resolution {
    Complete,
    LacksCells,
}

/// What to do about a key, given whether the source had it before the batch and has it after.
fn net_op(existed: bool, exists: bool, trust: Trust) -> Option<NetOp> {
    match (trust, existed, exists) {
        (Trust::Unknown, _, true) => Some(NetOp::Upsert),
        (Trust::Unknown, _, false) => Some(NetOp::DeleteIfExists),
        (_, false, true) => Some(NetOp::Insert),
        (_, true, true) => Some(NetOp::Update),
        (_, true, false) => Some(NetOp::Delete),
        // A load may have copied the row between its insert and its delete.
        (Trust::Inexact, false, false) => Some(NetOp::DeleteIfExists),
        (Trust::Exact, false, false) => None,
    }
}
