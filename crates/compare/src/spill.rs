//! Groups any number of entries by key, in bounded memory, through files.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

const FILES: usize = 64;
/// A larger file is split again before it is read into memory.
const MAX_BYTES: u64 = 8 << 20;
/// One key's entries cannot be split, however many they are.
const MAX_DEPTH: usize = 4;

pub(crate) struct Spill {
    folder: PathBuf,
    /// They have no name, so nothing is left of them after a kill.
    files: Vec<BufWriter<File>>,
    hasher: RandomState,
    most_bytes: u64,
    depth: usize,
}

type Visit<'a> = dyn FnMut(&[u8], &[Vec<u8>]) + 'a;

fn read_part(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut part = vec![0; u32::from_le_bytes(length) as usize];
    from.read_exact(&mut part).map(|()| part)
}

impl Spill {
    pub(crate) fn new(folder: &Path) -> io::Result<Self> {
        let files = (0..FILES)
            .map(|_| tempfile::tempfile_in(folder).map(BufWriter::new))
            .collect::<io::Result<_>>()?;
        Ok(Self {
            folder: folder.to_owned(),
            files,
            hasher: RandomState::new(),
            most_bytes: MAX_BYTES,
            depth: 0,
        })
    }

    pub(crate) fn push(&mut self, key: &[u8], entry: &[u8]) -> io::Result<()> {
        let file = &mut self.files[self.hasher.hash_one(key) as usize % FILES];
        [key, entry].into_iter().try_for_each(|part| {
            file.write_all(&(part.len() as u32).to_le_bytes())?;
            file.write_all(part)
        })
    }

    /// Visits each key with its entries, in the order in which they came. More may be pushed afterwards.
    pub(crate) fn for_each(&mut self, visit: &mut Visit) -> io::Result<()> {
        for writer in &mut self.files {
            writer.flush()?;
            let (size, mut groups) =
                (writer.get_mut().stream_position()?, HashMap::<_, Vec<_>>::new());
            let splits = size > self.most_bytes && self.depth < MAX_DEPTH;
            let mut finer = splits
                .then(|| Self::new(&self.folder))
                .transpose()?
                .map(|finer| Self { depth: self.depth + 1, most_bytes: self.most_bytes, ..finer });
            let mut reader = BufReader::new(writer.get_mut());
            reader.rewind()?;
            while !reader.fill_buf()?.is_empty() {
                let (key, entry) = (read_part(&mut reader)?, read_part(&mut reader)?);
                match &mut finer {
                    Some(finer) => finer.push(&key, &entry)?,
                    None => groups.entry(key).or_default().push(entry),
                }
            }
            groups.iter().for_each(|(key, entries)| visit(key, entries));
            finer.iter_mut().try_for_each(|finer| finer.for_each(visit))?;
        }
        Ok(())
    }
}

#[cfg(test)]
#[test]
fn files_that_are_too_large_are_split_and_keep_each_key_whole_and_in_order() {
    let mut spill = Spill { most_bytes: 2000, ..Spill::new(&std::env::temp_dir()).unwrap() };
    for round in 0..2_u8 {
        (0..10_000_u32).for_each(|key| spill.push(&key.to_le_bytes(), &[round]).unwrap());
        let mut keys = 0;
        let mut visit = |_: &[u8], entries: &[Vec<u8>]| {
            assert_eq!(entries.concat(), (0..=round).collect::<Vec<_>>());
            keys += 1;
        };
        spill.for_each(&mut visit).unwrap();
        assert_eq!(keys, 10_000);
    }
}
