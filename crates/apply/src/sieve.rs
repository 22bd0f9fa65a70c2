//! Filters: decides which of a table's changes go on, with at most four questions for a whole batch.
//!
//! Conditions see the source's changes, not net ones. Afterwards the rows that the target has are
//! followed through the batch, so that no update brings back a row whose insert was filtered.

use std::collections::HashMap;

use piste_connector::{Lookup, TableBinding, Target, WriteBatch};
use piste_model::{CellState, Op, Result, Rows, encode_cell_states};
use piste_netchange::{KeyNumbers, NetRows, Trust};

use crate::Route;
use crate::batch::Piece;
use crate::formulas::asked;

/// One row of the batch.
struct Change {
    /// Its piece, and its row in that.
    at: (usize, usize),
    op: Op,
    key: usize,
    /// It is the new row of an update whose old row comes just before it.
    follows_old_row: bool,
    /// A load may or may not have copied it.
    overlaps: bool,
    skipped: bool,
}

struct Sieve<'a, T, F> {
    target: &'a T,
    route: &'a Route,
    shape: &'a TableBinding,
    send: F,
    pieces: &'a [Piece],
    changes: Vec<Change>,
}

pub(crate) async fn sift(
    target: &impl Target,
    route: &Route,
    shape: &TableBinding,
    pieces: &mut Vec<Piece>,
    send: impl Fn(WriteBatch) -> WriteBatch,
) -> Result<()> {
    let (mut numbers, mut changes) = (KeyNumbers::new(&route.table)?, Vec::new());
    for (index, Piece { changes: piece, trust }) in pieces.iter().enumerate() {
        changes.extend(numbers.number(&piece.rows)?.into_iter().enumerate().map(|(row, key)| {
            Change {
                at: (index, row),
                op: Op::from_byte(piece.ops.value(row)).unwrap_or(Op::Update),
                key,
                follows_old_row: row > 0 && piece.is(row - 1, Op::Before),
                overlaps: *trust == Trust::Replay,
                skipped: false,
            }
        }));
    }
    let mut sieve = Sieve { target, route, shape, send, pieces, changes };
    sieve.judge().await.map_err(|error| error.context(format!("filtering {}", route.name())))?;
    let mut verdicts = sieve.changes.into_iter().map(|change| !change.skipped);
    for piece in pieces.iter_mut() {
        let keep: Vec<_> = verdicts.by_ref().take(piece.changes.rows.len()).collect();
        *piece = Piece { changes: piece.changes.filter(&keep)?, trust: Trust::Replay };
    }
    pieces.retain(|piece| !piece.changes.rows.is_empty());
    Ok(())
}

impl<T: Target, F: Fn(WriteBatch) -> WriteBatch> Sieve<'_, T, F> {
    async fn judge(&mut self) -> Result<()> {
        let arrives = |change: &Change| change.follows_old_row && change.overlaps;
        let unwanted =
            self.holds(Op::Insert, |change| change.op == Op::Insert || arrives(change)).await?;
        for index in self.holds(Op::Update, |change| change.op == Op::Update).await? {
            self.skip(index);
        }
        for &index in &unwanted {
            self.changes[index].skipped |= self.changes[index].op == Op::Insert;
        }
        for index in self.holds(Op::Delete, |change| change.op == Op::Delete).await? {
            self.skip(index);
        }
        let keeps_every_row = self
            .route
            .filters
            .iter()
            .any(|filter| filter.ops.contains(&Op::Delete) && filter.condition.is_none());
        self.changes
            .iter_mut()
            .filter(|change| change.op == Op::Truncate)
            .for_each(|change| change.skipped = keeps_every_row);
        if self.route.filters.iter().any(|filter| filter.ops.iter().any(|&op| op != Op::Delete)) {
            self.follow_rows(&unwanted).await?;
        }
        Ok(())
    }

    fn skip(&mut self, index: usize) {
        let first = index - usize::from(self.changes[index].follows_old_row);
        self.changes[first..=index].iter_mut().for_each(|change| change.skipped = true);
    }

    fn sources(&self) -> Vec<&Rows> {
        self.pieces.iter().map(|piece| &piece.changes.rows).collect()
    }

    /// The indices of the `candidates` for which a filter on `op` is true, in order.
    async fn holds(&self, op: Op, candidates: impl Fn(&Change) -> bool) -> Result<Vec<usize>> {
        let indices: Vec<_> =
            (0..self.changes.len()).filter(|&index| candidates(&self.changes[index])).collect();
        let filters = self.route.filters.iter().filter(|filter| filter.ops.contains(&op));
        // The line break ends a comment that a condition may close with.
        let conditions: Option<Vec<_>> =
            filters.map(|filter| Some(format!("({}\n)", filter.condition.as_ref()?))).collect();
        let Some(condition) = conditions.map(|conditions| conditions.join(" OR ")) else {
            return Ok(indices);
        };
        if condition.is_empty() || indices.is_empty() {
            return Ok(Vec::new());
        }
        let (table, lower) = (&self.route.table, condition.to_lowercase());
        let named =
            |name: &str| name.to_lowercase().split(['"', ']']).all(|part| lower.contains(part));
        let needed: Vec<_> =
            (0..table.columns.len()).filter(|&index| named(&table.columns[index].name)).collect();
        let parcel =
            (self.send)(WriteBatch::question(table, &[self.completed(&indices, &needed)?]));
        let reply = self.target.look_up(Lookup::Predicate(self.shape, &condition), parcel).await?;
        let mut holding: Vec<_> =
            reply.into_iter().filter_map(|(ordinal, _)| indices.get(ordinal).copied()).collect();
        holding.sort_unstable();
        Ok(holding)
    }

    /// The rows at `indices`. Cells that the source left out come from the last change that went
    /// through, or are left to the target.
    fn completed(&self, indices: &[usize], needed: &[usize]) -> Result<NetRows> {
        let (table, sources) = (&self.route.table, self.sources());
        let given = |at: (usize, usize), column| {
            matches!(sources[at.0].cell_state(at.1, column), None | Some(CellState::Raw(_)))
        };
        // By key: a row that shows its key before the batch, and the row that has each needed cell.
        type Lineage = ((usize, usize), Vec<Option<(usize, usize)>>);
        let (mut known, mut lineages) = (HashMap::<usize, Lineage>::new(), Vec::<Lineage>::new());
        for (index, change) in
            self.changes.iter().enumerate().filter(|(_, change)| change.op != Op::Before)
        {
            let old = &self.changes[index - usize::from(change.follows_old_row)];
            let (donor, mut cells) =
                known.get(&old.key).cloned().unwrap_or((old.at, vec![None; needed.len()]));
            cells
                .iter_mut()
                .zip(needed)
                .filter(|(_, column)| given(change.at, **column))
                .for_each(|(cell, _)| *cell = Some(change.at));
            if indices.get(lineages.len()) == Some(&index) {
                lineages.push((donor, cells.clone()));
            }
            if !change.skipped && change.op != Op::Delete {
                known.insert(change.key, (donor, cells));
            }
        }
        let own: Vec<_> = indices.iter().map(|&index| self.changes[index].at).collect();
        let mut rows = asked(&Rows::nulls(table, own.len()), |_| false);
        for (slot, &column) in needed.iter().enumerate() {
            let picks: Vec<_> = lineages
                .iter()
                .zip(&own)
                .map(|((_, cells), &own)| cells[slot].unwrap_or(own))
                .collect();
            rows.rows.columns[column] = Rows::gather_column(&sources, column, &picks)?;
        }
        rows.rows.cell_states = encode_cell_states(own.len(), |row, out| {
            for (cell, &column) in lineages[row].1.iter().zip(needed) {
                let state = cell.map_or(Some(CellState::Unchanged), |at| {
                    sources[at.0].cell_state(at.1, column)
                });
                state
                    .filter(|state| *state != CellState::Unchanged || !table.is_keyless())
                    .into_iter()
                    .for_each(|state| state.encode(column, out));
            }
        });
        let keys: Vec<_> = sources.iter().map(|rows| rows.select(&table.key)).collect();
        rows.pre_image_keys = Some(Rows::gather(
            &keys.iter().collect::<Vec<_>>(),
            &lineages.iter().map(|lineage| lineage.0).collect::<Vec<_>>(),
        )?);
        Ok(rows)
    }

    /// Skips the updates and deletes of rows that are not there. `unwanted` would be filtered as inserts.
    async fn follow_rows(&mut self, unwanted: &[usize]) -> Result<()> {
        let keyless = self.route.table.is_keyless();
        let needs_row = |change: &&Change| {
            !change.skipped
                && !change.follows_old_row
                && !matches!(change.op, Op::Insert | Op::Truncate)
        };
        let asking: HashMap<_, _> =
            self.changes.iter().filter(needs_row).map(|change| (change.key, change.at)).collect();
        let (keys, picks): (Vec<_>, Vec<_>) = asking.into_iter().unzip();
        let mut present = HashMap::new();
        if !keys.is_empty() {
            let matched = self.shape.matched();
            let sources: Vec<_> = self
                .sources()
                .into_iter()
                .map(|rows| asked(rows, |index| matched.contains(&index)).rows)
                .collect();
            let rows = asked(&Rows::gather(&sources.iter().collect::<Vec<_>>(), &picks)?, |_| true);
            let counts = crate::conflicts::matches(
                self.target,
                self.shape,
                (self.send)(WriteBatch::question(&self.route.table, &[rows])),
            )
            .await?;
            present.extend(keys.into_iter().zip(counts));
        }
        for index in 0..self.changes.len() {
            let Change { op, key, follows_old_row, overlaps, skipped: false, .. } =
                self.changes[index]
            else {
                continue;
            };
            let count: &mut usize = present.entry(key).or_default();
            match op {
                Op::Truncate => present.clear(),
                Op::Update if !follows_old_row => self.changes[index].skipped = *count == 0,
                Op::Insert | Op::Update => *count = if keyless { *count + 1 } else { 1 },
                Op::Before | Op::Delete if *count > 0 => *count -= 1,
                Op::Delete => self.changes[index].skipped = true,
                Op::Before if overlaps && unwanted.binary_search(&(index + 1)).is_err() => {}
                Op::Before => self
                    .changes
                    .iter_mut()
                    .skip(index)
                    .take(2)
                    .for_each(|change| change.skipped = true),
            }
        }
        Ok(())
    }
}
