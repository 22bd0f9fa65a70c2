//! Orders and nets a batch's changes as `batchmode` says. No I/O.

use std::collections::HashSet;
use std::sync::Arc;

use piste_home::BatchMode;
use piste_model::{Destination, Op, Result, Seq};
use piste_netchange::{Batcher, KeyNumbers, NetOp, Trust};

use super::route::Route;
use super::step::{Step, StepKind};
use crate::failure::BatchFailure;
use crate::read::batch::Piece;

/// One table's changes, in order.
type TablePieces = (Arc<Route>, Vec<Piece>);

/// Nets the changes of one table, which it takes from the latest back.
pub(super) struct TableNetter {
    route: Arc<Route>,
    batcher: Batcher,
}

impl TableNetter {
    pub(super) fn new(route: &Arc<Route>) -> Result<Self, BatchFailure> {
        let batcher = Batcher::new(route.replica_table.clone());
        let batcher = batcher.map_err(|error| BatchFailure::in_table(route, error))?;
        Ok(Self { route: route.clone(), batcher })
    }

    /// Takes the changes that came before all those taken so far.
    pub(super) fn prepend(&mut self, piece: Piece) -> Result<(), BatchFailure> {
        // Others may write a table that takes upserts, so no insert cancels against a delete there.
        let trust = if self.route.upserts { piece.trust.min(Trust::Inexact) } else { piece.trust };
        let outcome = self.batcher.prepend(piece.changes, trust);
        outcome.map_err(|error| BatchFailure::in_table(&self.route, error))
    }

    pub(super) fn finish(self) -> Result<Vec<Step>, BatchFailure> {
        let Self { route, batcher } = self;
        let mut net = batcher.finish().map_err(|error| BatchFailure::in_table(&route, error))?;
        if route.upserts {
            for op in net.chunks.iter_mut().flat_map(|chunk| &mut chunk.ops) {
                if *op == NetOp::Insert {
                    *op = NetOp::Upsert;
                }
            }
        }
        let mut steps = Vec::new();
        if net.truncated {
            steps.push(Step::without_rows(&route, StepKind::Empty(Destination::Table)));
        }
        let changes =
            Step { chunks: net.chunks, ..Step::without_rows(&route, StepKind::Change(net.trust)) };
        if changes.has_effect() {
            steps.push(changes);
        }
        Ok(steps)
    }
}

pub(super) fn net_steps(
    mode: BatchMode,
    tables: Vec<TablePieces>,
) -> Result<Vec<Step>, BatchFailure> {
    let groups = match mode {
        BatchMode::Net => tables,
        BatchMode::Transactions | BatchMode::Grouped => cut_into_runs(&tables)?,
    };
    let mut steps = Vec::new();
    for (route, pieces) in groups {
        let mut netter = TableNetter::new(&route)?;
        for piece in pieces.into_iter().rev() {
            netter.prepend(piece)?;
        }
        steps.extend(netter.finish()?);
    }
    Ok(steps)
}

/// One change, with the indices of its table and its piece. Keys are given by their numbers.
struct Change {
    seq: Seq,
    table: usize,
    piece: usize,
    op: u8,
    old_key: usize,
    key: usize,
}

/// The changes of one piece from `start` to before `end`.
struct Span {
    piece: usize,
    start: Seq,
    end: Seq,
}

/// Consecutive changes of one table, with one operation.
struct Run {
    table: usize,
    op: u8,
    spans: Vec<Span>,
}

fn in_source_order(tables: &[TablePieces]) -> Result<Vec<Change>> {
    let mut all = Vec::new();
    for (table, (route, pieces)) in tables.iter().enumerate() {
        let mut key_numbers = KeyNumbers::new(&route.replica_table)?;
        for (piece, Piece { changes, .. }) in pieces.iter().enumerate() {
            let keys = key_numbers.number(&changes.rows)?;
            for row in (0..keys.len()).filter(|&row| !changes.is(row, Op::Before)) {
                let has_old_row = row > 0 && changes.is(row - 1, Op::Before);
                all.push(Change {
                    seq: changes.seqs.value(row),
                    table,
                    piece,
                    op: changes.ops.value(row),
                    old_key: if has_old_row { keys[row - 1] } else { keys[row] },
                    key: keys[row],
                });
            }
        }
    }
    all.sort_unstable_by_key(|change| change.seq);
    Ok(all)
}

/// Cuts changes into runs of one table and one operation, in the source's order. No row is updated
/// twice in a run, so netting a run loses no change.
fn cut_into_runs(tables: &[TablePieces]) -> Result<Vec<TablePieces>> {
    let mut runs: Vec<Run> = Vec::new();
    let mut updated_keys = HashSet::new();
    for change in in_source_order(tables)? {
        let is_update = change.op == Op::Update as u8;
        let updates_again = is_update && updated_keys.contains(&change.old_key);
        let span = Span { piece: change.piece, start: change.seq, end: change.seq + 1 };
        match runs.last_mut() {
            Some(run) if run.table == change.table && run.op == change.op && !updates_again => {
                match run.spans.last_mut() {
                    Some(last) if last.piece == span.piece => last.end = span.end,
                    _ => run.spans.push(span),
                }
            }
            _ => {
                runs.push(Run { table: change.table, op: change.op, spans: vec![span] });
                updated_keys = HashSet::new();
            }
        }
        if is_update {
            updated_keys.insert(change.key);
        }
    }
    Ok(runs.iter().map(|run| pieces_of_run(tables, run)).collect())
}

fn pieces_of_run(tables: &[TablePieces], run: &Run) -> TablePieces {
    let (route, pieces) = &tables[run.table];
    let cut = |span: &Span| {
        let Piece { changes, trust } = &pieces[span.piece];
        Some(Piece { changes: changes.between(span.start, span.end)?, trust: *trust })
    };
    (route.clone(), run.spans.iter().filter_map(cut).collect())
}

#[cfg(test)]
mod tests {
    use piste_model::{RowsBuilder, TableChanges};

    use super::*;
    use crate::transform::route::tests::route;

    /// Each change is a sequence number, an operation and a key.
    fn table(id: u32, changes: &[(Seq, Op, &str)]) -> TablePieces {
        let route = route(id, "t");
        let mut rows = RowsBuilder::new(&route.table.columns);
        for (_, _, key) in changes {
            rows.push_texts([Some(*key), None]);
        }
        let changes = TableChanges {
            table: id,
            version: 1,
            seqs: changes.iter().map(|change| change.0).collect(),
            ops: changes.iter().map(|change| change.1 as u8).collect(),
            rows: rows.finish(),
        };
        (route, vec![Piece { changes, trust: Trust::Exact }])
    }

    #[test]
    fn a_run_ends_at_another_table_another_operation_or_a_second_update() {
        let first = [
            (1, Op::Insert, "1"),
            (2, Op::Insert, "2"),
            (4, Op::Update, "1"),
            (5, Op::Update, "2"),
            (6, Op::Update, "1"),
            (7, Op::Delete, "1"),
        ];
        let tables = vec![table(1, &first), table(2, &[(3, Op::Insert, "1")])];
        let steps = net_steps(BatchMode::Grouped, tables).unwrap();
        let runs: Vec<_> = steps.iter().map(|step| (step.route.table.id, step.rows())).collect();
        assert_eq!(runs, [(1, 2), (2, 1), (1, 2), (1, 1), (1, 1)]);
    }
}
