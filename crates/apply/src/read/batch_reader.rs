//! Gathers trail records into batches, and keeps the checkpoint that will follow them.

pub(crate) mod edits;

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{
    Changes, Checkpoint, CommitClock, Error, Moment, Result, Seq, TableDef, TableId, TableState,
};
use piste_netchange::Trust;
use piste_rules::{ApplyIds, Mapping, Place, WriteModes};
use piste_trail::{CaptureState, End, Entry, FrameMetadata, Record, RecordKind, Tables, Trail};

use super::batch::{Batch, Piece, TrailChanges};
use super::catch_up::CatchUp;
use super::cursor::Cursor;
use super::loads::{LoadBuffer, Publishing, defer_change};
use super::replay::{Replay, lowest_behind};
use super::selection::{is_skipped, trust_of};

/// What to read, and how much at once. Sizes are in decoded bytes.
pub(crate) struct ReadOptions<'a> {
    /// The size of one read cycle.
    pub(crate) read_bytes: usize,
    /// Whether a cycle ends after one transaction.
    pub(crate) one_transaction: bool,
    /// A larger transaction is handed over in parts.
    pub(crate) transaction_bytes: Option<usize>,
    /// Load rows gather up to this, so that files are large.
    pub(crate) load_bytes: usize,
    pub(crate) publishing: Publishing,
    /// Tables that its rules exclude are not read.
    pub(crate) mapping: &'a Mapping,
    pub(crate) skip_applies: &'a ApplyIds,
    pub(crate) modes: &'a WriteModes,
    /// Whether some meta column may need commit times. Setting the clock reads more of the trail.
    pub(crate) sets_clock: bool,
    /// If present, the reading ends with this record.
    pub(crate) last_seq: Option<Seq>,
}

impl ReadOptions<'_> {
    /// The clock for a reading that starts after `seq`.
    pub(super) fn clock_at(&self, trail: &Trail, end: &End, seq: Seq) -> Result<CommitClock> {
        Ok(if self.sets_clock { trail.clock_at(end, seq)? } else { CommitClock::default() })
    }
}

/// Why a read cycle has ended.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum CycleEnd {
    MoreToRead,
    EndOfTrail,
    /// A large transaction has filled a part. Write the batch, and do not commit yet.
    PartOfTransaction,
    /// This record defines tables. Commit, carry it out, and call [`BatchReader::pass_definition`].
    TablesRecord(Seq, Tables),
    /// The next record defines or drops these tables, whose loads have to be published first.
    UnpublishedLoads(Vec<Arc<TableDef>>),
}

/// The source transaction that the last record has left unfinished.
#[derive(Clone, Copy, Default)]
struct OpenTransaction {
    bytes_in_batch: usize,
    /// A part of it has been handed over.
    is_split: bool,
}

/// Reads the trail from a checkpoint on, and moves that checkpoint past what it reads.
pub(crate) struct BatchReader<'a> {
    trail: Trail,
    end: End,
    options: ReadOptions<'a>,
    /// Present if only some tables are read, which catch up with the others.
    catch_up: Option<CatchUp>,
    /// The checkpoint as it will be once all that was read is committed.
    checkpoint: Checkpoint,
    cursor: Cursor,
    /// As the records through the checkpoint have left it.
    clock: CommitClock,
    replay: Replay,
    loads: LoadBuffer,
    batch: Batch,
    open_transaction: Option<OpenTransaction>,
}

impl<'a> BatchReader<'a> {
    pub(crate) fn new(
        trail: &Trail,
        end: End,
        main_checkpoint: Checkpoint,
        catch_up: Option<CatchUp>,
        options: ReadOptions<'a>,
    ) -> Result<Self> {
        let checkpoint = catch_up.as_ref().map_or(main_checkpoint, CatchUp::own_checkpoint);
        Ok(Self {
            trail: trail.clone(),
            end,
            catch_up,
            cursor: Cursor::new(trail.read_after(&end, checkpoint.seq)?),
            clock: options.clock_at(trail, &end, checkpoint.seq)?,
            replay: Replay::default(),
            loads: LoadBuffer::restore(trail, &end, &checkpoint, options.load_bytes)?,
            checkpoint,
            options,
            batch: Batch::default(),
            open_transaction: None,
        })
    }

    pub(crate) fn batch(&self) -> &Batch {
        &self.batch
    }

    pub(crate) fn end(&self) -> End {
        self.end
    }

    pub(crate) fn is_catching_up(&self) -> bool {
        self.catch_up.is_some()
    }

    /// Whether the reading ends before the trail does, at a transaction that stops the apply.
    pub(crate) fn is_limited(&self) -> bool {
        self.options.last_seq.is_some()
    }

    /// Whether this table is one of those that catch up in this reading.
    pub(crate) fn catches_up(&self, table: TableId) -> bool {
        self.catch_up.as_ref().is_some_and(|catch_up| catch_up.tables.contains(&table))
    }

    /// The checkpoint of the tables that are read.
    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The checkpoint of the whole apply, which is what the target stores.
    pub(crate) fn checkpoint_to_store(&self) -> Checkpoint {
        match &self.catch_up {
            Some(catch_up) => catch_up.merge(&self.checkpoint),
            None => self.checkpoint.clone(),
        }
    }

    /// The tables as the last record that was read defines them.
    pub(crate) fn capture_state(&self) -> &CaptureState {
        self.cursor.reader.state()
    }

    pub(crate) fn table(&self, id: TableId) -> Option<&Arc<TableDef>> {
        self.cursor.reader.table(id)
    }

    /// One of the tables of the last record that defined any, as it was before that.
    pub(crate) fn earlier_table(&self, id: TableId) -> Option<&Arc<TableDef>> {
        self.cursor.reader.earlier(id)
    }

    /// Whether a definition has been read that the checkpoint does not include yet.
    pub(crate) fn is_at_definition(&self) -> bool {
        self.capture_state().last_tables_record > self.checkpoint.seq
    }

    /// Where the checkpoint stands, with the time of the last transaction before it.
    pub(crate) fn moment(&self) -> Moment {
        self.clock.moment(self.checkpoint.seq)
    }

    /// The moment of the record of [`CycleEnd::TablesRecord`].
    pub(crate) fn moment_of_definition(&self, seq: Seq, record: &Tables) -> Moment {
        let mut clock = self.clock.clone();
        record.advance_clock(&mut clock);
        clock.moment(seq)
    }

    /// The number of the last record that was read.
    pub(crate) fn last_read(&self) -> Seq {
        self.checkpoint.seq + Seq::from(self.is_at_definition())
    }

    /// Whether this reading is for that table.
    pub(crate) fn reads(&self, table: &TableDef) -> bool {
        self.options.mapping.excluded_by(&table.name).is_none()
            && (!self.is_catching_up() || self.catches_up(table.id))
    }

    /// Takes in what the capture has published since.
    pub(crate) fn refresh(&mut self) -> Result<()> {
        self.end = self.cursor.reader.refresh()?;
        Ok(())
    }

    pub(crate) fn take_batch(&mut self) -> Batch {
        if self.open_transaction.is_some() {
            self.open_transaction = Some(OpenTransaction { bytes_in_batch: 0, is_split: true });
        }
        let mut batch = std::mem::take(&mut self.batch);
        batch.commits.sort();
        batch
    }

    /// After [`CycleEnd::PartOfTransaction`]: the tables that the later parts change.
    pub(crate) fn tables_in_rest_of_transaction(&self) -> Result<Vec<Arc<TableDef>>> {
        let mut reader = self.trail.read_after(&self.end, self.cursor.seq())?;
        let mut tables = BTreeMap::new();
        while let Some(Entry { record: Record::Changes(changes), .. }) =
            reader.next(|kind| kind != RecordKind::LoadRows)?
        {
            for changed in &changes.tables {
                if let Some(table) = reader.table(changed.table).filter(|table| self.reads(table)) {
                    tables.insert(table.id, table.clone());
                }
            }
            if !changes.open {
                break;
            }
        }
        Ok(tables.into_values().collect())
    }

    /// Adds about `readbytes` of whole transactions to the batch.
    pub(crate) fn read_cycle(&mut self) -> Result<CycleEnd> {
        let mut budget = self.start_cycle()?;
        while budget > 0 || self.open_transaction.is_some() {
            if self.has_full_part() {
                return Ok(CycleEnd::PartOfTransaction);
            }
            let bytes = if let Some(frame) = self.next_whole_frame(budget)? {
                self.take_frame(frame)
            } else {
                match self.cursor.next(self.last(), budget, |_| true)? {
                    None => return self.reach_end(),
                    Some(Entry { seq, record: Record::Tables(tables) }) => {
                        return Ok(self.reach_definition(seq, tables));
                    }
                    Some(entry) => self.take_record(entry)?,
                }
            };
            self.checkpoint.seq = self.cursor.seq();
            budget = if self.batch.ends_with_key_drop() { 0 } else { budget.saturating_sub(bytes) };
        }
        Ok(CycleEnd::MoreToRead)
    }

    /// Gives the replay its share of the cycle, and returns the bytes that the main cursor may
    /// read. With none, it reads only to the end of the open transaction.
    fn start_cycle(&mut self) -> Result<usize> {
        let read_bytes = self.options.read_bytes;
        let budget = match self.open_transaction {
            // The target's transaction is open, and may use only the tables of this one.
            Some(open) if open.is_split => return Ok(0),
            Some(_) => read_bytes,
            None => {
                let Self { replay, trail, end, options, checkpoint, batch, .. } = self;
                replay.read(trail, end, options, checkpoint, batch)?;
                // The replay must gain on the main cursor.
                if self.is_replaying() { read_bytes.div_ceil(2) } else { read_bytes }
            }
        };
        Ok(if self.options.one_transaction { 1 } else { budget })
    }

    /// The last record to read.
    fn last(&self) -> Seq {
        let end_of_catch_up = self.catch_up.as_ref().map(|catch_up| catch_up.through);
        end_of_catch_up.or(self.options.last_seq).unwrap_or(Seq::MAX)
    }

    fn is_replaying(&self) -> bool {
        lowest_behind(&self.checkpoint).is_some()
    }

    fn has_full_part(&self) -> bool {
        match (self.open_transaction, self.options.transaction_bytes) {
            (Some(open), Some(max_bytes)) => open.bytes_in_batch >= max_bytes,
            _ => false,
        }
    }

    fn reach_end(&mut self) -> Result<CycleEnd> {
        // Tables that catch up may end where DDL has cut a transaction in two.
        if self.open_transaction.is_some() && !self.is_catching_up() {
            return Err(Error::data("the trail ends within a transaction"));
        }
        self.open_transaction = None;
        Ok(if self.is_replaying() { CycleEnd::MoreToRead } else { CycleEnd::EndOfTrail })
    }

    /// DDL ends a batch, even within a transaction.
    fn reach_definition(&mut self, seq: Seq, tables: Tables) -> CycleEnd {
        self.open_transaction = None;
        let ended = tables.table_ids().filter(|&id| has_ended_load(&self.checkpoint, id));
        let unpublished: Vec<_> = ended.filter_map(|id| self.earlier_table(id)).cloned().collect();
        if !self.is_replaying() && unpublished.is_empty() {
            return CycleEnd::TablesRecord(seq, tables);
        }
        // Replays finish first, so that none meets a definition other than its own.
        self.cursor.put_back(Entry { seq, record: Record::Tables(tables) });
        if self.is_replaying() {
            CycleEnd::MoreToRead
        } else {
            CycleEnd::UnpublishedLoads(unpublished)
        }
    }

    fn defined_table(&self, id: TableId) -> Result<Arc<TableDef>> {
        let table = self.table(id).cloned();
        table.ok_or_else(|| Error::data(format!("the trail does not define table {id}")))
    }

    /// Takes one record into the batch or the checkpoint, and returns the bytes of its rows.
    fn take_record(&mut self, Entry { seq, record }: Entry) -> Result<usize> {
        if !matches!(record, Record::Changes(_)) {
            self.open_transaction = None;
            record.advance_clock(&mut self.clock);
        }
        match record {
            Record::Changes(changes) => return self.take_changes(changes),
            Record::LoadRows(load, rows) => {
                let bytes = rows.bytes();
                let table = self.defined_table(load.table)?;
                self.loads.take_rows(&table, seq, rows, &mut self.checkpoint, &mut self.batch);
                return Ok(bytes);
            }
            Record::LoadBegin(begin) => {
                let table = self.defined_table(begin.table)?;
                let Self { loads, options, checkpoint, batch, .. } = self;
                let mode = options.modes.of(&table.name);
                loads.begin_load(&table, begin.generation, mode, checkpoint, batch);
            }
            Record::LoadEnd(end) => {
                let table = self.defined_table(end.table)?;
                let moment = self.clock.moment(seq);
                let Self { loads, options, checkpoint, batch, .. } = self;
                loads.end_load(&table, moment, end, options.publishing, checkpoint, batch);
            }
            Record::Source(start) => self.checkpoint.point = Some(start.point),
            Record::Progress(progress) => self.checkpoint.point = Some(progress.point),
            Record::Tables(_) => return Err(Error::internal("a definition is read into a batch")),
        }
        Ok(0)
    }

    /// Past a batch's first read cycle, frames that need no cutting stay on disk until it is netted.
    fn next_whole_frame(&mut self, budget: usize) -> Result<Option<FrameMetadata>> {
        let last = self.last();
        let Self { options, checkpoint, cursor, batch, .. } = self;
        if options.one_transaction || batch.bytes < options.read_bytes {
            return Ok(None);
        }
        let is_wanted_whole = |Changes { transactions, .. }: &Changes| {
            let fits_budget = budget > 0 || transactions.len() == 1;
            let is_skipped =
                |transaction| is_skipped(transaction, checkpoint, options.skip_applies);
            fits_budget && !transactions.iter().any(is_skipped)
        };
        cursor.next_whole_frame(last, options.read_bytes, is_wanted_whole)
    }

    /// How far a table's changes from `first_seq` on are trusted, or `None` if they do not go into
    /// the batch.
    fn admit(&mut self, table: &TableDef, first_seq: Seq) -> Option<Trust> {
        defer_change(&mut self.checkpoint, table.id, first_seq);
        let trust = match self.checkpoint.state(table.id) {
            TableState::Live { exact } => trust_of(*exact),
            TableState::Loading(loading) if loading.takes_changes() => Trust::Unknown,
            TableState::LiveUntilReload => Trust::Unknown,
            _ => return None,
        };
        self.reads(table).then_some(trust)
    }

    /// Takes the wanted changes into the batch, and returns the bytes of all, wanted or not.
    fn take_changes(&mut self, changes: Changes) -> Result<usize> {
        let bytes_before = self.batch.bytes;
        let tables = changes.tables_without(|transaction| {
            is_skipped(transaction, &self.checkpoint, self.options.skip_applies)
        })?;
        for changed in tables {
            let table = self.defined_table(changed.table)?;
            if let Some(trust) = self.admit(&table, changes.first_seq) {
                self.batch.push_changes(&table, Piece { changes: changed, trust });
            }
        }
        let bytes = changes.bytes();
        self.note_transactions(changes, self.batch.bytes - bytes_before);
        Ok(bytes)
    }

    /// Like [`Self::take_changes`], for a frame whose rows stay on disk.
    fn take_frame(&mut self, FrameMetadata { changes, rows }: FrameMetadata) -> usize {
        let bytes_before = self.batch.bytes;
        let bytes = rows.tables().iter().map(|part| part.bytes).sum();
        let mut trusts = Vec::new();
        for part in rows.tables() {
            trusts.push(self.admit(&part.table, changes.first_seq));
        }
        self.batch.push_frame(changes.first_seq, rows, trusts);
        self.note_transactions(changes, self.batch.bytes - bytes_before);
        bytes
    }

    fn note_transactions(&mut self, changes: Changes, bytes_taken: usize) {
        if changes.open {
            self.open_transaction.get_or_insert_default().bytes_in_batch += bytes_taken;
        } else {
            self.open_transaction = None;
        }
        if let Some(commit) = changes.last_commit() {
            self.checkpoint.point = Some(commit.clone());
        }
        if bytes_taken > 0 {
            self.batch.commits.add(changes, &mut self.clock);
        } else {
            Record::Changes(changes).advance_clock(&mut self.clock);
        }
    }
}

fn has_ended_load(checkpoint: &Checkpoint, table: TableId) -> bool {
    matches!(checkpoint.state(table), TableState::Loading(loading) if loading.ended.is_some())
}

/// Reads a trail that defines no more tables as one batch, as an apply would. For benchmarks.
pub fn read_all_changes(
    trail: &Trail,
    end: End,
    checkpoint: Checkpoint,
    read_bytes: usize,
) -> Result<TrailChanges> {
    let options = ReadOptions {
        read_bytes,
        one_transaction: false,
        transaction_bytes: None,
        load_bytes: 0,
        publishing: Publishing::InBatch,
        mapping: &Mapping::new(Vec::new(), Place::Capture),
        skip_applies: &ApplyIds::All,
        modes: &WriteModes::default(),
        sets_clock: false,
        last_seq: None,
    };
    let mut reader = BatchReader::new(trail, end, checkpoint, None, options)?;
    loop {
        match reader.read_cycle()? {
            CycleEnd::EndOfTrail => return Ok(reader.take_batch().changes),
            CycleEnd::TablesRecord(..) | CycleEnd::UnpublishedLoads(_) => {
                return Err(Error::data("the trail defines more tables"));
            }
            CycleEnd::MoreToRead | CycleEnd::PartOfTransaction => {}
        }
    }
}
