//! Reads and writes the registry's two files, and moves an earlier release's registry into them.

use std::path::PathBuf;

use piste_home::{Home, Lock, Process, read_json, write_json};
use piste_model::{Error, ErrorClass, Result};

use super::legacy::LegacyRegistry;
use super::state::State;
use super::{Config, Registry};

/// The files of one merge process's registry.
pub(crate) struct RegistryFiles {
    pub(crate) home: Home,
    pub(crate) id: u32,
}

impl RegistryFiles {
    pub(crate) fn new(home: &Home, id: u32) -> Self {
        Self { home: home.clone(), id }
    }

    fn state_path(&self) -> PathBuf {
        self.home.state_directory(Process::merge(self.id)).join("deployments.json")
    }

    fn legacy_path(&self) -> PathBuf {
        self.home.state_directory(Process::merge(self.id)).join("sources.json")
    }

    /// Waits for the lock that keeps out other writers. Earlier releases take the same one.
    pub(crate) fn lock(&self) -> Result<Lock> {
        Lock::beside(&self.legacy_path())
    }

    /// Reads the registry. An earlier release's file stands in for each file that is missing.
    pub(crate) fn read(&self) -> Result<Registry> {
        // This comes first, since a migration deletes it last.
        let legacy: LegacyRegistry = read_json(&self.legacy_path())?.unwrap_or_default();
        let mut registry = legacy.into_registry();
        let state = read_json(&self.state_path())?.unwrap_or_else(|| State::of(&registry));

        if let Some(config) = self.home.read_merge_sources::<Config>(self.id)? {
            let path = self.home.merge_sources_file(self.id);
            registry = config
                .into_registry()
                .map_err(|error| error.context(path.display()).with_class(ErrorClass::Config))?;
        }
        state.add_to(&mut registry);
        Ok(registry)
    }

    pub(crate) fn write_config(&self, config: &Config) -> Result<()> {
        self.home.write_merge_sources(self.id, config)
    }

    pub(crate) fn write_state(&self, registry: &Registry) -> Result<()> {
        write_json(&self.state_path(), &State::of(registry))
    }

    /// Replaces an earlier release's file, if there is one. `registry` is what [`Self::read`] gave.
    pub(crate) fn migrate(&self, registry: &Registry) -> Result<()> {
        let legacy_path = self.legacy_path();
        if !legacy_path.exists() {
            return Ok(());
        }
        let config_path = self.home.merge_sources_file(self.id);
        if !config_path.exists() {
            self.write_config(&Config::of(registry))?;
        }
        self.write_state(registry)?;
        std::fs::remove_file(&legacy_path)
            .map_err(|cause| Error::file("remove", &legacy_path, &cause))?;
        tracing::info!("the sources and their settings are now in {}", config_path.display());
        Ok(())
    }
}
