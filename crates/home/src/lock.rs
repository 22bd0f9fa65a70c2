//! File locks: one for each running process, one for a comparison, and one for the configuration.

use std::fs::{File, OpenOptions, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use piste_machine::{RealMachine, give_to_folder_owner};
use piste_model::{Error, Result, Seq};

use crate::files::{create_directory, if_present};
use crate::layout::Home;
use crate::process::Process;

/// How long a starting worker tries for its lock. [`Home::is_running`] holds the lock for an
/// instant, and a killed predecessor a little longer.
const PROCESS_LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// An exclusive lock on a file, held until it is dropped or the process dies.
#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl Home {
    fn lock_file(&self, process: Process) -> PathBuf {
        self.state_directory(process).join("lock")
    }

    /// Takes the lock that keeps out a second instance of the process.
    pub fn lock_process(&self, process: Process) -> Result<Lock> {
        let path = self.lock_file(process);
        let file = open(&path)?;
        let deadline = Instant::now() + PROCESS_LOCK_TIMEOUT;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock { _file: file }),
                Err(TryLockError::Error(cause)) => return Err(Error::file("lock", &path, &cause)),
                Err(TryLockError::WouldBlock) if Instant::now() > deadline => {
                    return Err(Error::transient(format!("{process} is already running")));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(RETRY_INTERVAL),
            }
        }
    }

    /// Whether something holds the process's lock, or it runs elsewhere.
    pub fn is_running(&self, process: Process) -> Result<bool> {
        if let Some(record) = self.elsewhere(process) {
            return Ok(record.is_running_at(self.machine().now()));
        }
        let path = self.lock_file(process);
        let Some(file) = if_present("open", &path, File::open(&path))? else { return Ok(false) };
        match file.try_lock_shared() {
            Ok(()) => Ok(false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(cause)) => Err(Error::file("lock", &path, &cause)),
        }
    }

    fn comparison_file(&self, apply: u32) -> PathBuf {
        self.state_directory(Process::apply(apply)).join("comparing")
    }

    /// Keeps out a second comparison, and keeps the trail after `seq` while the lock lives.
    pub fn hold_for_comparison(&self, apply: u32, seq: Seq) -> Result<Lock> {
        let _no_cleanup_meanwhile = self.lock_configuration()?;
        let path = self.comparison_file(apply);
        let file = open(&path)?;
        file.try_lock()
            .map_err(|_| Error::transient(format!("apply {apply} is being compared already")))?;
        std::fs::write(&path, seq.to_string())
            .map_err(|cause| Error::file("write", &path, &cause))?;
        Ok(Lock { _file: file })
    }

    /// The sequence number after which a running comparison of the apply needs the trail.
    pub fn comparison_hold(&self, apply: u32) -> Result<Option<Seq>> {
        if let Some(record) = self.elsewhere(Process::apply(apply)) {
            return Ok(record.comparison_hold);
        }
        let path = self.comparison_file(apply);
        let Some(file) = if_present("open", &path, File::open(&path))? else { return Ok(None) };
        if file.try_lock_shared().is_ok() {
            return Ok(None);
        }
        // A number that is not written yet, or cannot be read, holds the whole trail.
        let seq = std::io::read_to_string(file).ok().and_then(|text| text.parse().ok());
        Ok(Some(seq.unwrap_or(0)))
    }

    /// Waits for the lock that is held while the set of processes changes, and while trail files
    /// are deleted because none of those processes needs them.
    pub fn lock_configuration(&self) -> Result<Lock> {
        Lock::beside(&self.state_root().join("config"))
    }
}

impl Lock {
    /// Waits for the right to change a file. The lock is on another file beside it, since the
    /// guarded one is replaced by each change.
    pub fn beside(guarded: &Path) -> Result<Self> {
        let path = guarded.with_extension("lock");
        let file = open(&path)?;
        file.lock().map_err(|cause| Error::file("lock", &path, &cause))?;
        Ok(Self { _file: file })
    }
}

/// Opens a lock file, and creates it if need be.
fn open(path: &Path) -> Result<File> {
    create_directory(&RealMachine, path.parent().unwrap_or(path))?;
    let cannot_open = |cause| Error::file("open", path, &cause);
    let file = OpenOptions::new().create(true).append(true).open(path).map_err(cannot_open)?;
    give_to_folder_owner(&file, path).map_err(cannot_open)?;
    Ok(file)
}
