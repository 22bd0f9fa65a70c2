//! Exclusive access to the registry, for a command or for the controller's pass over a source.

use std::ops::{Deref, DerefMut};

use piste_home::{Home, Lock, Process};
use piste_model::Result;

use crate::registry::{Config, Registry, RegistryFiles};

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
    files: RegistryFiles,
    /// The configuration as it was last read or written.
    stored_config: Config,
    mode: RunMode,
    _lock: Lock,
}

impl LockedRegistry {
    /// Takes the lock and reads the registry. Blocks while another process has the lock.
    pub(crate) fn open(home: &Home, id: u32, mode: RunMode) -> Result<Self> {
        home.require_prepared(Process::merge(id))?;
        let files = RegistryFiles::new(home, id);
        let lock = files.lock()?;
        let registry = files.read()?;
        // The earlier file goes on serving where `config/` cannot be written.
        if mode == RunMode::Live
            && let Err(error) = files.migrate(&registry)
        {
            tracing::warn!("the sources are not part of the configuration yet: {error}");
        }
        let stored_config = Config::of(&registry);
        Ok(Self { registry, files, stored_config, mode, _lock: lock })
    }

    pub(crate) fn home(&self) -> &Home {
        &self.files.home
    }

    /// The id of the merge process that it belongs to.
    pub(crate) fn process_id(&self) -> u32 {
        self.files.id
    }

    /// Writes the registry, except in a dry run. The configuration file is written only if it has
    /// changed, so that it keeps its comments, and may be read-only.
    pub(crate) fn save(&mut self) -> Result<()> {
        if self.mode == RunMode::DryRun {
            return Ok(());
        }
        let config = Config::of(&self.registry);
        if config != self.stored_config {
            self.files.write_config(&config)?;
            self.stored_config = config;
        }
        self.files.write_state(&self.registry)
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
