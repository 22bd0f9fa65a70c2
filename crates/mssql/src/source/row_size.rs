//! Estimates how many rows to ask for, so that a result has about the size that is wanted.

use piste_model::TableDef;

use crate::types::is_large;

/// The average size of a table's rows: a guess at first, then learnt from the results.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowSizeEstimate {
    /// Never zero.
    row_bytes: usize,
}

impl RowSizeEstimate {
    pub(super) fn new(table: &TableDef) -> Self {
        let row_bytes = if table.columns.iter().any(is_large) { 64 << 10 } else { 1 << 10 };
        Self { row_bytes }
    }

    /// How many rows fit in this many bytes. At least one.
    pub(super) fn rows_in(self, bytes: usize) -> usize {
        (bytes / self.row_bytes).max(1)
    }

    /// Learns from a result. The estimate rises at once, and falls only step by step.
    pub(super) fn observe(&mut self, rows: usize, bytes: usize) {
        if let Some(row_bytes) = bytes.checked_div(rows) {
            self.row_bytes = row_bytes.max(self.row_bytes / 8).max(1);
        }
    }
}

#[cfg(test)]
#[test]
fn the_estimate_rises_at_once_and_falls_step_by_step() {
    let mut estimate = RowSizeEstimate { row_bytes: 10 };
    estimate.observe(2, 16_000);
    assert_eq!(estimate.rows_in(80_000), 10);
    estimate.observe(100, 100);
    assert_eq!(estimate.rows_in(80_000), 80);
}
