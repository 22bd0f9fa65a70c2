//! The `end` file, which publishes the durable end: how far readers may read.

use std::path::{Path, PathBuf};

use piste_machine::DiskFile;
use piste_model::Seq;
use uuid::Uuid;

use crate::error::io_error;
use crate::fields::{Fields, check_version, with_checksum};
use crate::folder::Folder;
use crate::{FORMAT_VERSION, Result, TrailError};

const MAGIC: [u8; 8] = *b"PISTEEND";
const SLOT_BYTES: usize = 56;
/// The file has two slots, which lie in different sectors and are written in turn. So one is always
/// whole.
const SLOT_OFFSETS: [usize; 2] = [0, 512];

/// A place in a trail, just after a frame. The *durable* end is the one in the `end` file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    /// The trail's identity.
    pub trail: Uuid,
    /// The segment's number, and the offset in its file.
    pub segment: u64,
    pub offset: u64,
    /// The last sequence number before the end.
    pub seq: Seq,
}

impl End {
    /// Reads the durable end. `None` if no capture has written here yet.
    pub(crate) fn read(folder: &Folder) -> Result<Option<Self>> {
        if let Some(mirror) = &folder.mirror {
            return Ok(Some(mirror.end()));
        }
        let path = folder.end_path();
        let bytes = match folder.disk().read(&path).map_err(io_error("read", &path)) {
            Ok(bytes) => bytes,
            Err(error) if error.is_not_found() => return Ok(None),
            Err(error) => return Err(error),
        };
        let mut intact = Vec::new();
        for offset in SLOT_OFFSETS {
            if let Some(slot) = bytes.get(offset..offset + SLOT_BYTES)
                && let Some(end) = Self::decode(&path, slot)?
            {
                intact.push(end);
            }
        }
        match intact.into_iter().max_by_key(Self::file_position) {
            Some(newest) => Ok(Some(newest)),
            None => Err(TrailError::damaged(&path, 0, "neither slot is readable")),
        }
    }

    /// The segment and offset, which order the ends of one trail.
    pub fn file_position(&self) -> (u64, u64) {
        (self.segment, self.offset)
    }

    /// Decodes one slot. `None` if it is damaged.
    fn decode(path: &Path, slot: &[u8]) -> Result<Option<Self>> {
        let Some(mut fields) = Fields::verify(slot) else { return Ok(None) };
        if fields.bytes() != MAGIC {
            return Ok(None);
        }
        check_version(path, fields.u32())?;
        Ok(Some(Self {
            trail: Uuid::from_bytes(fields.bytes()),
            segment: fields.u64(),
            offset: fields.u64(),
            seq: fields.u64(),
        }))
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(FORMAT_VERSION.to_le_bytes());
        bytes.extend(self.trail.as_bytes());
        bytes.extend(self.segment.to_le_bytes());
        bytes.extend(self.offset.to_le_bytes());
        bytes.extend(self.seq.to_le_bytes());
        with_checksum(bytes)
    }
}

/// Writes the `end` file, one slot at a time.
pub(crate) struct EndWriter {
    file: Box<dyn DiskFile>,
    path: PathBuf,
    /// An index into [`SLOT_OFFSETS`].
    next_slot: usize,
}

impl EndWriter {
    /// Replaces the file with one that holds `end` in both slots.
    pub(crate) fn create(folder: &Folder, end: &End) -> Result<Self> {
        let mut bytes = Vec::new();
        for offset in SLOT_OFFSETS {
            bytes.resize(offset, 0);
            bytes.extend(end.encode());
        }
        let path = folder.end_path();
        folder.create_file_atomically(&path, &bytes)?;
        let file = folder.open_to_write(&path)?;
        Ok(Self { file, path, next_slot: 0 })
    }

    /// Makes `end` the durable end. All before it must be synced already.
    pub(crate) fn publish(&mut self, end: &End) -> Result<()> {
        let offset = SLOT_OFFSETS[self.next_slot] as u64;
        self.next_slot = (self.next_slot + 1) % SLOT_OFFSETS.len();
        self.file.write_at(&end.encode(), offset).map_err(io_error("write", &self.path))?;
        self.file.sync().map_err(io_error("sync", &self.path))
    }
}
