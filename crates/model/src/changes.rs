use arrow_array::{UInt8Array, UInt64Array};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{CellState, Result, Rows, Seq, SourcePoint, TableId};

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
    pub fn from_byte(byte: u8) -> Option<Self> {
        const ALL: [Op; 5] = [Op::Insert, Op::Update, Op::Delete, Op::Before, Op::Truncate];
        ALL.get(usize::from(byte).checked_sub(1)?).copied()
    }
}

/// The apply that made a transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub home: Uuid,
    pub apply: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    /// How many of the changes at hand are its own.
    pub changes: u64,
    #[serde(flatten)]
    pub commit: SourcePoint,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

/// Changes of one table, in order.
#[derive(Clone, Debug, PartialEq)]
pub struct TableChanges {
    pub table: TableId,
    pub version: u32,
    pub seqs: UInt64Array,
    pub ops: UInt8Array,
    pub rows: Rows,
}

impl TableChanges {
    /// The changes numbered `from..to`, if there are any.
    pub fn between(&self, from: Seq, to: Seq) -> Option<Self> {
        let index_of = |seq| self.seqs.values().partition_point(|&other| other < seq);
        let start = index_of(from);
        let len = index_of(to).checked_sub(start).filter(|&len| len > 0)?;
        Some(self.slice(start, len))
    }

    #[must_use]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self {
            seqs: self.seqs.slice(offset, len),
            ops: self.ops.slice(offset, len),
            rows: self.rows.slice(offset, len),
            ..*self
        }
    }

    pub fn filter(&self, keep: &[bool]) -> Result<Self> {
        let kept = || (0..keep.len()).filter(|&row| keep[row]);
        Ok(Self {
            seqs: kept().map(|row| self.seqs.value(row)).collect(),
            ops: kept().map(|row| self.ops.value(row)).collect(),
            rows: self.rows.filter(keep)?,
            ..*self
        })
    }

    pub fn is(&self, row: usize, op: Op) -> bool {
        self.ops.values().get(row) == Some(&(op as u8))
    }

    /// Whether some row changes its key and does not repeat all its cells.
    pub fn moves_unchanged_cells(&self) -> bool {
        let unchanged =
            |row| self.rows.cell_states_of(row).any(|(_, state)| state == CellState::Unchanged);
        self.rows.has_cell_states()
            && (1..self.rows.len()).any(|row| self.is(row - 1, Op::Before) && unchanged(row))
    }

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
    pub fn count(&self) -> u64 {
        self.transactions.iter().map(|transaction| transaction.changes).sum()
    }

    /// One past the last sequence number.
    pub fn end_seq(&self) -> Seq {
        self.first_seq + self.count()
    }

    pub fn bytes(&self) -> usize {
        self.tables.iter().map(TableChanges::bytes).sum()
    }

    /// Each transaction with the sequence numbers it holds.
    pub fn spans(&self) -> impl Iterator<Item = (std::ops::Range<Seq>, &Transaction)> {
        self.transactions.iter().scan(self.first_seq, |next, transaction| {
            let start = std::mem::replace(next, *next + transaction.changes);
            Some((start..*next, transaction))
        })
    }

    /// The last transaction that ends here.
    pub fn last_commit(&self) -> Option<&SourcePoint> {
        let whole = self.transactions.iter().rev().nth(usize::from(self.open));
        whole.map(|transaction| &transaction.commit)
    }

    /// The changes numbered `from..to`, sharing this one's buffers.
    #[must_use]
    pub fn between(&self, from: Seq, to: Seq) -> Self {
        let mut transactions = Vec::new();
        let mut open = false;
        let end_seq = self.end_seq();
        for (span, transaction) in self.spans().take_while(|(span, _)| span.start < to) {
            let changes = span.end.min(to).saturating_sub(span.start.max(from));
            if changes > 0 {
                transactions.push(Transaction { changes, ..transaction.clone() });
                open = span.end > to || (self.open && span.end == end_seq);
            }
        }
        let tables = self.tables.iter().filter_map(|table| table.between(from, to)).collect();
        Self { first_seq: from.max(self.first_seq), transactions, open, tables }
    }

    /// Without the transactions that `skipped` picks. The rest keep their numbers.
    pub fn tables_without(
        &self,
        skipped: impl Fn(&Transaction) -> bool,
    ) -> Result<Vec<TableChanges>> {
        let gaps: Vec<_> = self.spans().filter(|(_, t)| skipped(t)).map(|(span, _)| span).collect();
        if gaps.is_empty() {
            return Ok(self.tables.clone());
        }
        let kept = |seq: &Seq| {
            gaps.get(gaps.partition_point(|gap| gap.end <= *seq))
                .is_none_or(|gap| !gap.contains(seq))
        };
        let tables = self
            .tables
            .iter()
            .map(|t| t.filter(&t.seqs.values().iter().map(kept).collect::<Vec<_>>()));
        tables.filter(|table| !table.as_ref().is_ok_and(|table| table.rows.is_empty())).collect()
    }

    /// The same changes without those transactions, numbered anew.
    pub fn without(&self, skipped: impl Fn(&Transaction) -> bool) -> Result<Self> {
        let mut gone = 0;
        let shifts = self.spans().map(|(span, transaction)| {
            gone += if skipped(transaction) { transaction.changes } else { 0 };
            (span.end, gone)
        });
        let shifts: Vec<_> = shifts.collect();
        let shifted = |seq: Seq| seq - shifts[shifts.partition_point(|&(end, _)| end <= seq)].1;
        let tables = self.tables_without(&skipped)?.into_iter();
        Ok(Self {
            first_seq: self.first_seq,
            transactions: self.transactions.iter().filter(|t| !skipped(t)).cloned().collect(),
            open: self.open && !self.transactions.last().is_some_and(&skipped),
            tables: tables
                .map(|table| TableChanges { seqs: table.seqs.unary(shifted), ..table })
                .collect(),
        })
    }

    /// How many changes of average size make up `bytes`; at least one.
    pub fn count_within(&self, bytes: usize) -> u64 {
        let share = bytes as u128 * u128::from(self.count()) / self.bytes().max(1) as u128;
        u64::try_from(share).unwrap_or(u64::MAX).clamp(1, self.count().max(1))
    }
}
