//! The result of netting: what to do about each row of the target.

use std::sync::Arc;

use piste_model::{Result, Rows, Seq, TableDef};

/// What to do about one row of the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetOp {
    /// Inserts the row, whose key should be absent. In a keyless table: adds one such row.
    Insert,
    /// Updates the row, whose key should be there.
    Update,
    /// Deletes the row, whose key should be there. Only the key is given.
    /// In a keyless table: removes one such row.
    Delete,
    /// An insert or an update, whichever fits.
    Upsert,
    /// A delete, if the row is there.
    DeleteIfExists,
}

impl NetOp {
    /// Whether the row is gone afterwards.
    pub fn removes(self) -> bool {
        matches!(self, Self::Delete | Self::DeleteIfExists)
    }
}

/// A chunk of net changes. Every field has one entry for each row.
#[derive(Clone, Debug)]
pub struct NetRows {
    pub ops: Vec<NetOp>,
    /// The sequence number of each row's last change.
    pub seqs: Vec<Seq>,
    pub rows: Rows,
    /// The key that each row had before the batch. The target's row with that key holds the values
    /// of the row's unchanged cells. Present only if some row has such cells.
    pub pre_image_keys: Option<Rows>,
}

impl NetRows {
    /// The rows for which `keep` is true.
    pub fn filter(&self, keep: &[bool]) -> Result<Self> {
        let kept_rows = || (0..keep.len()).filter(|&row| keep[row]);
        let pre_image_keys = self.pre_image_keys.as_ref().map(|keys| keys.filter(keep));
        Ok(Self {
            ops: kept_rows().map(|row| self.ops[row]).collect(),
            seqs: kept_rows().map(|row| self.seqs[row]).collect(),
            rows: self.rows.filter(keep)?,
            pre_image_keys: pre_image_keys.transpose()?,
        })
    }

    /// A run of rows.
    #[must_use]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self {
            ops: self.ops[offset..offset + len].to_vec(),
            seqs: self.seqs[offset..offset + len].to_vec(),
            rows: self.rows.slice(offset, len),
            pre_image_keys: self.pre_image_keys.as_ref().map(|keys| keys.slice(offset, len)),
        }
    }

    /// Whether the row needs cells that only the target has.
    pub fn has_unchanged_cells(&self, row: usize) -> bool {
        self.pre_image_keys.is_some() && self.rows.unchanged_columns(row).next().is_some()
    }
}

/// How well the target's rows are known to match the source's, before some changes are applied.
/// The variants are ordered from the least trust to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    /// The target may show some of the changes already, as after a load that overlaps them.
    /// They are netted to upserts and to deletes that may find no row, so nothing is a conflict.
    Unknown,
    /// They should match, but the target may hold other keys as well.
    Inexact,
    /// The target holds a key exactly if the source did.
    Exact,
}

/// The net changes of one table.
#[derive(Clone, Debug)]
pub struct NetChanges {
    pub table: Arc<TableDef>,
    pub trust: Trust,
    /// The table is to be emptied first.
    pub truncated: bool,
    pub chunks: Vec<NetRows>,
}

impl NetChanges {
    /// How many rows have this operation.
    pub fn count(&self, op: NetOp) -> usize {
        self.chunks.iter().flat_map(|chunk| &chunk.ops).filter(|&&other| other == op).count()
    }

    /// Whether there is nothing to do.
    pub fn is_empty(&self) -> bool {
        !self.truncated && self.chunks.is_empty()
    }
}
