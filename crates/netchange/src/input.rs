//! Helpers for the *inputs* of netting: the [`TableChanges`] that a batcher has been given.

use piste_model::{Op, Seq, TableChanges};

/// Where a row is among a list of inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowRef {
    pub(crate) input: u32,
    pub(crate) row: u32,
}

impl RowRef {
    /// In the form that [`piste_model::Rows::gather`] takes.
    pub(crate) fn as_pick(self) -> (usize, usize) {
        (self.input as usize, self.row as usize)
    }

    pub(crate) fn seq(self, inputs: &[TableChanges]) -> Seq {
        inputs[self.input as usize].seqs.value(self.row as usize)
    }
}

/// How many rows go in one chunk of the result: few enough that its arrays stay far below Arrow's
/// limit of 2 GiB.
pub(crate) fn rows_per_chunk(inputs: &[TableChanges]) -> usize {
    const CHUNK_BYTES: usize = 32 << 20;
    let rows: usize = inputs.iter().map(|input| input.rows.len()).sum();
    let bytes: usize = inputs.iter().map(|input| input.rows.bytes()).sum();
    let bytes_per_row = (bytes / rows.max(1)).max(1);
    (CHUNK_BYTES / bytes_per_row).max(1)
}

/// Whether this is a row that the table holds after its change: an insert, or an update's new row.
pub(crate) fn is_new_row(changes: &TableChanges, row: usize) -> bool {
    // `|` and not `||`, so that there is no branch to mispredict.
    changes.is(row, Op::Insert) | changes.is(row, Op::Update)
}
