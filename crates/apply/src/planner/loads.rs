//! A loading table takes its load's rows, and notes from where its changes must be replayed.

use piste_model::{Destination, Loading, Overlap, Result, Rows, Seq, TableId, TableState};
use piste_trail::{LoadBegin, LoadEnd, Record, RecordKind};

use super::Planner;
use crate::batch::LoadStep;

/// Load rows that wait for more. The table's `rows_after` keeps the trail for them.
#[derive(Default)]
pub(super) struct HeldRows {
    rows: Vec<Rows>,
    bytes: usize,
}

impl Planner<'_> {
    fn loading(&mut self, table: TableId) -> Option<&mut Loading> {
        match self.checkpoint.tables.get_mut(&table) {
            Some(TableState::Loading(loading)) => Some(loading),
            _ => None,
        }
    }

    /// Reads again the rows that were held when the checkpoint was written.
    pub(super) fn restore_held_rows(&mut self) -> Result<()> {
        let cursors = self.checkpoint.tables.values().filter_map(|state| match state {
            TableState::Loading(loading) => loading.rows_after,
            _ => None,
        });
        let Some(lowest) = cursors.min() else { return Ok(()) };
        let mut reader = self.trail.read_after(&self.end, lowest)?;
        while let Some(entry) =
            reader.next_through(self.checkpoint.seq, |k| k == RecordKind::LoadRows)?
        {
            if let Record::LoadRows(load, rows) = entry.record
                && let Some(after) = self.loading(load.table).and_then(|loading| loading.rows_after)
                && entry.seq > after
            {
                self.hold(load.table, rows);
            }
        }
        Ok(())
    }

    fn hold(&mut self, table: TableId, rows: Rows) {
        let held = self.held.entry(table).or_default();
        held.bytes += rows.bytes();
        held.rows.push(rows);
    }

    pub(super) fn begin_load(&mut self, begin: &LoadBegin) -> Result<()> {
        let Some(loading) = self.loading(begin.table) else { return Ok(()) };
        let fresh = Loading {
            generation: begin.generation,
            rows_after: None,
            changes_after: None,
            ..*loading
        };
        let earlier = std::mem::replace(loading, fresh);
        self.held.remove(&begin.table);
        let (table, again, direct) =
            (self.table(begin.table)?, earlier.generation > 0, earlier.into == Destination::Table);
        if again && !(self.limits.staging && direct) {
            self.batch.push_load(table.clone(), LoadStep::Clear(earlier.into), 0);
        }
        if self.limits.staging && earlier.exact && (again || !direct) {
            self.batch.push_load(table, LoadStep::Cut(earlier.into), 0);
        }
        Ok(())
    }

    pub(super) fn pass_change(&mut self, table: TableId, seq: Seq) {
        // The load will show every change made before it began.
        if let Some(loading) = self.loading(table).filter(|loading| loading.generation > 0) {
            loading.changes_after.get_or_insert(seq - 1);
        }
    }

    /// Returns the bytes read.
    pub(super) fn take_load_rows(&mut self, seq: Seq, table: TableId, rows: Rows) -> Result<usize> {
        let bytes = rows.bytes();
        let Some(loading) = self.loading(table) else { return Ok(bytes) };
        loading.rows_after.get_or_insert(seq - 1);
        self.hold(table, rows);
        if self.held.values().map(|held| held.bytes).sum::<usize>() >= self.limits.load_bytes
            && let Some((&largest, _)) = self.held.iter().max_by_key(|(_, held)| held.bytes)
        {
            self.release(largest)?;
        }
        Ok(bytes)
    }

    fn release(&mut self, id: TableId) -> Result<()> {
        if let Some(HeldRows { rows, bytes }) = self.held.remove(&id)
            && let Some(loading) = self.loading(id)
        {
            loading.rows_after = None;
            let into = loading.into;
            self.batch.push_load(self.table(id)?, LoadStep::Rows(into, rows), bytes);
        }
        Ok(())
    }

    pub(super) fn end_load(&mut self, seq: Seq, end: LoadEnd) -> Result<()> {
        self.release(end.table)?;
        let Some(loading) = self.loading(end.table).cloned() else { return Ok(()) };
        let option = loading.option;
        if loading.into == Destination::Scratch {
            self.batch.push_load(self.table(end.table)?, LoadStep::Publish(option), 0);
        }
        let exact = loading.exact;
        let state = match loading.changes_after {
            None => TableState::Live { exact },
            Some(cursor) => {
                let overlap =
                    end.snapshot.map_or(Overlap::UpsertThrough(seq), Overlap::SkipThrough);
                TableState::Behind { cursor, overlap, exact }
            }
        };
        self.checkpoint.set_state(end.table, state);
        Ok(())
    }
}
