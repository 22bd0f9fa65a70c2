//! Row changes, and the transactions that they belong to.

use std::ops::Range;

use arrow_array::{UInt8Array, UInt64Array};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Result, Rows, Seq, SourcePoint, TableId};

/// What a change does to a row. The trail stores the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[repr(u8)]
pub enum Op {
    Insert = 1,
    Update = 2,
    Delete = 3,
    /// The old row of the `Update` that follows, with which it shares a sequence number.
    /// Present when the key changed or the table has none.
    Before = 4,
    /// Every row is gone. The cells are null.
    Truncate = 5,
}

impl Op {
    /// The operation that has this number, if one does.
    pub fn from_byte(byte: u8) -> Option<Self> {
        match byte {
            1 => Some(Self::Insert),
            2 => Some(Self::Update),
            3 => Some(Self::Delete),
            4 => Some(Self::Before),
            5 => Some(Self::Truncate),
            _ => None,
        }
    }
}

/// The apply that made a transaction, where one replication's target is another's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub home: Uuid,
    pub apply: u32,
}

/// A source transaction, or the part of it that one [`Changes`] holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    /// How many changes it has in that [`Changes`].
    pub changes: u64,
    #[serde(flatten)]
    pub commit: SourcePoint,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

/// Changes of one table, in order. `seqs`, `ops` and `rows` have one entry for each row.
#[derive(Clone, Debug, PartialEq)]
pub struct TableChanges {
    pub table: TableId,
    /// The version of the table's definition that the rows follow.
    pub version: u32,
    pub seqs: UInt64Array,
    /// Each row's [`Op`], as its number.
    pub ops: UInt8Array,
    pub rows: Rows,
}

impl TableChanges {
    /// The changes numbered `from..to`, if there are any.
    pub fn between(&self, from: Seq, to: Seq) -> Option<Self> {
        let seqs = self.seqs.values();
        let start = seqs.partition_point(|&seq| seq < from);
        let end = seqs.partition_point(|&seq| seq < to);
        if start < end { Some(self.slice(start, end - start)) } else { None }
    }

    /// A run of rows, sharing this one's buffers.
    #[must_use]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self {
            seqs: self.seqs.slice(offset, len),
            ops: self.ops.slice(offset, len),
            rows: self.rows.slice(offset, len),
            ..*self
        }
    }

    /// The rows for which `keep` is true.
    pub fn filter(&self, keep: &[bool]) -> Result<Self> {
        let kept_rows = || (0..keep.len()).filter(|&row| keep[row]);
        Ok(Self {
            seqs: kept_rows().map(|row| self.seqs.value(row)).collect(),
            ops: kept_rows().map(|row| self.ops.value(row)).collect(),
            rows: self.rows.filter(keep)?,
            ..*self
        })
    }

    /// Whether the row has this operation. False for a row past the end.
    pub fn is(&self, row: usize, op: Op) -> bool {
        self.ops.values().get(row) == Some(&(op as u8))
    }

    /// Whether some update changes its row's key and does not repeat all its cells.
    pub fn moves_unchanged_cells(&self) -> bool {
        if !self.rows.has_cell_states() {
            return false;
        }
        (1..self.rows.len()).any(|row| {
            self.is(row - 1, Op::Before) && self.rows.unchanged_columns(row).next().is_some()
        })
    }

    /// The size in memory.
    pub fn bytes(&self) -> usize {
        self.rows.bytes() + self.rows.len() * (size_of::<Seq>() + size_of::<Op>())
    }
}

/// Consecutive changes in commit order, numbered from `first_seq` and grouped by table.
#[derive(Clone, Debug, PartialEq)]
pub struct Changes {
    pub first_seq: Seq,
    pub transactions: Vec<Transaction>,
    /// The last transaction goes on in the next `Changes`.
    pub open: bool,
    pub tables: Vec<TableChanges>,
}

impl Changes {
    /// The number of changes. An update and its old row count as one.
    pub fn count(&self) -> u64 {
        self.transactions.iter().map(|transaction| transaction.changes).sum()
    }

    /// One past the last sequence number.
    pub fn end_seq(&self) -> Seq {
        self.first_seq + self.count()
    }

    /// The size in memory.
    pub fn bytes(&self) -> usize {
        self.tables.iter().map(TableChanges::bytes).sum()
    }

    /// Each transaction with the sequence numbers of its changes.
    pub fn spans(&self) -> impl Iterator<Item = (Range<Seq>, &Transaction)> {
        let mut next_seq = self.first_seq;
        self.transactions.iter().map(move |transaction| {
            let span = next_seq..next_seq + transaction.changes;
            next_seq = span.end;
            (span, transaction)
        })
    }

    /// The commit of the last transaction that ends here.
    pub fn last_commit(&self) -> Option<&SourcePoint> {
        let unfinished = usize::from(self.open);
        let last_finished = self.transactions.iter().rev().nth(unfinished)?;
        Some(&last_finished.commit)
    }

    /// The changes numbered `from..to`, sharing this one's buffers.
    #[must_use]
    pub fn between(&self, from: Seq, to: Seq) -> Self {
        let mut transactions = Vec::new();
        let mut open = false;
        let end_seq = self.end_seq();
        for (span, transaction) in self.spans() {
            if span.start >= to {
                break;
            }
            let overlap = span.start.max(from)..span.end.min(to);
            if overlap.is_empty() {
                continue;
            }
            let changes = overlap.end - overlap.start;
            transactions.push(Transaction { changes, ..transaction.clone() });
            let is_cut = span.end > to;
            let was_open = self.open && span.end == end_seq;
            open = is_cut || was_open;
        }
        let tables = self.tables.iter().filter_map(|table| table.between(from, to)).collect();
        Self { first_seq: from.max(self.first_seq), transactions, open, tables }
    }

    /// Each table's changes, less those of the transactions that `is_skipped` picks.
    /// The rest keep their sequence numbers.
    pub fn tables_without(
        &self,
        is_skipped: impl Fn(&Transaction) -> bool,
    ) -> Result<Vec<TableChanges>> {
        let mut skipped_spans = Vec::new();
        for (span, transaction) in self.spans() {
            if is_skipped(transaction) {
                skipped_spans.push(span);
            }
        }
        if skipped_spans.is_empty() {
            return Ok(self.tables.clone());
        }
        let is_kept = |seq: &Seq| {
            let nearest = skipped_spans.partition_point(|span| span.end <= *seq);
            skipped_spans.get(nearest).is_none_or(|span| !span.contains(seq))
        };
        let mut tables = Vec::new();
        for table in &self.tables {
            let keep: Vec<bool> = table.seqs.values().iter().map(is_kept).collect();
            let kept = table.filter(&keep)?;
            if !kept.rows.is_empty() {
                tables.push(kept);
            }
        }
        Ok(tables)
    }

    /// These changes, less the transactions that `is_skipped` picks. The rest are renumbered, so
    /// that their sequence numbers have no holes.
    pub fn without(&self, is_skipped: impl Fn(&Transaction) -> bool) -> Result<Self> {
        // For each transaction: where it ends, and how many changes are skipped up to there.
        let mut shifts = Vec::with_capacity(self.transactions.len());
        let mut skipped_changes = 0;
        let mut transactions = Vec::new();
        for (span, transaction) in self.spans() {
            if is_skipped(transaction) {
                skipped_changes += transaction.changes;
            } else {
                transactions.push(transaction.clone());
            }
            shifts.push((span.end, skipped_changes));
        }
        let renumber = |seq: Seq| {
            let transaction = shifts.partition_point(|&(end, _)| end <= seq);
            let (_, shift) = shifts[transaction];
            seq - shift
        };
        let mut tables = self.tables_without(&is_skipped)?;
        for table in &mut tables {
            table.seqs = table.seqs.unary(renumber);
        }
        let open = self.open && !self.transactions.last().is_some_and(&is_skipped);
        Ok(Self { first_seq: self.first_seq, transactions, open, tables })
    }

    /// How many changes of average size make up `bytes`: at least one, and at most all.
    pub fn count_within(&self, bytes: usize) -> u64 {
        let count = self.count();
        let share = bytes as u128 * u128::from(count) / self.bytes().max(1) as u128;
        u64::try_from(share).unwrap_or(u64::MAX).clamp(1, count.max(1))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::Int32Array;

    use super::*;

    /// Transactions of two, three and one changes, numbered from 10. The last is unfinished.
    fn three_transactions() -> Changes {
        let transaction =
            |changes| Transaction { changes, commit: SourcePoint::default(), origin: None };
        let table = TableChanges {
            table: 1,
            version: 1,
            seqs: (10..16).collect(),
            ops: UInt8Array::from_value(Op::Insert as u8, 6),
            rows: Rows::plain(vec![Arc::new(Int32Array::from_iter_values(0..6))]),
        };
        let transactions = [2, 3, 1].map(transaction).to_vec();
        Changes { first_seq: 10, transactions, open: true, tables: vec![table] }
    }

    #[test]
    fn a_range_is_open_if_it_ends_within_a_transaction() {
        let changes = three_transactions();
        let cut = changes.between(11, 14);
        assert_eq!(cut.spans().map(|(span, _)| span).collect::<Vec<_>>(), [11..12, 12..14]);
        assert!(cut.open);
        assert!(!changes.between(11, 15).open);
        assert!(changes.between(11, Seq::MAX).open);
    }

    #[test]
    fn skipping_a_transaction_keeps_the_numbers_or_closes_the_hole() {
        let changes = three_transactions();
        let is_second = |transaction: &Transaction| transaction.changes == 3;
        assert_eq!(changes.tables_without(is_second).unwrap()[0].seqs.values(), &[10, 11, 15]);
        let renumbered = changes.without(is_second).unwrap();
        assert_eq!(renumbered.tables[0].seqs.values(), &[10, 11, 12]);
        assert!(renumbered.open);
        assert!(!changes.without(|transaction| transaction.changes == 1).unwrap().open);
    }
}
