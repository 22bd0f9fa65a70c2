//! The processes that are prepared in a home. Each is one configuration file.

use std::fs;
use std::path::Path;

use piste_machine::RealMachine;
use piste_model::{Error, Result};

use crate::catalog::Subject;
use crate::files::{if_present, list};
use crate::layout::Home;
use crate::process::{Process, ProcessKind};
use crate::settings::Settings;
use crate::settings_file::{read_settings, write_settings};
use crate::spelling::nearest;

impl Home {
    /// All prepared processes, by kind and id.
    pub fn processes(&self) -> Result<Vec<Process>> {
        let paths = list(&RealMachine, &self.config_directory(), "toml")?;
        let mut processes: Vec<_> = paths.iter().filter_map(|path| process_of(path)).collect();
        if let Some(shared) = &self.shared {
            processes.extend(shared.elsewhere().keys());
        }
        processes.sort();
        processes.dedup();
        Ok(processes)
    }

    pub fn is_prepared(&self, process: Process) -> bool {
        self.config_file(process).exists() || self.remote(process).is_some()
    }

    pub fn require_prepared(&self, process: Process) -> Result<()> {
        if self.is_prepared(process) {
            return Ok(());
        }
        let problem = format!("there is no {process} in {}", self.root().display());
        Err(Error::config(problem).advice(format!("Run piste prepare {} ...", process.selector())))
    }

    /// Settings in which nothing is given yet.
    pub fn new_settings(&self, subject: Subject) -> Settings {
        Settings::new(subject, self.database_types())
    }

    /// Reads the stored settings of a process.
    pub fn settings(&self, process: Process) -> Result<Settings> {
        if let Some(remote) = self.remote(process) {
            return Ok(remote.settings);
        }
        self.require_prepared(process)?;
        read_settings(&self.config_file(process), self.new_settings(Subject::Process(process.kind)))
    }

    /// Reads the settings of a process and converts them. If one is missing, says how to set it.
    pub(crate) fn typed_settings<T>(
        &self,
        process: Process,
        convert: impl FnOnce(&Settings) -> Result<T>,
    ) -> Result<T> {
        convert(&self.settings(process)?).map_err(|error| {
            error.advice(format!("Set it with piste alter {}", process.selector()))
        })
    }

    pub fn save_settings(&self, process: Process, settings: &Settings) -> Result<()> {
        write_settings(&self.config_file(process), settings)
    }

    /// Deletes the state, then the configuration, so that an interrupted removal can be repeated.
    pub fn remove(&self, process: Process) -> Result<()> {
        let state = self.state_directory(process);
        if_present("remove", &state, fs::remove_dir_all(&state))?;
        if process.kind == ProcessKind::Merge {
            let sources = self.merge_sources_file(process.id);
            if_present("remove", &sources, fs::remove_file(&sources))?;
        }
        let config = self.config_file(process);
        if_present("remove", &config, fs::remove_file(&config))?;
        Ok(())
    }

    /// The processes of one kind that have or read the capture of this name, in any letter case.
    fn with_capture_name(&self, kind: ProcessKind, name: &str) -> Result<Vec<(u32, Settings)>> {
        let mut found = Vec::new();
        for process in self.processes()? {
            if process.kind != kind {
                continue;
            }
            let settings = self.settings(process)?;
            if settings.capture_name().is_some_and(|other| other.eq_ignore_ascii_case(name)) {
                found.push((process.id, settings));
            }
        }
        Ok(found)
    }

    /// The id and settings of each apply that reads the capture.
    pub fn applies_of(&self, capture_name: &str) -> Result<Vec<(u32, Settings)>> {
        self.with_capture_name(ProcessKind::Apply, capture_name)
    }

    /// The id of the capture of this name, if there is one.
    pub fn find_capture(&self, name: &str) -> Result<Option<u32>> {
        match self.with_capture_name(ProcessKind::Capture, name)?[..] {
            [] => Ok(None),
            [(id, _)] => Ok(Some(id)),
            [(one, _), (other, _), ..] => {
                Err(Error::config(format!("captures {one} and {other} are both named {name}")))
            }
        }
    }

    /// The id of the capture of this name. If there is none, the error suggests another name.
    pub fn capture_named(&self, name: &str) -> Result<u32> {
        if let Some(id) = self.find_capture(name)? {
            return Ok(id);
        }
        let mut problem = format!("capturename: no capture is named {name}");
        if let Some(suggestion) = self.nearest_capture_name(name) {
            problem += &format!(": did you mean {suggestion}?");
        }
        Err(Error::config(problem))
    }

    fn nearest_capture_name(&self, name: &str) -> Option<String> {
        let processes = self.processes().ok()?;
        let readable: Vec<_> =
            processes.into_iter().filter_map(|process| self.settings(process).ok()).collect();
        let names = readable.iter().filter_map(|settings| settings.get("name"));
        nearest(name, names).map(str::to_owned)
    }
}

/// The process that a configuration file is named for.
fn process_of(path: &Path) -> Option<Process> {
    Process::from_file_stem(path.file_stem()?.to_str()?)
}
