//! After its load, a table is behind: it lacks the changes that were made meanwhile. A second
//! cursor reads those again, while the other tables go on. Of a table that has stayed live, it is
//! the scratch table that lacks them.

use piste_model::{
    Changes, Checkpoint, CommitClock, Destination, Overlap, Result, Seq, TableState,
};
use piste_netchange::Trust;
use piste_trail::{End, Record, RecordKind, Trail};

use super::batch::{Batch, Piece};
use super::batch_reader::ReadOptions;
use super::cursor::Cursor;
use super::selection::{is_skipped, trust_of};

/// The changes that one table, or its scratch table, still lacks.
struct Backlog<'a> {
    after: Seq,
    before: Seq,
    overlap: &'a Overlap,
    trust: Trust,
    into: Destination,
}

impl<'a> Backlog<'a> {
    fn of(state: &'a TableState) -> Option<Self> {
        match state {
            TableState::Replaying { cursor, overlap, exact } => Some(Self {
                after: *cursor,
                before: Seq::MAX,
                overlap,
                trust: trust_of(*exact),
                into: Destination::Table,
            }),
            TableState::Loading(loading) => Some(Self {
                after: loading.scratch_cursor()?,
                before: loading.reconciliation()?.end.seq,
                overlap: &loading.ended.as_ref()?.overlap,
                trust: Trust::Inexact,
                into: Destination::Scratch,
            }),
            _ => None,
        }
    }
}

/// The cursor of the table that is furthest behind, if any table is.
pub(super) fn lowest_behind(checkpoint: &Checkpoint) -> Option<Seq> {
    checkpoint.tables.values().filter_map(Backlog::of).map(|backlog| backlog.after).min()
}

/// Reads older changes for the tables that are behind.
#[derive(Default)]
pub(super) struct Replay {
    /// Kept from one cycle to the next.
    reading: Option<Reading>,
}

struct Reading {
    cursor: Cursor,
    clock: CommitClock,
}

impl Replay {
    /// Reads about one cycle's bytes into the batch. Tables that reach the checkpoint go live.
    pub(super) fn read(
        &mut self,
        trail: &Trail,
        end: &End,
        options: &ReadOptions<'_>,
        checkpoint: &mut Checkpoint,
        batch: &mut Batch,
    ) -> Result<()> {
        let Some(lowest) = lowest_behind(checkpoint) else { return Ok(()) };
        let mut reading = match self.reading.take() {
            Some(reading) if reading.cursor.seq() <= lowest => reading,
            _ => Reading {
                cursor: Cursor::new(trail.read_after(end, lowest)?),
                clock: options.clock_at(trail, end, lowest)?,
            },
        };
        reading.cursor.reader.refresh()?;
        let mut budget = options.read_bytes;
        let is_wanted = |kind| kind != RecordKind::LoadRows;
        while budget > 0
            && let Some(entry) = reading.cursor.next(checkpoint.seq, budget, is_wanted)?
        {
            match entry.record {
                Record::Changes(changes) => {
                    budget = budget.saturating_sub(changes.bytes());
                    reading.take_changes(changes, options, checkpoint, batch)?;
                }
                other => other.advance_clock(&mut reading.clock),
            }
        }
        advance_tables(checkpoint, reading.cursor.seq());
        if reading.cursor.seq() < checkpoint.seq {
            self.reading = Some(reading);
        }
        Ok(())
    }
}

impl Reading {
    fn take_changes(
        &mut self,
        changes: Changes,
        options: &ReadOptions<'_>,
        checkpoint: &Checkpoint,
        batch: &mut Batch,
    ) -> Result<()> {
        let bytes_before = batch.bytes;
        let tables = changes.tables_without(|transaction| {
            is_skipped(transaction, checkpoint, options.skip_applies)
        })?;
        for table in tables {
            let Some(backlog) = Backlog::of(checkpoint.state(table.table)) else { continue };
            let mut first_due = backlog.after + 1;
            let mut trust = backlog.trust;
            match backlog.overlap {
                Overlap::UpsertThrough(last) if changes.first_seq <= *last => {
                    trust = Trust::Unknown
                }
                Overlap::UpsertThrough(_) => {}
                Overlap::SkipThrough(snapshot) => {
                    let mut spans = changes.spans();
                    let later = spans.find(|(_, later)| later.commit.position > *snapshot);
                    let Some((span, _)) = later else { continue };
                    first_due = first_due.max(span.start);
                }
            }
            if let Some(changes) = table.between(first_due, backlog.before)
                && let Some(definition) = self.cursor.reader.table(table.table)
            {
                let piece = Piece { changes, trust };
                match backlog.into {
                    Destination::Table => batch.push_changes(definition, piece),
                    Destination::Scratch => batch.push_scratch_changes(definition, piece),
                }
            }
        }
        if batch.bytes > bytes_before {
            batch.commits.add(changes, &mut self.clock);
        } else {
            Record::Changes(changes).advance_clock(&mut self.clock);
        }
        Ok(())
    }
}

/// Notes that the replay has come through `reached`.
fn advance_tables(checkpoint: &mut Checkpoint, reached: Seq) {
    for (table, mut state) in checkpoint.tables.clone() {
        match &mut state {
            TableState::Replaying { cursor, .. } if reached < checkpoint.seq => {
                *cursor = reached.max(*cursor);
            }
            TableState::Replaying { overlap: Overlap::UNTIL_RELOAD, .. } => {
                state = TableState::LiveUntilReload;
            }
            TableState::Replaying { exact, .. } => state = TableState::Live { exact: *exact },
            TableState::Loading(loading) => loading.advance_scratch_cursor(reached),
            _ => continue,
        }
        checkpoint.set_state(table, state);
    }
}
