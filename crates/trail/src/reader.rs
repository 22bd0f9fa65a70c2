//! Reads a trail's records in order, across segments and up to the durable end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use piste_model::{Seq, TableDef, TableId};

use crate::folder::Folder;
use crate::frame::RecordKind;
use crate::segment::SegmentReader;
use crate::{CaptureState, End, FrameMetadata, Record, Result, StoredRows, TrailError};

/// A record and its first sequence number.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub seq: Seq,
    pub record: Record,
}

/// Reads records in order, up to the durable end that it was last told of.
pub struct Reader {
    folder: Folder,
    end: End,
    segment: SegmentReader,
    /// Its definitions are always current; the rest only if no record was skipped.
    state: CaptureState,
    /// The tables of the last record that changed any, as they were before it.
    earlier_tables: BTreeMap<TableId, Arc<TableDef>>,
    /// The checksum of the definitions in `state`, once it has been asked for.
    checksum: Option<u32>,
    /// Nothing through this sequence number is returned. It may lie within a frame.
    after: Seq,
}

impl Reader {
    /// A reader that starts at the beginning of a segment.
    pub(crate) fn from_segment(folder: &Folder, end: &End, number: u64) -> Result<Self> {
        let segment = SegmentReader::open_required(folder, end.trail, number)?;
        Self::new(folder, end, segment, 0)
    }

    /// A reader that starts after a sequence number.
    pub(crate) fn after(folder: &Folder, end: &End, after: Seq) -> Result<Self> {
        let segment = find_segment(folder, end, after + 1)?;
        segment.check_trail(end.trail)?;
        let mut reader = Self::new(folder, end, segment, after)?;
        // The definitions must be those at `after`, even before the first record is asked for.
        reader.next_through(after, |_| false)?;
        Ok(reader)
    }

    fn new(folder: &Folder, end: &End, mut segment: SegmentReader, after: Seq) -> Result<Self> {
        let state = segment.read_state()?;
        Ok(Self {
            folder: folder.clone(),
            end: *end,
            segment,
            state,
            earlier_tables: BTreeMap::new(),
            checksum: None,
            after,
        })
    }

    pub(crate) fn segment_number(&self) -> u64 {
        self.segment.info.number
    }

    /// Looks for a newer durable end, and returns the newest that it has seen.
    pub fn refresh(&mut self) -> Result<End> {
        let current = End::read(&self.folder)?.filter(|end| end.trail == self.end.trail);
        let Some(end) = current else {
            return Err(TrailError::damaged(&self.folder.path, 0, "it was removed or replaced"));
        };
        // The file goes back to its older slot if the newer is torn, or lost in a power failure.
        if end.seq >= self.end.seq {
            self.end = end;
        }
        Ok(self.end)
    }

    /// The reader's place: everything through this number has been returned or skipped.
    pub fn seq(&self) -> Seq {
        self.after.max(self.segment.next_seq.saturating_sub(1))
    }

    /// The capture's state. Its definitions are those at the reader's place. The rest is current
    /// only if no record was skipped.
    pub fn state(&self) -> &CaptureState {
        &self.state
    }

    /// A table's definition at the reader's place.
    pub fn table(&self, id: TableId) -> Option<&Arc<TableDef>> {
        self.state.tables.get(&id).map(|table| &table.definition.table)
    }

    /// [`CaptureState::definitions_checksum`] at the reader's place. Only the first call looks at
    /// every table.
    pub fn definitions_checksum(&mut self) -> u32 {
        *self.checksum.get_or_insert_with(|| self.state.definitions_checksum())
    }

    /// The definition that one of the tables of the last [`Record::Tables`] had before that.
    pub fn earlier(&self, id: TableId) -> Option<&Arc<TableDef>> {
        self.earlier_tables.get(&id)
    }

    /// Every table's definition at the reader's place.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<TableDef>> {
        self.state.tables.values().map(|table| &table.definition.table)
    }

    /// The next record of a `wanted` kind. Others are skipped without being decoded.
    /// `None` at the durable end.
    pub fn next(&mut self, wanted: impl Fn(RecordKind) -> bool) -> Result<Option<Entry>> {
        self.next_through(Seq::MAX, wanted)
    }

    /// As [`Self::next`], but stops before a frame that starts after sequence number `last`.
    pub fn next_through(
        &mut self,
        last: Seq,
        wanted: impl Fn(RecordKind) -> bool,
    ) -> Result<Option<Entry>> {
        let first_unread = self.after + 1;
        while self.segment.next_seq <= last && self.has_next_frame()? {
            let header = self.segment.peek_header()?;
            let has_unread = header.end_seq() > first_unread;
            // The reader starts within this frame, and the caller wants nothing after that place.
            if has_unread && last < first_unread {
                break;
            }
            let is_wanted = has_unread && wanted(header.kind);
            // Definitions are decoded even if they are not wanted, since later rows need them.
            let defines_tables = header.kind == RecordKind::Tables;
            if !is_wanted && !defines_tables {
                self.segment.skip(&header);
                continue;
            }
            let mut record = self.segment.read_record(&header, &self.state)?;
            self.advance(header.first_seq, &record);
            if let Record::Changes(changes) = &mut record
                && changes.first_seq < first_unread
            {
                *changes = changes.between(first_unread, Seq::MAX);
            }
            if is_wanted {
                return Ok(Some(Entry { seq: header.first_seq.max(first_unread), record }));
            }
        }
        Ok(None)
    }

    /// Takes a record into the state. Of the tables, it looks only at the record's own.
    fn advance(&mut self, seq: Seq, record: &Record) {
        let Record::Tables(tables) = record else { return self.state.advance(seq, record) };
        let ids: BTreeSet<_> = tables.table_ids().collect();
        let earlier = ids.iter().filter_map(|&id| Some((id, self.table(id)?.clone())));
        self.earlier_tables = earlier.collect();
        let of_others = self.checksum.map(|all| all.wrapping_sub(self.state.checksum_of(&ids)));
        self.state.advance(seq, record);
        self.checksum = of_others.map(|others| others.wrapping_add(self.state.checksum_of(&ids)));
    }

    /// Reads the next frame without its rows, if it holds changes that are all unread, ends by
    /// sequence number `last` and decodes to at most `max_bytes`. Otherwise nothing is read.
    pub fn next_metadata(&mut self, last: Seq, max_bytes: usize) -> Result<Option<FrameMetadata>> {
        if self.segment.next_seq > last || !self.has_next_frame()? {
            return Ok(None);
        }
        let header = self.segment.peek_header()?;
        let has_metadata = header.kind == RecordKind::Changes && header.is_format_2;
        let is_in_range = header.first_seq > self.after && header.end_seq() - 1 <= last;
        let is_small_enough = header.decoded_bytes as usize <= max_bytes;
        if !has_metadata || !is_in_range || !is_small_enough {
            return Ok(None);
        }
        let (changes, parts) = self.segment.read_metadata(&header, &self.state)?;
        let rows = StoredRows {
            folder: self.folder.clone(),
            segment: self.segment.info.number,
            offset: self.segment.offset,
            header,
            parts,
        };
        self.segment.skip(&header);
        Ok(Some(FrameMetadata { changes, rows }))
    }

    /// Whether a frame is left before the durable end. Opens the next segment where this one ends.
    fn has_next_frame(&mut self) -> Result<bool> {
        while self.segment.info.number < self.end.segment {
            if !self.segment.is_at_end_of_file()? {
                return Ok(true);
            }
            let mut next = self.segment.open_next(&self.folder)?;
            self.state = next.read_state()?;
            self.segment = next;
        }
        Ok(self.segment.offset < self.end.offset)
    }
}

/// The capture's state at `end`. To find it, this decodes and so verifies that end's segment.
pub(crate) fn state_at(folder: &Folder, end: &End) -> Result<CaptureState> {
    let mut reader = Reader::from_segment(folder, end, end.segment)?;
    while reader.next(|_| true)?.is_some() {}
    Ok(reader.state)
}

/// Opens the last segment that starts at or before sequence number `wanted`, by bisection.
fn find_segment(folder: &Folder, end: &End, wanted: Seq) -> Result<SegmentReader> {
    let mut numbers = folder.segment_numbers()?;
    // What lies before a missing segment leads nowhere, and counts as gone.
    let first = folder.mirror.as_ref().map_or(0, |mirror| mirror.first_after_gaps());
    numbers.retain(|number| (first..end.segment).contains(number));
    numbers.push(end.segment);
    let mut candidates = 0..numbers.len();
    let mut found = None;
    // For the error: where the oldest segment starts that was found to start too late.
    let mut oldest = end.seq + 1;
    while !candidates.is_empty() {
        let middle = candidates.start.midpoint(candidates.end);
        match folder.segment_info(numbers[middle]) {
            Ok(segment) if segment.first_seq > wanted => {
                oldest = segment.first_seq;
                candidates.end = middle;
            }
            Ok(segment) => {
                found = Some(segment);
                candidates.start = middle + 1;
            }
            // Cleanup has deleted it since the listing, and so all before it too.
            Err(error) if error.is_not_found() => {
                found = None;
                candidates.start = middle + 1;
            }
            Err(error) => return Err(error),
        }
    }
    let found = found.ok_or(TrailError::Gone { wanted, oldest })?;
    match SegmentReader::open(folder, found.number) {
        Err(error) if error.is_not_found() => Err(TrailError::Gone { wanted, oldest }),
        opened => opened,
    }
}
