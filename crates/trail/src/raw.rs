//! Gives and takes a trail's files as bytes, for a copy of it that is kept elsewhere.

use std::ops::Range;

use crate::end::EndWriter;
use crate::error::io_error;
use crate::frame::Ending;
use crate::segment::{SegmentReader, read_at};
use crate::{End, Result, SegmentInfo, Trail};

impl Trail {
    /// What a segment's header says.
    pub fn segment(&self, number: u64) -> Result<SegmentInfo> {
        self.folder.segment_info(number)
    }

    /// The size of a segment's file. `None` if there is no such file.
    pub fn segment_size(&self, number: u64) -> Result<Option<u64>> {
        if let Some(mirror) = &self.folder.mirror {
            return Ok(mirror.describe(number).map(|(_, bytes)| bytes));
        }
        match self.folder.open_segment(number) {
            Ok(file) => {
                file.size().map(Some).map_err(io_error("read", &self.folder.segment_path(number)))
            }
            Err(error) if error.is_not_found() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// A part of a segment's file. It must lie before the durable end, where no byte changes.
    pub fn segment_bytes(&self, number: u64, range: Range<u64>) -> Result<Vec<u8>> {
        let file = self.folder.open_segment(number)?;
        let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
        read_at(file.as_ref(), &self.folder.segment_path(number), range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// The first place between two transactions from the start of this segment on, and at the
    /// latest `end`.
    pub fn first_end_from(&self, number: u64, end: &End) -> Result<End> {
        for number in number..end.segment {
            let mut segment = SegmentReader::open_required(&self.folder, end.trail, number)?;
            while !segment.is_at_end_of_file()? {
                let header = segment.peek_header()?;
                segment.skip(&header);
                if header.ending == Ending::BetweenTransactions {
                    let seq = segment.next_seq - 1;
                    return Ok(End { segment: number, offset: segment.offset, seq, ..*end });
                }
            }
        }
        Ok(*end)
    }

    /// Replaces all that the folder holds with one segment, which ends at `end`.
    pub fn restore(&self, end: &End, segment: &[u8]) -> Result<()> {
        let folder = &self.folder;
        folder.create()?;
        folder.sync_parents()?;
        // Without this file the folder has no trail, so a crash leaves no mix of two.
        let end_path = folder.end_path();
        match folder.disk().remove(&end_path).map_err(io_error("remove", &end_path)) {
            Err(error) if !error.is_not_found() => return Err(error),
            _ => folder.sync()?,
        }
        for number in folder.segment_numbers()? {
            folder.remove_segment(number)?;
        }
        folder.create_file_atomically(&folder.segment_path(end.segment), segment)?;
        EndWriter::create(folder, end).map(drop)
    }

    /// Deletes the segments before this one.
    pub fn delete_before(&self, number: u64) -> Result<()> {
        let numbers = self.folder.segment_numbers()?;
        numbers
            .into_iter()
            .filter(|&old| old < number)
            .try_for_each(|old| self.folder.remove_segment(old))
    }
}
