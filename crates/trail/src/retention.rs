use chrono::{DateTime, Utc};
use piste_model::Seq;

use crate::error::during;
use crate::segment::{self, SegmentReader};
use crate::{Result, Trail};

impl Trail {
    /// Deletes, oldest first, the segments that hold nothing after sequence number `through`
    /// and were closed before `closed_before`. The durable end's segment always stays.
    pub fn delete_through(&self, through: Seq, closed_before: DateTime<Utc>) -> Result<usize> {
        let Some(end) = self.end()? else { return Ok(0) };
        let mut deleted = 0;
        for pair in segment::numbers(self)?.windows(2) {
            if pair[1] > end.segment {
                break;
            }
            // A segment is closed when the next is created.
            let next = SegmentReader::open(self, pair[1])?.info;
            if next.first_seq > through + 1 || next.created > closed_before {
                break;
            }
            let path = segment::path_of(&self.directory, pair[0]);
            self.disk().remove(&path).map_err(during("remove", &path))?;
            deleted += 1;
        }
        Ok(deleted)
    }
}
