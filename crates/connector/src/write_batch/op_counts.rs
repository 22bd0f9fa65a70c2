//! A summary of a write batch, from which a target chooses its statements.

use piste_netchange::NetOp;

/// The operations whose rows a DELETE is for.
pub const REMOVALS: &[NetOp] = &[NetOp::Delete, NetOp::DeleteIfExists];
/// The operations whose rows an UPDATE is for.
pub const UPDATES: &[NetOp] = &[NetOp::Update, NetOp::Upsert];
/// The operations whose rows an INSERT is for.
pub const INSERTS: &[NetOp] = &[NetOp::Insert, NetOp::Upsert];

/// What the rows of a write batch ask for.
#[derive(Clone, Debug, Default)]
pub struct OpCounts {
    /// The number of rows for each [`NetOp`].
    counts: [usize; 5],
    /// The indices of the columns that are unchanged in some row, rising.
    pub unchanged_columns: Vec<usize>,
    pub rows_with_unchanged_cells: usize,
    /// Some row takes its unchanged cells from another than the one that it overwrites, as after a
    /// change of its key.
    pub has_key_changes: bool,
}

impl OpCounts {
    /// How many rows have one of these operations.
    pub fn count(&self, ops: &[NetOp]) -> usize {
        ops.iter().map(|&op| self.counts[op as usize]).sum()
    }

    /// Whether any row has one of these operations.
    pub fn has(&self, ops: &[NetOp]) -> bool {
        self.count(ops) > 0
    }

    pub(super) fn add_row(&mut self, op: NetOp) {
        self.counts[op as usize] += 1;
    }

    /// Takes out so many rows with this operation, which have no unchanged cells.
    pub fn remove_rows(&mut self, op: NetOp, rows: usize) {
        self.counts[op as usize] -= rows;
    }

    /// Records that one row has unchanged cells in these columns.
    pub(super) fn add_unchanged_cells(&mut self, columns: &[usize]) {
        self.rows_with_unchanged_cells += 1;
        self.unchanged_columns.extend(columns);
        self.unchanged_columns.sort_unstable();
        self.unchanged_columns.dedup();
    }
}
