//! One segment file: its header, and reading its frames in order.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use piste_machine::DiskFile;
use piste_model::{Changes, Seq};
use uuid::Uuid;

use crate::error::io_error;
use crate::fields::{Fields, check_version, with_checksum};
use crate::folder::Folder;
use crate::frame::{self, FrameHeader, RecordKind};
use crate::{CaptureState, FORMAT_VERSION, Part, Record, Result, TrailError, payload};

const MAGIC: [u8; 8] = *b"PISTETRL";
const HEADER_BYTES: usize = 56;
const CUT_SHORT: &str = "the file is cut short";

/// A segment's file, and what its header says.
#[derive(Clone, Debug)]
pub struct SegmentInfo {
    pub path: PathBuf,
    /// The identity of the trail that it belongs to.
    pub trail: Uuid,
    pub number: u64,
    pub first_seq: Seq,
    pub created: DateTime<Utc>,
}

impl SegmentInfo {
    /// The header of the file.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(FORMAT_VERSION.to_le_bytes());
        bytes.extend(self.trail.as_bytes());
        bytes.extend(self.number.to_le_bytes());
        bytes.extend(self.first_seq.to_le_bytes());
        bytes.extend(self.created.timestamp_micros().to_le_bytes());
        with_checksum(bytes)
    }

    /// Decodes the header of the file at `path`, whose name says that it is segment `number`.
    fn decode(path: PathBuf, number: u64, bytes: &[u8; HEADER_BYTES]) -> Result<Self> {
        let damaged = |problem| TrailError::damaged(&path, 0, problem);
        let Some(mut fields) = Fields::verify(bytes) else {
            return Err(damaged("the header has the wrong checksum"));
        };
        if fields.bytes() != MAGIC {
            return Err(damaged("it is no trail file"));
        }
        check_version(&path, fields.u32())?;
        let trail = Uuid::from_bytes(fields.bytes());
        if fields.u64() != number {
            return Err(damaged("the file was renamed"));
        }
        let first_seq = fields.u64();
        // The time only decides when segments are closed and deleted. One that is out of range is
        // no reason to refuse the changes, and counts as 1970.
        let created = DateTime::from_timestamp_micros(fields.i64()).unwrap_or(DateTime::UNIX_EPOCH);
        Ok(Self { path, trail, number, first_seq, created })
    }
}

/// Reads the frames of one segment in order. It knows nothing of the durable end.
pub(crate) struct SegmentReader {
    pub(crate) info: SegmentInfo,
    file: Box<dyn DiskFile>,
    /// Where the next frame starts.
    pub(crate) offset: u64,
    /// The sequence number that the next frame must start with.
    pub(crate) next_seq: Seq,
    decompressor: zstd::bulk::Decompressor<'static>,
    /// The compressed payload that was read last. Its memory is used again.
    stored: Vec<u8>,
}

impl SegmentReader {
    /// Opens a segment, which cleanup may have deleted, and reads its header.
    /// [`Self::read_state`] comes next.
    pub(crate) fn open(folder: &Folder, number: u64) -> Result<Self> {
        let path = folder.segment_path(number);
        let file = folder.open_segment(number)?;
        let mut bytes = [0; HEADER_BYTES];
        read_at(file.as_ref(), &path, 0, &mut bytes)?;
        let info = SegmentInfo::decode(path, number, &bytes)?;
        Ok(Self {
            file,
            offset: HEADER_BYTES as u64,
            next_seq: info.first_seq,
            decompressor: zstd::bulk::Decompressor::new().map_err(io_error("read", &info.path))?,
            stored: Vec::new(),
            info,
        })
    }

    /// As [`Self::open`], for a segment that must be there and belong to this trail.
    pub(crate) fn open_required(folder: &Folder, trail: Uuid, number: u64) -> Result<Self> {
        let segment = match Self::open(folder, number) {
            Ok(segment) => segment,
            Err(error) if error.is_not_found() => {
                return Err(TrailError::missing_file(&folder.segment_path(number)));
            }
            Err(error) => return Err(error),
        };
        segment.check_trail(trail)?;
        Ok(segment)
    }

    /// Opens the segment after this one, which must go on where this one ends.
    pub(crate) fn open_next(&self, folder: &Folder) -> Result<Self> {
        let next = Self::open_required(folder, self.info.trail, self.info.number + 1)?;
        if next.next_seq != self.next_seq {
            return Err(self.damaged(format!(
                "it ends before {}, and the next starts at {}",
                self.next_seq, next.next_seq
            )));
        }
        Ok(next)
    }

    /// Checks that the segment belongs to the trail with this identity.
    pub(crate) fn check_trail(&self, trail: Uuid) -> Result<()> {
        if self.info.trail != trail {
            return Err(TrailError::damaged(&self.info.path, 0, "it belongs to another trail"));
        }
        Ok(())
    }

    /// The error for damage in the next frame.
    pub(crate) fn damaged(&self, problem: impl ToString) -> TrailError {
        TrailError::damaged(&self.info.path, self.offset, problem)
    }

    /// Whether the file holds nothing after the frames that have been passed.
    pub(crate) fn is_at_end_of_file(&self) -> Result<bool> {
        Ok(self.offset >= self.file_len()?)
    }

    fn file_len(&self) -> Result<u64> {
        self.file.size().map_err(io_error("read", &self.info.path))
    }

    /// Reads the header of the next frame, and does not move.
    /// [`Self::skip`] or [`Self::read_record`] passes the frame.
    pub(crate) fn peek_header(&self) -> Result<FrameHeader> {
        let mut bytes = [0; frame::HEADER_BYTES];
        read_at(self.file.as_ref(), &self.info.path, self.offset, &mut bytes)?;
        let header = FrameHeader::decode(&bytes).map_err(|problem| self.damaged(problem))?;
        if header.first_seq != self.next_seq {
            return Err(self.damaged(format!(
                "sequence number {} stands where {} is due",
                header.first_seq, self.next_seq
            )));
        }
        Ok(header)
    }

    /// Passes the next frame, which has this header.
    pub(crate) fn skip(&mut self, header: &FrameHeader) {
        self.offset += frame::HEADER_BYTES as u64 + u64::from(header.stored_bytes);
        self.next_seq = header.end_seq();
    }

    /// Reads and passes the segment's first frame, which holds the capture's state.
    pub(crate) fn read_state(&mut self) -> Result<CaptureState> {
        let header = self.peek_header()?;
        if header.kind != RecordKind::State {
            return Err(self.damaged("the segment does not open with the capture's state"));
        }
        let payload = self.read_payload(&header)?;
        let state = payload::decode_state(&payload).map_err(|problem| self.damaged(problem))?;
        self.skip(&header);
        Ok(state)
    }

    /// Reads and passes the next frame. `state` has the definitions that its rows must follow.
    pub(crate) fn read_record(
        &mut self,
        header: &FrameHeader,
        state: &CaptureState,
    ) -> Result<Record> {
        let payload = self.read_payload(header)?;
        let record =
            payload::decode(header, payload, state).map_err(|problem| self.damaged(problem))?;
        self.skip(header);
        Ok(record)
    }

    /// Reads the transactions and tables of the next frame, which holds changes in format 2.
    /// It leaves the rows compressed, and does not move.
    pub(crate) fn read_metadata(
        &mut self,
        header: &FrameHeader,
        state: &CaptureState,
    ) -> Result<(Changes, Vec<Part>)> {
        self.read_stored(header)?;
        let json_bytes = zstd::zstd_safe::find_frame_compressed_size(&self.stored)
            .map_err(|code| self.damaged(zstd::zstd_safe::get_error_name(code)))?;
        let json = self.decompress(header, json_bytes)?;
        payload::decode_metadata(header, &json, state).map_err(|problem| self.damaged(problem))
    }

    /// Reads and decompresses the payload of the next frame, and does not move.
    pub(crate) fn read_payload(&mut self, header: &FrameHeader) -> Result<Vec<u8>> {
        self.read_stored(header)?;
        self.decompress(header, self.stored.len())
    }

    /// Reads the next frame's payload into `stored`, and verifies its checksum.
    pub(crate) fn read_stored(&mut self, header: &FrameHeader) -> Result<()> {
        let start = self.offset + frame::HEADER_BYTES as u64;
        if start + u64::from(header.stored_bytes) > self.file_len()? {
            return Err(self.damaged(CUT_SHORT));
        }
        self.stored.resize(header.stored_bytes as usize, 0);
        read_at(self.file.as_ref(), &self.info.path, start, &mut self.stored)?;
        if crc32fast::hash(&self.stored) != header.payload_crc {
            return Err(self.damaged("a frame has the wrong checksum"));
        }
        Ok(())
    }

    /// Decompresses the first `bytes` of `stored`.
    fn decompress(&mut self, header: &FrameHeader, bytes: usize) -> Result<Vec<u8>> {
        let capacity = header.decoded_bytes as usize;
        let decompressed = self.decompressor.decompress(&self.stored[..bytes], capacity);
        decompressed.map_err(|problem| self.damaged(problem))
    }
}

/// Fills `bytes` from the file. A file that is too short for that is damaged.
pub(crate) fn read_at(
    file: &dyn DiskFile,
    path: &Path,
    offset: u64,
    bytes: &mut [u8],
) -> Result<()> {
    file.read_at(bytes, offset).map_err(|cause| match cause.kind() {
        ErrorKind::UnexpectedEof => TrailError::damaged(path, offset, CUT_SHORT),
        _ => io_error("read", path)(cause),
    })
}
