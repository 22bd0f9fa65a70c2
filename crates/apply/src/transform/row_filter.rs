//! Decides which of a table's changes its filters let through, with at most four lookups a batch.
//!
//! Conditions see the source's changes, not net ones. Afterwards the rows that the target has are
//! followed through the batch, so that no update brings back a row whose insert was filtered.

use std::collections::{BTreeMap, HashMap};

use piste_connector::{Lookup, TableBinding, Target};
use piste_model::{CellState, Error, Op, Result, Rows, encode_cell_states};
use piste_netchange::{KeyNumbers, NetRows, Trust};

use super::lookups::{Lookups, RowPlace, columns_named_in, lookup_rows};
use super::route::Route;
use crate::read::batch::Piece;

/// One row of the batch.
#[derive(Clone, Copy)]
struct Change {
    place: RowPlace,
    op: Op,
    /// The number of its key.
    key: usize,
    /// It is the new row of an update whose old row comes just before it.
    follows_old_row: bool,
    /// A load may or may not have copied it.
    overlaps_load: bool,
    is_skipped: bool,
}

/// Where a row's cells are to be found, after all the changes to it so far.
#[derive(Clone)]
struct CellSources {
    /// A row of the batch that has the key which this row had before the batch.
    pre_image: RowPlace,
    /// For each needed column: the last row that gave the cell, or `None` if only the target has it.
    cells: Vec<Option<RowPlace>>,
}

struct RowFilter<'a, T> {
    lookups: &'a Lookups<'a, T>,
    route: &'a Route,
    binding: &'a TableBinding,
    /// The rows of each piece.
    pieces: Vec<&'a Rows>,
    changes: Vec<Change>,
}

/// Returns the changes that the route's filters let through.
pub(super) async fn filter_rows(
    lookups: &Lookups<'_, impl Target>,
    route: &Route,
    binding: &TableBinding,
    pieces: Vec<Piece>,
) -> Result<Vec<Piece>> {
    let changes = list_changes(route, &pieces)?;
    let rows = pieces.iter().map(|piece| &piece.changes.rows).collect();
    let mut filter = RowFilter { lookups, route, binding, pieces: rows, changes };
    filter.decide().await.map_err(|error| error.context(format!("filtering {}", route.name())))?;

    let mut decisions = filter.changes.into_iter().map(|change| !change.is_skipped);
    let mut passed = Vec::new();
    for piece in &pieces {
        let keep: Vec<_> = decisions.by_ref().take(piece.changes.rows.len()).collect();
        let changes = piece.changes.filter(&keep)?;
        if !changes.rows.is_empty() {
            // A filtered table lacks rows that the source has, so nothing is a conflict.
            passed.push(Piece { changes, trust: Trust::Unknown });
        }
    }
    Ok(passed)
}

fn list_changes(route: &Route, pieces: &[Piece]) -> Result<Vec<Change>> {
    let mut key_numbers = KeyNumbers::new(&route.table)?;
    let mut all = Vec::new();
    for (piece, Piece { changes, trust }) in pieces.iter().enumerate() {
        for (row, key) in key_numbers.number(&changes.rows)?.into_iter().enumerate() {
            let op = Op::from_byte(changes.ops.value(row));
            all.push(Change {
                place: (piece, row),
                op: op.ok_or_else(|| Error::internal("a change has no known operation"))?,
                key,
                follows_old_row: row > 0 && changes.is(row - 1, Op::Before),
                overlaps_load: *trust == Trust::Unknown,
                is_skipped: false,
            });
        }
    }
    Ok(all)
}

impl<T: Target> RowFilter<'_, T> {
    /// Sets `is_skipped` of every change.
    async fn decide(&mut self) -> Result<()> {
        // A row that moves to another key during a load may be new to the target, like an insert.
        let may_add_row = |change: &Change| {
            change.op == Op::Insert || (change.follows_old_row && change.overlaps_load)
        };
        let filtered_inserts = self.matching(Op::Insert, may_add_row).await?;
        for index in self.matching(Op::Update, |change| change.op == Op::Update).await? {
            self.skip(index);
        }
        for &index in &filtered_inserts {
            if self.changes[index].op == Op::Insert {
                self.skip(index);
            }
        }
        for index in self.matching(Op::Delete, |change| change.op == Op::Delete).await? {
            self.skip(index);
        }

        let filters = &self.route.filters;
        let filters_all_deletes = (filters.iter())
            .any(|filter| filter.ops.contains(&Op::Delete) && filter.condition.is_none());
        for change in self.changes.iter_mut().filter(|change| change.op == Op::Truncate) {
            change.is_skipped = filters_all_deletes;
        }
        if filters.iter().any(|filter| filter.ops.iter().any(|&op| op != Op::Delete)) {
            self.skip_changes_to_absent_rows(&filtered_inserts).await?;
        }
        Ok(())
    }

    /// Skips a change, and its old row if it has one.
    fn skip(&mut self, index: usize) {
        self.changes[index].is_skipped = true;
        if self.changes[index].follows_old_row {
            self.changes[index - 1].is_skipped = true;
        }
    }

    /// The indices of the candidates that a filter on `op` matches, in order.
    async fn matching(&self, op: Op, is_candidate: impl Fn(&Change) -> bool) -> Result<Vec<usize>> {
        let candidates: Vec<_> =
            (0..self.changes.len()).filter(|&index| is_candidate(&self.changes[index])).collect();
        let mut conditions = Vec::new();
        for filter in self.route.filters.iter().filter(|filter| filter.ops.contains(&op)) {
            let Some(condition) = &filter.condition else { return Ok(candidates) };
            // The line break ends a comment that a condition may close with.
            conditions.push(format!("({condition}\n)"));
        }
        if conditions.is_empty() || candidates.is_empty() {
            return Ok(Vec::new());
        }
        let condition = conditions.join(" OR ");
        let named = columns_named_in(&condition, &self.route.replica_table);
        let rows = self.completed_rows(&candidates, &named)?;
        let lookup = Lookup::Predicate(self.binding, &condition);
        let found = self.lookups.run(lookup, &self.route.table, &[rows]).await?;
        let mut matching: Vec<_> =
            found.into_iter().filter_map(|(ordinal, _)| candidates.get(ordinal).copied()).collect();
        matching.sort_unstable();
        Ok(matching)
    }

    fn cell_state(&self, (piece, row): RowPlace, column: usize) -> Option<CellState<'_>> {
        self.pieces[piece].cell_state(row, column)
    }

    /// For each change at the rising `indices`: where its `needed` cells are. Those that the source
    /// left out come from the last change that was not skipped.
    fn cell_sources(&self, indices: &[usize], needed: &[usize]) -> Vec<CellSources> {
        let mut by_key: HashMap<usize, CellSources> = HashMap::new();
        let mut found = Vec::new();
        for (index, change) in self.changes.iter().enumerate() {
            if change.op == Op::Before {
                continue;
            }
            let old = if change.follows_old_row { &self.changes[index - 1] } else { change };
            let mut sources = match by_key.get(&old.key) {
                Some(earlier) => earlier.clone(),
                None => CellSources { pre_image: old.place, cells: vec![None; needed.len()] },
            };
            for (cell, &column) in sources.cells.iter_mut().zip(needed) {
                if matches!(self.cell_state(change.place, column), None | Some(CellState::Raw(_))) {
                    *cell = Some(change.place);
                }
            }
            if indices.get(found.len()) == Some(&index) {
                found.push(sources.clone());
            }
            if !change.is_skipped && change.op != Op::Delete {
                by_key.insert(change.key, sources);
            }
        }
        found
    }

    /// The rows at `indices`, with all the `needed` cells that the batch has. The others are
    /// unchanged, and the target takes them from its own row.
    fn completed_rows(&self, indices: &[usize], needed: &[usize]) -> Result<NetRows> {
        let table = &self.route.table;
        let sources = self.cell_sources(indices, needed);
        let mut completed = lookup_rows(&Rows::nulls(table, indices.len()), |_| false);
        for (slot, &column) in needed.iter().enumerate() {
            let mut picks = Vec::new();
            for (row, &index) in sources.iter().zip(indices) {
                picks.push(row.cells[slot].unwrap_or(self.changes[index].place));
            }
            completed.rows.columns[column] = Rows::gather_column(&self.pieces, column, &picks)?;
        }
        completed.rows.cell_states = encode_cell_states(indices.len(), |row, out| {
            for (cell, &column) in sources[row].cells.iter().zip(needed) {
                let state = match cell {
                    Some(place) => self.cell_state(*place, column),
                    None if table.is_keyless() => None,
                    None => Some(CellState::Unchanged),
                };
                if let Some(state) = state {
                    state.encode(column, out);
                }
            }
        });
        let keys: Vec<_> = self.pieces.iter().map(|rows| rows.select(&table.key)).collect();
        let pre_images: Vec<_> = sources.iter().map(|row| row.pre_image).collect();
        completed.pre_image_keys =
            Some(Rows::gather(&keys.iter().collect::<Vec<_>>(), &pre_images)?);
        Ok(completed)
    }

    /// By key: how many such rows the target has, for each key that an update or delete needs.
    async fn count_target_rows(&self) -> Result<HashMap<usize, usize>> {
        let mut places = BTreeMap::new();
        for change in &self.changes {
            let needs_row =
                !change.follows_old_row && !matches!(change.op, Op::Insert | Op::Truncate);
            if needs_row && !change.is_skipped {
                places.insert(change.key, change.place);
            }
        }
        let picks: Vec<_> = places.values().copied().collect();
        let counts = self.lookups.count_matches_at(self.binding, &self.pieces, &picks).await?;
        Ok(places.into_keys().zip(counts).collect())
    }

    /// Skips the updates and deletes of rows that the target does not have by then.
    /// `filtered_inserts` are the sorted indices of the rows that a filter on inserts matches.
    async fn skip_changes_to_absent_rows(&mut self, filtered_inserts: &[usize]) -> Result<()> {
        let is_keyless = self.route.table.is_keyless();
        let mut counts = self.count_target_rows().await?;
        for index in 0..self.changes.len() {
            let change = self.changes[index];
            if change.is_skipped {
                continue;
            }
            let count = counts.entry(change.key).or_default();
            match change.op {
                Op::Truncate => counts.clear(),
                Op::Update if !change.follows_old_row => {
                    self.changes[index].is_skipped = *count == 0;
                }
                Op::Insert | Op::Update => *count = if is_keyless { *count + 1 } else { 1 },
                Op::Before | Op::Delete if *count > 0 => *count -= 1,
                Op::Delete => self.skip(index),
                Op::Before => {
                    // The load may have missed the row as it moved, and then the update adds it.
                    let new_row = index + 1;
                    let is_wanted = filtered_inserts.binary_search(&new_row).is_err();
                    if !(change.overlaps_load && is_wanted) {
                        self.skip(new_row);
                    }
                }
            }
        }
        Ok(())
    }
}
