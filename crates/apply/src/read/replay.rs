//! After its load, a table is behind: it lacks the changes that were made meanwhile. A second
//! cursor reads those again, while the other tables go on.

use piste_model::{Changes, Checkpoint, Overlap, Result, Seq, TableState};
use piste_netchange::Trust;
use piste_rules::ApplyIds;
use piste_trail::{End, Reader, Record, RecordKind, Trail};

use super::batch::{Batch, Piece};
use super::cursor::Cursor;
use super::selection::{is_skipped, trust_of};

/// The cursor of the table that is furthest behind, if any table is.
pub(super) fn lowest_behind(checkpoint: &Checkpoint) -> Option<Seq> {
    let cursors = checkpoint.tables.values().filter_map(|state| match state {
        TableState::Replaying { cursor, .. } => Some(*cursor),
        _ => None,
    });
    cursors.min()
}

/// Reads older changes for the tables that are behind.
pub(super) struct Replay<'a> {
    skip_applies: &'a ApplyIds,
    /// Kept from one cycle to the next.
    cursor: Option<Cursor>,
}

impl<'a> Replay<'a> {
    pub(super) fn new(skip_applies: &'a ApplyIds) -> Self {
        Self { skip_applies, cursor: None }
    }

    /// Reads about `budget` bytes into the batch. Tables that reach the checkpoint go live.
    pub(super) fn read(
        &mut self,
        trail: &Trail,
        end: &End,
        mut budget: usize,
        checkpoint: &mut Checkpoint,
        batch: &mut Batch,
    ) -> Result<()> {
        let Some(lowest) = lowest_behind(checkpoint) else { return Ok(()) };
        let mut cursor = match self.cursor.take() {
            Some(cursor) if cursor.seq() <= lowest => cursor,
            _ => Cursor::new(trail.read_after(end, lowest)?),
        };
        cursor.reader.refresh()?;
        let is_wanted = |kind| kind == RecordKind::Changes;
        while budget > 0
            && let Some(entry) = cursor.next(checkpoint.seq, budget, is_wanted)?
        {
            if let Record::Changes(changes) = entry.record {
                budget = budget.saturating_sub(changes.bytes());
                self.take_changes(changes, &cursor.reader, checkpoint, batch)?;
            }
        }
        advance_tables(checkpoint, cursor.seq());
        if cursor.seq() < checkpoint.seq {
            self.cursor = Some(cursor);
        }
        Ok(())
    }

    fn take_changes(
        &self,
        changes: Changes,
        reader: &Reader,
        checkpoint: &Checkpoint,
        batch: &mut Batch,
    ) -> Result<()> {
        let bytes_before = batch.bytes;
        let tables = changes
            .tables_without(|transaction| is_skipped(transaction, checkpoint, self.skip_applies))?;
        for table in tables {
            let TableState::Replaying { cursor, overlap, exact } = checkpoint.state(table.table)
            else {
                continue;
            };
            let mut first_due = cursor + 1;
            let mut trust = trust_of(*exact);
            match overlap {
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
            if let Some(changes) = table.between(first_due, Seq::MAX)
                && let Some(definition) = reader.table(table.table)
            {
                batch.push_changes(definition, Piece { changes, trust });
            }
        }
        if batch.bytes > bytes_before {
            batch.commits.add(changes);
        }
        Ok(())
    }
}

/// Notes that the replay has come through `reached`.
fn advance_tables(checkpoint: &mut Checkpoint, reached: Seq) {
    for (table, state) in checkpoint.tables.clone() {
        let TableState::Replaying { cursor, overlap, exact } = state else { continue };
        let state = if reached < checkpoint.seq {
            TableState::Replaying { cursor: cursor.max(reached), overlap, exact }
        } else {
            TableState::Live { exact }
        };
        checkpoint.set_state(table, state);
    }
}
