//! The machine that the program really runs on.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use notify::{Event, RecursiveMode, Watcher};
use uuid::Uuid;

use crate::{DirectoryWatch, Disk, DiskFile, Machine, OpenMode};

#[derive(Debug)]
pub struct RealMachine;

impl Machine for RealMachine {
    fn now(&self) -> DateTime<Utc> {
        Utc::now()
    }

    fn new_id(&self) -> Uuid {
        Uuid::new_v4()
    }

    fn disk(&self) -> &dyn Disk {
        self
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(work);
    }

    fn watch(
        &self,
        directories: &[&Path],
        on_change: Box<dyn Fn() + Send>,
    ) -> io::Result<DirectoryWatch> {
        // Reading a file is an event too, and would wake the reader for ever.
        let handler = move |event: notify::Result<Event>| {
            if event.is_ok_and(|event| !event.kind.is_access()) {
                on_change();
            }
        };
        let mut watcher = notify::recommended_watcher(handler).map_err(io::Error::other)?;
        for directory in directories {
            watcher.watch(directory, RecursiveMode::NonRecursive).map_err(io::Error::other)?;
        }
        Ok(Box::new(watcher))
    }
}

impl Disk for RealMachine {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Box<dyn DiskFile>> {
        let file = match mode {
            OpenMode::Read => File::open(path)?,
            OpenMode::Write => OpenOptions::new().read(true).write(true).open(path)?,
            OpenMode::Create => {
                let file = File::create(path)?;
                give_to_folder_owner(&file, path)?;
                file
            }
        };
        Ok(Box::new(file))
    }

    fn temporary(&self, directory: &Path) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(tempfile::tempfile_in(directory)?))
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        fs::read(path)
    }

    fn replace(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let directory = path.parent().unwrap_or(path);
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        give_to_folder_owner(draft.as_file(), path)?;
        draft.write_all(bytes)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        self.sync_directory(directory)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        create_private_directory(path)
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn free_bytes(&self, directory: &Path) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(directory)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    /// This stores the file's size too.
    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// Creates folders that only their owner may enter, since trails hold the source's rows.
fn create_private_directory(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    for folder in missing.iter().rev() {
        give_to_folder_owner(&File::open(folder)?, folder)?;
    }
    Ok(())
}

/// What root makes in another user's home must stay that user's, whose workers read it.
pub fn give_to_folder_owner(file: &File, path: &Path) -> io::Result<()> {
    let Some(folder) = path.parent() else { return Ok(()) };
    let folder = folder.metadata()?;
    if file.metadata()?.uid() == 0 && folder.uid() != 0 && rustix::process::geteuid().is_root() {
        fchown(file, Some(folder.uid()), Some(folder.gid()))?;
    }
    Ok(())
}
