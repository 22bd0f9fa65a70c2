//! A place in the trail, which may lie within a frame.

use piste_model::{Changes, Result, Seq};
use piste_trail::{Entry, FrameMetadata, Reader, Record, RecordKind};

/// A trail reader that can stop between two transactions of one frame.
pub(super) struct Cursor {
    pub(super) reader: Reader,
    /// The record, or the rest of one, that comes next.
    unread: Option<Entry>,
}

impl Cursor {
    pub(super) fn new(reader: Reader) -> Self {
        Self { reader, unread: None }
    }

    /// Everything through this number has been returned or skipped.
    pub(super) fn seq(&self) -> Seq {
        match &self.unread {
            Some(entry) => entry.seq - 1,
            None => self.reader.seq(),
        }
    }

    pub(super) fn put_back(&mut self, entry: Entry) {
        self.unread = Some(entry);
    }

    /// The next frame of changes without its rows, if it ends by `last`, has at most `max_bytes`,
    /// and is wanted as a whole. Otherwise [`Self::next`] returns it.
    pub(super) fn next_whole_frame(
        &mut self,
        last: Seq,
        max_bytes: usize,
        is_wanted_whole: impl Fn(&Changes) -> bool,
    ) -> Result<Option<FrameMetadata>> {
        if self.unread.is_some() {
            return Ok(None);
        }
        let Some(frame) = self.reader.next_metadata(last, max_bytes)? else { return Ok(None) };
        if is_wanted_whole(&frame.changes) {
            return Ok(Some(frame));
        }
        let changes = Changes { tables: frame.rows.read()?, ..frame.changes };
        self.put_back(Entry { seq: changes.first_seq, record: Record::Changes(changes) });
        Ok(None)
    }

    /// The next record through `last`. Changes end with the transaction that crosses `bytes`.
    pub(super) fn next(
        &mut self,
        last: Seq,
        bytes: usize,
        is_wanted: impl Fn(RecordKind) -> bool,
    ) -> Result<Option<Entry>> {
        if self.unread.is_none() {
            self.unread = self.reader.next_through(last, is_wanted)?;
        }
        let Some(mut entry) = self.unread.take_if(|entry| entry.seq <= last) else {
            return Ok(None);
        };
        if let Record::Changes(changes) = &mut entry.record {
            let enough = changes.first_seq + changes.count_within(bytes);
            let crossing = changes.spans().map(|(span, _)| span.end).find(|&end| end >= enough);
            let cut = crossing.unwrap_or(Seq::MAX).min(last.saturating_add(1));
            if cut < changes.end_seq() {
                let rest = Record::Changes(changes.between(cut, Seq::MAX));
                self.unread = Some(Entry { seq: cut, record: rest });
                *changes = changes.between(entry.seq, cut);
            }
        }
        Ok(Some(entry))
    }
}
