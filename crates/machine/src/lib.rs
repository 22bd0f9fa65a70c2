//! What the capture and apply loops take from the machine that they run on.
//!
//! All that differs from one run to the next comes through [`Machine`]: the time of day, random
//! ids, other threads and the disk. The simulator has a machine of its own, and so can repeat a run.

mod disk;
mod real;

use std::fmt::Debug;
use std::io;
use std::path::Path;

use chrono::{DateTime, Utc};
pub use disk::{Disk, DiskFile, OpenMode};
use piste_model::{Error, Result};
pub use real::{RealMachine, give_to_folder_owner};
use uuid::Uuid;

/// Keeps a watch on some directories until it is dropped.
pub type DirectoryWatch = Box<dyn Send + Sync>;

pub trait Machine: Debug + Send + Sync {
    /// The time of day, which may jump. Pauses and deadlines use `tokio::time`.
    fn now(&self) -> DateTime<Utc>;

    fn new_id(&self) -> Uuid;

    fn disk(&self) -> &dyn Disk;

    /// Starts work that keeps a thread busy. [`run_blocking`] also waits for its result.
    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>);

    /// Calls `on_change` whenever a file in one of the directories is written.
    fn watch(
        &self,
        directories: &[&Path],
        on_change: Box<dyn Fn() + Send>,
    ) -> io::Result<DirectoryWatch>;
}

/// Runs work that keeps a thread busy, while other tasks go on.
pub async fn run_blocking<T: Send + 'static>(
    machine: &dyn Machine,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    machine.spawn_blocking(Box::new(move || {
        // It fails only when nobody waits for the result any more.
        let _ = sender.send(work());
    }));
    receiver.await.map_err(|_| Error::internal("a worker thread has panicked"))
}
