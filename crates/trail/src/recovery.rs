//! Finds where a trail really ends after a crash, and cuts off the rest.

use std::fs::OpenOptions;

use crate::error::during;
use crate::segment::{self, SegmentReader, sync_directory};
use crate::{CaptureState, End, Result, SegmentInfo, Trail, TrailError};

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
    for number in segment::numbers(directory)?.into_iter().rev() {
        let path = segment::path_of(directory, number);
        if number > end.segment {
            std::fs::remove_file(&path).map_err(during("remove", &path))?;
        } else if number == end.segment {
            let file = OpenOptions::new().write(true).open(&path).map_err(during("open", &path))?;
            // What a killed process wrote may still be only in memory.
            file.set_len(end.offset)
                .and_then(|()| file.sync_all())
                .map_err(during("cut", &path))?;
        }
    }
    sync_directory(directory)?;
    Ok(Recovered { end, segment: trail.open(&end, end.segment)?.info, state: trail.state(&end)? })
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
        segment = segment.successor(trail.directory())?;
    }
}
