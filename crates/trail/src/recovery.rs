//! Finds where a trail really ends after a crash, and cuts off the rest.

use std::io;

use piste_machine::{DiskFile, OpenMode};

use crate::error::during;
use crate::segment::{self, SegmentReader, sync_directory};
use crate::{CaptureState, End, Result, SegmentInfo, Trail, TrailError};

const REWRITE_BYTES: u64 = 1 << 20;

pub(crate) struct Recovered {
    pub(crate) end: End,
    pub(crate) segment: SegmentInfo,
    pub(crate) state: CaptureState,
}

impl Trail {
    /// The end that the capture's next start will publish.
    pub fn recoverable_end(&self, mut published: End) -> Result<End> {
        match extend(self, &mut published) {
            Ok(()) | Err(TrailError::Damaged { .. }) => Ok(published),
            Err(error) => Err(error),
        }
    }
}

/// Keeps everything before the published end, and the whole transactions that follow it.
pub(crate) fn recover(trail: &Trail, published: End) -> Result<Recovered> {
    // Reading the state verifies the last segment up to the published end.
    trail.state(&published)?;
    let end = trail.recoverable_end(published)?;
    let directory = trail.directory();
    // Newest first, so that a crash in between leaves no hole.
    for number in segment::numbers(trail)?.into_iter().rev() {
        let path = segment::path_of(directory, number);
        if number > end.segment {
            trail.disk().remove(&path).map_err(during("remove", &path))?;
        } else if number >= published.segment {
            let file = trail.disk().open(&path, OpenMode::Write).map_err(during("open", &path))?;
            if number == end.segment {
                file.truncate(end.offset).map_err(during("cut", &path))?;
            }
            let unpublished = if number == published.segment { published.offset } else { 0 };
            write_again(file.as_ref(), unpublished).map_err(during("write", &path))?;
            file.sync().map_err(during("sync", &path))?;
        }
    }
    sync_directory(trail.disk(), directory)?;
    Ok(Recovered { end, segment: trail.open(&end, end.segment)?.info, state: trail.state(&end)? })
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

/// Moves `end` over each whole transaction that follows it. It stops at the first damage,
/// which at the latest is the missing file after the last.
fn extend(trail: &Trail, end: &mut End) -> Result<()> {
    let mut segment: SegmentReader = trail.open(end, end.segment)?;
    loop {
        let mut state = segment.state()?;
        while segment.offset < segment.file_len()? {
            let header = segment.header()?;
            let record = segment.record(&header, &state)?;
            state.advance(header.first_seq, &record);
            let (number, offset) = (segment.info.number, segment.offset);
            if !header.open && (number, offset) > (end.segment, end.offset) {
                *end = End { segment: number, offset, seq: header.end_seq() - 1, ..*end };
            }
        }
        segment = segment.successor(trail)?;
    }
}
