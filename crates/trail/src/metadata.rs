//! A frame of changes whose rows stay on disk until they are needed.

use piste_model::{Changes, TableChanges};

use crate::frame::Header;
use crate::payload::{self, Part};
use crate::segment::SegmentReader;
use crate::{Result, Trail};

pub struct FrameMetadata {
    /// With its transactions, and with no table.
    pub changes: Changes,
    pub rows: StoredRows,
}

pub struct StoredRows {
    pub(crate) trail: Trail,
    pub(crate) segment: u64,
    pub(crate) offset: u64,
    pub(crate) header: Header,
    pub(crate) parts: Vec<Part>,
}

impl StoredRows {
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// The changes of each part. The caller keeps cleanup from the segment until then.
    pub fn read(&self) -> Result<Vec<TableChanges>> {
        let mut segment = SegmentReader::open(&self.trail, self.segment)?;
        segment.offset = self.offset;
        let payload = segment.payload(&self.header)?;
        payload::decode_parts(&self.header, payload, &self.parts)
            .map_err(|problem| segment.damaged(problem))
    }
}
