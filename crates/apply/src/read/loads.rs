//! The tables that are loading. Each takes its load's rows, and notes from where its changes must
//! be replayed afterwards.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{
    Checkpoint, Destination, EndedLoad, LoadKey, Loading, Moment, Overlap, Reconciliation, Result,
    Rows, Seq, TableDef, TableId, TableState, WriteMode,
};
use piste_trail::{End, LoadEnd, Record, RecordKind, Trail};

use super::batch::{Batch, LoadAction};
use crate::transform::mode::actions_before_load;

/// One table's load rows that wait for more.
struct BufferedRows {
    table: Arc<TableDef>,
    rows: Vec<Rows>,
    bytes: usize,
}

/// Gathers load rows until there are enough for a large write. The checkpoint may move past them
/// meanwhile, since the table's `rows_after` keeps their place in the trail.
pub(super) struct LoadBuffer {
    tables: BTreeMap<TableId, BufferedRows>,
    max_bytes: usize,
}

fn loading_state(checkpoint: &mut Checkpoint, table: TableId) -> Option<&mut Loading> {
    match checkpoint.tables.get_mut(&table) {
        Some(TableState::Loading(loading)) => Some(loading),
        _ => None,
    }
}

/// The table's load, while the capture may still send rows for it.
fn open_load(checkpoint: &mut Checkpoint, table: TableId) -> Option<&mut Loading> {
    loading_state(checkpoint, table).filter(|loading| loading.ended.is_none())
}

/// When a load's rows move from its scratch table into the table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Publishing {
    /// In the batch in which the load ends.
    InBatch,
    /// Later, by [`crate::publisher`], so that other tables need not wait.
    Deferred,
}

/// The number after which the table has load rows that are read and not written.
fn buffered_after(state: &TableState) -> Option<Seq> {
    match state {
        TableState::Loading(loading) => loading.rows_after,
        _ => None,
    }
}

/// Notes that a loading table has a change with this number, to be replayed once the load ends.
pub(super) fn defer_change(checkpoint: &mut Checkpoint, table: TableId, seq: Seq) {
    // A load that has not begun will show the change itself.
    if let Some(loading) = loading_state(checkpoint, table)
        && loading.generation > 0
    {
        loading.changes_after.get_or_insert(seq - 1);
    }
}

impl LoadBuffer {
    /// Reads again the rows that were in the buffer when the checkpoint was written.
    pub(super) fn restore(
        trail: &Trail,
        end: &End,
        checkpoint: &Checkpoint,
        max_bytes: usize,
    ) -> Result<Self> {
        let mut buffer = Self { tables: BTreeMap::new(), max_bytes };
        let Some(lowest) = checkpoint.tables.values().filter_map(buffered_after).min() else {
            return Ok(buffer);
        };
        let mut reader = trail.read_after(end, lowest)?;
        let is_wanted = |kind| kind == RecordKind::LoadRows;
        while let Some(entry) = reader.next_through(checkpoint.seq, is_wanted)? {
            if let Record::LoadRows(load, rows) = entry.record
                && buffered_after(checkpoint.state(load.table)).is_some_and(|seq| entry.seq > seq)
                && let Some(table) = reader.table(load.table)
            {
                buffer.add(table, rows);
            }
        }
        Ok(buffer)
    }

    fn add(&mut self, table: &Arc<TableDef>, rows: Rows) {
        let empty = || BufferedRows { table: table.clone(), rows: Vec::new(), bytes: 0 };
        let buffered = self.tables.entry(table.id).or_insert_with(empty);
        buffered.bytes += rows.bytes();
        buffered.rows.push(rows);
    }

    /// Drops the rows of loads that a new definition has ended.
    pub(super) fn drop_cancelled(&mut self, checkpoint: &Checkpoint) {
        self.tables.retain(|&table, _| buffered_after(checkpoint.state(table)).is_some());
    }

    /// The capture begins to read the table, for the first time or again.
    pub(super) fn begin_load(
        &mut self,
        table: &Arc<TableDef>,
        generation: u32,
        mode: WriteMode,
        checkpoint: &mut Checkpoint,
        batch: &mut Batch,
    ) {
        let Some(loading) = open_load(checkpoint, table.id) else { return };
        for step in actions_before_load(mode, loading) {
            batch.push_load(table, step);
        }
        loading.generation = generation;
        loading.rows_after = None;
        loading.changes_after = None;
        self.tables.remove(&table.id);
    }

    /// Buffers the rows. If the buffer is then full, its largest table's rows go into the batch, or
    /// first the drop of that table's key.
    pub(super) fn take_rows(
        &mut self,
        table: &Arc<TableDef>,
        seq: Seq,
        rows: Rows,
        checkpoint: &mut Checkpoint,
        batch: &mut Batch,
    ) {
        let Some(loading) = open_load(checkpoint, table.id) else { return };
        loading.rows_after.get_or_insert(seq - 1);
        self.add(table, rows);
        let bytes: usize = self.tables.values().map(|buffered| buffered.bytes).sum();
        if bytes < self.max_bytes {
            return;
        }
        let largest = self.tables.iter().max_by_key(|(_, buffered)| buffered.bytes);
        let Some((&largest, buffered)) = largest else { return };
        if let Some(loading) = loading_state(checkpoint, largest)
            && loading.key == LoadKey::Droppable
        {
            // The table is about to get the first of many rows, which go in faster without a key.
            loading.key = LoadKey::Dropped;
            // DDL may end this load, and the next does not know of the key.
            checkpoint.unconstrained.insert(largest);
            batch.push_load(&buffered.table, LoadAction::DropKey);
        } else {
            self.move_to_batch(largest, checkpoint, batch);
        }
    }

    fn move_to_batch(&mut self, table: TableId, checkpoint: &mut Checkpoint, batch: &mut Batch) {
        if let Some(buffered) = self.tables.remove(&table)
            && let Some(loading) = loading_state(checkpoint, table)
        {
            loading.rows_after = None;
            batch.push_load(&buffered.table, LoadAction::Rows(loading.into, buffered.rows));
        }
    }

    /// Once it is published, the table goes live, or first replays the changes that were made
    /// during its load.
    pub(super) fn end_load(
        &mut self,
        table: &Arc<TableDef>,
        moment: Moment,
        end: LoadEnd,
        publishing: Publishing,
        checkpoint: &mut Checkpoint,
        batch: &mut Batch,
    ) {
        self.move_to_batch(table.id, checkpoint, batch);
        let Some(loading) = open_load(checkpoint, table.id) else { return };
        let overlap = match end.snapshot {
            Some(position) => Overlap::SkipThrough(position),
            None => Overlap::UpsertThrough(moment.seq),
        };
        if loading.stays_live {
            // The table itself has those changes already.
            let scratch_cursor = loading.changes_after.take();
            let reconciliation = Some(Reconciliation { end: moment, scratch_cursor });
            loading.ended = Some(EndedLoad { overlap, attempt: None, reconciliation });
            return;
        }
        let last_step = match loading.into {
            Destination::Scratch => Some(LoadAction::Publish(loading.option)),
            Destination::Table => (loading.key == LoadKey::Dropped).then_some(LoadAction::BuildKey),
        };
        if let Some(last_step) = last_step {
            if publishing == Publishing::Deferred || loading.changes_to_omit(&overlap).is_some() {
                loading.ended = Some(EndedLoad { overlap, attempt: None, reconciliation: None });
                return;
            }
            batch.push_load(table, last_step);
        }
        let state = loading.next_state(overlap);
        checkpoint.set_state(table.id, state);
    }
}
