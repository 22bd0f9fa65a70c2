//! What the transform stage hands to the write stage.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use piste_model::{Destination, LoadOption, Role, Rows};
use piste_netchange::{NetOp, NetRows, Trust};

use super::route::Route;
use crate::read::batch::Piece;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StepKind {
    /// Removes every row.
    Empty(Destination),
    /// Adds rows of a load.
    Load(Destination),
    /// Moves a load's rows from the scratch table into the table.
    Publish(LoadOption),
    /// Carries out each row's operation.
    Change(Trust),
    /// Appends a row to a staging table for each change.
    AppendToChangelog(Destination),
}

/// One thing to do to one table. A batch's steps are carried out in order.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) route: Arc<Route>,
    pub(crate) kind: StepKind,
    pub(crate) chunks: Vec<NetRows>,
}

impl Step {
    pub(crate) fn without_rows(route: &Arc<Route>, kind: StepKind) -> Self {
        Self { route: route.clone(), kind, chunks: Vec::new() }
    }

    pub(super) fn load(route: &Arc<Route>, into: Destination, pieces: Vec<Piece>) -> Self {
        let mut step = Self::without_rows(route, StepKind::Load(into));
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
        self.rows() > 0 || matches!(self.kind, StepKind::Empty(_) | StepKind::Publish(_))
    }

    /// How many of its rows have such an operation.
    pub(crate) fn count(&self, is_counted: impl Fn(NetOp) -> bool) -> usize {
        self.chunks.iter().flat_map(|chunk| &chunk.ops).filter(|&&op| is_counted(op)).count()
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

    /// Identifies a row of one of its chunks by content, which stays the same however batches are cut.
    pub(crate) fn row_hash(&self, rows: &Rows, row: usize) -> u64 {
        let mut hasher = DefaultHasher::new();
        for (index, column) in self.route.table.columns.iter().enumerate() {
            // A formula may give another value each time.
            if column.role == Role::Copied {
                rows.text(column.logical, row, index).hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}
