use std::fs::{File, OpenOptions, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use piste_machine::{RealMachine, give_to_folder_owner};
use piste_model::{Error, Result, Seq};

use crate::files::{create_directory, if_present};
use crate::{Home, Process};

/// Held until it is dropped or the process dies.
#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl Home {
    fn lock_file(&self, process: Process) -> PathBuf {
        self.state_directory(process).join("lock")
    }

    /// Keeps out a second instance of the process.
    pub fn lock_process(&self, process: Process) -> Result<Lock> {
        let path = self.lock_file(process);
        let file = open(&path)?;
        // `is_running` holds the lock for an instant, and a killed predecessor a little longer.
        let deadline = Instant::now() + Duration::from_secs(1);
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock { _file: file }),
                Err(TryLockError::Error(cause)) => return Err(Error::file("lock", &path, &cause)),
                Err(TryLockError::WouldBlock) if Instant::now() > deadline => {
                    return Err(Error::transient(format!("{process} is already running")));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    pub fn is_running(&self, process: Process) -> Result<bool> {
        let path = self.lock_file(process);
        match if_present("open", &path, File::open(&path))?.map(|file| file.try_lock_shared()) {
            None | Some(Ok(())) => Ok(false),
            Some(Err(TryLockError::WouldBlock)) => Ok(true),
            Some(Err(TryLockError::Error(cause))) => Err(Error::file("lock", &path, &cause)),
        }
    }

    fn comparison_file(&self, apply: u32) -> PathBuf {
        self.state_directory(Process::apply(apply)).join("comparing")
    }

    /// Keeps out a second comparison, and keeps the trail after `seq` while the lock lives.
    pub fn hold_for_comparison(&self, apply: u32, seq: Seq) -> Result<Lock> {
        let (_cleanup, path) = (self.lock_configuration()?, self.comparison_file(apply));
        let file = open(&path)?;
        file.try_lock()
            .map_err(|_| Error::transient(format!("apply {apply} is being compared already")))?;
        std::fs::write(&path, seq.to_string())
            .map_err(|cause| Error::file("write", &path, &cause))?;
        Ok(Lock { _file: file })
    }

    pub fn comparison_hold(&self, apply: u32) -> Result<Option<Seq>> {
        let path = self.comparison_file(apply);
        let held = if_present("open", &path, File::open(&path))?
            .filter(|file| file.try_lock_shared().is_err());
        Ok(held.map(|file| {
            std::io::read_to_string(file).ok().and_then(|seq| seq.parse().ok()).unwrap_or(0)
        }))
    }

    /// Held while the set of processes changes, and while trail files are deleted on its strength.
    pub fn lock_configuration(&self) -> Result<Lock> {
        Lock::beside(&self.state_root().join("config"))
    }
}

impl Lock {
    /// Waits for the right to change the file, which may be replaced meanwhile.
    pub fn beside(guarded: &Path) -> Result<Self> {
        let path = guarded.with_extension("lock");
        let file = open(&path)?;
        file.lock().map_err(|cause| Error::file("lock", &path, &cause))?;
        Ok(Self { _file: file })
    }
}

fn open(path: &Path) -> Result<File> {
    create_directory(&RealMachine, path.parent().unwrap_or(path))?;
    let file = OpenOptions::new().create(true).append(true).open(path);
    let file = file.and_then(|file| give_to_folder_owner(&file, path).map(|()| file));
    file.map_err(|cause| Error::file("open", path, &cause))
}
