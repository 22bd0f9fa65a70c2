use chrono::TimeDelta;
use piste_machine::{DiskFile, OpenMode};
use piste_model::{Changes, Seq};
use uuid::Uuid;

use crate::end::EndWriter;
use crate::error::during;
use crate::frame::{Header, MAX_FRAME_BYTES, RecordKind};
use crate::recovery::{Recovered, recover};
use crate::segment::{self, create_atomically, sync_directory};
use crate::{CaptureState, End, Record, Result, SegmentInfo, Tables, Trail, TrailError, payload};

/// Changes are cut into frames of about this size, decoded: small enough to stay in cache.
const FRAME_BYTES: usize = 1 << 20;
/// A quiet trail still gets new segments, so that cleanup has something to delete.
const SEGMENT_AGE: TimeDelta = TimeDelta::hours(1);
const ZSTD_LEVEL: i32 = 1;

/// Appends to a trail. After any error, drop it and open the trail again.
pub struct Writer {
    trail: Trail,
    segment: SegmentInfo,
    file: Box<dyn DiskFile>,
    segment_bytes: u64,
    encoder: FrameEncoder,
    state: CaptureState,
    /// After the last frame written.
    tip: End,
    /// A transaction is unfinished at the tip.
    open: bool,
    /// After the last whole transaction written.
    boundary: End,
    published: End,
    end_file: EndWriter,
}

impl Writer {
    /// Opens the trail after recovering it, or starts a new one. The caller holds the lock.
    pub fn open(trail: &Trail, segment_bytes: u64) -> Result<Self> {
        let directory = trail.directory();
        trail.disk().create_directory(directory).map_err(during("create", directory))?;
        let mut encoder = FrameEncoder::new().map_err(during("write", directory))?;
        let Recovered { end, segment, state } = match trail.end()? {
            Some(published) => recover(trail, published)?,
            None => start(trail, trail.machine.new_id(), 0, &mut encoder)?,
        };
        Ok(Self {
            trail: trail.clone(),
            file: open_to_write(trail, &segment)?,
            segment,
            segment_bytes,
            encoder,
            state,
            tip: end,
            open: false,
            boundary: end,
            published: end,
            end_file: EndWriter::create(trail, &end)?,
        })
    }

    /// Starts a trail in place of a lost one, with its identity and numbers after `last`.
    pub fn replace(trail: &Trail, id: Uuid, last: Seq) -> Result<()> {
        let directory = trail.directory();
        trail.disk().create_directory(directory).map_err(during("create", directory))?;
        let mut encoder = FrameEncoder::new().map_err(during("write", directory))?;
        EndWriter::create(trail, &start(trail, id, last, &mut encoder)?.end).map(drop)
    }

    /// A transaction is unfinished.
    pub fn is_open(&self) -> bool {
        self.open
    }

    /// Appends DDL that is part of a transaction, which later changes or progress will finish.
    pub fn append_within(&mut self, tables: Tables) -> Result<()> {
        self.write_frame(&Record::Tables(tables), 1, true)
    }

    pub fn trail_id(&self) -> Uuid {
        self.tip.trail
    }

    /// The state after all that was appended, synced or not.
    pub fn state(&self) -> &CaptureState {
        &self.state
    }

    /// Appends a record, giving it the next sequence numbers. Readers see it after [`Self::sync`].
    /// Only changes and progress may follow an unfinished transaction.
    pub fn append(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Changes(changes) => self.append_changes(&changes),
            Record::Progress(_) => self.write_frame(&record, 1, false),
            _ if self.open => Err(TrailError::Unwritable("a transaction is unfinished".into())),
            record => self.write_frame(&record, 1, false),
        }
    }

    /// Cuts at the ends of transactions, and within one only if it alone fills a frame.
    fn append_changes(&mut self, changes: &Changes) -> Result<()> {
        let per_frame = changes.count_within(FRAME_BYTES);
        let mut ends: Vec<Seq> = changes.spans().map(|(span, _)| span.end).collect();
        ends.truncate(ends.len().saturating_sub(changes.open.into()));
        let (mut from, end) = (changes.first_seq, changes.end_seq());
        while from < end {
            let limit = end.min(from + per_frame);
            let fitting = &ends[..ends.partition_point(|&end| end <= limit)];
            let to = fitting.last().copied().filter(|&end| end > from).unwrap_or(limit);
            let frame = changes.between(from, to);
            let open = frame.open;
            self.write_frame(&Record::Changes(frame), (to - from) as u32, open)?;
            from = to;
        }
        Ok(())
    }

    fn write_frame(&mut self, record: &Record, count: u32, open: bool) -> Result<()> {
        let first_seq = self.tip.seq + 1;
        let due = self.tip.offset >= self.segment_bytes
            || self.trail.machine.now() - self.segment.created >= SEGMENT_AGE;
        if due && first_seq > self.segment.first_seq {
            self.roll()?;
        }
        let frame =
            self.encoder.frame(first_seq, count, open, |out| payload::encode(record, out))?;
        self.file.write_at(&frame, self.tip.offset).map_err(during("write", &self.segment.path))?;
        self.state.advance(first_seq, record);
        self.tip.offset += frame.len() as u64;
        self.tip.seq += u64::from(count);
        self.open = open;
        if !open {
            self.boundary = self.tip;
        }
        Ok(())
    }

    fn roll(&mut self) -> Result<()> {
        self.file.sync().map_err(during("sync", &self.segment.path))?;
        let next = End { segment: self.tip.segment + 1, ..self.tip };
        (self.segment, self.tip) =
            create_segment(&self.trail, next, &self.state, self.open, &mut self.encoder)?;
        self.file = open_to_write(&self.trail, &self.segment)?;
        Ok(())
    }

    /// Makes every whole transaction durable, then visible to readers.
    pub fn sync(&mut self) -> Result<End> {
        if self.boundary != self.published {
            self.file.sync().map_err(during("sync", &self.segment.path))?;
            self.end_file.publish(&self.boundary)?;
            self.published = self.boundary;
        }
        Ok(self.published)
    }
}

fn start(trail: &Trail, id: Uuid, last: Seq, encoder: &mut FrameEncoder) -> Result<Recovered> {
    let directory = trail.directory();
    // A first start that died before it wrote the end file leaves one segment with no record.
    if let Some(&newest) = segment::numbers(trail)?.last() {
        let mut segment = segment::SegmentReader::open(trail, newest)?;
        segment.state()?;
        if newest > 1 || segment.offset < segment.file_len()? {
            return Err(TrailError::damaged(&directory.join("end"), 0, "the file is missing"));
        }
    }
    for ancestor in
        directory.ancestors().skip(1).take(3).filter(|path| !path.as_os_str().is_empty())
    {
        sync_directory(trail.disk(), ancestor)?;
    }
    let state = CaptureState::default();
    let empty = End { trail: id, segment: 1, offset: 0, seq: last };
    let (segment, end) = create_segment(trail, empty, &state, false, encoder)?;
    Ok(Recovered { end, segment, state })
}

fn create_segment(
    trail: &Trail,
    at: End,
    state: &CaptureState,
    open: bool,
    encoder: &mut FrameEncoder,
) -> Result<(SegmentInfo, End)> {
    let info = SegmentInfo {
        path: segment::path_of(trail.directory(), at.segment),
        trail: at.trail,
        number: at.segment,
        first_seq: at.seq + 1,
        created: trail.machine.now(),
    };
    let mut bytes = info.encode();
    let encode_state = |out: &mut _| payload::encode_state(state, out).map(|()| RecordKind::State);
    bytes.extend(encoder.frame(info.first_seq, 0, open, encode_state)?);
    create_atomically(trail.disk(), &info.path, &bytes)?;
    Ok((info, End { offset: bytes.len() as u64, ..at }))
}

fn open_to_write(trail: &Trail, segment: &SegmentInfo) -> Result<Box<dyn DiskFile>> {
    trail.disk().open(&segment.path, OpenMode::Write).map_err(during("open", &segment.path))
}

struct FrameEncoder {
    compressor: zstd::bulk::Compressor<'static>,
    payload: Vec<u8>,
}

impl FrameEncoder {
    fn new() -> std::io::Result<Self> {
        Ok(Self { compressor: zstd::bulk::Compressor::new(ZSTD_LEVEL)?, payload: Vec::new() })
    }

    fn frame(
        &mut self,
        first_seq: Seq,
        count: u32,
        open: bool,
        encode: impl FnOnce(&mut Vec<u8>) -> Result<RecordKind, Box<dyn std::error::Error>>,
    ) -> Result<Vec<u8>> {
        let unwritable = |problem: &dyn ToString| TrailError::Unwritable(problem.to_string());
        self.payload.clear();
        let kind = encode(&mut self.payload).map_err(|problem| unwritable(&problem))?;
        if self.payload.len() > MAX_FRAME_BYTES {
            return Err(unwritable(&"a row is larger than 1 GiB"));
        }
        // Compressed apart, so that the JSON can be read without the rows.
        let (json, rows) = payload::halves(&self.payload);
        let mut stored = Vec::new();
        for half in [json, rows].into_iter().filter(|half| !half.is_empty()) {
            stored.extend(self.compressor.compress(half).map_err(|e| unwritable(&e))?);
        }
        let header = Header {
            kind,
            open,
            planes: true,
            first_seq,
            count,
            stored_bytes: stored.len() as u32,
            decoded_bytes: self.payload.len() as u32,
            payload_crc: crc32fast::hash(&stored),
        };
        Ok([header.encode(), stored].concat())
    }
}
