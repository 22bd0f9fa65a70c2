//! A table that is behind catches up on a second cursor, while the others go on.

use piste_model::{Changes, Overlap, Result, Seq, TableState};
use piste_netchange::Trust;
use piste_trail::{Reader, Record, RecordKind};

use super::{Planner, trust};
use crate::cursor::Cursor;

impl Planner<'_> {
    fn lowest_behind(&self) -> Option<Seq> {
        let cursors = self.checkpoint.tables.values().filter_map(|state| match state {
            TableState::Behind { cursor, .. } => Some(*cursor),
            _ => None,
        });
        cursors.min()
    }

    pub(super) fn is_replaying(&self) -> bool {
        self.lowest_behind().is_some()
    }

    /// Reads about `budget` bytes of older changes. Tables that reach the head go live.
    pub(super) fn replay(&mut self, mut budget: usize) -> Result<()> {
        let Some(lowest) = self.lowest_behind() else { return Ok(()) };
        let mut cursor = match self.replay.take() {
            Some(cursor) if cursor.seq() <= lowest => cursor,
            _ => Cursor::new(self.trail.read_after(&self.end, lowest)?),
        };
        cursor.reader.refresh()?;
        let head = self.checkpoint.seq;
        while budget > 0
            && let Some(entry) = cursor.next(head, budget, |kind| kind == RecordKind::Changes)?
        {
            if let Record::Changes(changes) = entry.record {
                budget = budget.saturating_sub(changes.bytes());
                self.replay_changes(changes, &cursor.reader)?;
            }
        }
        let reached = cursor.seq();
        for (table, state) in self.checkpoint.tables.clone() {
            if let TableState::Behind { cursor, overlap, exact } = state {
                let behind = TableState::Behind { cursor: cursor.max(reached), overlap, exact };
                let state = if reached < head { behind } else { TableState::Live { exact } };
                self.checkpoint.set_state(table, state);
            }
        }
        self.replay = (reached < head).then_some(cursor);
        Ok(())
    }

    fn replay_changes(&mut self, changes: Changes, reader: &Reader) -> Result<()> {
        let before = self.batch.bytes;
        for table in self.wanted(&changes)? {
            let TableState::Behind { cursor, overlap, exact } = self.checkpoint.state(table.table)
            else {
                continue;
            };
            let (from, trust) = match overlap {
                Overlap::UpsertThrough(last) if changes.first_seq <= *last => (0, Trust::Replay),
                Overlap::UpsertThrough(_) => (0, trust(*exact)),
                Overlap::SkipThrough(snapshot) => {
                    let later = changes.spans().find(|(_, t)| t.commit.position > *snapshot);
                    (later.map_or(Seq::MAX, |(span, _)| span.start), trust(*exact))
                }
            };
            if let Some((due, definition)) =
                table.between(from.max(cursor + 1), Seq::MAX).zip(reader.table(table.table))
            {
                self.batch.push(definition, due, trust);
            }
        }
        self.note_commits(changes, before);
        Ok(())
    }
}
