//! Gathers trail records into batches, and keeps the checkpoint that will follow them.

mod loads;
mod replay;

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{
    Changes, Checkpoint, Error, Result, Seq, TableChanges, TableDef, TableId, TableState,
    Transaction,
};
use piste_netchange::Trust;
use piste_rules::ApplyIds;
use piste_trail::{End, Entry, FrameMetadata, Reader, Record, RecordKind, Tables, Trail};

use self::loads::HeldRows;
use crate::batch::Batch;
use crate::cursor::Cursor;

/// Sizes are in decoded bytes.
pub struct Limits<'a> {
    /// One read cycle.
    pub read_bytes: usize,
    /// A cycle ends after one transaction.
    pub one_transaction: bool,
    /// A larger transaction is handed over in parts.
    pub transaction_bytes: Option<usize>,
    /// Load rows gather up to this, so that files are large.
    pub load_bytes: usize,
    /// The last record to read.
    pub last: Seq,
    /// The tables to read.
    pub takes: &'a dyn Fn(&TableDef) -> bool,
    pub skip_applies: &'a ApplyIds,
    /// The tables are staging tables, from which no row is ever taken.
    pub staging: bool,
}

impl Limits<'_> {
    fn passes_over(&self, checkpoint: &Checkpoint, transaction: &Transaction) -> bool {
        checkpoint.skip_before.as_ref().is_some_and(|first| transaction.commit.position < *first)
            || self.skip_applies.made(transaction.origin.as_ref())
    }
}

/// Why a read cycle ended. Only after `Part` is a transaction unfinished.
#[derive(Debug, PartialEq, Eq)]
pub enum Cycle {
    /// There is more to read.
    More,
    AtEnd,
    /// A large transaction has filled a part: take the batch, but do not commit yet.
    Part,
    /// Tables are defined here. Commit, set them up, and go on with [`Planner::defined`].
    Tables(Seq, Tables),
}

pub struct Planner<'a> {
    trail: Trail,
    end: End,
    limits: Limits<'a>,
    /// The checkpoint as it will be once all that was read is committed.
    pub(crate) checkpoint: Checkpoint,
    head: Cursor,
    /// Reads older changes again, for the tables that are behind.
    replay: Option<Cursor>,
    held: BTreeMap<TableId, HeldRows>,
    batch: Batch,
    /// While the head is within a transaction: its bytes in the batch.
    unfinished: Option<usize>,
}

impl<'a> Planner<'a> {
    pub fn new(
        trail: &Trail,
        end: End,
        checkpoint: Checkpoint,
        limits: Limits<'a>,
    ) -> Result<Self> {
        let mut planner = Self {
            trail: trail.clone(),
            end,
            limits,
            head: Cursor::new(trail.read_after(&end, checkpoint.seq)?),
            checkpoint,
            replay: None,
            held: BTreeMap::new(),
            batch: Batch::default(),
            unfinished: None,
        };
        planner.restore_held_rows()?;
        Ok(planner)
    }

    pub(crate) fn batch(&self) -> &Batch {
        &self.batch
    }

    /// Its definitions are those at the head.
    pub(crate) fn reader(&self) -> &Reader {
        &self.head.reader
    }

    /// The reader knows definitions that the checkpoint does not include yet.
    pub(crate) fn is_at_definition(&self) -> bool {
        self.head.reader.state().tables_at > self.checkpoint.seq
    }

    pub(crate) fn end(&self) -> End {
        self.end
    }

    pub(crate) fn takes(&self, table: &TableDef) -> bool {
        (self.limits.takes)(table)
    }

    /// Takes in what the capture has published since.
    pub(crate) fn refresh(&mut self) -> Result<()> {
        self.end = self.head.reader.refresh()?;
        Ok(())
    }

    pub fn take_batch(&mut self) -> Batch {
        self.unfinished = self.unfinished.map(|_| 0);
        let mut batch = std::mem::take(&mut self.batch);
        batch.commits.sort_by_key(|&(seq, _)| seq);
        batch
    }

    /// The tables that the rest of the unfinished transaction changes.
    pub(crate) fn tables_ahead(&self) -> Result<Vec<Arc<TableDef>>> {
        let (mut reader, mut tables) =
            (self.trail.read_after(&self.end, self.head.seq())?, BTreeMap::new());
        while let Some(Entry { record: Record::Changes(changes), .. }) =
            reader.next(|kind| kind != RecordKind::LoadRows)?
        {
            tables.extend(
                changes
                    .tables
                    .iter()
                    .filter_map(|table| Some((table.table, reader.table(table.table)?.clone()))),
            );
            if !changes.open {
                break;
            }
        }
        Ok(tables.into_values().filter(|table| self.takes(table)).collect())
    }

    /// Goes on after [`Cycle::Tables`], once the checkpoint includes that record.
    pub fn defined(&mut self) {
        let still_held =
            |state: &TableState| matches!(state, TableState::Loading(l) if l.rows_after.is_some());
        self.held.retain(|&table, _| still_held(self.checkpoint.state(table)));
    }

    pub fn cycle(&mut self) -> Result<Cycle> {
        let mut budget = self.limits.read_bytes;
        if self.unfinished.is_none() {
            self.replay(budget)?;
            // The replay must gain on the head.
            budget = if self.is_replaying() { budget.div_ceil(2) } else { budget };
        }
        budget = if self.limits.one_transaction { 1 } else { budget };
        while budget > 0 || self.unfinished.is_some() {
            if self
                .unfinished
                .zip(self.limits.transaction_bytes)
                .is_some_and(|(have, most)| have >= most)
            {
                return Ok(Cycle::Part);
            }
            if let Some(outline) = self.next_metadata(budget)? {
                budget = budget.saturating_sub(self.take_outline(outline));
                self.checkpoint.seq = self.head.seq();
                continue;
            }
            let Some(Entry { seq, record }) = self.head.next(self.limits.last, budget, |_| true)?
            else {
                return match self.unfinished.take() {
                    Some(_) if self.limits.last == Seq::MAX => {
                        Err(Error::data("the trail ends within a transaction"))
                    }
                    _ => Ok(if self.is_replaying() { Cycle::More } else { Cycle::AtEnd }),
                };
            };
            // Only changes go on with a transaction: DDL ends a batch.
            let unfinished = self.unfinished.take();
            let bytes = match record {
                // Replays finish first, so that none meets a definition other than its own.
                Record::Tables(_) if self.is_replaying() => {
                    self.head.put_back(Entry { seq, record });
                    return Ok(Cycle::More);
                }
                Record::Tables(tables) => return Ok(Cycle::Tables(seq, tables)),
                Record::Changes(changes) => self.take_changes(changes, unfinished.unwrap_or(0))?,
                Record::Source(start) => self.move_to(start.point),
                Record::Progress(progress) => self.move_to(progress.point),
                Record::LoadBegin(begin) => self.begin_load(&begin).map(|()| 0)?,
                Record::LoadRows(load, rows) => self.take_load_rows(seq, load.table, rows)?,
                Record::LoadEnd(end) => self.end_load(seq, end).map(|()| 0)?,
            };
            self.checkpoint.seq = self.head.seq();
            budget = budget.saturating_sub(bytes);
        }
        Ok(Cycle::More)
    }

    fn move_to(&mut self, point: piste_model::SourcePoint) -> usize {
        self.checkpoint.point = Some(point);
        0
    }

    fn table(&self, id: TableId) -> Result<Arc<TableDef>> {
        let table = self.head.reader.table(id).cloned();
        table.ok_or_else(|| Error::data(format!("the trail does not define table {id}")))
    }

    /// Without the transactions that this apply passes over.
    fn wanted(&self, changes: &Changes) -> Result<Vec<TableChanges>> {
        changes.tables_without(|transaction| self.limits.passes_over(&self.checkpoint, transaction))
    }

    /// Past a batch's first read cycle, frames that need no cutting stay on disk until it is netted.
    fn next_metadata(&mut self, budget: usize) -> Result<Option<FrameMetadata>> {
        let limits = &self.limits;
        if limits.one_transaction || self.batch.bytes < limits.read_bytes {
            return Ok(None);
        }
        // With its budget spent, a cycle reads on only to the end of its transaction.
        let whole = |Changes { transactions, .. }: &Changes| {
            (budget > 0 || transactions.len() == 1)
                && !transactions
                    .iter()
                    .any(|transaction| limits.passes_over(&self.checkpoint, transaction))
        };
        self.head.next_metadata(limits.last, limits.read_bytes, whole)
    }

    /// Remembers where and when the transactions were committed, if the batch has grown.
    fn note_commits(&mut self, changes: Changes, bytes_before: usize) {
        let mut next = changes.first_seq;
        let transactions =
            changes.transactions.into_iter().filter(|_| self.batch.bytes > bytes_before);
        let commits: Vec<_> =
            transactions.map(|t| ((next, next += t.changes).0, t.commit)).collect();
        self.batch.commits.extend(commits);
    }

    /// How far a table's changes are trusted, if they go into the batch.
    fn admit(&mut self, table: &TableDef, first_seq: Seq) -> Option<Trust> {
        match *self.checkpoint.state(table.id) {
            TableState::Live { exact } if self.takes(table) => return Some(trust(exact)),
            TableState::Loading(_) => self.pass_change(table.id, first_seq),
            _ => {}
        }
        None
    }

    /// Returns the bytes read.
    fn take_changes(&mut self, changes: Changes, unfinished: usize) -> Result<usize> {
        let (before, bytes) = (self.batch.bytes, changes.bytes());
        for changed in self.wanted(&changes)? {
            let table = self.table(changed.table)?;
            if let Some(trust) = self.admit(&table, changes.first_seq) {
                self.batch.push(&table, changed, trust);
            }
        }
        self.note_taken(changes, unfinished, before);
        Ok(bytes)
    }

    /// Returns the bytes that its rows have.
    fn take_outline(&mut self, FrameMetadata { changes, rows }: FrameMetadata) -> usize {
        let (before, bytes) = (self.batch.bytes, rows.parts().iter().map(|part| part.bytes).sum());
        let trusts =
            rows.parts().iter().map(|part| self.admit(&part.table, changes.first_seq)).collect();
        self.batch.push_stored(changes.first_seq, rows, trusts);
        self.note_taken(changes, self.unfinished.unwrap_or(0), before);
        bytes
    }

    fn note_taken(&mut self, changes: Changes, unfinished: usize, bytes_before: usize) {
        self.unfinished = changes.open.then_some(unfinished + self.batch.bytes - bytes_before);
        if let Some(commit) = changes.last_commit() {
            self.checkpoint.point = Some(commit.clone());
        }
        self.note_commits(changes, bytes_before);
    }
}

fn trust(exact: bool) -> Trust {
    if exact { Trust::Exact } else { Trust::Inexact }
}
