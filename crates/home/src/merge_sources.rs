//! The second configuration file of a merge process, which holds its sources and their settings.
//!
//! The merge controller says what is in it. This module knows where it is, and that it is TOML.

use std::fs;
use std::path::PathBuf;

use piste_machine::RealMachine;
use piste_model::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::files::{FILE_VERSION, check_version, if_present, replace};
use crate::layout::Home;
use crate::process::Process;
use crate::settings_file::{parse_toml, parse_version};

impl Home {
    /// Where the merge process with this id keeps its sources.
    pub fn merge_sources_file(&self, id: u32) -> PathBuf {
        self.config_directory().join(Process::merge(id).file_stem() + ".sources.toml")
    }

    /// Reads that file. `None` if there is none yet.
    pub fn read_merge_sources<T: DeserializeOwned>(&self, id: u32) -> Result<Option<T>> {
        let path = self.merge_sources_file(id);
        let invalid = |cause: Error| Error::config(format!("{}: {cause}", path.display()));
        let Some(text) = if_present("read", &path, fs::read_to_string(&path))? else {
            return Ok(None);
        };
        let mut table = parse_toml(&text).map_err(invalid)?;
        if let Some(version) = table.remove("version") {
            check_version(&path, parse_version("version", version).map_err(invalid)?)?;
        }
        let content = table.try_into().map_err(|cause: toml::de::Error| {
            invalid(Error::config(cause.to_string().trim().replace('\n', " ")))
        })?;
        Ok(Some(content))
    }

    /// Replaces that file whole with `content`, to which it adds the format's version.
    pub fn write_merge_sources(&self, id: u32, content: &impl Serialize) -> Result<()> {
        let content = toml::to_string(content).map_err(Error::internal)?;
        let text = format!("version = {FILE_VERSION}\n{content}");
        replace(&RealMachine, &self.merge_sources_file(id), text.as_bytes())
    }
}
