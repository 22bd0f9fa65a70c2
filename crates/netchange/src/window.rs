//! The changes that are still in memory, and the copying of those that count out of them.

use arrow_array::BinaryArray;
use hashbrown::HashMap;
use piste_model::{Result, Rows, TableChanges, TableDef, encode_cell_states};

use crate::{NetOp, NetRows, RowRef, chunk_rows};

/// The last change of a key.
pub(crate) struct Survivor {
    pub(crate) row: RowRef,
    pub(crate) number: usize,
    pub(crate) exists: bool,
}

/// Where the unchanged cells of a survivor are to be found.
pub(crate) struct Inherited {
    /// Per column: the row of this batch that last set it, or `None` if only the target has it.
    pub(crate) cells: Vec<(usize, Option<RowRef>)>,
    /// A row that shows the key this one had before the batch.
    pub(crate) donor: RowRef,
}

impl Inherited {
    pub(crate) fn needs_donor(&self) -> bool {
        self.cells.iter().any(|(_, origin)| origin.is_none())
    }
}

#[derive(Default)]
pub(crate) struct Window {
    sources: Vec<TableChanges>,
    pub(crate) bytes: usize,
    /// Latest first.
    pub(crate) survivors: Vec<Survivor>,
    /// By key number, and only for survivors that have unchanged cells.
    pub(crate) inherited: HashMap<usize, Inherited>,
}

impl Window {
    pub(crate) fn next_source(&self) -> u32 {
        self.sources.len() as u32
    }

    pub(crate) fn add(&mut self, source: TableChanges) {
        self.bytes += source.bytes();
        self.sources.push(source);
    }

    /// Chunks of the survivors with their key numbers: the latest chunk first, and each in order.
    pub(crate) fn gather(mut self, table: &TableDef) -> Result<Vec<(NetRows, Vec<usize>)>> {
        self.survivors.reverse();
        let nulls = Rows::nulls(table, 1);
        let rows: Vec<_> = self.sources.iter().map(|source| &source.rows).chain([&nulls]).collect();
        let marked = rows.iter().any(|rows| rows.has_cell_states());
        let nulls = RowRef { source: self.next_source(), row: 0 };
        let gather = Gather { table, window: &self, rows: &rows, nulls, marked };
        let numbered = |chunk: &[Survivor]| {
            Ok((gather.chunk(chunk)?, chunk.iter().map(|survivor| survivor.number).collect()))
        };
        self.survivors.rchunks(chunk_rows(&self.sources)).map(numbered).collect()
    }
}

struct Gather<'a> {
    table: &'a TableDef,
    window: &'a Window,
    /// The sources' rows, and then one row of nulls.
    rows: &'a [&'a Rows],
    nulls: RowRef,
    marked: bool,
}

impl Gather<'_> {
    fn chunk(&self, survivors: &[Survivor]) -> Result<NetRows> {
        let keys: Vec<_> = survivors.iter().map(|survivor| survivor.row.pick()).collect();
        let value_row = |s: &Survivor| if s.exists { s.row } else { self.nulls };
        let values: Vec<_> = survivors.iter().map(|s| value_row(s).pick()).collect();
        let column = |index| {
            if self.table.key.contains(&index) {
                Rows::gather_column(self.rows, index, &keys)
            } else if self.window.inherited.is_empty() {
                Rows::gather_column(self.rows, index, &values)
            } else {
                let cell = |s| self.cell(s, index).unwrap_or_else(|| value_row(s)).pick();
                let picks: Vec<_> = survivors.iter().map(cell).collect();
                Rows::gather_column(self.rows, index, &picks)
            }
        };
        let columns = (0..self.table.columns.len()).map(column).collect::<Result<_>>()?;
        Ok(NetRows {
            ops: survivors
                .iter()
                .map(|s| if s.exists { NetOp::Upsert } else { NetOp::Purge })
                .collect(),
            seqs: survivors.iter().map(|survivor| survivor.row.seq(&self.window.sources)).collect(),
            rows: Rows { cell_states: self.cell_states(survivors), columns },
            pre_image_keys: self.pre_image_keys(survivors)?,
        })
    }

    /// The earlier row of the batch that holds this survivor's cell, if its own does not.
    fn cell(&self, survivor: &Survivor, column: usize) -> Option<RowRef> {
        self.window.inherited.get(&survivor.number)?.cells.iter().find(|cell| cell.0 == column)?.1
    }

    fn cell_states(&self, survivors: &[Survivor]) -> BinaryArray {
        if !self.marked {
            return BinaryArray::new_null(survivors.len());
        }
        let cell_states_of =
            |at: RowRef| self.rows[at.source as usize].cell_states_of(at.row as usize);
        encode_cell_states(survivors.len(), |index, out| {
            let survivor = &survivors[index];
            let given =
                |(column, _): &(usize, _)| survivor.exists || self.table.key.contains(column);
            for (column, state) in cell_states_of(survivor.row).filter(given) {
                let folded = match self.cell(survivor, column) {
                    Some(origin) => cell_states_of(origin).find(|m| m.0 == column).map(|m| m.1),
                    None => Some(state),
                };
                folded.into_iter().for_each(|state| state.encode(column, out));
            }
        })
    }

    fn pre_image_keys(&self, survivors: &[Survivor]) -> Result<Option<Rows>> {
        let donor = |survivor: &Survivor| {
            let inherited = self.window.inherited.get(&survivor.number)?;
            inherited.needs_donor().then_some(inherited.donor)
        };
        if self.window.inherited.is_empty() || !survivors.iter().any(|s| donor(s).is_some()) {
            return Ok(None);
        }
        let picks: Vec<_> =
            survivors.iter().map(|s| donor(s).unwrap_or(self.nulls).pick()).collect();
        let keys: Vec<_> = self.rows.iter().map(|rows| rows.select(&self.table.key)).collect();
        Rows::gather(&keys.iter().collect::<Vec<_>>(), &picks).map(Some)
    }
}
