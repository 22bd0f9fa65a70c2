//! The file operations that trails, positions and requests need.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    Read,
    /// For reading and writing a file that exists.
    Write,
    /// For writing a new file, or one that is emptied first.
    Create,
}

/// Nothing is sure to outlast a power loss until it is synced: a file's bytes by
/// [`DiskFile::sync`], and its name by [`Disk::sync_directory`].
pub trait Disk: Send + Sync {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Box<dyn DiskFile>>;

    /// A new file without a name, on this directory's disk. It is gone once it is closed.
    fn temporary(&self, directory: &Path) -> io::Result<Box<dyn DiskFile>>;

    /// All of a small file.
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;

    /// Replaces a small file, durably and all at once. Only its owner may read it.
    fn replace(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;

    /// The directory's entries, in no particular order.
    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>>;

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Also creates those above it. Only their owner may enter them.
    fn create_directory(&self, path: &Path) -> io::Result<()>;

    fn sync_directory(&self, path: &Path) -> io::Result<()>;

    /// How much this user may still write there.
    fn free_bytes(&self, directory: &Path) -> io::Result<u64>;
}

pub trait DiskFile: Send + Sync {
    fn size(&self) -> io::Result<u64>;

    /// Fills the buffer, or fails with [`io::ErrorKind::UnexpectedEof`].
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// After a failure, any part of the bytes may have been written.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    fn truncate(&self, size: u64) -> io::Result<()>;

    /// After a failure, the bytes written since the last sync can still be read, but no later
    /// sync stores them unless they are written again.
    fn sync(&self) -> io::Result<()>;
}

/// One open file with several users.
impl DiskFile for Arc<dyn DiskFile> {
    fn size(&self) -> io::Result<u64> {
        self.as_ref().size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.as_ref().read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.as_ref().write_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.as_ref().truncate(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.as_ref().sync()
    }
}
