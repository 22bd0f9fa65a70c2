//! The durable end: how far readers may read.

use std::path::{Path, PathBuf};

use piste_machine::{DiskFile, OpenMode};
use piste_model::Seq;
use uuid::Uuid;

use crate::error::during;
use crate::frame::{seal, unseal};
use crate::segment::{check_version, create_atomically};
use crate::{FORMAT_VERSION, Result, Trail, TrailError};

const MAGIC: [u8; 8] = *b"PISTEEND";
const SLOT_BYTES: usize = 56;
/// The two slots lie in different sectors, and are written in turn: one is always whole.
const SLOT_OFFSETS: [usize; 2] = [0, 512];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    pub trail: Uuid,
    pub segment: u64,
    pub offset: u64,
    /// The last sequence number before the end.
    pub seq: Seq,
}

fn path_in(directory: &Path) -> PathBuf {
    directory.join("end")
}

impl End {
    /// `None` if no capture has written here yet.
    pub(crate) fn read(trail: &Trail) -> Result<Option<Self>> {
        let path = path_in(trail.directory());
        let bytes = match trail.disk().read(&path).map_err(during("read", &path)) {
            Err(error) if error.is_not_found() => return Ok(None),
            other => other?,
        };
        let mut ends = Vec::new();
        for offset in SLOT_OFFSETS {
            let Some(mut fields) = bytes.get(offset..offset + SLOT_BYTES).and_then(unseal) else {
                continue;
            };
            if fields.bytes() == MAGIC {
                check_version(&path, fields.u32())?;
                let trail = Uuid::from_bytes(fields.bytes());
                let (segment, offset, seq) = (fields.u64(), fields.u64(), fields.u64());
                ends.push(Self { trail, segment, offset, seq });
            }
        }
        let newest = ends.into_iter().max_by_key(|end| (end.segment, end.offset));
        newest.map(Some).ok_or_else(|| TrailError::damaged(&path, 0, "neither slot is readable"))
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(FORMAT_VERSION.to_le_bytes());
        bytes.extend(self.trail.as_bytes());
        bytes.extend([self.segment, self.offset, self.seq].iter().flat_map(|n| n.to_le_bytes()));
        seal(bytes)
    }
}

pub(crate) struct EndWriter {
    file: Box<dyn DiskFile>,
    path: PathBuf,
    next_slot: usize,
}

impl EndWriter {
    /// Replaces the file with one that holds `end` in both slots.
    pub(crate) fn create(trail: &Trail, end: &End) -> Result<Self> {
        let mut bytes = Vec::new();
        for offset in SLOT_OFFSETS {
            bytes.resize(offset, 0);
            bytes.extend(end.encode());
        }
        let path = path_in(trail.directory());
        create_atomically(trail.disk(), &path, &bytes)?;
        let file = trail.disk().open(&path, OpenMode::Write).map_err(during("open", &path))?;
        Ok(Self { file, path, next_slot: 0 })
    }

    pub(crate) fn publish(&mut self, end: &End) -> Result<()> {
        let offset = SLOT_OFFSETS[self.next_slot] as u64;
        self.next_slot ^= 1;
        self.file.write_at(&end.encode(), offset).map_err(during("write", &self.path))?;
        self.file.sync().map_err(during("sync", &self.path))
    }
}
