//! A disk in memory that forgets what was not synced, as a real one may.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Weak;

use piste_machine::DiskFile;

use crate::world::{Shared, World};

/// A power loss keeps or loses each sector as a whole.
const SECTOR_BYTES: usize = 512;

pub(crate) type OnChange = Shared<Box<dyn Fn() + Send>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DiskFault {
    /// The next sync of a file fails, and its unsynced sectors are never stored.
    FailedSync,
    /// Writes that need more space fail halfway.
    Full,
    /// After this many changes the power is gone, and nothing works.
    PowerEndsAfter(u32),
}

#[derive(Default)]
struct File {
    /// What a read sees.
    cached: Vec<u8>,
    /// What outlasts a power loss.
    stored: Vec<u8>,
    dirty_sectors: BTreeSet<usize>,
}

impl File {
    fn store_sector(&mut self, sector: usize) {
        let end = self.cached.len().min(self.stored.len()).min((sector + 1) * SECTOR_BYTES);
        let start = end.min(sector * SECTOR_BYTES);
        self.stored[start..end].copy_from_slice(&self.cached[start..end]);
    }
}

pub(crate) struct MemoryDisk {
    world: World,
    files: Vec<File>,
    /// Indices into `files`: as they are seen, and as they outlast a power loss.
    names: BTreeMap<PathBuf, usize>,
    stored_names: BTreeMap<PathBuf, usize>,
    watches: Vec<(PathBuf, Weak<OnChange>)>,
    pub(crate) fault: Option<DiskFault>,
}

impl MemoryDisk {
    pub(crate) fn new(world: World) -> Self {
        Self {
            world,
            files: Vec::new(),
            names: BTreeMap::new(),
            stored_names: BTreeMap::new(),
            watches: Vec::new(),
            fault: None,
        }
    }

    pub(crate) fn watch(&mut self, directory: PathBuf, on_change: Weak<OnChange>) {
        self.watches.retain(|(_, on_change)| on_change.strong_count() > 0);
        self.watches.push((directory, on_change));
    }

    fn notify(&self, path: &Path) {
        for (directory, on_change) in &self.watches {
            if path.parent() == Some(directory)
                && let Some(on_change) = on_change.upgrade()
            {
                on_change.lock()();
            }
        }
    }

    /// Called before each change.
    fn check_power(&mut self) -> io::Result<()> {
        if let Some(DiskFault::PowerEndsAfter(changes)) = &mut self.fault {
            *changes = changes.checked_sub(1).ok_or_else(|| io::Error::other("no power"))?;
        }
        Ok(())
    }

    fn check_space(&self) -> io::Result<()> {
        if self.fault != Some(DiskFault::Full) {
            return Ok(());
        }
        self.world.record_fault("the disk is full");
        Err(ErrorKind::StorageFull.into())
    }

    /// Keeps what was synced, and some of the rest. No process may be running.
    pub(crate) fn lose_power(&mut self) {
        self.fault = None;
        for file in &mut self.files {
            if file.cached.len() != file.stored.len() && self.world.one_in(2) {
                file.stored.resize(file.cached.len(), 0);
            }
            for sector in std::mem::take(&mut file.dirty_sectors) {
                if self.world.one_in(2) {
                    file.store_sector(sector);
                }
            }
            file.cached = file.stored.clone();
        }
        if self.world.one_in(2) {
            self.stored_names = self.names.clone();
        }
        self.names = self.stored_names.clone();
    }

    /// Loses all under a folder. No process may be using it.
    pub(crate) fn wipe(&mut self, folder: &Path) {
        self.names.retain(|path, _| !path.starts_with(folder));
        self.stored_names.retain(|path, _| !path.starts_with(folder));
    }

    pub(crate) fn find(&self, path: &Path) -> io::Result<usize> {
        self.names.get(path).copied().ok_or_else(|| ErrorKind::NotFound.into())
    }

    pub(crate) fn create(&mut self, path: &Path) -> io::Result<usize> {
        self.check_power()?;
        self.check_space()?;
        self.files.push(File::default());
        self.names.insert(path.to_owned(), self.files.len() - 1);
        Ok(self.files.len() - 1)
    }

    pub(crate) fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(self.files[self.find(path)?].cached.clone())
    }

    pub(crate) fn replace(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let index = self.create(path)?;
        self.files[index].cached = bytes.to_vec();
        self.files[index].stored = bytes.to_vec();
        self.notify(path);
        self.sync_directory(path.parent().unwrap_or(path))
    }

    pub(crate) fn list(&self, directory: &Path) -> Vec<PathBuf> {
        self.names.keys().filter(|path| path.parent() == Some(directory)).cloned().collect()
    }

    pub(crate) fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let index = self.find(from)?;
        self.remove(from)?;
        self.names.insert(to.to_owned(), index);
        self.notify(to);
        Ok(())
    }

    pub(crate) fn remove(&mut self, path: &Path) -> io::Result<()> {
        self.find(path)?;
        self.check_power()?;
        self.names.remove(path);
        Ok(())
    }

    pub(crate) fn sync_directory(&mut self, directory: &Path) -> io::Result<()> {
        self.check_power()?;
        self.stored_names.retain(|path, _| path.parent() != Some(directory));
        for (path, &index) in &self.names {
            if path.parent() == Some(directory) {
                self.stored_names.insert(path.clone(), index);
            }
        }
        Ok(())
    }
}

pub(crate) struct OpenFile {
    pub(crate) disk: Shared<MemoryDisk>,
    pub(crate) index: usize,
    pub(crate) path: PathBuf,
}

impl DiskFile for OpenFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.lock().files[self.index].cached.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let disk = self.disk.lock();
        let start = offset as usize;
        let bytes = disk.files[self.index].cached.get(start..start + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut disk = self.disk.lock();
        disk.check_power()?;
        let start = offset as usize;
        let grows = start + bytes.len() > disk.files[self.index].cached.len();
        let outcome = if grows { disk.check_space() } else { Ok(()) };
        let written = if outcome.is_ok() { bytes } else { &bytes[..bytes.len() / 2] };
        let end = start + written.len();
        let file = &mut disk.files[self.index];
        file.cached.resize(end.max(file.cached.len()), 0);
        file.cached[start..end].copy_from_slice(written);
        file.dirty_sectors.extend(start / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES));
        disk.notify(&self.path);
        outcome
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let mut disk = self.disk.lock();
        disk.check_power()?;
        disk.files[self.index].cached.resize(size as usize, 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut disk = self.disk.lock();
        disk.check_power()?;
        let dirty_sectors = std::mem::take(&mut disk.files[self.index].dirty_sectors);
        if !dirty_sectors.is_empty() && disk.fault == Some(DiskFault::FailedSync) {
            disk.fault = None;
            disk.world.record_fault("a sync fails");
            return Err(io::Error::other("input/output error"));
        }
        let file = &mut disk.files[self.index];
        file.stored.resize(file.cached.len(), 0);
        for sector in dirty_sectors {
            file.store_sector(sector);
        }
        Ok(())
    }
}
