//! What the transform stage hands to the write stage.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use piste_connector::Stamps;
use piste_model::{Destination, LoadOption, Result, Role};
use piste_netchange::{NetOp, NetRows, Trust};

use super::route::Route;
use crate::read::batch::Piece;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StepKind {
    /// Removes every row.
    Empty(Destination),
    /// Adds rows without looking at those that are there, as a load does.
    Append(Destination),
    /// Moves a load's rows from the scratch table into the table.
    Publish(LoadOption),
    /// Carries out each row's operation.
    Change(Trust),
    /// The same in the scratch table, which may or may not have each row.
    ChangeScratch,
    /// Takes the key off a table that is being loaded.
    DropKey,
    /// Gives it its key again.
    BuildKey,
    /// Marks every row as no longer current.
    RetireAll,
    /// Publishes the load of a table that keeps its past.
    Reconcile(LoadOption),
    /// Appends a row to a change log or a staging table for each change.
    AppendToChangelog(Destination),
}

/// One thing to do to one table. A batch's steps are carried out in order.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) route: Arc<Route>,
    pub(crate) kind: StepKind,
    pub(crate) chunks: Vec<NetRows>,
    /// For a step that changes rows without bringing any.
    pub(crate) stamps: Box<Stamps>,
}

impl Step {
    pub(crate) fn without_rows(route: &Arc<Route>, kind: StepKind) -> Self {
        Self { route: route.clone(), kind, chunks: Vec::new(), stamps: Box::default() }
    }

    pub(super) fn load(route: &Arc<Route>, into: Destination, pieces: Vec<Piece>) -> Self {
        let mut step = Self::without_rows(route, StepKind::Append(into));
        for piece in pieces {
            let rows = piece.changes.rows;
            let ops = vec![NetOp::Insert; rows.len()];
            let seqs = vec![0; rows.len()];
            step.chunks.push(NetRows { ops, seqs, rows, pre_image_keys: None });
        }
        step
    }

    pub(crate) fn rows(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.ops.len()).sum()
    }

    /// Whether carrying it out would do anything.
    pub(crate) fn has_effect(&self) -> bool {
        use StepKind::{BuildKey, DropKey, Empty, Publish, Reconcile, RetireAll};
        self.rows() > 0
            || matches!(
                self.kind,
                Empty(_) | Publish(_) | RetireAll | Reconcile(_) | DropKey | BuildKey
            )
    }

    /// How many of its rows have such an operation.
    pub(crate) fn count(&self, is_counted: impl Fn(NetOp) -> bool) -> usize {
        self.chunks.iter().flat_map(|chunk| &chunk.ops).filter(|&&op| is_counted(op)).count()
    }

    /// Takes out the deletes that may find no row, if it has those that must find one too.
    pub(crate) fn split_off_optional_deletes(&mut self) -> Result<Option<Self>> {
        let has = |wanted| self.count(|op| op == wanted) > 0;
        if !has(NetOp::DeleteIfExists) || !has(NetOp::Delete) {
            return Ok(None);
        }
        let mut optional = Self::without_rows(&self.route, self.kind);
        for chunk in &mut self.chunks {
            let is_optional: Vec<_> =
                chunk.ops.iter().map(|&op| op == NetOp::DeleteIfExists).collect();
            let is_other: Vec<_> = is_optional.iter().map(|optional| !optional).collect();
            optional.chunks.push(chunk.filter(&is_optional)?);
            *chunk = chunk.filter(&is_other)?;
        }
        Ok(Some(optional))
    }

    /// The rows numbered `range`, counting through the chunks.
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        let mut slice = Self::without_rows(&self.route, self.kind);
        let mut chunk_start = 0;
        for chunk in &self.chunks {
            let chunk_end = chunk_start + chunk.ops.len();
            let from = range.start.max(chunk_start);
            let to = range.end.min(chunk_end);
            if from < to {
                slice.chunks.push(chunk.slice(from - chunk_start, to - from));
            }
            chunk_start = chunk_end;
        }
        slice
    }

    /// Identifies a row of one of its chunks by content, which stays the same however batches are
    /// cut. A target that refuses to write a row may still delete it, so those two differ.
    pub(crate) fn row_hash(&self, chunk: &NetRows, row: usize) -> u64 {
        let mut hasher = DefaultHasher::new();
        chunk.ops[row].removes().hash(&mut hasher);
        for (index, column) in self.route.table.columns.iter().enumerate() {
            // A formula may give another value each time.
            if column.role == Role::Copied {
                chunk.rows.text(column.logical, row, index).hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}

#[cfg(test)]
mod tests {
    use piste_model::RowsBuilder;

    use super::*;
    use crate::transform::route::tests::route;

    #[test]
    fn a_rejected_write_does_not_stand_for_the_delete_of_that_row() {
        let step = Step::without_rows(&route(1, "t"), StepKind::Change(Trust::Exact));
        let mut rows = RowsBuilder::new(&step.route.table.columns);
        let ops = vec![NetOp::Insert, NetOp::Upsert, NetOp::Delete];
        for _ in &ops {
            rows.push_texts([Some("1"), Some("a")]);
        }
        let chunk = NetRows { ops, seqs: vec![0; 3], rows: rows.finish(), pre_image_keys: None };
        assert_eq!(step.row_hash(&chunk, 0), step.row_hash(&chunk, 1));
        assert_ne!(step.row_hash(&chunk, 0), step.row_hash(&chunk, 2));
    }
}
