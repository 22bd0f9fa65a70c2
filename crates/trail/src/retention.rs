//! Cleanup: deletes the segments that nobody needs any more.

use chrono::{DateTime, Utc};
use piste_model::Seq;

use crate::folder::Folder;
use crate::segment::SegmentReader;
use crate::{End, Result};

/// As [`crate::Trail::delete_through`].
pub(crate) fn delete_through(
    folder: &Folder,
    through: Seq,
    closed_before: DateTime<Utc>,
) -> Result<usize> {
    let Some(end) = End::read(folder)? else { return Ok(0) };
    let numbers = folder.segment_numbers()?;
    let mut deleted = 0;
    for (&number, &next_number) in numbers.iter().zip(numbers.iter().skip(1)) {
        if next_number > end.segment {
            break;
        }
        // A segment ends where the next starts, and was closed when the next was created.
        let next = SegmentReader::open(folder, next_number)?.info;
        let is_needed = next.first_seq > through + 1;
        let is_recent = next.created > closed_before;
        if is_needed || is_recent {
            break;
        }
        folder.remove_segment(number)?;
        deleted += 1;
    }
    Ok(deleted)
}
