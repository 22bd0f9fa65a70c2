//! A frame of changes whose rows stay on disk until they are needed.

use piste_model::{Changes, TableChanges};

use crate::Result;
use crate::folder::Folder;
use crate::frame::FrameHeader;
use crate::payload::{self, Part};
use crate::segment::SegmentReader;

/// What a frame of changes says without its rows being decoded.
pub struct FrameMetadata {
    /// The frame's transactions. Its `tables` is empty.
    pub changes: Changes,
    pub rows: StoredRows,
}

/// Where a frame's rows are on disk.
pub struct StoredRows {
    pub(crate) folder: Folder,
    /// The segment's number, and the frame's offset in it.
    pub(crate) segment: u64,
    pub(crate) offset: u64,
    pub(crate) header: FrameHeader,
    pub(crate) parts: Vec<Part>,
}

impl StoredRows {
    /// The tables that have changes in the frame.
    pub fn tables(&self) -> &[Part] {
        &self.parts
    }

    /// Reads the changes of each part. Until then the caller must keep cleanup from deleting the
    /// segment.
    pub fn read(&self) -> Result<Vec<TableChanges>> {
        let mut segment = SegmentReader::open(&self.folder, self.segment)?;
        segment.offset = self.offset;
        let payload = segment.read_payload(&self.header)?;
        payload::decode_parts(&self.header, payload, &self.parts)
            .map_err(|problem| segment.damaged(problem))
    }
}
