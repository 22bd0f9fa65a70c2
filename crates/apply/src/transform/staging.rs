//! Turns each change into one row of a staging table. No I/O.

use std::sync::Arc;

use arrow_array::{BooleanArray, Int64Array, StringArray, TimestampMicrosecondArray};
use piste_machine::Machine;
use piste_model::{
    CellState, Destination, Error, Op, Result, Rows, TableChanges, TableDef, encode_cell_states,
    staging,
};
use piste_netchange::{NetOp, NetRows};

use super::route::Route;
use super::step::{Step, StepKind};
use crate::read::batch::{Piece, SourceCommits};

/// Makes the staging rows of one batch.
pub(crate) struct StagingRows<'a> {
    pub(crate) machine: &'a dyn Machine,
    pub(crate) commits: &'a SourceCommits,
    /// The last order number that a staging row was given.
    pub(crate) last_order: &'a mut i64,
}

impl StagingRows<'_> {
    pub(super) fn step(
        &mut self,
        route: &Arc<Route>,
        into: Destination,
        pieces: Vec<Piece>,
    ) -> Result<Step> {
        let mut step = Step::without_rows(route, StepKind::AppendToChangelog(into));
        for piece in pieces {
            step.chunks.push(self.staging_rows(&route.replica_table, &piece.changes)?);
        }
        Ok(step)
    }

    /// Order numbers follow the clock, so that they keep rising after a target is restored.
    fn next_order_numbers(&mut self, count: usize) -> Int64Array {
        let now = self.machine.now().timestamp_nanos_opt().unwrap_or(0);
        let first = now.max(*self.last_order + 1);
        *self.last_order = first + count as i64;
        Int64Array::from_iter_values(first..*self.last_order)
    }

    /// The rows have the columns that [`staging::extend`] gives the table.
    fn staging_rows(&mut self, table: &TableDef, changes: &TableChanges) -> Result<NetRows> {
        // The old row of an update is no change of its own.
        let logged: Vec<_> =
            (0..changes.rows.len()).filter(|&row| !changes.is(row, Op::Before)).collect();
        let mut ops = Vec::with_capacity(logged.len());
        let mut letters = Vec::with_capacity(logged.len());
        for &row in &logged {
            let (op, letter) = operation(changes, row)?;
            ops.push(op);
            letters.push(letter);
        }
        let seqs: Vec<_> = logged.iter().map(|&row| changes.seqs.value(row)).collect();
        let picks: Vec<_> = logged.iter().map(|&row| (0, row)).collect();
        let values = Rows::gather(&[&changes.rows], &picks)?;
        let old_keys = old_keys(table, changes, &logged)?;
        let commit_times: TimestampMicrosecondArray = (seqs.iter())
            .map(|&seq| self.commits.of(seq).map(|commit| commit.time.timestamp_micros()))
            .collect();

        let mut columns = values.columns.clone();
        columns.push(Arc::new(StringArray::from(letters)));
        columns.push(Arc::new(self.next_order_numbers(logged.len())));
        columns.push(Arc::new(commit_times));
        let first_old_key = columns.len();
        columns.extend(old_keys.columns.iter().cloned());
        let flagged: Vec<_> = staging::columns_with_unchanged_flag(table).collect();
        for &column in &flagged {
            let is_unchanged = |row| {
                ops[row] == NetOp::Update
                    && values.cell_state(row, column) == Some(CellState::Unchanged)
            };
            let flags: BooleanArray =
                (0..values.len()).map(|row| Some(is_unchanged(row))).collect();
            columns.push(Arc::new(flags));
        }

        // A cell that keeps a state is a bad value. So is an unchanged cell that no flag can show.
        let cell_states = encode_cell_states(values.len(), |row, out| {
            for (column, state) in values.cell_states_of(row) {
                match state {
                    _ if ops[row].removes() && !table.key.contains(&column) => {}
                    CellState::Unchanged if flagged.contains(&column) => {}
                    CellState::Unchanged => CellState::Unknown.encode(column, out),
                    other => other.encode(column, out),
                }
            }
            for (column, state) in old_keys.cell_states_of(row) {
                state.encode(first_old_key + column, out);
            }
        });
        Ok(NetRows { ops, seqs, rows: Rows { cell_states, columns }, pre_image_keys: None })
    }
}

/// A change's operation, and its letter in a staging table.
fn operation(changes: &TableChanges, row: usize) -> Result<(NetOp, &'static str)> {
    match Op::from_byte(changes.ops.value(row)) {
        Some(Op::Insert) => Ok((NetOp::Insert, staging::INSERT)),
        Some(Op::Update) => Ok((NetOp::Update, staging::UPDATE)),
        Some(Op::Delete) => Ok((NetOp::Delete, staging::DELETE)),
        Some(Op::Truncate) => Ok((NetOp::Delete, staging::TRUNCATE)),
        Some(Op::Before) | None => Err(Error::internal("a change has no known operation")),
    }
}

/// For each of these rows: the key before the change if it is an update, and else nulls.
fn old_keys(table: &TableDef, changes: &TableChanges, logged: &[usize]) -> Result<Rows> {
    let keys = changes.rows.select(&table.key);
    let nulls = Rows::nulls(table, 1).select(&table.key);
    let pick = |&row: &usize| {
        if !changes.is(row, Op::Update) {
            (1, 0)
        } else if row > 0 && changes.is(row - 1, Op::Before) {
            (0, row - 1)
        } else {
            (0, row)
        }
    };
    Rows::gather(&[&keys, &nulls], &logged.iter().map(pick).collect::<Vec<_>>())
}
