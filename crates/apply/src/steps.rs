//! Orders and nets a batch's changes as `batchmode` says. No I/O.

use std::collections::HashSet;
use std::sync::Arc;

use piste_home::BatchMode;
use piste_model::{Destination, LoadOption, Op, Result, Seq, TableChanges};
use piste_netchange::{Batcher, KeyNumbers, NetOp, NetRows, Trust};

use crate::Route;
use crate::batch::Piece;
use crate::setback::Setback;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Empty(Destination),
    Load(Destination),
    Publish(LoadOption),
    Change(Trust),
    /// Appends a row to a staging table for each change.
    Journal(Destination),
}

/// One thing to do to one table. A batch's steps are carried out in order.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) route: Arc<Route>,
    pub(crate) kind: Kind,
    pub(crate) chunks: Vec<NetRows>,
}

impl Step {
    pub(crate) fn bare(route: &Arc<Route>, kind: Kind) -> Self {
        Self { route: route.clone(), kind, chunks: Vec::new() }
    }

    pub(crate) fn load(route: &Arc<Route>, into: Destination, pieces: Vec<Piece>) -> Self {
        let chunk = |Piece { changes: TableChanges { rows, .. }, .. }| NetRows {
            ops: vec![NetOp::Insert; rows.len()],
            seqs: vec![0; rows.len()],
            rows,
            pre_image_keys: None,
        };
        Self {
            route: route.clone(),
            kind: Kind::Load(into),
            chunks: pieces.into_iter().map(chunk).collect(),
        }
    }

    pub(crate) fn rows(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.ops.len()).sum()
    }

    pub(crate) fn count(&self, wanted: impl Fn(NetOp) -> bool) -> usize {
        self.chunks.iter().flat_map(|chunk| &chunk.ops).filter(|&&op| wanted(op)).count()
    }

    /// The rows numbered `range`, counting through the chunks.
    pub(crate) fn slice(&self, range: std::ops::Range<usize>) -> Self {
        let mut first = 0;
        let part = |chunk: &NetRows| {
            let start = (first, first += chunk.ops.len()).0;
            let (from, to) = (range.start.max(start), range.end.min(first));
            (from < to).then(|| chunk.slice(from - start, to - from))
        };
        Self {
            chunks: self.chunks.iter().filter_map(part).collect(),
            ..Self::bare(&self.route, self.kind)
        }
    }
}

pub(crate) fn net(
    mode: BatchMode,
    tables: Vec<(Arc<Route>, Vec<Piece>)>,
) -> Result<Vec<Step>, Setback> {
    let runs = match mode {
        BatchMode::Net => tables,
        BatchMode::Transactions | BatchMode::Grouped => runs(&tables)?,
    };
    let mut steps = Vec::new();
    for (route, pieces) in runs {
        steps.extend(net_table(&route, pieces).map_err(|error| Setback::in_table(&route, error))?);
    }
    Ok(steps)
}

fn net_table(route: &Arc<Route>, pieces: Vec<Piece>) -> Result<Vec<Step>> {
    let mut batcher = Batcher::new(route.table.clone())?;
    pieces.into_iter().rev().try_for_each(|piece| prepend(&mut batcher, route, piece))?;
    finish(batcher, route)
}

pub(crate) fn prepend(
    batcher: &mut Batcher,
    route: &Route,
    Piece { changes, trust }: Piece,
) -> Result<()> {
    batcher.prepend(changes, if route.upserts { trust.min(Trust::Inexact) } else { trust })
}

pub(crate) fn finish(batcher: Batcher, route: &Arc<Route>) -> Result<Vec<Step>> {
    let mut net = batcher.finish()?;
    let inserts = net
        .chunks
        .iter_mut()
        .flat_map(|chunk| &mut chunk.ops)
        .filter(|op| route.upserts && **op == NetOp::Insert);
    inserts.for_each(|op| *op = NetOp::Upsert);
    let emptied = net.truncated.then(|| Step::bare(route, Kind::Empty(Destination::Table)));
    let changed = Step { route: route.clone(), kind: Kind::Change(net.trust), chunks: net.chunks };
    Ok(emptied.into_iter().chain(Some(changed).filter(|step| step.rows() > 0)).collect())
}

/// A piece, and the sequence numbers from and to which it is taken.
type Span = (usize, Seq, Seq);

/// Cuts changes into runs of one table and one operation, in the source's order. No row is updated
/// twice in a run, so netting a run loses no change.
fn runs(tables: &[(Arc<Route>, Vec<Piece>)]) -> Result<Vec<(Arc<Route>, Vec<Piece>)>> {
    let mut order = Vec::new();
    for (table, (route, pieces)) in tables.iter().enumerate() {
        let mut numbers = KeyNumbers::new(&route.table)?;
        for (piece, Piece { changes, .. }) in pieces.iter().enumerate() {
            let keys = numbers.number(&changes.rows)?;
            let rows = (0..keys.len()).filter(|&row| !changes.is(row, Op::Before));
            order.extend(rows.map(|row| {
                let old_key = if row > 0 && changes.is(row - 1, Op::Before) {
                    keys[row - 1]
                } else {
                    keys[row]
                };
                (
                    changes.seqs.value(row),
                    table,
                    piece,
                    changes.ops.value(row),
                    [old_key, keys[row]],
                )
            }));
        }
    }
    order.sort_unstable_by_key(|&(seq, ..)| seq);
    let mut runs: Vec<(usize, Vec<Span>)> = Vec::new();
    let (mut last, mut updated) = (None, HashSet::new());
    for (seq, table, piece, op, [old_key, key]) in order {
        if last.replace((table, op)) != Some((table, op))
            || (op == Op::Update as u8 && updated.contains(&old_key))
        {
            runs.push((table, Vec::new()));
            updated = HashSet::new();
        }
        updated.extend((op == Op::Update as u8).then_some(key));
        let Some((_, spans)) = runs.last_mut() else { continue };
        match spans.last_mut() {
            Some((open, _, end)) if *open == piece => *end = seq + 1,
            _ => spans.push((piece, seq, seq + 1)),
        }
    }
    let cut = |(table, spans): (usize, Vec<Span>)| {
        let (route, pieces) = &tables[table];
        let piece = |(index, from, to): (usize, _, _)| {
            Some(Piece {
                changes: pieces[index].changes.between(from, to)?,
                trust: pieces[index].trust,
            })
        };
        (route.clone(), spans.into_iter().filter_map(piece).collect())
    };
    Ok(runs.into_iter().map(cut).collect())
}
