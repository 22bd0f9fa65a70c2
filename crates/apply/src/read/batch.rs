//! What has been read from the trail and not yet handed to the target.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use piste_model::{
    Changes, CommitClock, Destination, LoadOption, Moment, Op, Result, Rows, Seq, SourcePoint,
    TableChanges, TableDef, TableId,
};
use piste_netchange::Trust;
use piste_trail::StoredRows;

/// One thing that a table's load asks of the target.
#[derive(Debug)]
pub(crate) enum LoadAction {
    /// Removes what an abandoned load has written.
    Clear(Destination),
    /// Appends to a staging table that no row before this one counts.
    LogTruncation(Destination),
    Rows(Destination, Vec<Rows>),
    /// Gives the scratch table changes that were made during the load.
    ChangeScratch(Vec<Piece>),
    /// Moves the rows from the scratch table into the table.
    Publish(LoadOption),
    /// Takes the key off a table that is still empty, until [`Self::BuildKey`].
    DropKey,
    BuildKey,
}

/// Consecutive changes of one table.
#[derive(Clone, Debug)]
pub struct Piece {
    pub changes: TableChanges,
    pub trust: Trust,
}

impl Piece {
    /// Rows that come from no change, all with one operation.
    pub(crate) fn uniform(table: &TableDef, rows: Rows, op: Op, trust: Trust) -> Self {
        let changes = TableChanges {
            table: table.id,
            version: table.version,
            seqs: vec![0; rows.len()].into(),
            ops: vec![op as u8; rows.len()].into(),
            rows,
        };
        Self { changes, trust }
    }

    /// The same rows, all with this sequence number.
    pub(crate) fn numbered(mut self, seq: Seq) -> Self {
        self.changes.seqs = vec![seq; self.changes.rows.len()].into();
        self
    }
}

/// Some of a batch's changes.
enum PendingChanges {
    InMemory(Box<Piece>),
    /// A frame's rows, and for each of its tables the trust, or `None` if it is not wanted.
    OnDisk(StoredRows, Vec<Option<Trust>>),
}

impl PendingChanges {
    fn into_pieces_latest_first(self) -> Result<Vec<Piece>> {
        let (rows, trusts) = match self {
            Self::InMemory(piece) => return Ok(vec![*piece]),
            Self::OnDisk(rows, trusts) => (rows, trusts),
        };
        let tables = rows.read()?.into_iter().zip(trusts).rev();
        Ok(tables.filter_map(|(changes, trust)| Some(Piece { changes, trust: trust? })).collect())
    }
}

/// The changes of all tables of a batch, in order. Most are still in the trail's files.
#[derive(Default)]
pub struct TrailChanges(Vec<PendingChanges>);

impl TrailChanges {
    /// Reads one frame at a time, so that what the netting drops is never in memory together.
    pub fn latest_first(self) -> impl Iterator<Item = Result<Vec<Piece>>> {
        self.0.into_iter().rev().map(PendingChanges::into_pieces_latest_first)
    }
}

/// One source transaction of a batch.
struct SourceCommit {
    first_seq: Seq,
    point: SourcePoint,
    /// Its time by the [`CommitClock`].
    clock_time: DateTime<Utc>,
}

/// Where and when each source transaction of a batch was committed.
#[derive(Default)]
pub(crate) struct SourceCommits(Vec<SourceCommit>);

impl SourceCommits {
    /// For a batch of something that no source transaction has done.
    pub(crate) fn at(moment: &Moment) -> Self {
        let point = moment.point.clone();
        Self(vec![SourceCommit { first_seq: moment.seq, clock_time: point.time, point }])
    }

    /// Adds the transactions, and moves the clock past them.
    pub(super) fn add(&mut self, changes: Changes, clock: &mut CommitClock) {
        let mut first_seq = changes.first_seq;
        for transaction in changes.transactions {
            let clock_time = clock.commit(&transaction.commit);
            self.0.push(SourceCommit { first_seq, point: transaction.commit, clock_time });
            first_seq += transaction.changes;
        }
    }

    /// Replayed transactions are added out of order.
    pub(super) fn sort(&mut self) {
        self.0.sort_by_key(|commit| commit.first_seq);
    }

    fn find(&self, seq: Seq) -> Option<&SourceCommit> {
        let index = self.0.partition_point(|commit| commit.first_seq <= seq).checked_sub(1)?;
        Some(&self.0[index])
    }

    /// The commit of the change with this sequence number. A load's rows have none.
    pub(crate) fn of(&self, seq: Seq) -> Option<&SourcePoint> {
        Some(&self.find(seq)?.point)
    }

    /// The time of that commit by the [`CommitClock`].
    pub(crate) fn clock_time(&self, seq: Seq) -> Option<DateTime<Utc>> {
        Some(self.find(seq)?.clock_time)
    }
}

/// The tables that have changes in a batch, each with a sequence number near its first.
pub(crate) type ChangedTables = BTreeMap<TableId, (Arc<TableDef>, Seq)>;

/// Load actions and changes, with tables and rows as the trail defines them.
#[derive(Default)]
pub(crate) struct Batch {
    /// These come first, since a table may take changes once its load has ended.
    pub(crate) loads: Vec<(Arc<TableDef>, LoadAction)>,
    pub(crate) changed: ChangedTables,
    pub(crate) changes: TrailChanges,
    pub(crate) commits: SourceCommits,
    /// The decoded size of all its rows.
    pub(crate) bytes: usize,
    /// The part of that which is the rows of loads.
    pub(crate) load_bytes: usize,
}

impl Batch {
    pub(crate) fn is_empty(&self) -> bool {
        self.loads.is_empty() && self.changed.is_empty()
    }

    /// Such a batch is committed at once. The drop locks its table, so rows in the same batch would
    /// keep all other connections waiting.
    pub(crate) fn ends_with_key_drop(&self) -> bool {
        matches!(self.loads.last(), Some((_, LoadAction::DropKey)))
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &Arc<TableDef>> {
        let loading = self.loads.iter().map(|(table, _)| table);
        loading.chain(self.changed.values().map(|(table, _)| table))
    }

    pub(super) fn push_load(&mut self, table: &Arc<TableDef>, step: LoadAction) {
        if let LoadAction::Rows(_, rows) = &step {
            let bytes: usize = rows.iter().map(Rows::bytes).sum();
            self.bytes += bytes;
            self.load_bytes += bytes;
        }
        self.loads.push((table.clone(), step));
    }

    pub(super) fn push_scratch_changes(&mut self, table: &Arc<TableDef>, piece: Piece) {
        self.bytes += piece.changes.bytes();
        match self.loads.iter_mut().rfind(|(other, _)| other.id == table.id) {
            Some((_, LoadAction::ChangeScratch(pieces))) => pieces.push(piece),
            _ => self.loads.push((table.clone(), LoadAction::ChangeScratch(vec![piece]))),
        }
    }

    pub(super) fn push_changes(&mut self, table: &Arc<TableDef>, piece: Piece) {
        let Some(&first_seq) = piece.changes.seqs.values().first() else { return };
        self.count(table, first_seq, piece.changes.bytes());
        self.changes.0.push(PendingChanges::InMemory(Box::new(piece)));
    }

    /// Adds a frame whose rows stay on disk. `trusts` has an entry for each of its tables.
    pub(super) fn push_frame(
        &mut self,
        first_seq: Seq,
        rows: StoredRows,
        trusts: Vec<Option<Trust>>,
    ) {
        for (part, trust) in rows.tables().iter().zip(&trusts) {
            if trust.is_some() {
                self.count(&part.table, first_seq, part.bytes);
            }
        }
        if trusts.iter().any(Option::is_some) {
            self.changes.0.push(PendingChanges::OnDisk(rows, trusts));
        }
    }

    fn count(&mut self, table: &Arc<TableDef>, seq: Seq, bytes: usize) {
        self.changed.entry(table.id).or_insert_with(|| (table.clone(), seq));
        self.bytes += bytes;
    }
}
