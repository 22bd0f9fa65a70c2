//! Finds where a trail really ends after a crash, and cuts off the rest.

use std::io;

use piste_machine::DiskFile;

use crate::error::io_error;
use crate::folder::Folder;
use crate::frame::Ending;
use crate::segment::SegmentReader;
use crate::{CaptureState, End, Result, SegmentInfo, TrailError, reader};

/// How much [`write_again`] holds in memory at a time.
const REWRITE_BYTES: u64 = 1 << 20;

/// The end of a trail that is ready to be appended to.
pub(crate) struct Tail {
    pub(crate) end: End,
    /// The segment that `end` is in.
    pub(crate) segment: SegmentInfo,
    /// The capture's state at `end`.
    pub(crate) state: CaptureState,
}

/// Keeps everything before the published end, and the whole transactions that follow it.
/// Removes the rest, and makes what it keeps durable.
pub(crate) fn recover(folder: &Folder, published: End) -> Result<Tail> {
    // Reading the state verifies the last segment up to the published end.
    reader::state_at(folder, &published)?;
    let end = recoverable_end(folder, published)?;
    // Newest first, so that a crash in between leaves no hole.
    for number in folder.segment_numbers()?.into_iter().rev() {
        if number > end.segment {
            folder.remove_segment(number)?;
        } else if number >= published.segment {
            keep_segment(folder, number, &published, &end)?;
        }
    }
    folder.sync()?;
    let segment = SegmentReader::open_required(folder, end.trail, end.segment)?.info;
    let state = reader::state_at(folder, &end)?;
    Ok(Tail { end, segment, state })
}

/// Cuts off what a segment holds after `end`, and makes what it holds after `published` durable.
fn keep_segment(folder: &Folder, number: u64, published: &End, end: &End) -> Result<()> {
    let path = folder.segment_path(number);
    let file = folder.open_to_write(&path)?;
    if number == end.segment {
        file.truncate(end.offset).map_err(io_error("cut", &path))?;
    }
    let unpublished_start = if number == published.segment { published.offset } else { 0 };
    write_again(file.as_ref(), unpublished_start).map_err(io_error("write", &path))?;
    file.sync().map_err(io_error("sync", &path))
}

/// Writes the file's own bytes over themselves, from `offset` on.
///
/// After a failed sync, Linux keeps the pages in its cache and marks them clean. They then read
/// back whole, and the next sync succeeds without writing them. This makes them dirty again.
fn write_again(file: &dyn DiskFile, mut offset: u64) -> io::Result<()> {
    let length = file.size()?;
    while offset < length {
        let mut bytes = vec![0; REWRITE_BYTES.min(length - offset) as usize];
        file.read_at(&mut bytes, offset)?;
        file.write_at(&bytes, offset)?;
        offset += bytes.len() as u64;
    }
    Ok(())
}

/// The end of the last whole transaction that can be read, at or after the published end.
pub(crate) fn recoverable_end(folder: &Folder, published: End) -> Result<End> {
    let mut end = published;
    match advance_until_damage(folder, &mut end) {
        Ok(()) | Err(TrailError::Damaged { .. }) => Ok(end),
        Err(error) => Err(error),
    }
}

/// Moves `end` over each whole transaction that follows it. It stops with an error at the first
/// damage, which at the latest is the missing file after the last.
fn advance_until_damage(folder: &Folder, end: &mut End) -> Result<()> {
    let mut segment = SegmentReader::open_required(folder, end.trail, end.segment)?;
    loop {
        let mut state = segment.read_state()?;
        while !segment.is_at_end_of_file()? {
            let header = segment.peek_header()?;
            let record = segment.read_record(&header, &state)?;
            state.advance(header.first_seq, &record);
            let is_beyond_end = (segment.info.number, segment.offset) > end.file_position();
            if is_beyond_end && header.ending == Ending::BetweenTransactions {
                end.segment = segment.info.number;
                end.offset = segment.offset;
                end.seq = header.end_seq() - 1;
            }
        }
        segment = segment.open_next(folder)?;
    }
}
