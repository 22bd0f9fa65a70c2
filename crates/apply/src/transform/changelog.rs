//! Turns each change into one row of a table with `writemode=changelog`. No I/O.

use std::sync::Arc;

use arrow_array::StringArray;
use piste_model::{
    CellState, Destination, Error, Meta, Op, Result, Rows, TableChanges, TableDef, changelog,
    encode_cell_states,
};
use piste_netchange::{NetOp, NetRows};

use super::route::Route;
use super::stamp::Stamper;
use super::step::{Step, StepKind};
use crate::read::batch::Piece;

/// Where the inserts come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Inserts {
    FromSource,
    FromRepair,
}

pub(super) fn changelog_step(
    stamper: Stamper<'_>,
    route: &Arc<Route>,
    pieces: &[Piece],
    inserts: Inserts,
) -> Result<Step> {
    let mut step = Step::without_rows(route, StepKind::AppendToChangelog(Destination::Table));
    for piece in pieces {
        let log = Log { route, changes: &piece.changes, inserts };
        step.chunks.push(log.rows(stamper)?);
    }
    Ok(step)
}

/// The log of one run of changes.
struct Log<'a> {
    route: &'a Route,
    changes: &'a TableChanges,
    inserts: Inserts,
}

impl Log<'_> {
    fn rows(&self, stamper: Stamper<'_>) -> Result<NetRows> {
        let Self { route, changes, .. } = self;
        let table = &route.table;
        // Without a key, only the whole old row says which one an update has replaced.
        let is_logged = |&row: &usize| table.is_keyless() || !changes.is(row, Op::Before);
        let logged: Vec<_> = (0..changes.rows.len()).filter(is_logged).collect();
        let operations = logged.iter().map(|&row| self.operation(row));
        let (ops, letters): (Vec<_>, Vec<_>) = operations.collect::<Result<_>>()?;
        let picks: Vec<_> = logged.iter().map(|&row| (0, row)).collect();
        let values = Rows::gather(&[&changes.rows], &picks)?;
        let old_keys = self.old_keys(&logged)?;
        let seqs = logged.iter().map(|&row| changes.seqs.value(row)).collect();

        let mut chunk = NetRows { ops, seqs, rows: values.clone(), pre_image_keys: None };
        stamper.stamp_current(table, &mut chunk);
        for (index, meta) in table.meta_columns() {
            chunk.rows.columns[index] = match meta {
                Meta::Op => Arc::new(StringArray::from(letters.clone())),
                Meta::Unchanged => Arc::new(unchanged_names(table, &values, &chunk.ops)),
                Meta::OldKey(place) => old_keys.columns[place].clone(),
                _ => continue,
            };
        }
        let first_old_key = table.columns.len() - table.key.len();
        // A cell that keeps a state is a bad value.
        chunk.rows.cell_states = encode_cell_states(values.len(), |row, out| {
            for (column, state) in values.cell_states_of(row) {
                let is_not_given = match chunk.ops[row] {
                    NetOp::Delete => !matches!(state, CellState::Raw(_)),
                    _ => state == CellState::Unchanged,
                };
                if !is_not_given || table.key.contains(&column) {
                    state.encode(column, out);
                }
            }
            for (column, state) in old_keys.cell_states_of(row) {
                state.encode(first_old_key + column, out);
            }
        });
        Ok(chunk)
    }

    /// What a row does, and its letter.
    fn operation(&self, row: usize) -> Result<(NetOp, &'static str)> {
        let op = Op::from_byte(self.changes.ops.value(row));
        Ok(match op.ok_or_else(|| Error::internal("a change has no known operation"))? {
            Op::Insert if self.inserts == Inserts::FromRepair => (NetOp::Insert, changelog::LOAD),
            Op::Insert => (NetOp::Insert, changelog::INSERT),
            Op::Update if self.route.table.is_keyless() => (NetOp::Insert, changelog::INSERT),
            Op::Update => (NetOp::Update, changelog::UPDATE),
            Op::Delete | Op::Before => (NetOp::Delete, changelog::DELETE),
            Op::Truncate => (NetOp::Delete, changelog::TRUNCATE),
        })
    }

    /// For each of these rows: the key before the change if it has changed, and else nulls.
    fn old_keys(&self, logged: &[usize]) -> Result<Rows> {
        let table = &self.route.replica_table;
        let keys = self.changes.rows.select(&table.key);
        let nulls = Rows::nulls(table, 1).select(&table.key);
        let pick = |&row: &usize| match row.checked_sub(1) {
            Some(previous) if self.changes.is(previous, Op::Before) => (0, previous),
            _ => (1, 0),
        };
        Rows::gather(&[&keys, &nulls], &logged.iter().map(pick).collect::<Vec<_>>())
    }
}

/// For each row that lacks values: the names of those columns, as a JSON array.
fn unchanged_names(table: &TableDef, values: &Rows, ops: &[NetOp]) -> StringArray {
    let names_of = |row: usize| {
        let names = values.unchanged_columns(row).map(|column| table.columns[column].name.as_str());
        let names: Vec<_> = names.collect();
        (!names.is_empty() && !ops[row].removes()).then(|| serde_json::json!(names).to_string())
    };
    (0..values.len()).map(names_of).collect()
}
