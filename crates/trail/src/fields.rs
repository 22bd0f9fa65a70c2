//! What the fixed-size structures share: the headers of segments and frames, and the slots of the
//! `end` file. Each is a run of little-endian fields that ends in their checksum.

use std::path::Path;

use crate::{FORMAT_VERSION, Result, TrailError};

/// Appends the checksum of `bytes`.
pub(crate) fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    let checksum = crc32fast::hash(&bytes);
    bytes.extend(checksum.to_le_bytes());
    bytes
}

/// Refuses a file that a later release wrote.
pub(crate) fn check_version(path: &Path, version: u32) -> Result<()> {
    if version > FORMAT_VERSION {
        return Err(TrailError::Newer { path: path.to_owned(), version });
    }
    Ok(())
}

/// Reads the fields of one structure in order.
pub(crate) struct Fields<'a> {
    unread: &'a [u8],
}

impl<'a> Fields<'a> {
    /// The fields of a structure, if its checksum is right.
    pub(crate) fn verify(bytes: &'a [u8]) -> Option<Self> {
        let (body, checksum) = bytes.split_last_chunk()?;
        let is_intact = crc32fast::hash(body) == u32::from_le_bytes(*checksum);
        if is_intact { Some(Self { unread: body }) } else { None }
    }

    /// The next `N` bytes. Each caller reads a structure of a fixed size, so they are always there.
    pub(crate) fn bytes<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.unread.split_at(N);
        self.unread = rest;
        std::array::from_fn(|index| field[index])
    }

    pub(crate) fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.bytes())
    }

    pub(crate) fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.bytes())
    }

    pub(crate) fn i64(&mut self) -> i64 {
        i64::from_le_bytes(self.bytes())
    }
}
