use piste_model::{Changes, Result, Seq};
use piste_trail::{Entry, FrameMetadata, Reader, Record, RecordKind};

/// A reader that can stop between two transactions of one frame.
pub(crate) struct Cursor {
    pub(crate) reader: Reader,
    unread: Option<Entry>,
}

impl Cursor {
    pub(crate) fn new(reader: Reader) -> Self {
        Self { reader, unread: None }
    }

    /// Everything through this number has been returned or skipped.
    pub(crate) fn seq(&self) -> Seq {
        self.unread.as_ref().map_or_else(|| self.reader.seq(), |entry| entry.seq - 1)
    }

    pub(crate) fn put_back(&mut self, entry: Entry) {
        self.unread = Some(entry);
    }

    /// The next frame without its rows, if it is within the limits and can be taken `whole`.
    pub(crate) fn next_metadata(
        &mut self,
        last: Seq,
        bytes: usize,
        whole: impl Fn(&Changes) -> bool,
    ) -> Result<Option<FrameMetadata>> {
        if self.unread.is_some() {
            return Ok(None);
        }
        match self.reader.next_metadata(last, bytes)? {
            Some(FrameMetadata { changes, rows }) if !whole(&changes) => {
                let seq = changes.first_seq;
                self.put_back(Entry {
                    seq,
                    record: Record::Changes(Changes { tables: rows.read()?, ..changes }),
                });
                Ok(None)
            }
            outline => Ok(outline),
        }
    }

    /// The next record through `last`. Changes end with the transaction that crosses `bytes`.
    pub(crate) fn next(
        &mut self,
        last: Seq,
        bytes: usize,
        wanted: impl Fn(RecordKind) -> bool,
    ) -> Result<Option<Entry>> {
        if self.unread.is_none() {
            self.unread = self.reader.next_through(last, wanted)?;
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
