//! The handle on a trail, from which it is read, inspected and cleaned up.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use piste_machine::{Machine, RealMachine};
use piste_model::{CommitClock, Seq, SourcePoint};

use crate::folder::Folder;
use crate::{
    CaptureState, End, Mirror, Reader, Record, RecordKind, Result, SegmentInfo, reader, recovery,
    retention,
};

/// One capture's trail. It holds no file open, and the trail need not exist yet.
///
/// A method that takes an [`End`] looks no further than that, so that several calls see the same
/// trail while the capture goes on writing.
#[derive(Clone, Debug)]
pub struct Trail {
    pub(crate) folder: Folder,
}

impl Trail {
    /// The trail in this directory of the real disk.
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self::on(Arc::new(RealMachine), directory)
    }

    /// The trail in this directory of a machine, which may be a simulated one.
    pub fn on(machine: Arc<dyn Machine>, directory: impl Into<PathBuf>) -> Self {
        Self { folder: Folder { path: directory.into(), machine, mirror: None } }
    }

    /// The trail that a mirror gives. `location` is where that is kept.
    pub fn mirrored(mirror: Arc<dyn Mirror>, location: &str) -> Self {
        let machine = Arc::new(RealMachine);
        Self { folder: Folder { path: location.into(), machine, mirror: Some(mirror) } }
    }

    /// `None` if it is read from its folder.
    pub fn mirror(&self) -> Option<&dyn Mirror> {
        self.folder.mirror.as_deref()
    }

    pub fn directory(&self) -> &Path {
        &self.folder.path
    }

    /// The durable end. `None` until the capture has run.
    pub fn end(&self) -> Result<Option<End>> {
        End::read(&self.folder)
    }

    /// The end that the capture's next start will publish: it also keeps the whole transactions
    /// that follow the `published` end.
    pub fn recoverable_end(&self, published: End) -> Result<End> {
        recovery::recoverable_end(&self.folder, published)
    }

    /// The segments through the durable end, oldest first.
    pub fn segments(&self, end: &End) -> Result<Vec<SegmentInfo>> {
        let mut segments = Vec::new();
        for number in self.folder.segment_numbers()? {
            if number > end.segment {
                break;
            }
            match self.folder.segment_info(number) {
                Ok(segment) => segments.push(segment),
                // Cleanup may have deleted it since the listing.
                Err(error) if error.is_not_found() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(segments)
    }

    /// The capture's state at the durable end. This decodes all of the last segment.
    pub fn state(&self, end: &End) -> Result<CaptureState> {
        reader::state_at(&self.folder, end)
    }

    /// How far the source had been read at sequence number `seq`.
    pub fn point_at(&self, end: &End, seq: Seq) -> Result<Option<SourcePoint>> {
        let segment = self.read_after(end, seq)?.segment_number();
        let mut reader = Reader::from_segment(&self.folder, end, segment)?;
        let mut point = reader.state().point.clone();
        while let Some(entry) = reader.next_through(seq, |kind| kind != RecordKind::LoadRows)? {
            if let Record::Changes(changes) = entry.record {
                // The frame may go on past `seq`, and the reader's state with it.
                if let Some(commit) = changes.between(0, seq + 1).last_commit() {
                    point = Some(commit.clone());
                }
            } else {
                point = reader.state().point.clone();
            }
        }
        Ok(point)
    }

    /// The clock as the records through sequence number `seq` have left it.
    pub fn clock_at(&self, end: &End, seq: Seq) -> Result<CommitClock> {
        let segment = self.read_after(end, seq)?.segment_number();
        let mut reader = Reader::from_segment(&self.folder, end, segment)?;
        let mut clock = reader.state().clock.clone();
        while let Some(entry) = reader.next_through(seq, |kind| kind != RecordKind::LoadRows)? {
            match entry.record {
                // The frame may go on past `seq`.
                Record::Changes(changes) => {
                    Record::Changes(changes.between(0, seq + 1)).advance_clock(&mut clock);
                }
                record => record.advance_clock(&mut clock),
            }
        }
        Ok(clock)
    }

    /// A reader of all that is left of the trail.
    pub fn read_all(&self, end: &End) -> Result<Reader> {
        let numbers = self.folder.segment_numbers()?;
        let oldest = numbers.first().map_or(end.segment, |&first| first.min(end.segment));
        Reader::from_segment(&self.folder, end, oldest)
    }

    /// A reader of all that follows sequence number `after`.
    pub fn read_after(&self, end: &End, after: Seq) -> Result<Reader> {
        Reader::after(&self.folder, end, after)
    }

    /// Deletes, oldest first, the segments that hold nothing after sequence number `through`
    /// and were closed before `closed_before`. The durable end's segment always stays.
    /// Returns how many it has deleted.
    pub fn delete_through(&self, through: Seq, closed_before: DateTime<Utc>) -> Result<usize> {
        retention::delete_through(&self.folder, through, closed_before)
    }
}
