//! Exclusive access to the registry, for a command or for the controller's pass over a source.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use piste_home::{Home, Lock, Process, write_json};
use piste_model::Result;

use crate::registry::Registry;

/// Whether a command really changes things.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunMode {
    Live,
    /// It reads Snowflake and the registry as usual, and changes neither.
    DryRun,
}

/// The registry, which nobody else changes while this lives. Changes last only if they are saved.
pub(crate) struct LockedRegistry {
    registry: Registry,
    path: PathBuf,
    mode: RunMode,
    _lock: Lock,
}

impl LockedRegistry {
    /// Takes the lock and reads the registry. Blocks while another process has the lock.
    pub(crate) fn open(home: &Home, id: u32, mode: RunMode) -> Result<Self> {
        home.require_prepared(Process::merge(id))?;
        let path = Registry::path(home, id);
        let lock = Lock::beside(&path)?;
        let registry = Registry::read(home, id)?;
        Ok(Self { registry, path, mode, _lock: lock })
    }

    /// Writes the registry to its file, except in a dry run.
    pub(crate) fn save(&self) -> Result<()> {
        match self.mode {
            RunMode::Live => write_json(&self.path, &self.registry),
            RunMode::DryRun => Ok(()),
        }
    }
}

impl Deref for LockedRegistry {
    type Target = Registry;

    fn deref(&self) -> &Registry {
        &self.registry
    }
}

impl DerefMut for LockedRegistry {
    fn deref_mut(&mut self) -> &mut Registry {
        &mut self.registry
    }
}
