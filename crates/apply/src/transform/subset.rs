//! Turns a table's changes into those of its subset, with at most two lookups a batch.
//!
//! The trail has an update's old values only in a table without a key. In any other, a row was in
//! the subset exactly if the target has it.
//!
//! | The row was | An update leaves it | The update becomes |
//! |---|---|---|
//! | In | In | Itself |
//! | In | Out | A delete |
//! | Out | In | An insert. A value that the source has not repeated makes it a bad row |
//! | Out | Out | Nothing |

use std::collections::{HashMap, HashSet};

use piste_connector::{TableBinding, Target};
use piste_model::{
    CellState, Error, Op, Result, Rows, Seq, TableChanges, TableDef, encode_cell_states,
};
use piste_netchange::{KeyNumbers, Trust};
use piste_trail::{Record, RecordKind};

use super::lookups::{Lookups, RowPlace, lookup_rows};
use super::membership::{Membership, memberships};
use super::route::Route;
use crate::context::Context;
use crate::read::batch::Piece;

/// What becomes of one row of the batch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Nothing,
    /// It stays, with this operation.
    Row(Op),
    /// The same, though it lacks values. Those count as unknown, so the row is a bad one.
    IncompleteRow(Op),
    /// A delete that has only the key, since the other values are not the subset's.
    DeleteByKey,
}

/// One table's subset, and the table in the target that has its rows so far.
pub(super) struct Subset<'a, T> {
    pub(super) context: &'a Context<'a>,
    pub(super) lookups: &'a Lookups<'a, T>,
    pub(super) route: &'a Route,
    /// That of the route's table.
    pub(super) binding: &'a TableBinding,
    /// That of its scratch table, if the changes go there.
    pub(super) scratch: Option<&'a TableBinding>,
}

impl<T: Target> Subset<'_, T> {
    /// The pieces have the columns of the replica's table.
    pub(super) async fn changes(&self, pieces: &[Piece]) -> Result<Vec<Piece>> {
        let table = &self.route.replica_table;
        let rows: Vec<_> = pieces.iter().map(|piece| &piece.changes.rows).collect();
        let memberships = memberships(self.lookups, self.route, self.binding, &rows).await?;
        let outcomes = if table.is_keyless() {
            let of_piece = |(piece, memberships): (&Piece, &Vec<_>)| {
                keyless_outcomes(&piece.changes, memberships)
            };
            pieces.iter().zip(&memberships).map(of_piece).collect::<Result<_>>()?
        } else {
            self.keyed_outcomes(pieces, &memberships).await?
        };
        let mut kept = Vec::new();
        for (piece, outcomes) in pieces.iter().zip(&outcomes) {
            let changes = with_outcomes(table, &piece.changes, outcomes)?;
            if !changes.rows.is_empty() {
                kept.push(Piece { changes, trust: piece.trust });
            }
        }
        Ok(kept)
    }

    async fn keyed_outcomes(
        &self,
        pieces: &[Piece],
        memberships: &[Vec<Membership>],
    ) -> Result<Vec<Vec<Outcome>>> {
        let mut key_numbers = KeyNumbers::new(&self.route.replica_table)?;
        let keys = pieces.iter().map(|piece| key_numbers.number(&piece.changes.rows));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let mut present = self.keys_in_target(pieces, &keys).await?;
        // By key: the last update that would add a row without all its values, during a load.
        let mut postponed: HashMap<usize, RowPlace> = HashMap::new();
        let mut outcomes = Vec::new();
        for (index, Piece { changes, trust }) in pieces.iter().enumerate() {
            let overlaps_load = *trust == Trust::Unknown;
            let mut walk = KeyedWalk {
                changes,
                keys: &keys[index],
                present: &mut present,
                awaits_load: overlaps_load
                    && self.scratch.is_none()
                    && self.route.mode.keeps_past(),
                outcomes: vec![Outcome::Nothing; changes.rows.len()],
            };
            for (row, &membership) in memberships[index].iter().enumerate() {
                walk.take(row, membership)?;
                let lacks_values = walk.outcomes[row] == Outcome::IncompleteRow(Op::Insert);
                if lacks_values && overlaps_load && changes.is(row, Op::Update) {
                    walk.outcomes[row] = Outcome::Nothing;
                    walk.present.remove(&keys[index][row]);
                    if !walk.awaits_load {
                        postponed.insert(keys[index][row], (index, row));
                    }
                }
            }
            outcomes.push(walk.outcomes);
        }
        for (piece, row) in self.last_changes(pieces, postponed, &mut key_numbers)? {
            outcomes[piece][row] = Outcome::IncompleteRow(Op::Insert);
        }
        Ok(outcomes)
    }

    /// The numbers of the keys that the target has, among those whose first change needs that known.
    async fn keys_in_target(
        &self,
        pieces: &[Piece],
        keys: &[Vec<usize>],
    ) -> Result<HashSet<usize>> {
        let mut seen = HashSet::new();
        let mut places = Vec::new();
        for (piece, Piece { changes, .. }) in pieces.iter().enumerate() {
            for (row, &key) in keys[piece].iter().enumerate() {
                let is_new_key = changes.is(row, Op::Insert) || follows_old_row(changes, row);
                if !changes.is(row, Op::Truncate) && seen.insert(key) && !is_new_key {
                    places.push((piece, row));
                }
            }
        }
        let rows: Vec<_> = pieces.iter().map(|piece| &piece.changes.rows).collect();
        let binding = self.scratch.unwrap_or(self.binding);
        let counts = self.lookups.count_matches_at(binding, &rows, &places).await?;
        let found = places.iter().zip(counts).filter(|(_, count)| *count > 0);
        Ok(found.map(|(&(piece, row), _)| keys[piece][row]).collect())
    }

    /// Those of these updates that no other change of their key follows before the load's end.
    ///
    /// A load lacks a row that was deleted, or left the subset, before the load came to it. So an
    /// update that finds no row loses nothing if a later change decides about that row.
    fn last_changes(
        &self,
        pieces: &[Piece],
        mut updates: HashMap<usize, RowPlace>,
        key_numbers: &mut KeyNumbers,
    ) -> Result<Vec<RowPlace>> {
        let seq_at = |&(piece, row): &RowPlace| -> Seq { pieces[piece].changes.seqs.value(row) };
        let Some(first) = updates.values().map(seq_at).min() else { return Ok(Vec::new()) };
        let id = self.route.table.id;
        let mut reader = self.context.trail.read_after(&self.context.trail_end()?, first)?;
        let is_wanted = |kind| matches!(kind, RecordKind::Changes | RecordKind::LoadEnd);
        while !updates.is_empty()
            && let Some(entry) = reader.next(is_wanted)?
        {
            let tables = match entry.record {
                Record::LoadEnd(end) if end.table == id => break,
                Record::Changes(changes) => changes.tables,
                _ => continue,
            };
            for changes in tables.iter().filter(|changes| changes.table == id) {
                let rows = self.route.projection.rows(&changes.rows).select(&self.route.stored);
                for (row, key) in key_numbers.number(&rows)?.into_iter().enumerate() {
                    let seq = changes.seqs.value(row);
                    if changes.is(row, Op::Truncate) {
                        updates.retain(|_, place| seq_at(place) > seq);
                    } else if updates.get(&key).is_some_and(|place| seq_at(place) < seq) {
                        updates.remove(&key);
                    }
                }
            }
        }
        Ok(updates.into_values().collect())
    }
}

fn operation(changes: &TableChanges, row: usize) -> Result<Op> {
    let op = Op::from_byte(changes.ops.value(row));
    op.ok_or_else(|| Error::internal("a change has no known operation"))
}

fn follows_old_row(changes: &TableChanges, row: usize) -> bool {
    row > 0 && changes.is(row - 1, Op::Before)
}

/// Follows the rows of a table with a key through one piece.
struct KeyedWalk<'a> {
    changes: &'a TableChanges,
    /// The number of each row's key.
    keys: &'a [usize],
    /// The keys that are in the subset by now.
    present: &'a mut HashSet<usize>,
    /// A load will correct the table, so no row has to count as a bad one.
    awaits_load: bool,
    outcomes: Vec<Outcome>,
}

impl KeyedWalk<'_> {
    fn take(&mut self, row: usize, membership: Membership) -> Result<()> {
        let key = self.keys[row];
        match operation(self.changes, row)? {
            Op::Truncate => {
                self.present.clear();
                self.outcomes[row] = Outcome::Row(Op::Truncate);
            }
            Op::Insert if membership != Membership::Out => {
                self.present.insert(key);
                self.outcomes[row] = Outcome::Row(Op::Insert);
            }
            Op::Delete if self.present.remove(&key) => {
                self.outcomes[row] = Outcome::Row(Op::Delete)
            }
            Op::Update => self.update(row, membership),
            // An old row is taken with its update.
            Op::Insert | Op::Delete | Op::Before => {}
        }
        Ok(())
    }

    fn update(&mut self, row: usize, mut membership: Membership) {
        let old_row = if follows_old_row(self.changes, row) { row - 1 } else { row };
        let was_in = self.present.remove(&self.keys[old_row]);
        if membership == Membership::Unknown && self.awaits_load {
            membership = Membership::AsBefore;
        }
        let is_in = match membership {
            Membership::In | Membership::Unknown => true,
            Membership::Out => false,
            Membership::AsBefore => was_in,
        };
        if is_in {
            self.present.insert(self.keys[row]);
        }
        let is_whole = self.changes.rows.unchanged_columns(row).next().is_none();
        match (was_in, is_in) {
            (true, true) => {
                self.outcomes[old_row] = Outcome::Row(Op::Before);
                self.outcomes[row] = match membership {
                    Membership::Unknown => Outcome::IncompleteRow(Op::Update),
                    _ => Outcome::Row(Op::Update),
                };
            }
            (true, false) => self.outcomes[old_row] = Outcome::DeleteByKey,
            (false, true) if is_whole => self.outcomes[row] = Outcome::Row(Op::Insert),
            (false, true) => self.outcomes[row] = Outcome::IncompleteRow(Op::Insert),
            (false, false) => {}
        }
    }
}

/// Each old and new row is judged by its own values.
fn keyless_outcomes(changes: &TableChanges, memberships: &[Membership]) -> Result<Vec<Outcome>> {
    let is_in = |row: usize| memberships.get(row).is_some_and(|&of_row| of_row != Membership::Out);
    let outcome = |row| {
        Ok(match operation(changes, row)? {
            Op::Truncate => Outcome::Row(Op::Truncate),
            _ if !is_in(row) => Outcome::Nothing,
            Op::Before if !is_in(row + 1) => Outcome::Row(Op::Delete),
            Op::Update if row > 0 && !is_in(row - 1) => Outcome::IncompleteRow(Op::Insert),
            op => Outcome::Row(op),
        })
    };
    (0..changes.rows.len()).map(outcome).collect()
}

fn with_outcomes(
    table: &TableDef,
    changes: &TableChanges,
    outcomes: &[Outcome],
) -> Result<TableChanges> {
    let whole = &changes.rows;
    let keys = lookup_rows(whole, |column| table.key.contains(&column)).rows;
    let incomplete = with_unknown_cells(whole);
    let mut picks = Vec::new();
    let mut ops = Vec::new();
    for (row, outcome) in outcomes.iter().enumerate() {
        let (form, op) = match *outcome {
            Outcome::Nothing => continue,
            Outcome::Row(op) => (0, op),
            Outcome::DeleteByKey => (1, Op::Delete),
            Outcome::IncompleteRow(op) => (2, op),
        };
        picks.push((form, row));
        ops.push(op as u8);
    }
    Ok(TableChanges {
        seqs: picks.iter().map(|&(_, row)| changes.seqs.value(row)).collect(),
        ops: ops.into(),
        rows: Rows::gather(&[whole, &keys, &incomplete], &picks)?,
        ..*changes
    })
}

/// The same rows, with an unknown cell in place of each unchanged one.
fn with_unknown_cells(rows: &Rows) -> Rows {
    let cell_states = encode_cell_states(rows.len(), |row, out| {
        for (column, state) in rows.cell_states_of(row) {
            match state {
                CellState::Unchanged => CellState::Unknown.encode(column, out),
                other => other.encode(column, out),
            }
        }
    });
    Rows { cell_states, columns: rows.columns.clone() }
}
