//! Makes the bytes of a frame: encodes its payload, compresses it, and puts the header before it.

use piste_model::Seq;

use crate::frame::{Ending, FrameHeader, MAX_FRAME_BYTES, RecordKind};
use crate::{CaptureState, Record, Result, TrailError, payload, section};

const ZSTD_LEVEL: i32 = 1;

/// Encodes frames, using its buffers again for each.
pub(crate) struct FrameEncoder {
    compressor: zstd::bulk::Compressor<'static>,
    /// The uncompressed payload of the frame that is being encoded.
    payload: Vec<u8>,
}

impl FrameEncoder {
    pub(crate) fn new() -> std::io::Result<Self> {
        Ok(Self { compressor: zstd::bulk::Compressor::new(ZSTD_LEVEL)?, payload: Vec::new() })
    }

    /// The frame that opens a segment. It takes no sequence number.
    pub(crate) fn state_frame(
        &mut self,
        state: &CaptureState,
        first_seq: Seq,
        ending: Ending,
    ) -> Result<Vec<u8>> {
        self.payload.clear();
        payload::encode_state(state, &mut self.payload).map_err(unwritable)?;
        self.finish_frame(RecordKind::State, first_seq, 0, ending)
    }

    /// The frame of a record that takes `seq_count` sequence numbers from `first_seq` on.
    pub(crate) fn record_frame(
        &mut self,
        record: &Record,
        first_seq: Seq,
        seq_count: u32,
        ending: Ending,
    ) -> Result<Vec<u8>> {
        self.payload.clear();
        payload::encode(record, &mut self.payload).map_err(unwritable)?;
        self.finish_frame(record.kind(), first_seq, seq_count, ending)
    }

    fn finish_frame(
        &mut self,
        kind: RecordKind,
        first_seq: Seq,
        seq_count: u32,
        ending: Ending,
    ) -> Result<Vec<u8>> {
        if self.payload.len() > MAX_FRAME_BYTES {
            return Err(unwritable("a row is larger than 1 GiB"));
        }
        // They are compressed apart, so that the JSON can be read without the rows.
        let (json, rows) = section::split_first(&self.payload).map_err(unwritable)?;
        let mut stored = self.compressor.compress(json).map_err(unwritable)?;
        if !rows.is_empty() {
            stored.extend(self.compressor.compress(rows).map_err(unwritable)?);
        }
        let header = FrameHeader {
            kind,
            ending,
            is_format_2: true,
            first_seq,
            seq_count,
            stored_bytes: stored.len() as u32,
            decoded_bytes: self.payload.len() as u32,
            payload_crc: crc32fast::hash(&stored),
        };
        Ok([header.encode(), stored].concat())
    }
}

fn unwritable(problem: impl ToString) -> TrailError {
    TrailError::Unwritable(problem.to_string())
}
