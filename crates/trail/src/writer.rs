//! Appends records to a trail, starts new segments, and publishes the durable end.

use chrono::TimeDelta;
use piste_machine::DiskFile;
use piste_model::{Changes, Seq};
use uuid::Uuid;

use crate::encoder::FrameEncoder;
use crate::end::EndWriter;
use crate::error::io_error;
use crate::folder::Folder;
use crate::frame::Ending;
use crate::recovery::{Tail, recover};
use crate::segment::SegmentReader;
use crate::{CaptureState, End, Record, Result, SegmentInfo, Tables, Trail, TrailError};

/// Changes are cut into frames of about this size, decoded: small enough to stay in cache.
const FRAME_BYTES: usize = 1 << 20;
/// A quiet trail still gets new segments, so that cleanup has something to delete.
const MAX_SEGMENT_AGE: TimeDelta = TimeDelta::hours(1);

/// Appends to a trail. After any error, drop it and open the trail again.
pub struct Writer {
    folder: Folder,
    /// The segment that is being written, and its file.
    segment: SegmentInfo,
    file: Box<dyn DiskFile>,
    /// The size from which on a segment is closed.
    max_segment_bytes: u64,
    encoder: FrameEncoder,
    /// The capture's state at `written`.
    state: CaptureState,
    /// The end of the last frame written, and whether that is within a transaction.
    written: End,
    ending: Ending,
    /// The end of the last whole transaction written, which the next sync will publish.
    publishable: End,
    /// The durable end.
    published: End,
    end_file: EndWriter,
    /// As [`Self::last_needed_seq`].
    last_needed_seq: Seq,
}

impl Writer {
    /// Opens the trail after recovering it, or starts a new one. The caller holds the capture's
    /// lock.
    pub fn open(trail: &Trail, segment_bytes: u64) -> Result<Self> {
        let folder = &trail.folder;
        folder.create()?;
        let mut encoder = FrameEncoder::new().map_err(io_error("write", &folder.path))?;
        let Tail { end, segment, state } = match End::read(folder)? {
            Some(published) => recover(folder, published)?,
            None => start_trail(folder, folder.machine.new_id(), 0, &mut encoder)?,
        };
        Ok(Self {
            folder: folder.clone(),
            file: folder.open_to_write(&segment.path)?,
            segment,
            max_segment_bytes: segment_bytes,
            encoder,
            state,
            written: end,
            ending: Ending::BetweenTransactions,
            publishable: end,
            published: end,
            end_file: EndWriter::create(folder, &end)?,
            last_needed_seq: end.seq,
        })
    }

    /// Starts a trail in place of a lost one. It has that one's identity, and its sequence numbers
    /// go on after `last`.
    pub fn replace(trail: &Trail, id: Uuid, last: Seq) -> Result<()> {
        let folder = &trail.folder;
        folder.create()?;
        let mut encoder = FrameEncoder::new().map_err(io_error("write", &folder.path))?;
        let tail = start_trail(folder, id, last, &mut encoder)?;
        EndWriter::create(folder, &tail.end)?;
        Ok(())
    }

    /// Whether the last record that was appended leaves a transaction unfinished.
    pub fn is_open(&self) -> bool {
        self.ending == Ending::WithinTransaction
    }

    pub fn trail_id(&self) -> Uuid {
        self.written.trail
    }

    /// No later record says more than how far an idle source has been read.
    pub fn last_needed_seq(&self) -> Seq {
        self.last_needed_seq
    }

    /// The state after all that was appended, synced or not.
    pub fn state(&self) -> &CaptureState {
        &self.state
    }

    /// Appends a record, giving it the next sequence numbers. Readers see it after [`Self::sync`].
    /// Only changes and progress may follow an unfinished transaction.
    pub fn append(&mut self, record: Record) -> Result<()> {
        if let Record::Changes(changes) = &record {
            return self.append_changes(changes);
        }
        if self.is_open() && !matches!(record, Record::Progress(_)) {
            return Err(TrailError::UnfinishedTransaction);
        }
        self.write_frame(&record, 1, Ending::BetweenTransactions)
    }

    /// Appends DDL that is part of a transaction, which later changes or progress will finish.
    pub fn append_within(&mut self, tables: Tables) -> Result<()> {
        self.write_frame(&Record::Tables(tables), 1, Ending::WithinTransaction)
    }

    /// Cuts changes into frames and writes them. A frame ends with a transaction, unless that alone
    /// is more than a frame holds.
    fn append_changes(&mut self, changes: &Changes) -> Result<()> {
        let changes_per_frame = changes.count_within(FRAME_BYTES);
        let mut transaction_ends: Vec<Seq> = changes.spans().map(|(span, _)| span.end).collect();
        if changes.open {
            transaction_ends.pop();
        }
        let end_seq = changes.end_seq();
        let mut from = changes.first_seq;
        while from < end_seq {
            let limit = end_seq.min(from + changes_per_frame);
            let fitting = transaction_ends.partition_point(|&end| end <= limit);
            let to = match transaction_ends[..fitting].last() {
                Some(&end) if end > from => end,
                _ => limit,
            };
            let part = changes.between(from, to);
            let ending =
                if part.open { Ending::WithinTransaction } else { Ending::BetweenTransactions };
            self.write_frame(&Record::Changes(part), (to - from) as u32, ending)?;
            from = to;
        }
        Ok(())
    }

    fn write_frame(&mut self, record: &Record, seq_count: u32, ending: Ending) -> Result<()> {
        if self.needs_new_segment() {
            self.start_next_segment()?;
        }
        let first_seq = self.written.seq + 1;
        let frame = self.encoder.record_frame(record, first_seq, seq_count, ending)?;
        let offset = self.written.offset;
        self.file.write_at(&frame, offset).map_err(io_error("write", &self.segment.path))?;
        self.state.advance(first_seq, record);
        self.written.offset += frame.len() as u64;
        self.written.seq += u64::from(seq_count);
        if !matches!(record, Record::Progress(_)) {
            self.last_needed_seq = self.written.seq;
        }
        self.ending = ending;
        if ending == Ending::BetweenTransactions {
            self.publishable = self.written;
        }
        Ok(())
    }

    fn needs_new_segment(&self) -> bool {
        let is_full = self.written.offset >= self.max_segment_bytes;
        let is_old = self.folder.machine.now() - self.segment.created >= MAX_SEGMENT_AGE;
        let has_records = self.written.seq >= self.segment.first_seq;
        (is_full || is_old) && has_records
    }

    /// Goes on in a new segment, if this one is still being written and no transaction is open.
    pub fn close_segment(&mut self, number: u64) -> Result<()> {
        if self.segment.number == number && !self.is_open() {
            self.start_next_segment()?;
            self.publishable = self.written;
        }
        Ok(())
    }

    /// Syncs the segment that is being written, and goes on in a new one.
    fn start_next_segment(&mut self) -> Result<()> {
        self.sync_segment()?;
        let (segment, end) = create_segment(
            &self.folder,
            &self.written,
            &self.state,
            self.ending,
            &mut self.encoder,
        )?;
        self.file = self.folder.open_to_write(&segment.path)?;
        self.segment = segment;
        self.written = end;
        Ok(())
    }

    /// Makes every whole transaction durable, then visible to readers. Returns the durable end.
    pub fn sync(&mut self) -> Result<End> {
        if self.publishable != self.published {
            self.sync_segment()?;
            self.end_file.publish(&self.publishable)?;
            self.published = self.publishable;
        }
        Ok(self.published)
    }

    fn sync_segment(&self) -> Result<()> {
        self.file.sync().map_err(io_error("sync", &self.segment.path))
    }
}

/// Creates the first segment of a trail that has no `end` file. Its numbers go on after `last`.
fn start_trail(folder: &Folder, id: Uuid, last: Seq, encoder: &mut FrameEncoder) -> Result<Tail> {
    refuse_existing_records(folder)?;
    folder.sync_parents()?;
    let state = CaptureState::default();
    let before_first = End { trail: id, segment: 0, offset: 0, seq: last };
    let (segment, end) =
        create_segment(folder, &before_first, &state, Ending::BetweenTransactions, encoder)?;
    Ok(Tail { end, segment, state })
}

/// Fails if a folder without an `end` file holds records, since that file was then lost.
/// A first start that died before it wrote the file leaves one segment with no record.
fn refuse_existing_records(folder: &Folder) -> Result<()> {
    let Some(&newest) = folder.segment_numbers()?.last() else { return Ok(()) };
    let mut segment = SegmentReader::open(folder, newest)?;
    segment.read_state()?;
    if newest > 1 || !segment.is_at_end_of_file()? {
        return Err(TrailError::missing_file(&folder.end_path()));
    }
    Ok(())
}

/// Creates the segment that follows the one ending at `previous`, with its header and its frame of
/// `state`. Returns it, and the place after that frame.
fn create_segment(
    folder: &Folder,
    previous: &End,
    state: &CaptureState,
    ending: Ending,
    encoder: &mut FrameEncoder,
) -> Result<(SegmentInfo, End)> {
    let number = previous.segment + 1;
    let info = SegmentInfo {
        path: folder.segment_path(number),
        trail: previous.trail,
        number,
        first_seq: previous.seq + 1,
        created: folder.machine.now(),
    };
    let mut bytes = info.encode();
    bytes.extend(encoder.state_frame(state, info.first_seq, ending)?);
    folder.create_file_atomically(&info.path, &bytes)?;
    let end = End { segment: number, offset: bytes.len() as u64, ..*previous };
    Ok((info, end))
}
