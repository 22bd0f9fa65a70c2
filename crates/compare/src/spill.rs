//! Groups any number of entries by key, in bounded memory, through files.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, BufWriter, Cursor, Read, Seek, Write};
use std::path::{Path, PathBuf};

use piste_model::{Error, Result};

const PARTITIONS: usize = 64;
/// A larger file is split again before it is read into memory.
const MAX_PARTITION_BYTES: u64 = 8 << 20;
/// Splitting ends at this depth, since one key's entries cannot be split, however many they are.
const MAX_DEPTH: usize = 4;
/// Entries up to this size stay in memory, since the files would cost more than a small table does.
const MAX_BUFFER_BYTES: u64 = 1 << 20;

/// Entries in temporary files, partitioned by the hash of their key.
pub(crate) struct Spill {
    folder: PathBuf,
    /// The entries, for as long as there are no `partitions`.
    buffer: Cursor<Vec<u8>>,
    /// The files have no name, so nothing is left of them after a kill.
    partitions: Vec<BufWriter<File>>,
    hasher: RandomState,
    max_partition_bytes: u64,
    /// How many splits have led to this one.
    depth: usize,
}

/// Takes a key and all its entries.
type GroupVisitor<'a> = dyn FnMut(&[u8], &[Vec<u8>]) -> Result<()> + 'a;

impl Spill {
    pub(crate) fn new(folder: &Path) -> Self {
        Self::at_depth(folder, MAX_PARTITION_BYTES, 0)
    }

    fn at_depth(folder: &Path, max_partition_bytes: u64, depth: usize) -> Self {
        Self {
            folder: folder.to_owned(),
            buffer: Cursor::default(),
            partitions: Vec::new(),
            hasher: RandomState::new(),
            max_partition_bytes,
            depth,
        }
    }

    pub(crate) fn push(&mut self, key: &[u8], entry: &[u8]) -> Result<()> {
        if !self.partitions.is_empty() {
            return self.push_to_file(key, entry);
        }
        write_with_length(&mut self.buffer, key).map_err(disk_error)?;
        write_with_length(&mut self.buffer, entry).map_err(disk_error)?;
        let max_bytes = self.max_partition_bytes.min(MAX_BUFFER_BYTES);
        if self.buffer.position() > max_bytes {
            self.move_to_files()?;
        }
        Ok(())
    }

    fn move_to_files(&mut self) -> Result<()> {
        let create = |_| tempfile::tempfile_in(&self.folder).map(BufWriter::new);
        self.partitions =
            (0..PARTITIONS).map(create).collect::<io::Result<_>>().map_err(disk_error)?;
        let mut buffer = std::mem::take(&mut self.buffer);
        read_entries(&mut buffer, |key, entry| self.push_to_file(&key, &entry))
    }

    fn push_to_file(&mut self, key: &[u8], entry: &[u8]) -> Result<()> {
        let file = &mut self.partitions[self.hasher.hash_one(key) as usize % PARTITIONS];
        write_with_length(file, key).map_err(disk_error)?;
        write_with_length(file, entry).map_err(disk_error)
    }

    /// Visits each key with its entries, in the order in which those were pushed. More may be
    /// pushed afterwards.
    pub(crate) fn for_each_group(&mut self, visit: &mut GroupVisitor) -> Result<()> {
        visit_in_memory(&mut self.buffer, visit)?;
        for partition in &mut self.partitions {
            partition.flush().map_err(disk_error)?;
            let file = partition.get_mut();
            let bytes = file.stream_position().map_err(disk_error)?;
            if bytes > self.max_partition_bytes && self.depth < MAX_DEPTH {
                let mut finer =
                    Self::at_depth(&self.folder, self.max_partition_bytes, self.depth + 1);
                read_entries(file, |key, entry| finer.push(&key, &entry))?;
                finer.for_each_group(visit)?;
            } else {
                visit_in_memory(file, visit)?;
            }
        }
        Ok(())
    }
}

fn visit_in_memory(file: &mut (impl Read + Seek), visit: &mut GroupVisitor) -> Result<()> {
    let mut groups = HashMap::<Vec<u8>, Vec<Vec<u8>>>::new();
    read_entries(file, |key, entry| {
        groups.entry(key).or_default().push(entry);
        Ok(())
    })?;
    for (key, entries) in &groups {
        visit(key, entries)?;
    }
    Ok(())
}

/// Reads a file's keys and entries from its start. That leaves it at its end, ready for more.
fn read_entries(
    file: &mut (impl Read + Seek),
    mut take: impl FnMut(Vec<u8>, Vec<u8>) -> Result<()>,
) -> Result<()> {
    let mut reader = BufReader::new(file);
    reader.rewind().map_err(disk_error)?;
    while !reader.fill_buf().map_err(disk_error)?.is_empty() {
        let key = read_with_length(&mut reader).map_err(disk_error)?;
        let entry = read_with_length(&mut reader).map_err(disk_error)?;
        take(key, entry)?;
    }
    Ok(())
}

fn write_with_length(file: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    file.write_all(&(bytes.len() as u32).to_le_bytes())?;
    file.write_all(bytes)
}

fn read_with_length(file: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    file.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn disk_error(cause: io::Error) -> Error {
    Error::transient(format!("cannot use the comparison's files in the home folder: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_entries_need_no_file() {
        let mut spill = Spill::new(Path::new("no such folder"));
        let mut groups = Vec::new();
        for entry in [b"a", b"b"] {
            spill.push(b"key", entry).unwrap();
            let mut visit = |_: &[u8], entries: &[Vec<u8>]| {
                groups.push(entries.concat());
                Ok(())
            };
            spill.for_each_group(&mut visit).unwrap();
        }
        assert_eq!(groups, [b"a".to_vec(), b"ab".to_vec()]);
    }

    #[test]
    fn files_that_are_too_large_are_split_and_keep_each_key_whole_and_in_order() {
        let mut spill = Spill::at_depth(&std::env::temp_dir(), 2000, 0);
        for round in 0..2_u8 {
            for key in 0..10_000_u32 {
                spill.push(&key.to_le_bytes(), &[round]).unwrap();
            }
            let mut keys = 0;
            let mut visit = |_: &[u8], entries: &[Vec<u8>]| {
                assert_eq!(entries.concat(), (0..=round).collect::<Vec<_>>());
                keys += 1;
                Ok(())
            };
            spill.for_each_group(&mut visit).unwrap();
            assert_eq!(keys, 10_000);
        }
    }
}
