//! Reduces the changes of one table to at most one change per row. No I/O.
//!
//! The batcher takes changes from the latest back, so the first that it sees of a key is the one
//! that counts. It copies that row once and lets go of the others, and so holds only its result.

mod keyed;
mod keyless;
mod keys;
mod sightings;
mod window;

use std::sync::Arc;

use piste_model::{CellState, Op, Result, Rows, Seq, TableChanges, TableDef};

use crate::keyed::Keyed;
pub use crate::keys::KeyNumbers;

/// What to do about one row of the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetOp {
    /// The key should be absent. In a keyless table: add one such row.
    Insert,
    /// The key should be there.
    Update,
    /// The key should be there, and only it is given. In a keyless table: remove one such row.
    Delete,
    /// An insert or an update, whichever fits.
    Upsert,
    /// A delete, if the row is there.
    Purge,
}

impl NetOp {
    pub fn removes(self) -> bool {
        matches!(self, Self::Delete | Self::Purge)
    }
}

#[derive(Clone, Debug)]
pub struct NetRows {
    pub ops: Vec<NetOp>,
    /// The last change behind each row.
    pub seqs: Vec<Seq>,
    pub rows: Rows,
    /// Present if any cell is still marked unchanged: for each row, the key columns of the
    /// target row that holds those cells before the batch.
    pub pre_image_keys: Option<Rows>,
}

impl NetRows {
    pub fn filter(&self, keep: &[bool]) -> Result<Self> {
        let kept = || (0..keep.len()).filter(|&row| keep[row]);
        Ok(Self {
            ops: kept().map(|row| self.ops[row]).collect(),
            seqs: kept().map(|row| self.seqs[row]).collect(),
            rows: self.rows.filter(keep)?,
            pre_image_keys: self
                .pre_image_keys
                .as_ref()
                .map(|pre_image_keys| pre_image_keys.filter(keep))
                .transpose()?,
        })
    }

    #[must_use]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self {
            ops: self.ops[offset..offset + len].to_vec(),
            seqs: self.seqs[offset..offset + len].to_vec(),
            rows: self.rows.slice(offset, len),
            pre_image_keys: self
                .pre_image_keys
                .as_ref()
                .map(|pre_image_keys| pre_image_keys.slice(offset, len)),
        }
    }

    /// Whether the row needs cells that only the target has.
    pub fn has_unchanged_cells(&self, row: usize) -> bool {
        self.pre_image_keys.is_some()
            && self.rows.cell_states_of(row).any(|(_, state)| state == CellState::Unchanged)
    }
}

/// How well the target's rows are known to match the source's before some changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    /// They are known not to, as after a load that overlaps the changes. Nothing is a conflict.
    Replay,
    Inexact,
    /// The target holds a key exactly if the source did.
    Exact,
}

#[derive(Clone, Debug)]
pub struct NetChanges {
    pub table: Arc<TableDef>,
    pub trust: Trust,
    /// Empty the table first.
    pub truncated: bool,
    pub chunks: Vec<NetRows>,
}

impl NetChanges {
    pub fn count(&self, op: NetOp) -> usize {
        self.chunks.iter().flat_map(|chunk| &chunk.ops).filter(|&&other| other == op).count()
    }

    pub fn is_empty(&self) -> bool {
        !self.truncated && self.chunks.is_empty()
    }
}

/// Where a row is: the index of its source arrays, and its index within them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RowRef {
    source: u32,
    row: u32,
}

impl RowRef {
    fn pick(self) -> (usize, usize) {
        (self.source as usize, self.row as usize)
    }

    fn seq(self, sources: &[TableChanges]) -> Seq {
        sources[self.source as usize].seqs.value(self.row as usize)
    }
}

enum Netting {
    Keyed(Box<Keyed>),
    /// Any row may cancel against a much earlier one, so all are kept, latest first.
    Keyless(Vec<TableChanges>),
}

pub struct Batcher {
    table: Arc<TableDef>,
    netting: Netting,
    trust: Trust,
    truncated: bool,
}

impl Batcher {
    pub fn new(table: Arc<TableDef>) -> Result<Self> {
        let netting = if table.is_keyless() {
            Netting::Keyless(Vec::new())
        } else {
            Netting::Keyed(Box::new(Keyed::new(&table)?))
        };
        Ok(Self { table, netting, trust: Trust::Exact, truncated: false })
    }

    /// Takes the changes that came before all those taken so far.
    pub fn prepend(&mut self, mut changes: TableChanges, trust: Trust) -> Result<()> {
        if self.truncated {
            return Ok(());
        }
        self.trust = self.trust.min(trust);
        if let Some(last) = changes.ops.values().iter().rposition(|&op| op == Op::Truncate as u8) {
            self.truncated = true;
            changes = changes.slice(last + 1, changes.rows.len() - last - 1);
        }
        match &mut self.netting {
            Netting::Keyed(keyed) => {
                keyed.prepend(changes).map_err(|error| error.context(&self.table.name))?
            }
            Netting::Keyless(sources) => sources.push(changes),
        }
        Ok(())
    }

    pub fn finish(self) -> Result<NetChanges> {
        let Self { table, netting, trust, truncated } = self;
        let trust = if truncated && trust == Trust::Inexact { Trust::Exact } else { trust };
        let chunks = match netting {
            Netting::Keyed(keyed) => keyed.finish(trust),
            Netting::Keyless(mut sources) => {
                sources.reverse();
                keyless::net(&table, &sources)
            }
        }?;
        Ok(NetChanges { table, trust, truncated, chunks })
    }
}

/// Rows per gathered chunk: few enough that a chunk's arrays stay far below Arrow's 2 GiB.
fn chunk_rows(sources: &[TableChanges]) -> usize {
    const CHUNK_BYTES: usize = 32 << 20;
    let rows: usize = sources.iter().map(|source| source.rows.len()).sum();
    let bytes: usize = sources.iter().map(|source| source.rows.bytes()).sum();
    (CHUNK_BYTES / (bytes / rows.max(1)).max(1)).max(1)
}

fn writes(changes: &TableChanges, row: usize) -> bool {
    changes.is(row, Op::Insert) | changes.is(row, Op::Update)
}

#[cfg(test)]
mod tests;
