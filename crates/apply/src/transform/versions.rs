//! Turns a table's changes into the rows of a `soft` or `history` table. No I/O.
//!
//! Netting keeps only how a batch leaves each key. These modes also need the values that a row had
//! before it was replaced or deleted, so the changes are followed from the first on.

use std::collections::HashMap;
use std::sync::Arc;

use piste_model::{Error, Op, Result, Rows, Seq, WriteMode, encode_cell_states};
use piste_netchange::{KeyNumbers, NetOp, NetRows, Trust};

use super::lookups::{RowPlace, lookup_rows};
use super::route::Route;
use super::stamp::{Lifetime, Stamper};
use super::step::{Step, StepKind};
use crate::read::batch::Piece;

/// The values that one change has given a row.
struct Version {
    place: RowPlace,
    lifetime: Lifetime,
    /// Each unchanged cell's column, with the earlier row that has the value. If no row of the
    /// batch has it, the target does.
    unchanged: Vec<(usize, Option<RowPlace>)>,
    /// A row of the batch with the key that this row had before the batch.
    pre_image: RowPlace,
}

/// What the changes so far have done to one key.
struct KeyChanges {
    /// Its first change.
    first: RowPlace,
    /// Whether the source had the key before that.
    existed: bool,
    last_seq: Seq,
    /// The index of its latest version.
    latest: Option<usize>,
}

/// The steps for a table's changes.
pub(super) fn version_steps(
    stamper: Stamper<'_>,
    route: &Arc<Route>,
    pieces: &[Piece],
) -> Result<Vec<Step>> {
    let mut key_numbers = KeyNumbers::new(&route.replica_table)?;
    let mut steps = Vec::new();
    let mut run = Run::new(stamper, route, pieces);
    for (piece, Piece { changes, trust }) in pieces.iter().enumerate() {
        let keys = key_numbers.number(&changes.rows)?;
        for (row, &key) in keys.iter().enumerate() {
            run.trust = run.trust.min(*trust);
            let op = Op::from_byte(changes.ops.value(row));
            match op.ok_or_else(|| Error::internal("a change has no known operation"))? {
                Op::Truncate => {
                    steps.push(
                        std::mem::replace(&mut run, Run::new(stamper, route, pieces)).step()?,
                    );
                    let stamps = Box::new(stamper.stamps(&route.table, changes.seqs.value(row)));
                    steps.push(Step { stamps, ..Step::without_rows(route, StepKind::RetireAll) });
                }
                Op::Insert => run.insert(key, (piece, row)),
                Op::Update if row > 0 && changes.is(row - 1, Op::Before) => {
                    run.move_row(keys[row - 1], key, (piece, row));
                }
                Op::Update => run.update(key, (piece, row)),
                Op::Delete => _ = run.end_version(key, (piece, row), Op::Delete),
                // It is taken with its update.
                Op::Before => {}
            }
        }
    }
    steps.push(run.step()?);
    steps.retain(Step::has_effect);
    Ok(steps)
}

/// The changes between two truncations.
struct Run<'a> {
    stamper: Stamper<'a>,
    route: &'a Arc<Route>,
    pieces: &'a [Piece],
    trust: Trust,
    versions: Vec<Version>,
    /// In the order of their first changes.
    keys: Vec<KeyChanges>,
    /// By a key's number: its index in `keys`.
    key_indices: HashMap<usize, usize>,
}

impl<'a> Run<'a> {
    fn new(stamper: Stamper<'a>, route: &'a Arc<Route>, pieces: &'a [Piece]) -> Self {
        Self {
            stamper,
            route,
            pieces,
            trust: Trust::Exact,
            versions: Vec::new(),
            keys: Vec::new(),
            key_indices: HashMap::new(),
        }
    }

    fn seq(&self, (piece, row): RowPlace) -> Seq {
        self.pieces[piece].changes.seqs.value(row)
    }

    /// The key's entry, which its first change creates. `op` is what the change does to the key.
    fn entry(&mut self, key: usize, place: RowPlace, op: Op) -> &mut KeyChanges {
        let last_seq = self.seq(place);
        let index = *self.key_indices.entry(key).or_insert(self.keys.len());
        if index == self.keys.len() {
            let existed = op != Op::Insert;
            self.keys.push(KeyChanges { first: place, existed, last_seq, latest: None });
        }
        self.keys[index].last_seq = last_seq;
        &mut self.keys[index]
    }

    /// Ends the key's current version. Returns its index, unless only the target has it.
    fn end_version(&mut self, key: usize, place: RowPlace, op: Op) -> Option<usize> {
        let seq = self.seq(place);
        let latest = self.entry(key, place, op).latest?;
        self.versions[latest].lifetime.to.get_or_insert(seq);
        Some(latest)
    }

    fn insert(&mut self, key: usize, place: RowPlace) {
        self.end_version(key, place, Op::Insert);
        self.add_version(key, place, None, place);
    }

    fn update(&mut self, key: usize, place: RowPlace) {
        let earlier = self.end_version(key, place, Op::Update);
        self.add_version(key, place, earlier, place);
    }

    /// Takes an update whose old row, just before it, has another key.
    fn move_row(&mut self, old_key: usize, key: usize, place: RowPlace) {
        let old_row = (place.0, place.1 - 1);
        let earlier = self.end_version(old_key, old_row, Op::Delete);
        self.end_version(key, place, Op::Insert);
        self.add_version(key, place, earlier, old_row);
    }

    /// `earlier` is the index of the version that it follows, and `old_row` has that one's key.
    fn add_version(
        &mut self,
        key: usize,
        place: RowPlace,
        earlier: Option<usize>,
        old_row: RowPlace,
    ) {
        let earlier = earlier.map(|index| &self.versions[index]);
        let origin = |column| {
            let earlier = earlier?;
            let inherited = earlier.unchanged.iter().find(|(other, _)| *other == column);
            inherited.map_or(Some(earlier.place), |(_, origin)| *origin)
        };
        let columns = self.pieces[place.0].changes.rows.unchanged_columns(place.1);
        let version = Version {
            place,
            lifetime: Lifetime { from: self.seq(place), to: None },
            unchanged: columns.map(|column| (column, origin(column))).collect(),
            pre_image: earlier.map_or(old_row, |earlier| earlier.pre_image),
        };
        self.versions.push(version);
        self.entry(key, place, Op::Insert).latest = Some(self.versions.len() - 1);
    }

    /// First the keys whose row in the target is only retired, and then the versions.
    fn step(self) -> Result<Step> {
        let mut step = Step::without_rows(self.route, StepKind::Change(self.trust));
        if self.keys.is_empty() {
            return Ok(step);
        }
        step.chunks = match self.route.table.write_mode {
            WriteMode::History => self.history_chunks()?,
            _ => self.soft_chunks()?,
        };
        step.chunks.retain(|chunk| !chunk.ops.is_empty());
        Ok(step)
    }

    fn soft_chunks(&self) -> Result<Vec<NetRows>> {
        let is_trusted = self.trust != Trust::Unknown;
        let mut retired = Vec::new();
        let mut written = Vec::new();
        for key in &self.keys {
            let Some(latest) = key.latest else {
                retired.push((key.first, key.last_seq));
                continue;
            };
            let op = match key.existed {
                true if is_trusted => NetOp::Update,
                false if is_trusted && !self.route.upserts => NetOp::Insert,
                _ => NetOp::Upsert,
            };
            written.push((&self.versions[latest], op));
        }
        let op = if is_trusted { NetOp::Delete } else { NetOp::DeleteIfExists };
        Ok(vec![self.retired_rows(&retired, op)?, self.version_rows(&written)?])
    }

    fn history_chunks(&self) -> Result<Vec<NetRows>> {
        let is_exact = self.trust == Trust::Exact && !self.route.upserts;
        let may_be_in_target = self.keys.iter().filter(|key| key.existed || !is_exact);
        let retired: Vec<_> =
            may_be_in_target.map(|key| (key.first, self.seq(key.first))).collect();
        let commits = self.stamper.commits;
        let outlasts_transaction = |version: &&Version| {
            let Lifetime { from, to } = version.lifetime;
            to.is_none_or(|to| commits.clock_time(to) != commits.clock_time(from))
        };
        let versions = self.versions.iter().filter(outlasts_transaction);
        let written: Vec<_> = versions.map(|version| (version, NetOp::Insert)).collect();
        Ok(vec![self.retired_rows(&retired, NetOp::DeleteIfExists)?, self.version_rows(&written)?])
    }

    fn sources(&self) -> Vec<&Rows> {
        self.pieces.iter().map(|piece| &piece.changes.rows).collect()
    }

    /// The rows with the keys at these places, each to be retired by the change with that number.
    fn retired_rows(&self, retired: &[(RowPlace, Seq)], op: NetOp) -> Result<NetRows> {
        let table = &self.route.table;
        let (places, seqs): (Vec<_>, Vec<_>) = retired.iter().copied().unzip();
        let rows = Rows::gather(&self.sources(), &places)?;
        let rows = lookup_rows(&rows, |column| table.key.contains(&column)).rows;
        let lifetimes: Vec<_> =
            seqs.iter().map(|&seq| Lifetime { from: seq, to: Some(seq) }).collect();
        let mut chunk = NetRows { ops: vec![op; seqs.len()], seqs, rows, pre_image_keys: None };
        self.stamper.stamp(table, &mut chunk, &lifetimes);
        Ok(chunk)
    }

    fn version_rows(&self, written: &[(&Version, NetOp)]) -> Result<NetRows> {
        let table = &self.route.table;
        let (versions, ops): (Vec<&Version>, Vec<_>) = written.iter().copied().unzip();
        let sources = self.sources();
        let places: Vec<_> = versions.iter().map(|version| version.place).collect();
        let mut rows = Rows::gather(&sources, &places)?;
        let mut pre_image_keys = None;
        if versions.iter().any(|version| !version.unchanged.is_empty()) {
            fill_unchanged_cells(&mut rows, &sources, &versions)?;
        }
        if versions.iter().any(|version| version.lacks_cells()) {
            let pre_images: Vec<_> = versions.iter().map(|version| version.pre_image).collect();
            let keys: Vec<_> = sources.iter().map(|rows| rows.select(&table.key)).collect();
            pre_image_keys = Some(Rows::gather(&keys.iter().collect::<Vec<_>>(), &pre_images)?);
        }
        let lifetimes: Vec<_> = versions.iter().map(|version| version.lifetime).collect();
        let seqs = lifetimes.iter().map(|lifetime| lifetime.from).collect();
        let mut chunk = NetRows { ops, seqs, rows, pre_image_keys };
        self.stamper.stamp(table, &mut chunk, &lifetimes);
        Ok(chunk)
    }
}

impl Version {
    /// Whether some value has to come from the target.
    fn lacks_cells(&self) -> bool {
        self.unchanged.iter().any(|(_, origin)| origin.is_none())
    }

    /// The row of the batch that has this column's value, or else its own.
    fn place_of(&self, column: usize) -> RowPlace {
        let unchanged = self.unchanged.iter().find(|(other, _)| *other == column);
        unchanged.and_then(|(_, origin)| *origin).unwrap_or(self.place)
    }
}

/// Gives the versions' rows those of their unchanged cells that the batch has.
fn fill_unchanged_cells(rows: &mut Rows, sources: &[&Rows], versions: &[&Version]) -> Result<()> {
    let mut columns: Vec<_> =
        versions.iter().flat_map(|version| &version.unchanged).map(|(column, _)| *column).collect();
    columns.sort_unstable();
    columns.dedup();
    for column in columns {
        let places: Vec<_> = versions.iter().map(|version| version.place_of(column)).collect();
        rows.columns[column] = Rows::gather_column(sources, column, &places)?;
    }
    rows.cell_states = encode_cell_states(versions.len(), |index, out| {
        let version = versions[index];
        let (piece, row) = version.place;
        for (column, _) in sources[piece].cell_states_of(row) {
            let (piece, row) = version.place_of(column);
            if let Some(state) = sources[piece].cell_state(row, column) {
                state.encode(column, out);
            }
        }
    });
    Ok(())
}
