//! With `applymode=staging`, turns each change into one row to append. No I/O.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, Int64Array, StringArray, TimestampMicrosecondArray};
use piste_machine::Machine;
use piste_model::{
    CellState, Destination, Op, Result, Rows, Seq, SourcePoint, TableChanges, encode_cell_states,
    staging,
};
use piste_netchange::{NetOp, NetRows};

use crate::Route;
use crate::steps::{Kind, Step};

pub(crate) struct Journal<'a> {
    machine: &'a dyn Machine,
    /// The last order number given.
    pub(crate) order: i64,
}

impl<'a> Journal<'a> {
    pub(crate) fn new(machine: &'a dyn Machine) -> Self {
        Self { machine, order: 0 }
    }

    /// `commits` are the batch's transactions, each by its first sequence number.
    pub(crate) fn step(
        &mut self,
        route: &Arc<Route>,
        into: Destination,
        pieces: impl IntoIterator<Item = TableChanges>,
        commits: &[(Seq, SourcePoint)],
    ) -> Result<Step> {
        let chunks = pieces.into_iter().map(|changes| self.rows(route, &changes, commits));
        Ok(Step {
            chunks: chunks.collect::<Result<_>>()?,
            ..Step::bare(route, Kind::Journal(into))
        })
    }

    fn rows(
        &mut self,
        route: &Route,
        changes: &TableChanges,
        commits: &[(Seq, SourcePoint)],
    ) -> Result<NetRows> {
        let table = &route.current;
        let picks: Vec<_> =
            (0..changes.rows.len()).filter(|&row| !changes.is(row, Op::Before)).collect();
        let op = |&row: &usize| match Op::from_byte(changes.ops.value(row)) {
            Some(Op::Insert) => (NetOp::Insert, staging::INSERT),
            Some(Op::Delete) => (NetOp::Delete, staging::DELETE),
            Some(Op::Truncate) => (NetOp::Delete, staging::TRUNCATE),
            _ => (NetOp::Update, staging::UPDATE),
        };
        let (ops, letters): (Vec<_>, Vec<_>) = picks.iter().map(op).unzip();
        let seqs: Vec<_> = picks.iter().map(|&row| changes.seqs.value(row)).collect();
        let own =
            Rows::gather(&[&changes.rows], &picks.iter().map(|&row| (0, row)).collect::<Vec<_>>())?;

        let old_row = |&row: &usize| match changes.is(row, Op::Update) {
            true => (0, row - usize::from(row > 0 && changes.is(row - 1, Op::Before))),
            false => (1, 0),
        };
        let keys = [changes.rows.select(&table.key), Rows::nulls(table, 1).select(&table.key)];
        let old = Rows::gather(&keys.each_ref(), &picks.iter().map(old_row).collect::<Vec<_>>())?;

        let first = self.machine.now().timestamp_nanos_opt().unwrap_or(0).max(self.order + 1);
        self.order = first + picks.len() as i64;
        let committed = |&seq: &Seq| {
            let commit = commits.partition_point(|&(first, _)| first <= seq).checked_sub(1)?;
            Some(commits[commit].1.time.timestamp_micros())
        };
        let mut columns = own.columns.clone();
        columns.push(Arc::new(StringArray::from(letters)));
        columns.push(Arc::new(Int64Array::from_iter_values(first..self.order)));
        columns.push(Arc::new(seqs.iter().map(committed).collect::<TimestampMicrosecondArray>()));
        let first_old = columns.len();
        columns.extend(old.columns.iter().cloned());
        let elidable: Vec<_> = staging::elidable(table).collect();
        columns.extend(elidable.iter().map(|&column| {
            let unchanged = |row| {
                Some(
                    ops[row] == NetOp::Update
                        && own.cell_state(row, column) == Some(CellState::Unchanged),
                )
            };
            Arc::new((0..own.len()).map(unchanged).collect::<BooleanArray>()) as ArrayRef
        }));

        // What is left marked is a bad value, and so is an unchanged cell that no flag can show.
        let cell_states = encode_cell_states(own.len(), |row, out| {
            for (column, state) in own
                .cell_states_of(row)
                .filter(|(column, _)| !ops[row].removes() || table.key.contains(column))
            {
                match state {
                    CellState::Unchanged if elidable.contains(&column) => {}
                    CellState::Unchanged => CellState::Unknown.encode(column, out),
                    other => other.encode(column, out),
                }
            }
            old.cell_states_of(row)
                .for_each(|(column, state)| state.encode(first_old + column, out));
        });
        Ok(NetRows { ops, seqs, rows: Rows { cell_states, columns }, pre_image_keys: None })
    }
}
