//! The machine that simulated processes run on.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use piste_machine::{DirectoryWatch, Disk, DiskFile, Machine, OpenMode};
use uuid::Uuid;

use crate::disk::{DiskFault, MemoryDisk, OpenFile};
use crate::world::{Shared, World};

pub(crate) struct SimulatedMachine {
    pub(crate) world: World,
    pub(crate) disk: Shared<MemoryDisk>,
    /// A second copy of an apply shares the trail, and has this state folder to itself.
    pub(crate) private_folder: Option<PathBuf>,
}

impl SimulatedMachine {
    fn locate(&self, path: &Path) -> PathBuf {
        match &self.private_folder {
            Some(folder) => match path.strip_prefix(folder) {
                Ok(rest) => folder.join("copy").join(rest),
                Err(_) => path.to_owned(),
            },
            None => path.to_owned(),
        }
    }
}

impl fmt::Debug for SimulatedMachine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SimulatedMachine")
    }
}

impl Machine for SimulatedMachine {
    fn now(&self) -> DateTime<Utc> {
        self.world.machine_time()
    }

    fn new_id(&self) -> Uuid {
        Uuid::from_u128(self.world.draw(|random| random.u128(..)))
    }

    fn disk(&self) -> &dyn Disk {
        self
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        let world = self.world.clone();
        tokio::spawn(async move {
            world.delay().await;
            work();
        });
    }

    fn watch(
        &self,
        directories: &[&Path],
        on_change: Box<dyn Fn() + Send>,
    ) -> io::Result<DirectoryWatch> {
        let on_change = Arc::new(Shared::new(on_change));
        for directory in directories {
            self.disk.lock().watch(self.locate(directory), Arc::downgrade(&on_change));
        }
        Ok(Box::new(on_change))
    }
}

impl Disk for SimulatedMachine {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Box<dyn DiskFile>> {
        let path = self.locate(path);
        let index = match mode {
            OpenMode::Read | OpenMode::Write => self.disk.lock().find(&path)?,
            OpenMode::Create => self.disk.lock().create(&path)?,
        };
        Ok(Box::new(OpenFile { disk: self.disk.clone(), index, path }))
    }

    fn temporary(&self, directory: &Path) -> io::Result<Box<dyn DiskFile>> {
        let path = directory.join("temporary");
        let file = self.open(&path, OpenMode::Create)?;
        self.remove(&path)?;
        Ok(file)
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.disk.lock().read(&self.locate(path))
    }

    fn replace(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.disk.lock().replace(&self.locate(path), bytes)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        self.world.check_for_busy_loop()?;
        Ok(self.disk.lock().list(&self.locate(directory)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.disk.lock().rename(&self.locate(from), &self.locate(to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.disk.lock().remove(&self.locate(path))
    }

    /// The disk knows files by their whole paths, so every folder exists.
    fn create_directory(&self, _path: &Path) -> io::Result<()> {
        Ok(())
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        self.disk.lock().sync_directory(&self.locate(path))
    }

    fn free_bytes(&self, _directory: &Path) -> io::Result<u64> {
        let is_full = self.disk.lock().fault == Some(DiskFault::Full);
        Ok(if is_full { 0 } else { u64::MAX })
    }
}
