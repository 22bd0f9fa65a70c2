//! The *window*: the changes of a keyed table that are still in memory. When it is full, the last
//! version of each key is copied out of it, and the rest is freed.

use arrow_array::{ArrayRef, BinaryArray};
use hashbrown::HashMap;
use piste_model::{Result, Rows, TableChanges, TableDef, encode_cell_states};

use crate::input::{RowRef, rows_per_chunk};
use crate::{NetOp, NetRows};

/// The latest change of a key.
pub(crate) struct LastVersion {
    pub(crate) row: RowRef,
    /// The key's number.
    pub(crate) key: usize,
    /// The key is in the table after this change.
    pub(crate) exists: bool,
}

/// Where the values of a last version's unchanged cells are to be found.
pub(crate) struct UnchangedCells {
    /// For each such column: the row of this batch that last set it, or `None` if none is known to.
    pub(crate) origins: Vec<(usize, Option<RowRef>)>,
    /// A row that shows the key that this one had before the batch.
    pub(crate) pre_image_key: RowRef,
}

impl UnchangedCells {
    /// Whether some cell has not been found in the batch. If it never is, only the target has it.
    pub(crate) fn any_unresolved(&self) -> bool {
        self.origins.iter().any(|(_, origin)| origin.is_none())
    }
}

/// Last versions that have been copied out of a window.
pub(crate) struct Chunk {
    /// Its operations are provisional: an upsert if the key exists in the end, or else a delete.
    pub(crate) rows: NetRows,
    /// The number of each row's key.
    pub(crate) keys: Vec<usize>,
}

/// The changes in memory, and the last versions among them.
#[derive(Default)]
pub(crate) struct Window {
    inputs: Vec<TableChanges>,
    /// The size of `inputs`.
    pub(crate) bytes: usize,
    /// Latest first.
    pub(crate) last_versions: Vec<LastVersion>,
    /// By key number, and only for the last versions that have unchanged cells.
    pub(crate) unchanged: HashMap<usize, UnchangedCells>,
}

impl Window {
    /// The index that the next input will have.
    pub(crate) fn next_input(&self) -> u32 {
        self.inputs.len() as u32
    }

    pub(crate) fn add(&mut self, input: TableChanges) {
        self.bytes += input.bytes();
        self.inputs.push(input);
    }

    /// Copies the last versions out. The latest chunk comes first, and each is in commit order.
    pub(crate) fn into_chunks(mut self, table: &TableDef) -> Result<Vec<Chunk>> {
        self.last_versions.reverse();
        let nulls = Rows::nulls(table, 1);
        let rows: Vec<_> = self.inputs.iter().map(|input| &input.rows).chain([&nulls]).collect();
        let copier = ChunkCopier {
            table,
            window: &self,
            rows: &rows,
            null_row: RowRef { input: self.next_input(), row: 0 },
            has_cell_states: rows.iter().any(|rows| rows.has_cell_states()),
        };
        let chunks = self.last_versions.rchunks(rows_per_chunk(&self.inputs));
        chunks.map(|versions| copier.chunk(versions)).collect()
    }
}

/// Copies last versions out of a window, with the cells that earlier rows have resolved.
struct ChunkCopier<'a> {
    table: &'a TableDef,
    window: &'a Window,
    /// The rows of each input, and then one row of nulls.
    rows: &'a [&'a Rows],
    null_row: RowRef,
    /// Some row of the window has a cell state.
    has_cell_states: bool,
}

impl ChunkCopier<'_> {
    fn chunk(&self, versions: &[LastVersion]) -> Result<Chunk> {
        let provisional_op = |version: &LastVersion| {
            if version.exists { NetOp::Upsert } else { NetOp::DeleteIfExists }
        };
        let columns = self.columns(versions)?;
        let rows = NetRows {
            ops: versions.iter().map(provisional_op).collect(),
            seqs: versions.iter().map(|version| version.row.seq(&self.window.inputs)).collect(),
            rows: Rows { cell_states: self.cell_states(versions), columns },
            pre_image_keys: self.pre_image_keys(versions)?,
        };
        Ok(Chunk { rows, keys: versions.iter().map(|version| version.key).collect() })
    }

    fn columns(&self, versions: &[LastVersion]) -> Result<Vec<ArrayRef>> {
        // A deleted row keeps only its key.
        let value_row =
            |version: &LastVersion| if version.exists { version.row } else { self.null_row };
        let key_picks: Vec<_> = versions.iter().map(|version| version.row.as_pick()).collect();
        let value_picks: Vec<_> =
            versions.iter().map(|version| value_row(version).as_pick()).collect();
        let copy_column = |column| {
            if self.table.key.contains(&column) {
                return Rows::gather_column(self.rows, column, &key_picks);
            }
            if self.window.unchanged.is_empty() {
                return Rows::gather_column(self.rows, column, &value_picks);
            }
            let pick = |version| {
                self.origin(version, column).unwrap_or_else(|| value_row(version)).as_pick()
            };
            let picks: Vec<_> = versions.iter().map(pick).collect();
            Rows::gather_column(self.rows, column, &picks)
        };
        (0..self.table.columns.len()).map(copy_column).collect()
    }

    /// The earlier row of the batch that holds this cell's value, if the last version lacks it.
    fn origin(&self, version: &LastVersion, column: usize) -> Option<RowRef> {
        let unchanged = self.window.unchanged.get(&version.key)?;
        let &(_, origin) = unchanged.origins.iter().find(|&&(other, _)| other == column)?;
        origin
    }

    /// The cell states of the copied rows. A resolved cell has that of its origin, if any.
    fn cell_states(&self, versions: &[LastVersion]) -> BinaryArray {
        if !self.has_cell_states {
            return BinaryArray::new_null(versions.len());
        }
        encode_cell_states(versions.len(), |index, out| {
            let version = &versions[index];
            let (input, row) = version.row.as_pick();
            for (column, own_state) in self.rows[input].cell_states_of(row) {
                if !version.exists && !self.table.key.contains(&column) {
                    continue;
                }
                let state = match self.origin(version, column).map(RowRef::as_pick) {
                    Some((input, row)) => self.rows[input].cell_state(row, column),
                    None => Some(own_state),
                };
                if let Some(state) = state {
                    state.encode(column, out);
                }
            }
        })
    }

    /// As [`NetRows::pre_image_keys`]. They are NULL for a row that needs nothing from the target.
    fn pre_image_keys(&self, versions: &[LastVersion]) -> Result<Option<Rows>> {
        if self.window.unchanged.is_empty() {
            return Ok(None);
        }
        let needed_key = |version: &LastVersion| match self.window.unchanged.get(&version.key) {
            Some(unchanged) if unchanged.any_unresolved() => Some(unchanged.pre_image_key),
            _ => None,
        };
        if versions.iter().all(|version| needed_key(version).is_none()) {
            return Ok(None);
        }
        let pick = |version| needed_key(version).unwrap_or(self.null_row).as_pick();
        let picks: Vec<_> = versions.iter().map(pick).collect();
        let keys: Vec<Rows> = self.rows.iter().map(|rows| rows.select(&self.table.key)).collect();
        let keys: Vec<&Rows> = keys.iter().collect();
        Ok(Some(Rows::gather(&keys, &picks)?))
    }
}
