//! The files of a trail's folder: their names, and creating and removing them safely.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use piste_machine::{Disk, DiskFile, Machine, OpenMode};

use crate::error::io_error;
use crate::segment::SegmentReader;
use crate::{Mirror, Result, SegmentInfo, TrailError};

/// The folder that holds a trail, on the machine whose disk and clock it uses.
#[derive(Clone, Debug)]
pub(crate) struct Folder {
    pub(crate) path: PathBuf,
    pub(crate) machine: Arc<dyn Machine>,
    /// If present, the trail is read from this, and cannot be written.
    pub(crate) mirror: Option<Arc<dyn Mirror>>,
}

impl Folder {
    pub(crate) fn disk(&self) -> &dyn Disk {
        self.machine.disk()
    }

    pub(crate) fn end_path(&self) -> PathBuf {
        self.path.join("end")
    }

    pub(crate) fn segment_path(&self, number: u64) -> PathBuf {
        match &self.mirror {
            Some(mirror) => mirror.location(number),
            None => self.path.join(format!("{number:010}.trail")),
        }
    }

    /// Opens a segment to read it. Cleanup may have deleted it.
    pub(crate) fn open_segment(&self, number: u64) -> Result<Box<dyn DiskFile>> {
        match &self.mirror {
            Some(mirror) => mirror
                .open(number)
                .map_err(TrailError::Mirror)?
                .ok_or_else(|| self.not_found(number)),
            None => {
                let path = self.segment_path(number);
                self.disk().open(&path, OpenMode::Read).map_err(io_error("open", &path))
            }
        }
    }

    /// What a segment's header says. Cleanup may have deleted it.
    pub(crate) fn segment_info(&self, number: u64) -> Result<SegmentInfo> {
        match &self.mirror {
            Some(mirror) => {
                mirror.describe(number).map(|(info, _)| info).ok_or_else(|| self.not_found(number))
            }
            None => Ok(SegmentReader::open(self, number)?.info),
        }
    }

    fn not_found(&self, number: u64) -> TrailError {
        io_error("open", &self.segment_path(number))(ErrorKind::NotFound.into())
    }

    /// The numbers of the segment files, rising.
    pub(crate) fn segment_numbers(&self) -> Result<Vec<u64>> {
        if let Some(mirror) = &self.mirror {
            return Ok(mirror.numbers().collect());
        }
        let paths = self.disk().list(&self.path).map_err(io_error("list", &self.path))?;
        let mut numbers: Vec<u64> = paths.iter().filter_map(|path| segment_number(path)).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Creates the folder, unless it is there.
    pub(crate) fn create(&self) -> Result<()> {
        self.disk().create_directory(&self.path).map_err(io_error("create", &self.path))
    }

    /// Creates or replaces a file of the folder. After a crash, it is either as it was or whole.
    pub(crate) fn create_file_atomically(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let draft = self.path.join("draft");
        let file =
            self.disk().open(&draft, OpenMode::Create).map_err(io_error("create", &draft))?;
        file.write_at(bytes, 0).map_err(io_error("write", &draft))?;
        file.sync().map_err(io_error("write", &draft))?;
        self.disk().rename(&draft, path).map_err(io_error("create", path))?;
        self.sync()
    }

    pub(crate) fn open_to_write(&self, path: &Path) -> Result<Box<dyn DiskFile>> {
        self.disk().open(path, OpenMode::Write).map_err(io_error("open", path))
    }

    pub(crate) fn remove_segment(&self, number: u64) -> Result<()> {
        let path = self.segment_path(number);
        self.disk().remove(&path).map_err(io_error("remove", &path))
    }

    /// Makes the folder's list of files durable.
    pub(crate) fn sync(&self) -> Result<()> {
        self.sync_directory(&self.path)
    }

    /// Makes the way to a new folder durable: the capture's folder, `state` and the home.
    pub(crate) fn sync_parents(&self) -> Result<()> {
        for parent in self.path.ancestors().skip(1).take(3) {
            // The last ancestor of a relative path is empty.
            if !parent.as_os_str().is_empty() {
                self.sync_directory(parent)?;
            }
        }
        Ok(())
    }

    fn sync_directory(&self, directory: &Path) -> Result<()> {
        self.disk().sync_directory(directory).map_err(io_error("sync", directory))
    }
}

/// The number in a segment file's name. `None` for any other file.
fn segment_number(path: &Path) -> Option<u64> {
    let name = path.file_name()?.to_str()?;
    name.strip_suffix(".trail")?.parse().ok()
}
