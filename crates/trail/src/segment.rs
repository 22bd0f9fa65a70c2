//! One segment file: its name, its header, and reading its frames in order.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use piste_machine::{Disk, DiskFile, OpenMode};
use piste_model::{Changes, Seq};
use uuid::Uuid;

use crate::error::during;
use crate::frame::{self, Header, RecordKind, seal, unseal};
use crate::{CaptureState, FORMAT_VERSION, Part, Record, Result, Trail, TrailError, payload};

const MAGIC: [u8; 8] = *b"PISTETRL";
const HEADER_BYTES: usize = 56;

#[derive(Clone, Debug)]
pub struct SegmentInfo {
    pub path: PathBuf,
    pub trail: Uuid,
    pub number: u64,
    pub first_seq: Seq,
    pub created: DateTime<Utc>,
}

impl SegmentInfo {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(FORMAT_VERSION.to_le_bytes());
        bytes.extend(self.trail.as_bytes());
        bytes.extend(self.number.to_le_bytes());
        bytes.extend(self.first_seq.to_le_bytes());
        bytes.extend(self.created.timestamp_micros().to_le_bytes());
        seal(bytes)
    }
}

pub(crate) fn path_of(directory: &Path, number: u64) -> PathBuf {
    directory.join(format!("{number:010}.trail"))
}

/// The numbers of the trail's segment files, rising.
pub(crate) fn numbers(trail: &Trail) -> Result<Vec<u64>> {
    let directory = trail.directory();
    let mut numbers = Vec::new();
    for path in trail.disk().list(directory).map_err(during("list", directory))? {
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".trail"));
        numbers.extend(stem.and_then(|stem| stem.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

pub(crate) fn check_version(path: &Path, version: u32) -> Result<()> {
    if version > FORMAT_VERSION {
        return Err(TrailError::Newer { path: path.to_owned(), version });
    }
    Ok(())
}

/// After a crash, the file is either as it was or whole.
pub(crate) fn create_atomically(disk: &dyn Disk, path: &Path, bytes: &[u8]) -> Result<()> {
    let draft = path.with_file_name("draft");
    let file = disk.open(&draft, OpenMode::Create).map_err(during("create", &draft))?;
    file.write_at(bytes, 0).and_then(|()| file.sync()).map_err(during("write", &draft))?;
    disk.rename(&draft, path).map_err(during("create", path))?;
    sync_directory(disk, path.parent().unwrap_or(path))
}

pub(crate) fn sync_directory(disk: &dyn Disk, directory: &Path) -> Result<()> {
    disk.sync_directory(directory).map_err(during("sync", directory))
}

pub(crate) struct SegmentReader {
    pub(crate) info: SegmentInfo,
    file: Box<dyn DiskFile>,
    /// Where the next frame starts.
    pub(crate) offset: u64,
    pub(crate) next_seq: Seq,
    /// A transaction is unfinished at `offset`.
    pub(crate) open: bool,
    decompressor: zstd::bulk::Decompressor<'static>,
    stored: Vec<u8>,
}

impl SegmentReader {
    /// Reads the file's header. [`Self::state`] comes next.
    pub(crate) fn open(trail: &Trail, number: u64) -> Result<Self> {
        let path = path_of(trail.directory(), number);
        let file = trail.disk().open(&path, OpenMode::Read).map_err(during("open", &path))?;
        let mut bytes = [0; HEADER_BYTES];
        read_at(file.as_ref(), &path, 0, &mut bytes)?;
        let damaged = |problem| TrailError::damaged(&path, 0, problem);
        let mut fields =
            unseal(&bytes).ok_or_else(|| damaged("the header has the wrong checksum"))?;
        if fields.bytes() != MAGIC {
            return Err(damaged("it is no trail file"));
        }
        check_version(&path, fields.u32())?;
        let trail = Uuid::from_bytes(fields.bytes());
        if fields.u64() != number {
            return Err(damaged("the file was renamed"));
        }
        let first_seq = fields.u64();
        let created = DateTime::from_timestamp_micros(i64::from_le_bytes(fields.bytes()));
        Ok(Self {
            file,
            offset: HEADER_BYTES as u64,
            next_seq: first_seq,
            open: false,
            decompressor: zstd::bulk::Decompressor::new().map_err(during("read", &path))?,
            stored: Vec::new(),
            info: SegmentInfo {
                path,
                trail,
                number,
                first_seq,
                created: created.unwrap_or_default(),
            },
        })
    }

    /// Opens the segment after this one, which must go on where this one ends.
    pub(crate) fn successor(&self, trail: &Trail) -> Result<Self> {
        let next = match Self::open(trail, self.info.number + 1) {
            Err(error) if error.is_not_found() => {
                let path = path_of(trail.directory(), self.info.number + 1);
                return Err(TrailError::damaged(&path, 0, "the file is missing"));
            }
            other => other?,
        };
        next.check_trail(self.info.trail)?;
        if next.next_seq != self.next_seq {
            let (from, to) = (self.next_seq, next.next_seq);
            return Err(self.damaged(format!("it ends before {from}, and the next starts at {to}")));
        }
        Ok(next)
    }

    pub(crate) fn check_trail(&self, trail: Uuid) -> Result<()> {
        if self.info.trail != trail {
            return Err(TrailError::damaged(&self.info.path, 0, "it belongs to another trail"));
        }
        Ok(())
    }

    pub(crate) fn damaged(&self, problem: impl ToString) -> TrailError {
        TrailError::damaged(&self.info.path, self.offset, problem)
    }

    pub(crate) fn file_len(&self) -> Result<u64> {
        self.file.size().map_err(during("read", &self.info.path))
    }

    /// The header of the frame at `offset`. Follow it with [`Self::skip`] or [`Self::record`].
    pub(crate) fn header(&self) -> Result<Header> {
        let mut bytes = [0; frame::HEADER_BYTES];
        read_at(self.file.as_ref(), &self.info.path, self.offset, &mut bytes)?;
        let header = Header::decode(&bytes).map_err(|problem| self.damaged(problem))?;
        if header.first_seq != self.next_seq {
            let (found, due) = (header.first_seq, self.next_seq);
            return Err(self.damaged(format!("sequence number {found} stands where {due} is due")));
        }
        Ok(header)
    }

    pub(crate) fn skip(&mut self, header: &Header) {
        self.offset += frame::HEADER_BYTES as u64 + u64::from(header.stored_bytes);
        self.next_seq = header.end_seq();
        self.open = header.open;
    }

    pub(crate) fn state(&mut self) -> Result<CaptureState> {
        let header = self.header()?;
        if header.kind != RecordKind::State {
            return Err(self.damaged("the segment does not open with the capture's state"));
        }
        let state = payload::decode_state(&self.payload(&header)?).map_err(|e| self.damaged(e))?;
        self.skip(&header);
        Ok(state)
    }

    pub(crate) fn record(&mut self, header: &Header, state: &CaptureState) -> Result<Record> {
        let record = payload::decode(header, self.payload(header)?, state);
        let record = record.map_err(|problem| self.damaged(problem))?;
        self.skip(header);
        Ok(record)
    }

    /// The frame's transactions, and what its rows would be. [`Self::skip`] comes next.
    pub(crate) fn outline(
        &mut self,
        header: &Header,
        state: &CaptureState,
    ) -> Result<(Changes, Vec<Part>)> {
        self.read_stored(header)?;
        let json_bytes = zstd::zstd_safe::find_frame_compressed_size(&self.stored)
            .map_err(|code| self.damaged(zstd::zstd_safe::get_error_name(code)))?;
        let json =
            self.decompressor.decompress(&self.stored[..json_bytes], header.decoded_bytes as usize);
        let json = json.map_err(|problem| self.damaged(problem))?;
        payload::decode_outline(header, &json, state).map_err(|problem| self.damaged(problem))
    }

    pub(crate) fn payload(&mut self, header: &Header) -> Result<Vec<u8>> {
        self.read_stored(header)?;
        let payload = self.decompressor.decompress(&self.stored, header.decoded_bytes as usize);
        payload.map_err(|problem| self.damaged(problem))
    }

    fn read_stored(&mut self, header: &Header) -> Result<()> {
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
}

const CUT_SHORT: &str = "the file is cut short";

fn read_at(file: &dyn DiskFile, path: &Path, offset: u64, bytes: &mut [u8]) -> Result<()> {
    file.read_at(bytes, offset).map_err(|cause| match cause.kind() {
        ErrorKind::UnexpectedEof => TrailError::damaged(path, offset, CUT_SHORT),
        _ => during("read", path)(cause),
    })
}
