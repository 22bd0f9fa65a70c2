use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use piste_machine::{Disk, Machine, RealMachine};
use piste_model::{Seq, SourcePoint, TableDef, TableId};

use crate::frame::RecordKind;
use crate::segment::{self, SegmentReader};
use crate::{
    CaptureState, End, FrameMetadata, Record, Result, SegmentInfo, StoredRows, TrailError,
};

/// The folder of one capture's trail.
#[derive(Clone, Debug)]
pub struct Trail {
    pub(crate) directory: PathBuf,
    pub(crate) machine: Arc<dyn Machine>,
}

impl Trail {
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self::on(Arc::new(RealMachine), directory)
    }

    pub fn on(machine: Arc<dyn Machine>, directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), machine }
    }

    pub(crate) fn disk(&self) -> &dyn Disk {
        self.machine.disk()
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// `None` until the capture has run.
    pub fn end(&self) -> Result<Option<End>> {
        End::read(self)
    }

    /// The segments through the durable end, oldest first.
    pub fn segments(&self, end: &End) -> Result<Vec<SegmentInfo>> {
        let mut segments = Vec::new();
        for number in segment::numbers(self)? {
            match (number <= end.segment).then(|| SegmentReader::open(self, number)) {
                // Cleanup may have taken it since the listing.
                Some(Err(error)) if error.is_not_found() => {}
                opened => segments.extend(opened.transpose()?.map(|reader| reader.info)),
            }
        }
        Ok(segments)
    }

    /// The capture's state at the durable end.
    pub fn state(&self, end: &End) -> Result<CaptureState> {
        let mut reader = Reader::new(self, end, self.open(end, end.segment)?, 0)?;
        while reader.next(|_| true)?.is_some() {}
        Ok(reader.state)
    }

    /// How far the source had been read at sequence number `seq`.
    pub fn point_at(&self, end: &End, seq: Seq) -> Result<Option<SourcePoint>> {
        let number = self.read_after(end, seq)?.segment.info.number;
        let mut reader = Reader::new(self, end, self.open(end, number)?, 0)?;
        let mut point = reader.state.point.clone();
        while let Some(entry) = reader.next_through(seq, |kind| kind != RecordKind::LoadRows)? {
            point = match entry.record {
                Record::Changes(changes) => {
                    changes.between(0, seq + 1).last_commit().cloned().or(point)
                }
                _ => reader.state.point.clone(),
            };
        }
        Ok(point)
    }

    /// A reader of all that is left of the trail.
    pub fn read_all(&self, end: &End) -> Result<Reader> {
        let oldest = segment::numbers(self)?.first().copied().unwrap_or(end.segment);
        Reader::new(self, end, self.open(end, oldest.min(end.segment))?, 0)
    }

    /// A reader of all that follows sequence number `after`.
    pub fn read_after(&self, end: &End, after: Seq) -> Result<Reader> {
        let mut numbers = segment::numbers(self)?;
        numbers.retain(|&number| number < end.segment);
        numbers.push(end.segment);
        // Bisects for the last segment that starts in time. One that cleanup took is too old.
        let (mut low, mut high) = (0, numbers.len());
        let (mut found, mut oldest) = (None, end.seq + 1);
        while low < high {
            let middle = low.midpoint(high);
            match SegmentReader::open(self, numbers[middle]) {
                Ok(segment) if segment.next_seq > after + 1 => {
                    (high, oldest) = (middle, segment.next_seq);
                }
                Ok(segment) => (low, found) = (middle + 1, Some(segment)),
                Err(error) if error.is_not_found() => (low, found) = (middle + 1, None),
                Err(error) => return Err(error),
            }
        }
        let segment = found.ok_or(TrailError::Gone { wanted: after + 1, oldest })?;
        segment.check_trail(end.trail)?;
        let mut reader = Reader::new(self, end, segment, after)?;
        // The definitions must be those at `after`, even before the first record is asked for.
        reader.next_through(after, |_| false)?;
        Ok(reader)
    }

    pub(crate) fn open(&self, end: &End, number: u64) -> Result<SegmentReader> {
        let segment = match SegmentReader::open(self, number) {
            Err(error) if error.is_not_found() => {
                let path = segment::path_of(&self.directory, number);
                return Err(TrailError::damaged(&path, 0, "the file is missing"));
            }
            other => other?,
        };
        segment.check_trail(end.trail)?;
        Ok(segment)
    }
}

/// A record and its first sequence number.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub seq: Seq,
    pub record: Record,
}

/// Reads records in order, up to the durable end that it was last told of.
pub struct Reader {
    trail: Trail,
    end: End,
    segment: SegmentReader,
    /// Its definitions are always current; the rest only if no record was skipped.
    state: CaptureState,
    /// The definitions before the last record that changed any.
    earlier: BTreeMap<TableId, Arc<TableDef>>,
    after: Seq,
}

impl Reader {
    fn new(trail: &Trail, end: &End, mut segment: SegmentReader, after: Seq) -> Result<Self> {
        let state = segment.state()?;
        Ok(Self {
            trail: trail.clone(),
            end: *end,
            segment,
            state,
            earlier: BTreeMap::new(),
            after,
        })
    }

    /// Looks for a newer durable end.
    pub fn refresh(&mut self) -> Result<End> {
        match self.trail.end()? {
            Some(end) if end.trail == self.end.trail => {
                self.end = if end.seq >= self.end.seq { end } else { self.end };
                Ok(self.end)
            }
            _ => Err(TrailError::damaged(&self.trail.directory, 0, "it was removed or replaced")),
        }
    }

    /// Everything through this number has been returned or skipped.
    pub fn seq(&self) -> Seq {
        self.after.max(self.segment.next_seq.saturating_sub(1))
    }

    /// Its definitions are those at the reader's place.
    pub fn state(&self) -> &CaptureState {
        &self.state
    }

    pub fn table(&self, id: TableId) -> Option<&Arc<TableDef>> {
        self.state.tables.get(&id).map(|table| &table.definition.table)
    }

    /// A table as it was before the last [`Record::Tables`].
    pub fn earlier(&self, id: TableId) -> Option<&Arc<TableDef>> {
        self.earlier.get(&id)
    }

    pub fn tables(&self) -> impl Iterator<Item = &Arc<TableDef>> {
        self.state.tables.values().map(|table| &table.definition.table)
    }

    /// The next record of a `wanted` kind. Others are passed without being decoded.
    pub fn next(&mut self, wanted: impl Fn(RecordKind) -> bool) -> Result<Option<Entry>> {
        self.next_through(Seq::MAX, wanted)
    }

    /// As [`Self::next`], but stops before a frame that starts after `last`.
    pub fn next_through(
        &mut self,
        last: Seq,
        wanted: impl Fn(RecordKind) -> bool,
    ) -> Result<Option<Entry>> {
        while self.segment.next_seq <= last && self.reach_next_frame()? {
            let header = self.segment.header()?;
            let unread = header.end_seq() > self.after + 1;
            if unread && last <= self.after {
                break;
            }
            let wanted = unread && wanted(header.kind);
            if header.kind == RecordKind::Tables {
                self.earlier = self.tables().map(|table| (table.id, table.clone())).collect();
            } else if !wanted {
                self.segment.skip(&header);
                continue;
            }
            let mut record = self.segment.record(&header, &self.state)?;
            self.state.advance(header.first_seq, &record);
            if let Record::Changes(changes) = &mut record
                && changes.first_seq <= self.after
            {
                *changes = changes.between(self.after + 1, Seq::MAX);
            }
            if wanted {
                return Ok(Some(Entry { seq: header.first_seq.max(self.after + 1), record }));
            }
        }
        Ok(None)
    }

    /// The next frame without its rows, if it holds changes that are all unread, ends by `last`
    /// and decodes to at most `bytes`. Otherwise nothing is read.
    pub fn next_metadata(&mut self, last: Seq, bytes: usize) -> Result<Option<FrameMetadata>> {
        if self.segment.next_seq > last || !self.reach_next_frame()? {
            return Ok(None);
        }
        let header = self.segment.header()?;
        let whole = header.first_seq > self.after && header.end_seq() - 1 <= last;
        if !(header.kind == RecordKind::Changes
            && header.planes
            && whole
            && header.decoded_bytes as usize <= bytes)
        {
            return Ok(None);
        }
        let (changes, parts) = self.segment.outline(&header, &self.state)?;
        let rows = StoredRows {
            trail: self.trail.clone(),
            segment: self.segment.info.number,
            offset: self.segment.offset,
            header,
            parts,
        };
        self.segment.skip(&header);
        Ok(Some(FrameMetadata { changes, rows }))
    }

    /// Moves on to the next segment where this one ends. False at the durable end.
    fn reach_next_frame(&mut self) -> Result<bool> {
        while self.segment.info.number < self.end.segment {
            if self.segment.offset < self.segment.file_len()? {
                return Ok(true);
            }
            let mut next = self.segment.successor(&self.trail)?;
            self.state = next.state()?;
            self.segment = next;
        }
        Ok(self.segment.offset < self.end.offset)
    }
}
